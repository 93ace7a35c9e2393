"""Read a launch of a Triton kernel as a loop tree, through Triton's own IR."""
