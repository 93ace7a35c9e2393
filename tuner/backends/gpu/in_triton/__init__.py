"""Sketches for NVIDIA's GPUs that are printed as Triton: products, and attention."""
