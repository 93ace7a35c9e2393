"""From operators to primitives, to fused kernels, and to their tuned tilings."""
