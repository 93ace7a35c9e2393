"""The figures of each chip that kernels are made for."""
