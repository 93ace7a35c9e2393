"""Scripts that make the shipped datasets and models."""
