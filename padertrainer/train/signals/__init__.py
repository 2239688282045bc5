"""Signals from schedulers and terminals, in the training process and in its workers."""
