"""The benchmark of attention and of language models."""
