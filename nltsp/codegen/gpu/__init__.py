"""Print a program as C, which a header of macros makes CUDA, HIP or OpenCL."""
