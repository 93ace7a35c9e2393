"""CPUs on boards behind a TVM RPC tracker. Kernels are built here, and run there."""
