"""The statements of an unscheduled `PrimFunc`, each with its loops, and their indices."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count

import tvm
from tvm import s_tir, tirx

from nltsp.codegen.tir_nodes import Tir, find, is_number, operands, operation
from nltsp.codegen.tir_sizes import shape_in, size_in
from nltsp.ir.algorithm import Axis
from nltsp.ir.index import Index
from nltsp.ir.sizes import is_sure


class IrregularError(Exception):
    """The function is not a sequence of elementwise stages and reductions."""


@dataclass(frozen=True)
class TirStatement:
    store: Tir
    loops: tuple[Tir, ...]
    bindings: dict[Tir, Tir]
    init: Tir | None = None
    independent: bool = False  # of the statement before it, whose loops it shares


def statements_of(
    node: Tir, loops: tuple[Tir, ...], bindings: dict[Tir, Tir]
) -> Iterator[TirStatement]:
    if isinstance(node, tirx.SeqStmt):
        for child in node.seq:
            yield from statements_of(child, loops, bindings)
    elif isinstance(node, tirx.For):
        name = node.loop_var.name
        if not is_number(node.min) or (extent := size_in(node.extent)) is None:
            raise IrregularError(f"the loop {name} has no fixed extent")
        if int(node.min) or is_sure(-extent) or (node.step is not None and int(node.step) != 1):
            raise IrregularError(f"the loop {name} does not count up from 0 in ones")
        yield from statements_of(node.body, (*loops, node), bindings)
    elif isinstance(node, s_tir.SBlockRealize):
        block = node.block
        if not is_number(node.predicate) or block.match_buffers:
            raise IrregularError(f"the block {block.name_hint} has a predicate or matched buffers")
        bound = bindings | {
            v.var: x for v, x in zip(block.iter_vars, node.iter_values, strict=True)
        }
        if isinstance(block.init, tirx.SeqStmt):
            yield from _side_by_side(block, loops, bound)
            return
        inside = list(statements_of(block.body, loops, bound))
        if block.init is not None:
            if len(inside) != 1 or not isinstance(block.init, tirx.BufferStore):
                raise IrregularError(f"the block {block.name_hint} reduces several values at once")
            inside = [replace(inside[0], init=block.init.value)]
        yield from inside
    elif isinstance(node, tirx.BufferStore):
        yield TirStatement(node, loops, bindings)
    elif not isinstance(node, tirx.AllocBuffer):
        raise IrregularError(f"it has a statement of the kind {type(node).__name__}")


def _side_by_side(
    block: Tir, loops: tuple[Tir, ...], bindings: dict[Tir, Tir]
) -> Iterator[TirStatement]:
    """Split a block of several reductions, such as a sum and a sum of squares, into one each."""
    parts = list(getattr(block.body, "seq", ()))
    values = {part.var: part.value for part in parts if isinstance(part, tirx.Bind)}
    stores = parts[len(values) :]
    inits = {getattr(each, "buffer", None): each for each in block.init.seq}
    error = IrregularError(f"the block {block.name_hint} reduces several values at once")
    if not stores or not all(isinstance(s, tirx.BufferStore) and s.value in values for s in stores):
        raise error
    for at, store in enumerate(stores):
        read = {node.source for node in find(values[store.value], tvm.ir.TensorLoad)}
        if read & inits.keys() != {store.buffer}:
            raise error
        alone = tirx.BufferStore(store.buffer, values[store.value], list(store.indices))
        yield TirStatement(alone, loops, bindings, inits[store.buffer].value, independent=at > 0)


def with_inits(statements: list[TirStatement]) -> list[TirStatement]:
    """Fold the store that clears a buffer into the reduction that follows it."""
    merged: list[TirStatement] = []
    for statement in statements:
        if merged and _clears(merged[-1], statement):
            merged[-1] = replace(statement, init=merged[-1].store.value)
        elif merged and not statement.independent and set(merged[-1].loops) & set(statement.loops):
            raise IrregularError(
                f"several statements share the loop {statement.loops[0].loop_var.name}"
            )
        else:
            merged.append(statement)
    return merged


def _clears(first: TirStatement, second: TirStatement) -> bool:
    if not (first.store.buffer.same_as(second.store.buffer) and is_number(first.store.value)):
        return False
    written = [TirScope(s).indices(s.store.indices) for s in (first, second)]
    shared = sum(a.same_as(b) for a, b in zip(first.loops, second.loops, strict=False))
    outer = {axis.name for axis in TirScope(first).axes[:shared]}
    in_place = all(not (a.names | b.names) & outer or a == b for a, b in zip(*written, strict=True))
    covered = {name for index in written[0] for name in index.names} >= outer
    return second.init is None and in_place and covered and TirScope(first).spatial() is not None


def fresh_name(name: str, taken: set[str]) -> str:
    """An unused identifier like `name`, because users' names end up in generated source."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40]
    plain = plain if plain[:1].isalpha() else f"v{plain}"
    options = chain([plain], (f"{plain}{number}" for number in count(2)))
    taken.add(fresh := next(option for option in options if option not in taken))
    return fresh


class TirScope:
    """The loops around one statement, and its integer expressions in terms of them."""

    def __init__(self, statement: TirStatement) -> None:
        self._statement, taken = statement, set[str]()
        self.axes = [
            Axis(fresh_name(f.loop_var.name, taken), size_in(f.extent) or 0)
            for f in statement.loops
        ]
        self._vars = {f.loop_var: a.var for f, a in zip(statement.loops, self.axes, strict=True)}

    def spatial(self) -> tuple[Axis, ...] | None:
        """An axis for each dimension written, if the statement fills its buffer plainly."""
        store, by_var, found = self._statement.store, {axis.var: axis for axis in self.axes}, []
        taken = {axis.name for axis in self.axes}
        for index, extent in zip(self.indices(store.indices), shape_in(store.buffer), strict=True):
            axis = by_var.pop(index, None) if index.terms else Axis(fresh_name("u", taken), 1)
            if axis is None or axis.extent != extent:
                return None
            found.append(axis)
        return tuple(found)

    def indices(self, nodes: Tir) -> tuple[Index, ...]:
        return tuple(map(self.index, nodes))

    def index(self, node: Tir) -> Index:
        if (size := size_in(node)) is not None:
            return Index.of(size)
        if isinstance(node, tvm.ir.Var) and node in self._vars:
            return self._vars[node]
        if isinstance(node, tvm.ir.Var) and node in self._statement.bindings:
            return self.index(self._statement.bindings[node])
        op, args = operation(node), self.indices(operands(node))
        match op, args:
            case "add" | "sub", (a, b):
                return a + b if op == "add" else a - b
            case "mul", (a, b) if a.is_invariant or b.is_invariant:
                return a * b
            case "floordiv" | "floormod", (a, b) if b.is_invariant and is_sure(b - 1):
                return a // b if op == "floordiv" else a % b
            case "min" | "max", (a, b):
                return a.min(b) if op == "min" else -(-a).min(-b)
            case "cast", (a,) if str(node.ty.dtype) in ("int32", "int64"):
                return a
        raise IrregularError(f"the index {node} is not a linear function of the loops")

    def cases(self, node: Tir) -> list[tuple[Index, ...]]:
        """A condition on indices, as alternatives that each hold where no guard is negative."""
        op, args = operation(node), operands(node)
        if op == "likely":
            return self.cases(args[0])
        if op in ("and", "or"):
            left, right = map(self.cases, args)
            return left + right if op == "or" else [a + b for a in left for b in right]
        if op in ("lt", "le", "gt", "ge", "eq", "ne"):
            gap = self.index(args[0]) - self.index(args[1])
            above, below = (gap - 1,), (-gap - 1,)
            alternatives: dict[str, list[tuple[Index, ...]]] = {
                "lt": [below],
                "le": [(-gap,)],
                "gt": [above],
                "ge": [(gap,)],
                "eq": [(gap, -gap)],
                "ne": [above, below],
            }
            return alternatives[op]
        raise IrregularError(f"the condition {node} is not a comparison of indices")
