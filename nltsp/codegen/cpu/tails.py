"""Compute the first lanes of a vector, where only the call says how many those are.

Loads and stores that run along memory are masked. Every other use of the lane is held back to the
last live lane, so the dead lanes repeat its work, and touch nothing else.
"""

from __future__ import annotations

from dataclasses import dataclass

from nltsp.codegen.sharing import sides
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, Store
from nltsp.ir.sizes import is_sure
from nltsp.ir.values.nodes import (
    Apply,
    Buffer,
    Gather,
    IndexValue,
    Load,
    Scatter,
    Select,
    Value,
    apart,
    apply,
    operands_first,
    together,
)
from nltsp.ir.values.queries import accesses, may_trap
from nltsp.ir.values.rewriting import rewrite, substitute, substitute_load


@dataclass(frozen=True)
class MaskedCopy:
    """Copy a vector's lanes up to `last`, to or from a temporary. Both places are of lane 0."""

    write: Load
    read: Load
    lanes: int
    last: Index
    is_load: bool


def partial_vector(
    loop: For, store: Store, last: Index, extents: dict[str, Index]
) -> tuple[list[MaskedCopy], Store, list[MaskedCopy]] | None:
    """The loads, the statement for all lanes, and the stores that do the lanes from 0 to `last`.

    It is None if the statement must go lane by lane. `last` is not negative.
    """
    lane, lanes = Index.of(loop.var), int(loop.extent)
    last = last.min(lanes - 1)
    held, first = {loop.var: lane.min(last)}, {loop.var: Index()}

    def runs_along(load: Load) -> bool:
        return load.address.part({loop.var}) == lane and load.dtype is not DType.BOOL

    def is_register(load: Load) -> bool:
        """Whether it is of an accumulator, which a masked access would force into memory."""
        if load.buffer.scope == "global" or load.buffer.size.names or not runs_along(load):
            return False
        low, high = load.address.bounds(extents)
        return is_sure(low) and is_sure(load.buffer.size - 1 - high)

    def temporary(word: str, like: Load) -> Load:
        name = f":{word}_{like.dtype}_{lanes}"
        return Buffer(name, like.dtype, (loop.extent,), "local").at(lane)

    read = {load.buffer for load in accesses(store.stored)}
    scattered = [write for write in store.writes if not runs_along(write)]
    if isinstance(store.value, Scatter) or any(write.buffer in read for write in scattered):
        return None
    if may_trap(store.stored) or any(loop.var not in w.address.names for w in scattered):
        return None
    whole = {
        node: node if is_register(node) else temporary(f"in{at}", node)
        for at, node in enumerate(operands_first(store.stored, _chooses))
        if isinstance(node, Load) and runs_along(node)
    }
    # A dead lane of a mask has no defined value, and must not decide what else is read.
    if scattered or any(map(_reads_by_data, operands_first(store.stored))):
        whole = {load: own for load, own in whole.items() if load is own and not scattered}
    restored = dict[Value, Value]((substitute_load(x, held), own) for x, own in whole.items())
    value = rewrite(substitute(store.stored, held), lambda node: restored.get(node, node))

    def copy(write: Load, source: Load, is_load: bool) -> MaskedCopy:
        write, source = substitute_load(write, first), substitute_load(source, first)
        return MaskedCopy(write, source, lanes, last, is_load)

    is_live = apply("le", IndexValue(lane, DType.INT32), IndexValue(last, DType.INT32))
    writes, values, after = list[Load](), list[Value](), list[MaskedCopy]()
    for at, (write, own) in enumerate(zip(store.writes, apart(value), strict=True)):
        if is_register(write):
            own = apply("select", is_live, own, write)
        elif runs_along(write):
            after.append(copy(write, write := temporary(f"out{at}", write), False))
        else:
            write = substitute_load(write, held)
        writes.append(write)
        values.append(own)
    before = [copy(own, load, True) for load, own in whole.items() if own is not load]
    return before, Store.of(writes, together(values)), after


def _chooses(node: Value) -> bool:
    """Whether only some of the node's operands are evaluated."""
    return isinstance(node, Select) or (isinstance(node, Apply) and bool(sides(node)))


def _reads_by_data(node: Value) -> bool:
    return (isinstance(node, Apply) and _chooses(node)) or isinstance(node, Gather)
