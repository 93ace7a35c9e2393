"""Attention as one kernel with an online softmax. `tuner.algorithms.attention` explains that."""
