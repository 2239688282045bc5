"""The training data as a run sees it."""
