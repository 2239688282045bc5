"""The code that steers a run. It names no feature: features plug into it.

Read `loop`, `run`, `requests`, `state`, `events`, `update` and `progress`, in this order.
`train/training.py` puts a run together from the core and the features.
"""
