"""Do ahead of time all that a group of stages computes from constants alone.

After a sum of products, a batch norm's arithmetic becomes one factor and one term, and the factor
goes into the weights. Elsewhere the order of operations stays, because exact data could round or
cancel in another order. Weights of up to 16 bits stay as they are.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import nominal, varies
from nltsp.ir.values.nodes import Apply, Const, Gather, Load, Select, Several, Value, apply, uncast
from nltsp.ir.values.queries import accesses, loads, names, walk
from nltsp.ir.values.rewriting import rewrite
from nltsp.runtime.arrays import Array
from nltsp.schedule.patterns import factors, is_quantized
from tuner.algorithms.narrow.blocks import weights_in_blocks
from tuner.graph.evaluate import evaluate
from tuner.graph.passes.fusion import is_attention
from tuner.graph.quantized.requantizing import Requantizer

# A table this small may be larger than the constants that it is computed from.
_SMALL_ELEMENTS = 1 << 14
# A larger term may cancel against the scaled sum, which would expose the sum's rounding.
_MAX_SHIFT = 256


def folded(
    group: tuple[Stage, ...], constants: Mapping[str, Array]
) -> tuple[list[Stage], dict[str, Array]]:
    """The folded stages and their constants, each laid out in the order of its reader's axes."""
    folder = _Folder(constants, group)
    stages = [*map(folder.with_loaded_factor, group)]
    if is_quantized(group):
        shortened = Requantizer(constants, _sums_of_bytes(group)).shortened
        stages = [replace(stage, value=shortened(stage.value)) for stage in stages]
    if len(stages) > 1 and factors(stages[-2]):
        stages[-1] = replace(stages[-1], value=folder.collected(stages[-1].value))
        stages[-2:] = folder.scaled(*stages[-2:])
    return [replace(s, value=folder.hoisted(s.value, s)) for s in stages], folder.arrays


def _sums_of_bytes(group: tuple[Stage, ...]) -> set[str]:
    sums = (stage for stage in group if factors(stage) and stage.value.dtype is DType.INT32)
    return {s.name for s in sums if all(uncast(each).dtype.is_byte for each in factors(s))}


class _Folder:
    """Folds the constants of one group, whose last stage reads any sums of products."""

    def __init__(self, constants: Mapping[str, Array], group: tuple[Stage, ...]) -> None:
        self._constants, self._last = constants, group[-1]
        self._sums = {stage.name for stage in group if factors(stage)}
        self._narrow = {x for stage in group for x in factors(stage) if uncast(x).dtype.bits <= 16}
        self._is_quantized, self._is_attention = is_quantized(group), is_attention(group)
        self._is_exact = bool(_sums_of_bytes(group))
        self._found: dict[Stage, Value] = {}
        self.arrays: dict[str, Array] = {}

    def _is_constant(self, value: Value, stage: Stage | None = None) -> bool:
        """Whether the value, in that stage or else in the last, needs neither data nor sizes."""
        stage = stage or self._last
        fixed = {axis.name for axis in stage.axes + stage.reduce if not varies(axis.extent)}
        is_known = all(load.buffer.name in self._constants for load in accesses(value))
        return is_known and names(value) <= fixed

    def _is_below(self, value: Value, limit: float = np.inf) -> bool:
        axes = tuple(axis for axis in self._last.axes if axis.name in names(value))
        return bool((abs(evaluate(Stage.of("table", axes, value), self._constants)) < limit).all())

    def _is_tame(self, scale: Value, shift: Value | None) -> bool:
        most = np.inf if self._is_exact else _MAX_SHIFT
        return self._is_below(scale) and (shift is None or self._is_below(shift, most))

    def collected(self, value: Value) -> Value:
        """The value, with each chain of constant arithmetic that scales a sum as `x * a + b`."""

        def collected(node: Value) -> Value | None:
            x, scale, shift = self._line(node)
            is_sum = isinstance(x, Load) and x.buffer.name in self._sums
            # The floats that are made of a sum of bytes' products are rounded already.
            is_sum |= self._is_exact and any(k.buffer.name in self._sums for k in loads(x))
            if scale is None or not (is_sum and loads(scale) and self._is_tame(scale, shift)):
                return None
            scaled = apply("mul", self.collected(x), scale)
            return scaled if shift is None else apply("add", scaled, shift)

        def ends(node: Value) -> bool:
            return isinstance(node, Select) or node in runs

        runs = {node: found for node in walk(value) if (found := collected(node))}
        return rewrite(value, lambda node: runs.get(node, node), stop=ends)

    def _line(self, value: Value) -> tuple[Value, Value | None, Value | None]:
        """The value as `x * a + b` with constant `a` and `b`. A missing factor or term is None."""
        if not isinstance(value, Apply) or value.dtype not in (DType.FLOAT32, DType.FLOAT64):
            return value, None, None
        op, known = value.op, [*map(self._is_constant, value.args)]
        turned = known == [True, False] and op in ("add", "mul")
        if not turned and (known != [False, True] or op not in ("add", "sub", "mul", "div")):
            return value, None, None
        inner, constant = value.args[::-1] if turned else value.args
        x, scale, shift = self._line(inner)
        if op in ("add", "sub"):
            return x, scale, apply(op, shift or Const(0, value.dtype), constant)
        scale = apply(op, scale or Const(1, value.dtype), constant)
        return x, scale, shift and apply(op, shift, constant)

    def scaled(self, product: Stage, epilogue: Stage) -> tuple[Stage, Stage]:
        """Move the epilogue's factor into the weights, if every use of the sum has that factor."""
        data, weights = sorted(factors(product), key=lambda each: self._is_constant(each, product))
        own = [load for load in loads(epilogue.value) if load.buffer.name == product.name]
        uses = [node for node in walk(epilogue.value) if any(x in own for x in node.operands)]
        if (
            self._narrow
            or len(uses) != 1
            or product.axes != epilogue.axes
            or not isinstance(uses[0], Apply)
        ):
            return product, epilogue
        if uses[0].op != "mul" or [uses[0].args[0]] != own:
            return product, epilogue
        scale = uses[0].args[1]
        is_constant = self._is_constant(apply("mul", weights, scale), product)
        if not is_constant or names(scale) - names(weights):
            return product, epilogue
        if not self._is_below(scale):
            return product, epilogue
        plain = rewrite(epilogue.value, lambda node: own[0] if node == uses[0] else node)
        value = apply("mul", data, apply("mul", weights, scale))
        return replace(product, value=value), replace(epilogue, value=plain)

    def with_loaded_factor(self, stage: Stage) -> Stage:
        """The stage with its factor in an array, if it only scales one number.

        A dynamically quantized network has such a stage for each product. They are then one task.
        """
        match stage.value:
            case Apply("mul", (Load() as x, Const(number) as factor)) if not names(x):
                self.arrays[name := f".factor{len(self.arrays)}"] = np.array(number, x.dtype.numpy)
                return replace(stage, value=apply("mul", x, Stage.of(name, (), factor).write))
        return stage

    def hoisted(self, value: Value, stage: Stage) -> Value:
        """The value, with each largest constant part as a number or a load of a new array."""

        def table(node: Value) -> Stage | None:
            if isinstance(node, Const | Several) or not self._is_constant(node, stage):
                return None
            if weights_in_blocks(stage) or (node in self._narrow and node.operands):
                return None
            if self._is_attention and not accesses(node):  # A mask by position bounds its loops.
                return None
            axes = tuple(axis for axis in stage.reduce + stage.axes if axis.name in names(node))
            sizes = [nominal(load.buffer.size) for load in accesses(node)]
            fits = prod(axis.extent for axis in axes) <= max([_SMALL_ELEMENTS, *sizes])
            return Stage.of("table", axes, node) if fits else None

        tables = {node: found for node in walk(value) if (found := table(node))}

        def change(node: Value) -> Value:
            if node in tables:
                return self._table(tables[node])
            read = node.place if isinstance(node, Gather) else node
            if isinstance(read, Load) and read.buffer.name in self._constants:
                self.arrays[read.buffer.name] = self._constants[read.buffer.name]
            return node

        return rewrite(value, change, stop=tables.__contains__)

    def _values_of(self, table: Stage) -> Array:
        """What the table holds. A constant that has the table's layout already is not copied."""
        if isinstance(load := table.value, Load) and load.address == table.write.address:
            whole, shape = self._constants[load.buffer.name], [axis.extent for axis in table.axes]
            if whole.size == prod(shape) and whole.dtype.name == load.dtype:
                return whole.reshape(shape)
        return evaluate(table, self._constants)

    def _table(self, table: Stage) -> Value:
        if table not in self._found:
            array, name = self._values_of(table), f".table{len(self._found)}"
            # Quantized layers that differ only in their scales are then one task.
            if table.axes or (self._is_quantized and table.reads):
                self.arrays[name] = array
                self._found[table] = Stage.of(name, table.axes, table.value).write
            else:
                self._found[table] = Const(array.item(), table.value.dtype)
        return self._found[table]
