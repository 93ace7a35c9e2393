"""Benchmarks, datasets and soak tests.

Run each from the repository's root, as in `python -m scripts.bench.command`.
"""
