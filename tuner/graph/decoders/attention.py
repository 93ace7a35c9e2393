"""Gather each attention of a graph into stages that become one kernel.

They read their operands through any views, so that no key is repeated for a group of heads. They
compute a mask for themselves if it is cheap, so that none is stored for every pair of tokens.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.operators import OPERATIONS
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import Apply, Const, Load, Select, Value
from nltsp.ir.values.queries import loads, names, walk
from nltsp.schedule.patterns import factors, is_padded
from tuner.algorithms.attention.definition import KEY, Attention
from tuner.algorithms.attention.finding import AttentionFinder
from tuner.graph.graph import Graph, written
from tuner.graph.views import (
    change_loads,
    divisions,
    is_affine,
    over,
    renamed,
    reshaped,
    shape_of,
    tidy,
)

_MAX_MASK_NODES = 48


def with_attention(graph: Graph) -> tuple[Graph, list[list[str]]]:
    """The graph with each attention in its plain stages, and the names of those for each."""
    finder, readers, groups = _GraphFinder(graph), graph.readers(), dict[str, list[Stage]]()

    def whole(last: Stage) -> Attention | None:
        """The attention, unless something else needs what lies inside it."""
        if (found := finder.split_to_fit(last)) is None:
            return None
        return found if _all_lead_to(graph, readers, finder.dots, last.name) else None

    for stage in finder.stages.values():
        if not factors(stage) or stage.reads & graph.constants.keys():
            continue
        # The stage after the second product is mostly a transposition, which then costs nothing.
        after = [graph.nodes[at] for at in readers[stage.name]]
        for last in [*(n for n in after if isinstance(n, Stage) and not n.reduce), stage]:
            fits = nominal(last.buffer.size) <= nominal(stage.buffer.size)
            if fits and last.name not in groups and (found := whole(last)):
                groups[last.name] = [*map(renamed, found.stages())]
                break
    return graph.replacing(groups), [[stage.name for stage in group] for group in groups.values()]


def _all_lead_to(graph: Graph, readers: Mapping[str, set[int]], first: str, last: str) -> bool:
    """Whether all that is made from the first buffer is needed only for the last."""
    seen, waiting = {last}, [first]
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            if name in graph.results:
                return False
            waiting += [b.name for at in readers[name] for b in written(graph.nodes[at])]
    return True


class _GraphFinder(AttentionFinder):
    """A finder for stages that see each other's buffers in any shape."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(node for node in graph.nodes if isinstance(node, Stage))
        self._graph, self._divided = graph, list[tuple[Index, int]]()

    def split_to_fit(self, last: Stage) -> Attention | None:
        """As `ending_in`, with the axes split that an index divides, as into groups of heads."""
        self._divided.clear()
        found = self.ending_in(last)
        for index, size in self._divided:
            for at, axis in enumerate(last.axes):
                if index == axis.var and size not in (1, axis.extent) and axis.extent % size == 0:
                    a, b = Axis(f"{axis.name}a", axis.extent // size), Axis(f"{axis.name}b", size)
                    axes = (*last.axes[:at], a, b, *last.axes[at + 1 :])
                    return self.split_to_fit(over(last, axes, {axis.name: a.var * size + b.var}))
        return found

    def formula(self, stage: Stage, load: Load, more: Mapping[str, Index]) -> Value:
        value = super().formula(stage, reshaped(load, stage.buffer, self.extents), more)
        value = change_loads(value, lambda each: tidy(each, self.extents))
        self._divided += [pair for x in loads(value) for i in x.index for pair in divisions(i)]
        return value

    def operand(self, value: Value, rows: frozenset[str] | None = None) -> Value:
        def taken_in(load: Load) -> Value:
            name, is_mask = load.buffer.name, KEY in names(load) and names(load) & (rows or set())
            if rows and (array := self._graph.constants.get(name)) is not None:
                if (array == array.flat[0]).all():
                    return Const(array.flat[0].item(), load.dtype)
                return self._as_band(load) if is_mask else load
            stage = self.stages.get(name)
            if stage is None or stage.reduce or stage.tables or name in self._graph.stored:
                return load
            if not (is_mask or _is_free(stage.value)):
                return load
            own = self.operand(self.formula(stage, load, {}), rows)
            return own if is_affine(own) and _is_cheap(own) else load

        return change_loads(value, taken_in)

    def as_one_sum(self, stage: Stage) -> Stage:
        """Undo the partial sums in which a long row is added up."""
        parts = self.stages.get(stage.value.buffer.name) if isinstance(stage.value, Load) else None
        if not (
            parts and parts.combine == stage.combine == "add" and isinstance(parts.value, Load)
        ):
            return stage
        if len(parts.reduce) != 1 or len(stage.reduce) != 1:
            return stage
        (outer,), inner = stage.reduce, Axis("inner", parts.reduce[0].extent)
        self.extents |= {axis.name: axis.extent for axis in (*stage.axes, outer, inner)}
        term = self.formula(parts, loads(stage.value)[0], {parts.reduce[0].name: inner.var})
        (load,), at = loads(term), outer.var * inner.extent + inner.var
        padding = self.stages.get(load.buffer.name)
        if (
            padding
            and is_padded(padding.value)
            and padding.value.operands[1] == Const(0, load.dtype)
        ):
            (load,) = loads(self.formula(padding, load, {}))
        own = [n for i, n in zip(load.index, shape_of(load.buffer), strict=True) if i == at]
        others = [index for index in load.index if index != at]
        if len(own) != 1 or any(index.names & at.names for index in others):
            return stage
        if (-(-own[0] // inner.extent) - outer.extent) != 0:
            return stage
        whole = Axis(outer.name, own[0])
        value = load.buffer.at(*(whole.var if index == at else index for index in load.index))
        return replace(stage, value=value, reduce=(whole,))

    def _as_band(self, load: Load) -> Value:
        """A constant mask as a test of the positions, if it has one value within some diagonals."""
        long = [(i, n) for i, n in zip(load.index, shape_of(load.buffer), strict=True) if n != 1]
        if len(long) < 2 or KEY not in long[-1][0].names:
            return load
        (row, rows), (column, columns) = long[-2:]
        array, *others = self._graph.constants[load.buffer.name].reshape(-1, rows, columns)
        inside = array != (outer := array[0, -1])
        if not inside.any(1).all() or not all(np.array_equal(array, each) for each in others):
            return load
        low = int((inside.argmax(1) - np.arange(rows)).min())
        high = int((columns - 1 - inside[:, ::-1].argmax(1) - np.arange(rows)).max())
        band = np.tri(rows, columns, high, bool) & ~np.tri(rows, columns, low - 1, bool)
        inner = array[0, inside[0].argmax()]
        if not (np.array_equal(inside, band) and np.array_equal(array == inner, band)):
            return load
        guards = (row + high - column, *[column - row - low] * (low > 1 - rows))
        return Select(guards, *(Const(each.item(), load.dtype) for each in (inner, outer)))


def _is_free(value: Value) -> bool:
    """Whether the value only moves or scales an element, or is a position."""
    match value:
        case Load() | Apply("mul", (Load(), Const()) | (Const(), Load())):
            return True
    return not loads(value)


def _is_cheap(value: Value) -> bool:
    costs = {OPERATIONS[node.op].cost for node in walk(value) if isinstance(node, Apply)}
    return len(walk(value)) <= _MAX_MASK_NODES and not costs & {"functions", "divides"}
