"""Where a source of examples stands, and the way back there. Internal."""
