"""An exported program of which some parts cannot be tuned, and so are left to PyTorch."""
