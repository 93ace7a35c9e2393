"""Cost models: they rank trees, and learn from records."""
