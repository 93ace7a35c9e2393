"""Algorithms for sums of products of bytes or half-precision floats."""
