"""The shipped datasets and models."""
