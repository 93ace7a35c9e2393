"""A kernel in which a team of threads shares each row of a reduction that runs along memory.

The stages after it that keep to their own rows, as in a norm or a softmax, join the kernel. A row's
single numbers stay in registers, and its long intermediates are computed again where they are read.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from operator import mul

from nltsp.ir.algorithm import Stage, identity
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For, LoopKind, Node, Store, wrap
from nltsp.ir.sizes import is_sure, planned, size_of
from nltsp.ir.values.nodes import Load, Value, cast
from nltsp.ir.values.queries import gathers, loads
from nltsp.ir.values.rewriting import rewrite
from nltsp.schedule.draft import Draft
from nltsp.schedule.epilogue import FusedStage
from nltsp.schedule.patterns import stride
from nltsp.schedule.sketch import Limit
from tuner.backends.gpu.work import (
    GpuStage,
    Loops,
    Sizes,
    coordinates,
    count_of,
    fused,
    powers,
    within,
)

_MIN_LENGTH = 16
_MIN_THREADS, _MAX_THREADS = 64, 1024


def group(stages: Sequence[FusedStage]) -> list[FusedStage]:
    """The longest run of stages, from the first on, that can be one kernel over rows."""
    first, found = stages[0].stage, list[FusedStage]()
    along = [axis for axis in first.reduce if axis.extent != 1]
    if planned(prod(axis.extent for axis in along)) < _MIN_LENGTH:
        return []
    if not any(stride(load, along[-1]) == 1 for load in loads(first.value)):
        return []
    for each in stages:
        if not _joins(each, size_of(first.buffer.size), found):
            break
        found.append(each)
    return found


def _split(work: GpuStage, rows: int) -> tuple[Sizes, Sizes] | None:
    """The axes that choose a row and the other axes, or None if no axes make so many rows."""
    axes = list(work.axes.items())
    counts = list(accumulate((size_of(extent) for _, extent in axes), mul, initial=1))
    cut = max((at for at, count in enumerate(counts) if count == rows), default=None)
    return None if cut is None else (dict(axes[:cut]), dict(axes[cut:]))


def _joins(each: FusedStage, rows: int, before: list[FusedStage]) -> bool:
    work = GpuStage.of(each)
    parts = _split(work, rows)
    can_share = work.value.dtype.is_float or work.value.dtype == DType.INT32
    if not (parts and each.stage.is_dense and can_share):
        return False
    if (work.reduce and parts[1]) or not all(s.operation for s in (each.stage, *each.epilogue)):
        return False
    units = {name: 0 for name, size in {**work.axes, **work.reduce}.items() if size == Index.of(1)}
    row = fused(*map(For, parts[0], parts[0].values())).substitute(units)

    def is_in_row(load: Load) -> bool:
        length = size_of(load.buffer.size) // rows
        rest = load.address.substitute(units) - row * length
        ends = rest.bounds({**work.axes, **work.reduce})
        is_inside = all(is_sure(end) and is_sure(-end + length - 1) for end in ends)
        return rest.names.isdisjoint(parts[0]) and is_inside

    own = {other.result.buffer for other in before}
    value = work.finish(work.value).value
    if any(gather.place.buffer in own for gather in gathers(value)):
        return False
    return all(is_in_row(x) for x in loads(value) if x.buffer in own)


def kernel(draft: Draft, members: list[FusedStage], wanted: Container[str]) -> tuple[Node, ...]:
    """The kernel for a `group` of stages. Only the `wanted` results reach memory."""
    rules = _RowRules(draft, GpuStage.of(members[0]))
    nodes = [node for each in members for node in rules.stage(each, each.result.name in wanted)]
    return wrap([rules.block], *nodes)


class _RowRules:
    def __init__(self, draft: Draft, first: GpuStage) -> None:
        name, make = first.name, Loops(first.name)
        self.rows, length = count_of(first.axes), count_of(first.reduce)
        widths = [size for size in first.vector_sizes if length % size == 0]
        self.width = draft.hole(name, "vector", widths, 4)
        team = draft.hole(name, "team", powers(4, min(planned(length), _MAX_THREADS)), 64)
        teams = draft.hole(
            name, "rows", powers(1, _MIN_THREADS // 4), _MIN_THREADS // min(planned(length), 64) * 2
        )
        draft.limits += [
            Limit("threads", team * teams, _MAX_THREADS, False),
            Limit("threads short of whole warps", team * teams % _MIN_THREADS, 0, False),
        ]
        self.block = make.blocks("row.0", Index.of(self.rows).ceil_div(teams))
        self.threads = [make.threads("row.1", teams), make.threads("k.1", team)]
        self._held: dict[str, Load] = {}
        self._again: list[Stage] = []

    def stage(self, each: FusedStage, is_stored: bool) -> list[Node]:
        work, make, threads = GpuStage.of(each), Loops(each.stage.name), self.threads
        lead, rest = _split(work, self.rows) or ({}, {})
        row, along = fused(self.block, threads[0]), work.reduce or rest
        lane = make.of("k.2", self.width, LoopKind.VECTOR)
        turns = product(along.values()).ceil_div(threads[1].extent * self.width)
        loops = [*threads, make.of("k.0", turns, LoopKind.SERIAL), lane]
        column = fused(loops[2], threads[1], lane)
        at = coordinates(row, lead) | coordinates(column, along)

        def placed(store: Store, *guards: Index) -> Store:
            store = replace(store, value=self._resolved(store.value)).substitute(at)
            return replace(store, guards=(within(row, lead), *guards, *store.guards))

        if rest:
            store = work.finish(work.value)
            self._again.insert(0, replace(each.stage, write=store.write, value=store.value))
            return [*wrap(loops, placed(store, within(column, along)))] if is_stored else []
        nodes, own = list[Node](), work.value
        if work.reduce and work.combine:
            sums = own.dtype.accumulator
            acc, total = (make.registers(name, sums, threads) for name in ("acc", "total"))
            update = Store(acc, cast(own, sums), work.guards, work.combine)
            other = make.of("k.3", threads[1].extent, LoopKind.TENSOR)
            nodes += [*wrap(threads, Store(acc, identity(work.combine, sums)))]
            nodes += wrap(loops, placed(update, within(column, along)))
            nodes += wrap(threads, Store(total, identity(work.combine, sums)))
            theirs = acc.buffer.at(fused(threads[0], other), 0)
            nodes += wrap([*threads, other], Store(total, theirs, combine=work.combine))
            own = cast(total, own.dtype)
        store = work.finish(own)
        held = make.registers("held", store.write.dtype, threads)
        nodes += wrap(threads, placed(Store(held, store.value)))
        self._held[each.result.name] = held
        by_the_first = placed(Store(store.write, held), -fused(threads[1]))
        return [*nodes, *wrap(threads, by_the_first)] if is_stored else nodes

    def _resolved(self, value: Value) -> Value:
        """The value, with registers or formulas in place of what this kernel computes."""
        for stage in self._again:
            value = stage.inlined_into(value)
        return rewrite(
            value, lambda n: self._held.get(n.buffer.name, n) if isinstance(n, Load) else n
        )
