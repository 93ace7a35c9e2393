"""Print a program as Triton-Ascend source."""
