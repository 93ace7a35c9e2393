"""What a run's folder holds, and the kernels and networks that are loaded from it."""
