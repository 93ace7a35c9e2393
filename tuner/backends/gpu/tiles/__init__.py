"""The parts of a kernel over tiles: products by warps, and an order of blocks."""
