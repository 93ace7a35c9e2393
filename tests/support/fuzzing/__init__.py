"""A seeded fuzzer of all that nltsp reads. A parser and a seed name one input."""
