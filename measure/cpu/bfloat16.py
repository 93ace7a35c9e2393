"""bfloat16 as bits in memory and float32 in registers. TVM's own passes fail on vector loops."""

from dataclasses import replace

from nltsp.nest import Node, Store
from nltsp.value import Apply, Buffer, Const, Load, Position, Value, apply, cast, rewrite

_BFLOAT16 = "bfloat16"


def _stored(buffer: Buffer) -> Buffer:
    return replace(buffer, dtype="uint16") if buffer.dtype == _BFLOAT16 else buffer


def legalise(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """The same program, with no bfloat16 in it."""
    return tuple(
        _store(node) if isinstance(node, Store) else replace(node, body=legalise(node.body))
        for node in nodes
    )


def _store(store: Store) -> Store:
    if store.write.dtype != _BFLOAT16:
        return replace(store, value=rewrite(store.value, _widen))
    write = replace(store.write, buffer=_stored(store.write.buffer))
    return Store(write, _narrow(rewrite(store.stored, _widen)), store.guards)


def _widen(value: Value) -> Value:
    if value.dtype != _BFLOAT16:
        return value
    if isinstance(value, Load):
        return _from_bits(replace(value, buffer=_stored(value.buffer)))
    if isinstance(value, Apply) and value.op == "cast":
        return _from_bits(_narrow(cast(value.args[0], "float32")))
    return replace(value, dtype="float32") if isinstance(value, Const | Apply | Position) else value


def _from_bits(bits: Value) -> Value:
    return Apply("reinterpret", (apply("shift_left", cast(bits, "uint32"), _word(16)),), "float32")


def _narrow(value: Value) -> Value:
    """The upper 16 bits, rounded to nearest even. A NaN stays one."""
    match value:
        case Apply("reinterpret", (Apply("shift_left", (Apply("cast", (bits,)), Const(16))),)):
            return bits
    word = Apply("reinterpret", (value,), "uint32")
    odd = apply("bitwise_and", apply("shift_right", word, _word(16)), _word(1))
    rounded = apply("shift_right", apply("add", apply("add", word, _word(0x7FFF)), odd), _word(16))
    is_number = Apply("eq", (value, value), "bool")
    return cast(Apply("select", (is_number, rounded, _word(0x7FC0)), "uint32"), "uint16")


def _word(number: int) -> Const:
    return Const(number, "uint32")
