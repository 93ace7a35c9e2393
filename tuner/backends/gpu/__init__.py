"""Sketches for GPUs.

Their nests are written directly, as statements of all of a block's threads. Run as plain loops,
such a nest computes the right result, and `nltsp.codegen.gpu` prints it by these conventions:

- Every statement is inside loops over all of the block's threads.
- A local buffer is `[thread, register]`. Only a statement with tensor loops, which stands for one
  instruction, reads the registers of another thread.
- A shared buffer's first dimension counts the stages of the pipeline that fills it.
"""
