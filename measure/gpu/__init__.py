"""NVIDIA's and AMD's GPUs, and DCUs."""
