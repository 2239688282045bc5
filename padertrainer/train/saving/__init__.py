"""What a checkpoint holds, and when a run writes and loads one."""
