"""Benchmarks of CPU kernels."""
