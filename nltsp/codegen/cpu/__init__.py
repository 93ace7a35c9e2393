"""Write a program as TIR, which TVM compiles for a CPU."""
