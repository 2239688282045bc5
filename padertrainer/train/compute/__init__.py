"""How and where a step is computed. Internal."""
