"""Tell the inputs of any `PrimFunc` from its outputs, and find what makes it unsafe."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import tvm
from tvm import tirx
from tvm.sym import Analyzer

from nltsp.codegen.cpu.tir_program import without_blocks
from nltsp.codegen.tir_nodes import (
    Tir,
    descendants,
    find,
    is_integer,
    is_load,
    is_number,
    operands,
    operation,
)
from nltsp.codegen.tir_sizes import arrays_taken, shape_in, size_in, sizes_taken
from nltsp.cost.tir_reader import evaluate
from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.ir.program import Signature
from nltsp.ir.sizes import is_sure, varies
from nltsp.ir.values.nodes import Buffer
from tuner.workloads.tir.statements import fresh_name

# Calls that would need TVM's runtime.
_CALLS_OUT = ("call_extern", "call_packed", "tvm_call_packed", "call_cpacked", "tvm_call_cpacked")
_CHUNK, _MAX_POINTS = 1 << 20, 1 << 28


@dataclass(frozen=True)
class _TirAccess:
    """A load or a store, with the loops and the conditions around it."""

    buffer: Tir
    indices: list[Tir]
    writes: bool
    loops: tuple[Tir, ...]
    conditions: tuple[Tir | None, ...]


class Survey:
    """Every access of a function, in the order in which they first run."""

    def __init__(self, func: Tir) -> None:
        for call in find(func.body, tvm.ir.Call):
            if operation(call) in _CALLS_OUT:
                raise InputError(
                    f"this PrimFunc calls {call.args[0]}, which lies outside it and cannot be "
                    "tuned. Pass a function that computes with its own loops."
                )
        self._func = without_blocks(func)
        self._bound: dict[Tir, Tir] = {}
        self._accesses = list(self._visit(self._func.body, (), ()))

    def signature(self) -> Signature:
        """The function's signature.

        A parameter is an input unless it is surely overwritten first.
        """
        params, taken = arrays_taken(self._func), set[str]()
        reads, writes, cleared = [], [], []
        for at, param in enumerate(params):
            own = [access for access in self._accesses if access.buffer.same_as(param)]
            stores = [access for access in own if access.writes]
            if stores:
                writes.append(at)
            if not (own and own[0].writes and (_fills(own[0]) or self._cover(stores))):
                reads.append(at)
            elif len(stores) < len(own) and not _fills(own[0]):
                cleared.append(at)
        inputs, outputs = (
            tuple(
                Buffer.of(fresh_name(p.name, taken), DType(str(p.dtype)), *shape_in(p))
                for p in map(params.__getitem__, positions)
            )
            for positions in (reads, writes)
        )
        return Signature(inputs, outputs, tuple(reads), tuple(writes), tuple(cleared))

    def unbounded(self) -> str | None:
        """The name of a buffer that is indexed by data with no proven bounds, or None."""
        for access in self._accesses:
            for index, extent in zip(access.indices, access.buffer.shape, strict=True):
                if self._reads_data(index) and not is_within(index, extent, self._analyzer(access)):
                    return str(access.buffer.name)
        return None

    def divides_by_data(self) -> bool:
        found = find(self._func.body, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
        return any(is_integer(node) and self._reads_data(node.b) for node in found)

    def _cover(self, stores: list[_TirAccess]) -> bool:
        """Whether the stores that do not depend on data reach every element between them."""
        if varies(*(shape := shape_in(stores[0].buffer))):
            return False
        written = np.zeros(shape, bool)
        for store in stores:
            extents = [f.extent for f in store.loops]
            if not all(map(is_number, [*extents, *(f.min for f in store.loops)])):
                continue
            if any(c is None for c in store.conditions) or any(f.step for f in store.loops):
                continue
            total = prod(map(int, extents))
            for start in range(0, total if total <= _MAX_POINTS else 0, _CHUNK):
                steps = np.arange(start, min(start + _CHUNK, total))
                at = np.unravel_index(steps, [1, *map(int, extents)])[1:]
                values = {f.loop_var: int(f.min) + v for f, v in zip(store.loops, at, strict=True)}
                with contextlib.suppress(KeyError):
                    holds, *index = np.broadcast_arrays(
                        functools.reduce(
                            np.logical_and,
                            (evaluate(c, values, self._bound) for c in store.conditions),
                            steps >= 0,
                        ),
                        *(evaluate(each, values, self._bound) for each in store.indices),
                    )
                    written.flat[np.ravel_multi_index([i[holds] for i in index], shape, "clip")] = (
                        True
                    )
        return bool(written.all())

    def _reads_data(self, node: Tir) -> bool:
        return any(
            is_load(part) or (part in self._bound and self._reads_data(self._bound[part]))
            for part in descendants(node)
        )

    def _analyzer(self, access: _TirAccess) -> Analyzer:
        analyzer = analyzer_for(self._func)
        for loop in access.loops:
            analyzer.bind(loop.loop_var, tvm.ir.Range.from_min_extent(loop.min, loop.extent))
        for var, value in self._bound.items():
            analyzer.bind(var, value)
        return analyzer

    def _visit(
        self, node: Tir, loops: tuple[Tir, ...], conditions: tuple[Tir | None, ...]
    ) -> Iterator[_TirAccess]:
        def loads(*expressions: Tir) -> Iterator[_TirAccess]:
            found = find(list(expressions), tvm.ir.TensorLoad)
            return (_TirAccess(x.source, list(x.indices), False, loops, conditions) for x in found)

        if isinstance(node, tirx.SeqStmt):
            for child in node.seq:
                yield from self._visit(child, loops, conditions)
        elif isinstance(node, tirx.For):
            yield from loads(node.min, node.extent)
            yield from self._visit(node.body, (*loops, node), conditions)
        elif isinstance(node, tirx.IfThenElse):
            yield from loads(node.condition)
            yield from self._visit(node.then_case, loops, (*conditions, node.condition))
            if node.else_case is not None:
                yield from self._visit(node.else_case, loops, (*conditions, None))
        elif isinstance(node, tirx.BufferStore):
            yield from loads(node.value, *node.indices)
            yield _TirAccess(node.buffer, list(node.indices), True, loops, conditions)
        elif isinstance(node, tirx.Bind):
            yield from loads(node.value)
            self._bound[node.var] = node.value
        elif isinstance(node, tirx.AttrStmt) and not node.attr_key.endswith("thread_extent"):
            yield from self._visit(node.body, loops, conditions)
        elif not (
            isinstance(node, tirx.AllocBuffer)
            or (isinstance(node, tirx.Evaluate) and is_number(node.value))
        ):
            raise InputError(
                f"this PrimFunc has a statement of the kind {type(node).__name__}, which cannot "
                "be tuned. Pass an unscheduled function made of loops, conditions and stores."
            )


def analyzer_for(func: Tir) -> Analyzer:
    """An analyzer which knows that each of the function's dimensions is at least 1."""
    analyzer = Analyzer()
    for size in sizes_taken(func).values():
        analyzer.bind(size, tvm.ir.Range(*(tirx.IntImm("int64", end) for end in (1, 1 << 31))))
    return analyzer


def is_within(index: Tir, extent: Tir, analyzer: Analyzer) -> bool:
    """Whether an index can be shown to be from 0 to below the extent."""
    bounds = analyzer.const_int_bound(index)
    is_below = bounds.max_value < analyzer.const_int_bound(extent).min_value
    if not (is_below or is_number(extent)):
        is_below = analyzer.can_prove(index.astype("int64") < extent.astype("int64"))
    return bool(bounds.min_value >= 0 and is_below)


def _fills(store: _TirAccess) -> bool:
    """Whether the store is sure to write every element of its buffer."""
    free = {f.loop_var: f for f in store.loops if is_number(f.min) and not f.step}
    counts = (size_in(f.extent) or 0 for f in store.loops)
    if len(free) < len(store.loops) or not all(is_sure(count - 1) for count in counts):
        return False
    for index, extent in zip(store.indices, shape_in(store.buffer), strict=True):
        loop = free.pop(index, None)
        whole = loop is not None and (int(loop.min), size_in(loop.extent)) == (0, extent)
        if not whole and extent != 1:
            return False

    def holds_once(node: Tir | None) -> bool:
        """Whether the condition holds at least once, like a reduction's first-step test."""
        if isinstance(node, tirx.And):
            return all(map(holds_once, operands(node)))
        return (
            isinstance(node, tirx.EQ)
            and node.a in free
            and is_number(node.b)
            and int(node.b) == int(free[node.a].min)
        )

    return all(map(holds_once, store.conditions))
