"""All that is there for the sake of padertorch, which is never imported. Internal."""
