"""What runs a trainer: the loop, and the parts that it drives. Internal."""
