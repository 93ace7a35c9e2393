"""Exported kernels that sum by Winograd's algorithm."""
