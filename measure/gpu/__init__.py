"""Compile, verify and time programs for NVIDIA's and AMD's GPUs, and for DCUs."""
