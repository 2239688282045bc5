"""Saving the position in a dataset, and returning to it on resume. Internal."""
