"""Read the loop tree of any scheduled TIR: ours, MetaSchedule's, or one written by hand."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import prod

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm_ffi import structural_hash

from nltsp.codegen.tir_nodes import (
    BINDING_ANNOTATION,
    TENSOR_ANNOTATION,
    Tir,
    is_load,
    is_number,
    operands,
    operation,
    reads_data,
)
from nltsp.errors import InputError
from nltsp.ir.index import Number
from nltsp.ir.nest import LoopKind
from nltsp.ir.operators import OPERATIONS, TypeRule
from nltsp.schedule.tree import Access, Arithmetic, Loop, Statement, Tree

_KINDS = (
    LoopKind.SERIAL,
    LoopKind.PARALLEL,
    LoopKind.VECTOR,
    LoopKind.UNROLL,
    LoopKind.THREAD,
)  # as tirx.ForKind
PACKS_WEIGHTS = "meta_schedule.layout_rewrite_preproc"  # Such a block is run once, and not timed.
UNROLL_ANNOTATION = "pragma_auto_unroll_max_step"
_OF_FLOATS = (TypeRule.FLOATS, TypeRule.FLOAT_TEST)
_INTEGER_OPS: dict[str, Callable[..., Number]] = {
    **{name: row.numpy for name, row in OPERATIONS.items() if row.rule not in _OF_FLOATS},
    # An index is never negative where it counts, and a divisor of zero must not stop the reader.
    **dict.fromkeys(["floordiv", "div"], lambda a, b: a // np.maximum(b, 1)),
    **dict.fromkeys(["floormod", "mod"], lambda a, b: a % np.maximum(b, 1)),
    **dict.fromkeys(["likely", "broadcast"], lambda a: a),
}


def read_tree(program: Tir) -> Tree:
    """The canonical tree of a `PrimFunc`, or of the `main` function of an `IRModule`."""
    func = program["main"] if isinstance(program, tvm.IRModule) else program
    reader = _TirReader()
    reader.visit(func.body, (), guarded=False)
    return reader.tree()


@dataclass(eq=False)
class _For:
    var: Tir
    loop: Loop
    cuts: set[int] = field(default_factory=set)

    def parts(self) -> list[tuple[int, int]]:
        return fused_parts(self.loop.extent, self.cuts)


def fused_parts(extent: int, cuts: Iterable[int]) -> list[tuple[int, int]]:
    """Extent and step of the loops that were fused into one, outermost first.

    `cuts` are the numbers by which indices divide the fused loop.
    """
    parts = []
    for cut in sorted(cuts, reverse=True):
        if 1 < cut < extent and extent % cut == 0:
            parts.append((extent // cut, cut))
            extent = cut
    return [*parts, (extent, 1)]


@dataclass(frozen=True)
class _Use:
    """A load or a store. `block` gives the extents of a region that an intrinsic handles."""

    buffer: Tir
    indices: list[Tir]
    block: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Store:
    path: tuple[_For, ...]
    write: _Use
    reads: list[_Use]
    ops: list[str]
    guarded: bool
    prefetches: bool
    # Bindings are kept by statement, since copies of a block share their variables.
    bindings: dict[Tir, Tir]


class _TirReader:
    def __init__(self) -> None:
        self.stores: list[_Store] = []
        self.bindings: dict[Tir, Tir] = {}
        self.prefetched = False
        self.also_written: list[Tir] = []  # by statements with several results

    def visit(self, node: Tir, path: tuple[_For, ...], guarded: bool) -> None:
        if isinstance(node, tirx.SeqStmt):
            for are_together, run in groupby(node.seq, _stores_a_variable):
                if len(children := list(run)) > 1 and are_together:
                    self._store(children, path, guarded)
                else:
                    for child in children:
                        self.visit(child, path, guarded)
        elif isinstance(node, tirx.For):
            self.visit(node.body, (*path, self._loop(node, path)), guarded)
        elif isinstance(node, tirx.Bind):
            self._bind(node.var, node.value, path)
        elif isinstance(node, s_tir.SBlockRealize):
            self._block(node, path, guarded or not is_number(node.predicate))
        elif isinstance(node, tirx.IfThenElse):
            self.visit(node.then_case, path, guarded=True)
            if node.else_case is not None and reads_data(node.condition):
                self.visit(node.else_case, path, guarded=True)
        elif isinstance(node, tirx.BufferStore):
            self._store([node], path, guarded)
        elif isinstance(node, tirx.AttrStmt):
            if node.attr_key in ("thread_extent", "virtual_thread"):
                loop = Loop(
                    node.node.var.name, int(node.value), LoopKind.THREAD, node.node.thread_tag
                )
                path = (*path, _For(node.node.var, loop))
            self.visit(node.body, path, guarded)
        elif isinstance(node, tirx.Evaluate):
            self.prefetched |= operation(node.value) == "prefetch"
        elif isinstance(node, tirx.While):
            raise _unfixed(f"`while {node.condition}`")

    def tree(self) -> Tree:
        writers = Counter([store.write.buffer for store in self.stores] + self.also_written)
        loops: list[Loop] = []
        slots: dict[_For, range] = {}
        statements = []
        for store in self.stores:
            if not store.reads and not store.ops and writers[store.write.buffer] > 1:
                continue
            for outer in store.path:
                if outer not in slots:
                    parts = [replace(outer.loop, extent=extent) for extent, _ in outer.parts()]
                    slots[outer] = range(len(loops), len(loops) + len(parts))
                    loops += parts
            path = [slot for outer in store.path for slot in slots[outer]]
            for extent in store.write.block:
                path.append(len(loops))
                loops.append(Loop("block", extent, LoopKind.TENSOR))
            reads: dict[Tir, list[_Use]] = {}
            for use in store.reads:
                reads.setdefault(use.buffer, []).append(use)
            accesses = tuple(_access(uses, store) for uses in ([store.write], *reads.values()))
            statements.append(
                Statement(
                    tuple(path), accesses, Arithmetic.of(store.ops), store.guarded, store.prefetches
                )
            )
        return Tree.of(loops, statements)

    def _loop(self, node: Tir, path: tuple[_For, ...]) -> _For:
        name = node.loop_var.name
        # A tail is longest at the start of the loops around it, and a triangle's side at their end.
        ends = {outer.var: np.array([0, outer.loop.extent - 1]) for outer in path}
        try:
            extent = max(int(np.max(evaluate(node.extent, ends, self.bindings))), 1)
        except KeyError:
            raise _unfixed(f"{name}, up to {node.extent},") from None
        kind = LoopKind.TENSOR if TENSOR_ANNOTATION in node.annotations else _KINDS[int(node.kind)]
        binding = node.thread_binding.thread_tag if kind is LoopKind.THREAD else ""
        if BINDING_ANNOTATION in node.annotations:
            kind, binding = LoopKind.THREAD, node.annotations[BINDING_ANNOTATION]
        inherited = path[-1].loop.unroll if path and path[-1].loop.extent == 1 else 0
        unroll = int(node.annotations.get(UNROLL_ANNOTATION, inherited))
        return _For(node.loop_var, Loop(name, extent, kind, str(binding), unroll))

    def _bind(self, var: Tir, value: Tir, path: tuple[_For, ...]) -> None:
        self.bindings = self.bindings | {var: value}
        _find_cuts(value, {outer.var: outer for outer in path})

    def _block(self, node: Tir, path: tuple[_For, ...], guarded: bool) -> None:
        block, before = node.block, len(self.stores)
        if PACKS_WEIGHTS in block.annotations:
            return
        for axis, value in zip(block.iter_vars, node.iter_values, strict=True):
            self._bind(axis.var, value, path)
        self.visit(block.body, path, guarded)
        if len(self.stores) == before and block.writes:
            # The body is an intrinsic, so only the block's regions tell what it does.
            write, *reads = (_region(region) for region in (block.writes[0], *block.reads))
            ops = ["add", "mul"] if len(reads) > 2 else []
            self.stores.append(_Store(path, write, reads, ops, guarded, False, self.bindings))

    def _store(self, nodes: list[Tir], path: tuple[_For, ...], guarded: bool) -> None:
        """Record one statement.

        Several `nodes` are stores of results that were computed together.
        """
        parts = [part for node in nodes for part in _first_branches(node.value, self.bindings)]
        if len(nodes) > 1:
            parts = [*{structural_hash(part): part for part in parts}.values()]
        loads, ops, selects = _counted(parts)
        write, *more = (_Use(node.buffer, list(node.indices)) for node in nodes)
        reads = [_Use(load.source, list(load.indices)) for load in loads] + more
        guarded |= selects
        self.also_written += [use.buffer for use in more]
        self.stores.append(_Store(path, write, reads, ops, guarded, self.prefetched, self.bindings))
        self.prefetched = False


def formula_of(value: Tir, bindings: dict[Tir, Tir]) -> tuple[list[Tir], list[str], bool]:
    """The loads and operations that a tree shows of a value, and whether it selects by index."""
    return _counted(_first_branches(value, bindings))


def _counted(parts: Iterable[Tir]) -> tuple[list[Tir], list[str], bool]:
    loads, ops, selects = [], [], False
    for part in parts:
        if is_load(part):
            loads.append(part)
        elif _selects_by_index(part):
            selects = True
        elif operands(part) and operation(part) != "broadcast":
            ops.append(operation(part))
    return loads, ops, selects


def _stores_a_variable(node: Tir) -> bool:
    return isinstance(node, tirx.BufferStore) and isinstance(node.value, tvm.ir.Var)


def _unfixed(loop: str) -> InputError:
    return InputError(f"the loop {loop} has no fixed extent. Only fixed loops can be tuned.")


def _selects_by_index(node: Tir) -> bool:
    return operation(node) == "select" and not reads_data(operands(node)[0])


def _first_branches(node: Tir, bindings: dict[Tir, Tir]) -> Iterator[Tir]:
    if isinstance(node, tvm.ir.Var) and node in bindings and reads_data(bindings[node]):
        node = bindings[node]
    yield node
    for operand in operands(node)[1:2] if _selects_by_index(node) else operands(node):
        yield from _first_branches(operand, bindings)


def _region(region: Tir) -> _Use:
    extents = [int(r.extent) if is_number(r.extent) else 1 for r in region.region]
    return _Use(region.source, [r.min for r in region.region], tuple(extents))


def _find_cuts(node: Tir, loops: dict[Tir, _For]) -> tuple[_For, int] | None:
    """Note where a binding divides a loop. Returns the loop and unit of `node`, if it is one."""
    if isinstance(node, tvm.ir.Var):
        return (loops[node], 1) if node in loops else None
    found = [_find_cuts(operand, loops) for operand in operands(node)]
    if isinstance(node, tirx.FloorDiv | tirx.FloorMod) and found[0] and is_number(node.b):
        loop, unit = found[0]
        loop.cuts.add(unit * int(node.b))
        return (loop, unit * int(node.b)) if isinstance(node, tirx.FloorDiv) else (loop, unit)
    return found[0] if isinstance(node, tirx.Cast) else None


def _access(uses: list[_Use], store: _Store) -> Access:
    """A buffer's access, with strides found by stepping the first use's address along each loop."""
    use, buffer = uses[0], uses[0].buffer
    if not all(map(is_number, buffer.shape)):
        raise InputError(f"the buffer {buffer.name} has no fixed shape: {buffer.shape}")
    steps = [(outer.var, step) for outer in store.path for _, step in outer.parts()]
    values = {outer.var: np.zeros(len(steps) + 1, np.int64) for outer in store.path}
    for column, (var, step) in enumerate(steps, 1):
        values[var][column] = step
    shape = [int(extent) for extent in buffer.shape]
    pitches = [prod(shape[dimension + 1 :]) for dimension in range(len(shape))]
    address = np.zeros(len(steps) + 1, np.int64)
    for index, pitch in zip(use.indices, pitches, strict=True):
        address += evaluate(index, Zeros(values), store.bindings) * pitch
    strides = (address[1:] - address[0]).tolist()
    if depth := len(store.write.block):
        strides += ([0] * depth + pitches)[-depth:]
    scope = buffer.scope().partition(".")[0]
    scope = scope if scope in ("global", "shared") else "local"
    return Access(buffer.name, str(buffer.dtype), scope, prod(shape), tuple(strides), len(uses))


class Zeros(dict[Tir, Number]):
    """Values that default to 0, because a scalar parameter adds nothing to a stride."""

    def __missing__(self, key: Tir) -> int:
        return 0


def evaluate(node: Tir, values: dict[Tir, Number], bindings: dict[Tir, Tir]) -> Number:
    """An integer expression, by numpy. Raises `KeyError` at a variable or load with no value."""
    if isinstance(node, tirx.IntImm):
        return node.value
    if isinstance(node, tvm.ir.Var) and node in bindings:
        return evaluate(bindings[node], values, bindings)
    if isinstance(node, tirx.Ramp):
        return evaluate(node.base, values, bindings)
    if (compute := _INTEGER_OPS.get(operation(node))) is None:
        return values[node]
    return compute(*(evaluate(operand, values, bindings) for operand in operands(node)))
