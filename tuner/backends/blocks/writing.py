"""The pieces of a nest of blocks: lanes, variables, and the operands and sums of products."""

from collections.abc import Sequence
from dataclasses import replace

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Node, Store, wrap
from nltsp.ir.values.nodes import Apply, Buffer, Const, Load, Select, Value, apply, cast

# The stage that the loops and holes are named after.
STAGE = "y"


def lanes(name: str, extent: Index | int) -> For:
    """One dimension of a block."""
    return For(f"{STAGE}:{name}.1", Index.of(extent), LoopKind.VECTOR)


def var(loop: For) -> Index:
    return Index.of(loop.var)


class BlockWriter:
    """Makes the private buffers of one kernel, under names that its arguments do not have."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._taken = {buffer.name for buffer in algorithm.inputs + algorithm.outputs}

    def unused(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def local(
        self, name: str, *block: For, dtype: DType = DType.FLOAT32, scope: str = "local"
    ) -> Load:
        """A new variable, at the present lanes of the block."""
        shape = tuple(each.extent for each in block)
        return Buffer(self.unused(name), dtype, shape, scope).at(*map(var, block))

    @staticmethod
    def cleared(total: Load, *block: For) -> tuple[Node, ...]:
        return wrap([*block], Store(total, Const(0, total.dtype)))

    def staged(
        self, name: str, value: Value, block: Sequence[For], guards: tuple[Index, ...]
    ) -> tuple[Load, tuple[Node, ...]]:
        """An operand of a product, in the narrowest type that holds it, and zero past its edges."""
        if isinstance(value, Apply) and value.op == "cast" and value.args[0].dtype.is_half:
            value = value.args[0]
        operand = self.local(name, *block, dtype=value.dtype, scope="shared")
        if guards and not isinstance(value, Load):
            value = Select(guards, value, Const(0, value.dtype))
        return operand, wrap([*block], Store(operand, value, guards))

    @staticmethod
    def product(total: Load, left: Load, right: Load, block: Sequence[For]) -> tuple[Node, ...]:
        """Add the product of two staged operands. The block has the rows, depth and columns."""
        term = apply("mul", cast(left, total.dtype), cast(right, total.dtype))
        loops = [replace(each, kind=LoopKind.TENSOR) for each in block]
        return wrap(loops, Store(total, term, combine="add"))
