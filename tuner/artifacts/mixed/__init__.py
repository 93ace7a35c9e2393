"""A network of tuned stretches, and of stretches that run in the original's own framework."""
