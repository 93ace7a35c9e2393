"""Find a product whose weights are small integers, with a scale and a zero for each block."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import Store
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Apply, Const, Value
from nltsp.ir.values.queries import accesses, names
from nltsp.ir.values.rewriting import reindexed, replace_loads, substitute
from nltsp.schedule.epilogue import matching_point, with_epilogue
from tuner.algorithms.gemm import parts_of

# The variables of a `BlockProduct`'s formulas.
ROW, COLUMN, BLOCK, WITHIN = ":row", ":column", ":block", ":within"
_LEAST_BLOCK = 16


def weights_in_blocks(stage: Stage) -> tuple[Value, Value, Value, Value] | None:
    """The `x`, `steps`, `zero` and `scale` of a sum of `x * ((steps - zero) * scale)`, or None."""
    match stage.value:
        case Apply(
            "mul", (x, Apply("mul", (Apply("sub", (Apply("cast", (steps,)), zero)), scale)))
        ):
            is_sum = stage.reduce and stage.combine == "add" and not stage.guards
            if is_sum and steps.dtype is DType.UINT8 and stage.value.dtype is DType.FLOAT32:
                return x, steps, zero, scale
    return None


@dataclass(frozen=True)
class BlockProduct:
    """The sum over `BLOCK` and `WITHIN` of `row * row_scale * (steps - zero) * scale`.

    `steps` have so many `bits`. A `row` that has a `row_scale` is a signed byte, and any other is a
    float. The scales and the zero do not depend on `WITHIN`.
    """

    rows: int
    columns: int
    blocks: int
    block: int
    bits: int
    row: Value
    row_scale: Value | None
    steps: Value
    zero: Value
    scale: Value
    _sums: str
    _store: Store

    def store(self, total: Value) -> Store:
        """The statement that stores the result at `ROW` and `COLUMN`, given its sum."""
        value = replace_loads(self._store.value, self._sums, lambda _: total)
        return replace(self._store, value=value)

    @staticmethod
    def of(algorithm: Algorithm) -> BlockProduct | None:
        """The product, if the algorithm is one, with any padding before it and a stage after it."""
        stage = next((each for each in algorithm.stages if each.reduce), None)
        if stage is None or not stage.is_dense or any(s.more_writes for s in algorithm.stages):
            return None
        at = algorithm.stages.index(stage)
        for producer in reversed(algorithm.stages[:at]):
            stage = replace(stage, value=producer.inlined_into(stage.value))
        store, after = Store(stage.write, stage.write), algorithm.stages[at + 1 :]
        if after[1:] or any(matching_point(stage.writes, each) is None for each in after):
            return None
        store = with_epilogue(store, after[0]) if after else store
        if not (parts := weights_in_blocks(stage)) or algorithm.outputs != (store.write.buffer,):
            return None
        row, steps, zero, scale = parts
        read = {load.buffer.name for each in parts[1:] for load in accesses(each)}
        columns = [axis for axis in stage.axes if axis.name in names(steps)]
        rows = [axis for axis in stage.axes if axis not in columns]
        blocks = [axis for axis in stage.reduce if axis.name in names(zero) | names(scale)]
        within = [axis for axis in stage.reduce if axis not in blocks]
        groups = {ROW: rows, COLUMN: columns, BLOCK: blocks, WITHIN: within}
        counts = [prod(axis.extent for axis in some) for some in groups.values()]
        if varies(*counts[1:]) or counts[3].bit_count() > 1 or counts[3] < _LEAST_BLOCK:
            return None
        values = {k: v for name, some in groups.items() for k, v in parts_of(name, some).items()}

        def merged(value: Value) -> Value:
            return reindexed(substitute(value, values), Index.recombined)

        row, steps, zero, scale = map(merged, parts)
        if (
            not read <= algorithm.constants
            or COLUMN in names(row)
            or ROW in names(zero) | names(scale)
        ):
            return None
        flat = Store(store.substitute(values).write, merged(store.value))
        sizes = counts[0], counts[1], counts[2], counts[3], _bits(steps)
        return BlockProduct(*sizes, *bytes_and_scale(row), steps, zero, scale, stage.name, flat)


def _bits(steps: Value) -> int:
    match steps:
        case Apply("bitwiseand", (_, Const(3 | 15 as mask))):
            return int(mask).bit_length()
    return 8


def bytes_and_scale(row: Value) -> tuple[Value, Value | None]:
    """A row as its byte and its scale, or as itself and None if it is not made of those."""
    match row:
        case Apply("mul", (Apply("cast", (byte,)), scale)) if byte.dtype is DType.INT8:
            return (row, None) if WITHIN in names(scale) else (byte, scale)
    return row, None
