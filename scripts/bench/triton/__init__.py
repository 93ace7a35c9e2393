"""Benchmarks for tuning kernels that users wrote in Triton."""
