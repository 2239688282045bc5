"""The parts that an `Update` calls, one for each feature."""
