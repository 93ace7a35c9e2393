"""Lower bfloat16 to bits in memory and float32 in registers.

TVM's own passes for this fail on vector loops.
"""

from dataclasses import replace

from tvm import tirx

from nltsp.codegen.cpu.functions import Let, is_a_number
from nltsp.codegen.tir_nodes import Tir
from nltsp.ir.dtype import DType
from nltsp.ir.nest import Node, Store
from nltsp.ir.values.nodes import (
    Apply,
    Const,
    Gather,
    IndexValue,
    Load,
    Scatter,
    Value,
    apart,
    cast,
    together,
)
from nltsp.ir.values.rewriting import rewrite

# The two operations that only a legalised program has.
ROUNDING, WIDENING = "to_bfloat16", "from_bfloat16"


def _as_bits(load: Load) -> Load:
    return replace(load, buffer=replace(load.buffer, dtype=load.dtype.storage))


def legalise(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """The same program, with no bfloat16 in it."""
    return tuple(
        _store(node) if isinstance(node, Store) else replace(node, body=legalise(node.body))
        for node in nodes
    )


def _store(store: Store) -> Store:
    if all(write.dtype != DType.BFLOAT16 for write in store.writes):
        return replace(store, value=rewrite(store.value, _widen))
    pairs = zip(store.writes, apart(rewrite(store.stored, _widen)), strict=True)
    values = [_narrow(value) if write.dtype == DType.BFLOAT16 else value for write, value in pairs]
    return Store.of([*map(_as_bits, store.writes)], together(values), store.guards)


def _widen(value: Value) -> Value:
    if value.dtype != DType.BFLOAT16:
        return value
    if isinstance(value, Load):
        return _from_bits(_as_bits(value))
    if isinstance(value, Gather):
        return _from_bits(replace(value, place=_as_bits(value.place)))
    if isinstance(value, Apply) and value.op == "cast":
        return _from_bits(_narrow(cast(value.args[0], DType.FLOAT32)))
    return (
        replace(value, dtype=DType.FLOAT32)
        if isinstance(value, Const | Apply | IndexValue)
        else value
    )


def _from_bits(bits: Value) -> Value:
    return Apply(WIDENING, (bits,), DType.FLOAT32)


def _narrow(value: Value) -> Value:
    if isinstance(value, Scatter):
        return replace(value, value=_narrow(value.value))
    if isinstance(value, Apply) and value.op == WIDENING:
        return value.args[0]
    return Apply(ROUNDING, (value,), DType.BFLOAT16.storage)


def widened(bits: Tir) -> Tir:
    """The `WIDENING` of 16 bits: the float32 whose upper half they are."""
    return tirx.reinterpret("float32", bits.astype("uint32") << tirx.const(16, "uint32"))


def rounded(number: Tir, let: Let) -> Tir:
    """The `ROUNDING` of a float32 to its upper 16 bits, with ties to even. A NaN stays a NaN."""
    word = tirx.reinterpret("uint32", number := let(number))
    one, half, nan, shift = (tirx.const(n, "uint32") for n in (1, 0x7FFF, 0x7FC0, 16))
    upper = (word + half + ((word >> shift) & one)) >> shift
    return tirx.Select(is_a_number(number), upper, nan).astype("uint16")
