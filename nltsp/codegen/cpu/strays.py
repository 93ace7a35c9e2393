"""Catch strays: indices that a `PrimFunc` takes from data, and that lie outside their array.

Such an index is first wrapped in a call that TVM cannot look into, so its range survives any
schedule. Before the function is compiled, the call becomes a clamp and a test.
"""

import functools
from collections.abc import Callable

import tvm
from tvm import s_tir, tirx
from tvm_ffi import structural_map

from nltsp.codegen.tir_nodes import (
    Tir,
    find,
    is_load,
    is_number,
    operands,
    operation,
    raising_unless,
)

_MARK = "nltsp_index"


def marked(index: Tir, extent: Tir, array: str) -> Tir:
    """Mark an index that must be below `extent`. One that is cast to 32 bits is tested uncast."""
    is_cut = isinstance(index, tirx.Cast) and str(index.value.ty.dtype) == "int64"
    whole = index.value if is_cut and str(index.ty.dtype) == "int32" else index
    arguments = whole.astype("int64"), extent.astype("int64"), array
    is_short = is_number(extent) and int(extent) < 2**31
    return tirx.call_pure_extern("int32" if is_short else "int64", _MARK, *arguments)


def indexed_arrays(func: Tir) -> list[str]:
    """The names of the arrays whose indices are marked in the function."""
    return sorted({c.args[3].value for c in find(func.body, tvm.ir.Call) if is_marked(c)})


def clamped(func: Tir) -> Tir:
    """The function, with each marked index clamped to its array."""

    def clamp(call: Tir) -> Tir:
        if not is_marked(call):
            return call
        nearest = tirx.Max(tirx.Min(call.args[1], call.args[2] - 1), tirx.IntImm("int64", 0))
        return nearest.astype(str(call.ty.dtype))

    return func.with_body(structural_map(func.body, (tvm.ir.Call, clamp)))


def tested(func: Tir, report: Callable[[str], Tir]) -> Tir:
    """The `clamped` function, which also runs the statement `report(array)` before any stray."""
    arrays = indexed_arrays(func)

    def preceded(statement: Tir) -> Tir:
        found = {name: _any_strays(_evaluated(statement), name) for name in arrays}
        tests = [tirx.IfThenElse(c, report(n), None) for n, c in found.items() if c is not None]
        return tirx.stmt_seq(*tests, statement)

    kinds = tirx.BufferStore, tirx.Bind, tirx.IfThenElse, tirx.For, s_tir.SBlockRealize
    changes = [(kinds, preceded), (tirx.SeqStmt, lambda each: tirx.stmt_seq(*each.seq))]
    return clamped(func.with_body(structural_map(func.body, changes))) if arrays else func


def asserting(func: Tir) -> Tir:
    """The function with an assertion against strays, which raises under TVM's own pipeline.

    The assertions come last, and read flags, because TVM drops an error from a parallel loop.
    """
    flags = {name: tirx.decl_buffer([1], "int32", "stray") for name in indexed_arrays(func)}
    if not flags:
        return func
    first, last = [], []
    for name, flag in flags.items():
        is_clear = tirx.EQ(tirx.BufferLoad(flag, [0]), 0)
        first += [tirx.AllocBuffer(flag), tirx.BufferStore(flag, 0, [0])]
        last.append(raising_unless(is_clear, "IndexError", f"an index lies outside {name}"))
    body = tested(func, lambda name: tirx.BufferStore(flags[name], 1, [0])).body
    return func.with_body(tirx.stmt_seq(*first, body, *last))


def is_marked(node: Tir) -> bool:
    return operation(node) == "call_pure_extern" and node.args[0].value == _MARK


def _evaluated(statement: Tir) -> list[Tir]:
    """The statement's own expressions, without those of the statements inside it."""
    fields = (getattr(statement, name, None) for name in ("value", "condition", "min", "predicate"))
    return [*(each for each in fields if each is not None), *getattr(statement, "indices", ())]


def _any_strays(nodes: list[Tir], array: str) -> Tir | None:
    return _either(*(_strays(node, array) for node in nodes))


def _strays(node: Tir, array: str) -> Tir | None:
    """The condition that the expression uses an index outside the array, or None if it cannot.

    A branch of a select that is not taken does not count.
    """
    parts = list(node.indices) if is_load(node) else operands(node)
    inside = [_strays(part, array) for part in parts]
    if is_marked(node) and node.args[3].value == array:
        index, extent = node.args[1], node.args[2]
        inside += [index < 0, index >= extent]
    elif isinstance(node, tirx.Let) and inside[1] is not None:
        inside[1] = tirx.Let(node.var, node.value, inside[1])
    elif (word := operation(node)) in ("select", "and", "or"):
        holds, fails = parts[0], tirx.Not(parts[0])
        for at, taken in enumerate(
            [fails] if word == "or" else [holds, fails][: len(parts) - 1], 1
        ):
            if inside[at] is not None:
                inside[at] = tirx.if_then_else(taken, inside[at], tirx.const(False))
    return _either(*inside)


def _either(*conditions: Tir | None) -> Tir | None:
    given = [each for each in conditions if each is not None]
    return functools.reduce(tirx.Or, given) if given else None
