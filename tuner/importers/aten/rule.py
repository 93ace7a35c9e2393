"""What a rule for an ATen operator is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nltsp.ir.dtype import DType
from tuner.graph.builder import GraphBuilder
from tuner.graph.ops.shapes import reshape
from tuner.graph.ops.term import Operand, Term, full

# It takes a `TracedOperator`, and then the operator's arguments, with the defaults filled in and a
# `Term` for each tensor. It gives a term or several, which the reader casts and reshapes to what
# was traced. None among several is a result that it cannot give.
Rule = Callable[..., Any]


@dataclass(frozen=True)
class TracedOperator:
    """An operator, and its first result as PyTorch has it."""

    builder: GraphBuilder
    operator: Any
    dtype: DType
    shape: tuple[int, ...]

    def operand(self, x: Operand) -> Term:
        """In the type that the result is computed in. A scalar is not rounded on the way."""
        wide = self.dtype.accumulator
        if not isinstance(x, Term):
            return full(self.builder, (), x, wide)
        return x.cast(self.dtype).wide if x.rank else x.cast(wide)


def with_an_axis(x: Term) -> Term:
    """PyTorch lets a scalar have the dimension 0, or -1."""
    return x if x.rank else reshape(x, [1])
