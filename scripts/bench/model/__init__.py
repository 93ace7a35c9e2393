"""Benchmarks of the cost models."""
