"""Features of an update. Each wraps calls of `Update` or `Run` when a run starts."""
