"""Triton kernels as users write them, for tests and benchmarks of the autotuner.

Importing this package imports Triton, so set TRITON_INTERPRET before it.
"""

from scripts.bench.triton.kernels import (
    attention,
    blocks,
    elementwise,
    indexed,
    norms,
    products,
    rows,
)
from scripts.bench.triton.kernels.case import KernelCase


def cases() -> dict[str, KernelCase]:
    """The cases by name, without those that the installed Triton lacks the features for."""
    modules = (products, blocks, attention, norms, rows, indexed, elementwise)
    return {name: case for module in modules for name, case in module.cases().items()}
