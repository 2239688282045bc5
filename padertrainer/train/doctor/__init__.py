"""The parts of `test_run`. Internal."""
