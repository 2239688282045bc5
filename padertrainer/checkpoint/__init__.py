"""Checkpoint files and the folder that holds them. Internal."""
