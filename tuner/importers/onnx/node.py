"""One use of an operator, as the function that reads it sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, VariesError
from nltsp.runtime.arrays import Array
from tuner.graph.builder import GraphBuilder, UnsupportedError, checked_dtype
from tuner.graph.ops.shapes import axis_of
from tuner.graph.ops.term import Term, constant
from tuner.graph.shape_values import Ratio

# A tensor, a sequence of tensors as a tuple, or None for an optional that is left out.
Value = Any


@dataclass(frozen=True)
class OnnxNode:
    """A node with its operands, as its operator's reader sees it.

    `named` has the attributes and the inputs by their names in the specification, so an operand is
    found the same way whether an opset makes it an attribute or an input. `version` is the opset in
    which the operator last changed. `outputs` is how many outputs this node has.
    """

    builder: GraphBuilder
    version: int
    inputs: Sequence[Value]
    named: Mapping[str, Any]
    outputs: int

    @property
    def x(self) -> Term:
        """The first input."""
        return self.tensor(0)

    def tensor(self, at: int) -> Term:
        if not isinstance(value := self.inputs[at], Term):
            raise UnsupportedError(f"its input {at} is not a tensor")
        return value

    def optional(self, at: int) -> Term | None:
        return self.tensor(at) if at < len(self.inputs) and self.inputs[at] is not None else None

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise UnsupportedError(f"it lacks its {name!r}")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or an input that must be a constant, as a number or as lists of them."""
        value = self.named.get(name)
        if not isinstance(value, Term):
            return default if value is None else value
        if (array := value.array) is None:
            if (known := value.known) is not None:
                sizes = (x.above if isinstance(x, Ratio) else x for x in known.flat)
                raise VariesError(sum(map(Index.of, sizes), Index()))
            raise UnsupportedError(f"its {name!r} depends on the inputs, and must be a constant")
        return array.tolist()

    def numbers(self, name: str) -> list[Any]:
        """A constant operand as a flat list, which is empty if the operand is left out."""
        return [*np.ravel(self.get(name, [])).tolist()]

    def sizes(self, name: str) -> list[int]:
        """As `numbers`, for integers that may follow from the sizes of a call."""
        value = self.named.get(name)
        known = value.known if isinstance(value, Term) and not value.is_float else None
        return self.numbers(name) if known is None else known.reshape(-1).tolist()

    def number(self, name: str, default: float | None = None) -> Any:
        """A constant operand as one number, whether it was written as a scalar or as a vector."""
        return np.asarray(self[name] if default is None else self.get(name, default)).item()

    def choice(self, name: str, *known: str) -> str:
        if (value := str(self[name])) not in known:
            raise UnsupportedError(f"its {name} {value!r:.40} is none of {', '.join(known)}")
        return value

    @property
    def axis(self) -> int:
        """The node's `axis` of its first input, counted from the start."""
        return axis_of(self.x, self.number("axis"))

    def constant(self, array: Array) -> Term:
        return constant(self.builder, array)


# Reads a node, and gives its output or a list of outputs. The caller rounds them to their types.
Reader = Callable[[OnnxNode], Value]


def name_of(element_type: int) -> str:
    """The name of one of ONNX's types."""
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        return "not a tensor"
    name = onnx.helper.tensor_dtype_to_np_dtype(element_type).name
    return "string" if name == "object" else name


def dtype_of(element_type: int) -> DType:
    """The `DType` for one of ONNX's types, which must be one that stages support."""
    return checked_dtype(name_of(element_type))
