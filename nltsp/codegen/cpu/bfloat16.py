"""bfloat16 as bits in memory and float32 in registers. TVM's own passes fail on vector loops."""

from dataclasses import replace

from tvm import tirx

from nltsp.codegen.cpu.functions import Let, is_a_number
from nltsp.codegen.tir_nodes import Tir
from nltsp.ir.dtype import DType
from nltsp.ir.expression import Apply, Buffer, Const, IndexValue, Load, Value, apply, cast, rewrite
from nltsp.ir.nest import Node, Store

# It is one operation, since a value that used its operand several times would grow at each.
ROUNDING = "to_bfloat16"


def _stored(buffer: Buffer) -> Buffer:
    return replace(buffer, dtype=buffer.dtype.storage)


def legalise(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """The same program, with no bfloat16 in it."""
    return tuple(
        _store(node) if isinstance(node, Store) else replace(node, body=legalise(node.body))
        for node in nodes
    )


def _store(store: Store) -> Store:
    if store.write.dtype != DType.BFLOAT16:
        return replace(store, value=rewrite(store.value, _widen))
    write = replace(store.write, buffer=_stored(store.write.buffer))
    return Store(write, _narrow(rewrite(store.stored, _widen)), store.guards)


def _widen(value: Value) -> Value:
    if value.dtype != DType.BFLOAT16:
        return value
    if isinstance(value, Load):
        return _from_bits(replace(value, buffer=_stored(value.buffer)))
    if isinstance(value, Apply) and value.op == "cast":
        return _from_bits(_narrow(cast(value.args[0], DType.FLOAT32)))
    return (
        replace(value, dtype=DType.FLOAT32)
        if isinstance(value, Const | Apply | IndexValue)
        else value
    )


def _from_bits(bits: Value) -> Value:
    return Apply(
        "reinterpret",
        (apply("shift_left", cast(bits, DType.UINT32), Const(16, DType.UINT32)),),
        DType.FLOAT32,
    )


def _narrow(value: Value) -> Value:
    match value:
        case Apply("reinterpret", (Apply("shift_left", (Apply("cast", (bits,)), Const(16))),)):
            return bits
    return Apply(ROUNDING, (value,), DType.UINT16)


def rounded(number: Tir, let: Let) -> Tir:
    """The `ROUNDING` of a float32: its upper 16 bits, to the nearest even. A NaN stays one."""
    word = tirx.reinterpret("uint32", number := let(number))
    one, half, nan, shift = (tirx.const(n, "uint32") for n in (1, 0x7FFF, 0x7FC0, 16))
    upper = (word + half + ((word >> shift) & one)) >> shift
    return tirx.Select(is_a_number(number), upper, nan).astype("uint16")
