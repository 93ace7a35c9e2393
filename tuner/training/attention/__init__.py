"""Attention that a step writes out, as one of the vendor's kernels in each pass."""
