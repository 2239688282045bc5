"""All that is there for the sake of padertorch, which only a forwarded name imports. Internal."""
