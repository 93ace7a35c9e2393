"""Benchmarks for Ascend."""
