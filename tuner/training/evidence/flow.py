"""A training step's data flow without names, and the kernels that a GPU compiler made of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"})


class Role(StrEnum):
    """What an operator is to a compiler. A product (matmul, convolution, attention) stays whole."""

    INPUT = "input"
    PRODUCT = "product"
    OTHER = "other"


def role_of(operator: str) -> Role:
    """The role of an operator, which is named without namespace or overload: `addmm`."""
    return Role.PRODUCT if operator in _PRODUCTS or "attention" in operator else Role.OTHER


@dataclass(frozen=True)
class FlowNode:
    """An input or an operator. A graph starts with its inputs, in order, and has no views.

    `reads` are the positions of earlier nodes. `elements` counts the largest result, or the largest
    operand if the node reduces. A product does not count as reducing.
    """

    role: Role
    backward: bool
    reads: tuple[int, ...]
    elements: int
    reduces: bool


@dataclass(frozen=True)
class GpuKernel:
    """One launch that is not a product. It is generated, or else a call to a library.

    `operators` are the ATen names it came from, for people. A node that is computed again where it
    is used is in several kernels, and a kernel that only changes a layout has no nodes.
    """

    backward: bool
    operators: tuple[str, ...]
    nodes: frozenset[int]
    generated: bool


@dataclass(frozen=True)
class Evidence:
    """A step's graph, and the GPU compiler's kernels in the order of their launches."""

    nodes: tuple[FlowNode, ...]
    kernels: tuple[GpuKernel, ...]
