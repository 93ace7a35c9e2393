"""Write a fused step as a Python package."""
