"""Validating, testing and predicting."""
