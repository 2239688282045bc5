"""Noticing a failed step, explaining it and saving what it left. Internal."""
