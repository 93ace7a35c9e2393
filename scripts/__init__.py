"""Benchmarks, datasets and soaks. Run them from the root: `python -m scripts.bench.command`."""
