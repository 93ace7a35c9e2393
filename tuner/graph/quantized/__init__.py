"""Quantized tensors: their operators, and keeping the work between those in integers."""
