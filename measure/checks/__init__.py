"""Check a kernel's outputs against a reference, on several kinds of input."""
