"""Write a program as source: TIR for CPUs, C for GPUs, and Triton for Ascend."""
