"""Keep the work on quantized tensors in integers, as a graph is built.

A tensor is dequantized if each element is `(byte - zero) * scale`. That shows in its formula,
whichever operators wrote it, and it lasts through views and padding. Its floats are seldom stored:

- A sum of products of two of them multiplies the bytes, and then corrects for the zeros and scales.
- A maximum is taken of the bytes.
- Other stages compute the elements that they read from the bytes.
- Quantizing one again with its own scale and zero is a copy.

Activations are kept unsigned and weights signed, because x86 multiplies only such a pair.
"""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Protocol

import numpy as np

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import (
    Apply,
    Buffer,
    Const,
    IndexValue,
    Load,
    Select,
    Value,
    apply,
    cast,
    uncast,
)
from nltsp.ir.values.queries import accesses, loads, names, non_address_indices
from nltsp.ir.values.rewriting import rewrite, substitute
from nltsp.runtime.arrays import Array
from nltsp.runtime.ranges import Ranges
from nltsp.schedule.patterns import factors, iterations
from tuner.graph.evaluate import evaluate
from tuner.graph.views import (
    change_loads,
    copy_of,
    extents_of,
    in_place,
    position,
    renamed,
    reshaped,
    shape_of,
    tidy,
)

# A sum of more products of bytes, each less its zero, could overflow an int32.
_MAX_TERMS = 2**31 // 255**2
_NO_ZERO = Const(0, DType.INT32)
# The last part of the name of a buffer that holds another's bytes with the other sign.
SIGNS = {DType.UINT8: "unsigned", DType.INT8: "signed"}


class _Builder(Protocol):
    constants: dict[str, Array]
    ranges: Ranges

    def name(self) -> str: ...

    def append(self, node: Stage) -> tuple[Buffer, ...]: ...


@dataclass(frozen=True)
class _Line:
    """`(byte - zero) * scale`, or an integer if it has no scale.

    One that `is_floored` has padding of -inf, for which the least byte stands.
    """

    byte: Value
    zero: Value = _NO_ZERO
    scale: Value | None = None
    is_floored: bool = False

    def formula(self, dtype: DType) -> Value:
        value = cast(self.byte, DType.INT32)
        value = value if self.zero == _NO_ZERO else apply("sub", value, self.zero)
        if self.scale is not None:
            value = apply("mul", cast(value, self.scale.dtype), self.scale)
        return cast(value, dtype)

    @property
    def names(self) -> frozenset[str]:
        """The axes along which the zero or the scale changes."""
        return names(self.zero) | names(self.scale or _NO_ZERO)


class Dequantized:
    """The dequantized tensors of one graph so far."""

    def __init__(self, builder: _Builder) -> None:
        self._builder = builder
        self._lines = dict[str, tuple[Stage, _Line]]()
        self._flipped = dict[str, str]()

    def rewritten(self, stage: Stage) -> Stage:
        """A stage that writes the same. What it needs before it is added to the builder."""
        reads_bytes = any(load.dtype.is_byte for load in loads(stage.value))
        if not reads_bytes and stage.reads.isdisjoint(self._lines):
            return stage
        if not stage.reduce and (line := self._line(stage.value, stage)):
            self._remember(stage, line)
            return stage
        if self._is_constant(stage.value):
            return stage
        if factors(stage):
            return self._product(stage) or stage
        if found := self._maximum(stage):
            return found

        def computed(load: Load) -> Value:
            line = None if self._is_constant(load) else self._line(load, stage)
            return line.formula(load.dtype) if line and line.scale and not line.is_floored else load

        return self._as_copy(replace(stage, value=change_loads(stage.value, computed)))

    def _is_constant(self, value: Value) -> bool:
        return all(load.buffer.name in self._builder.constants for load in accesses(value))

    def _known(self, value: Value, stage: Stage) -> Array | None:
        """All that a value can be, if it follows from constants."""
        axes = tuple(axis for axis in stage.axes + stage.reduce if axis.name in names(value))
        table = Stage.of("table", axes, value)
        is_known = self._is_constant(value) and not table.dimensions
        return evaluate(table, self._builder.constants) if is_known else None

    def _line(self, value: Value, stage: Stage) -> _Line | None:
        match value:
            case Load(buffer) if buffer.name in self._lines:
                return self._seen(value, stage)
            case Apply("cast", (Load() as byte,)) if byte.dtype.is_byte and _holds_bytes(value):
                return _Line(byte)
            case Apply(op, (first, *others)) if op in ("cast", "sub", "mul"):
                line = self._line(first, stage) if _holds_bytes(value) else None
            case Select(guards, then, Const(fill)) if fill in (0, -inf):
                line = self._line(then, stage)
                return line and self._padded(line, guards, bool(fill), stage)
            case _:
                return None
        if line is None or op == "cast":
            return line if line and (value.dtype.is_float or not line.scale) else None
        if line.scale or line.is_floored:
            return None
        if op == "mul":
            return replace(line, scale=others[0]) if self._is_scale(others[0], stage) else None
        is_first = line.zero == _NO_ZERO and value.dtype.is_integer
        is_zero = is_first and self._fits(others[0], line.byte.dtype, stage)
        return replace(line, zero=cast(others[0], DType.INT32)) if is_zero else None

    def _is_scale(self, value: Value, stage: Stage) -> bool:
        plain = uncast(value)
        is_shared = isinstance(plain, Load) and (
            self._is_constant(plain) or nominal(plain.buffer.size) < nominal(iterations(stage))
        )
        return value.dtype.is_float and (is_shared or isinstance(plain, Const))

    def _fits(self, zero: Value, dtype: DType, stage: Stage) -> bool:
        """Whether a zero is sure to be among the bytes of that type."""
        source = uncast(zero)
        while isinstance(source, Load) and source.buffer.name in self._lines:
            source = uncast(self._lines[source.buffer.name][0].value)
        if isinstance(source, Load) and source.dtype == dtype:
            return True
        known = self._known(zero, stage)
        return known is not None and bool(((known >= dtype.least) & (known <= dtype.most)).all())

    def _padded(
        self, line: _Line, guards: tuple[Index, ...], is_floored: bool, stage: Stage
    ) -> _Line | None:
        if line.is_floored or any(guard.names & line.names for guard in guards):
            return None
        line = self._usual(line)
        dtype, known = line.byte.dtype, self._known(line.zero, stage)
        fill = cast(line.zero, dtype)
        if is_floored:
            fill = Const(dtype.least, dtype)
        elif known is not None and (known == known.flat[0]).all():
            fill = Const(int(known.flat[0]), dtype)
        return replace(line, byte=Select(guards, line.byte, fill), is_floored=is_floored)

    def _seen(self, load: Load, reader: Stage) -> _Line:
        """The line of the element that a stage loads."""
        (stage, line), extents = self._lines[load.buffer.name], extents_of(reader)
        assert isinstance(line.byte, Load)
        byte = Buffer(line.byte.buffer.name, line.byte.dtype, load.buffer.shape).at(*load.index)
        if not line.names:
            return replace(line, byte=byte)
        place = reshaped(load, stage.buffer, extents).index
        at = {axis.name: index for axis, index in zip(stage.axes, place, strict=True)}

        def moved(value: Value) -> Value:
            return change_loads(substitute(value, at), lambda each: tidy(each, extents))

        return _Line(byte, moved(line.zero), line.scale and moved(line.scale), line.is_floored)

    def _remember(self, stage: Stage, line: _Line) -> None:
        """Keep a stage's line, with its bytes in a buffer of their own, in the stage's order."""
        line = self._usual(line)
        if not (isinstance(line.byte, Load) and in_place(line.byte, stage)):
            line = replace(line, byte=self._stored(stage.axes, line.byte))
        self._lines[stage.name] = stage, line

    def _stored(
        self, axes: tuple[Axis, ...], value: Value, reduce: tuple[Axis, ...] = (), by: str = "add"
    ) -> Load:
        stage = renamed(Stage.of(self._builder.name(), axes, value, reduce, by))
        return self._builder.append(stage)[0].at(*position(axes))

    def _usual(self, line: _Line) -> _Line:
        return self._as(DType.INT8 if self._is_constant(line.byte) else DType.UINT8, line)

    def _as(self, dtype: DType, line: _Line) -> _Line:
        """The same line, on bytes of this sign."""
        if not isinstance(byte := line.byte, Load) or byte.dtype == dtype:
            return line
        if (name := byte.buffer.name) not in self._flipped:
            copy = copy_of(byte.buffer, f"{name}.{SIGNS[dtype]}", shape_of(byte.buffer))
            self._builder.append(Stage.of(copy.name, copy.axes, _flip(copy.value)))
            self._flipped |= {name: copy.name, copy.name: name}
        shift = Const(dtype.least - byte.dtype.least, DType.INT32)
        other = Buffer(self._flipped[name], dtype, byte.buffer.shape).at(*byte.index)
        return replace(line, byte=other, zero=apply("add", line.zero, shift))

    def _product(self, stage: Stage) -> Stage | None:
        """The stage that finishes a sum of products of bytes, if the stage is such a sum."""
        terms, dtype = prod(axis.extent for axis in stage.reduce), stage.value.dtype
        lines = [self._line(operand, stage) for operand in factors(stage)]
        plain = [x for x in lines if x and isinstance(x.byte, Load) and not x.is_floored]
        reducing = {axis.name for axis in stage.reduce}
        if len(plain) < 2 or stage.guards or any(line.names & reducing for line in plain):
            return None
        if dtype is not DType.INT32 and self._builder.ranges.largest(terms) > _MAX_TERMS:
            return None
        plain.sort(key=lambda line: self._is_constant(line.byte))
        data, weights = self._as(DType.UINT8, plain[0]), self._as(DType.INT8, plain[1])
        x, w = (cast(line.byte, DType.INT32) for line in (data, weights))
        value: Value = self._stored(stage.axes, apply("mul", x, w), stage.reduce)

        def total(each: Value) -> Load:
            axes = tuple(axis for axis in stage.axes if axis.name in names(each))
            return self._stored(axes, each, stage.reduce)

        def is_zero(line: _Line) -> bool:
            return (known := self._known(line.zero, stage)) is not None and not known.any()

        # Σ(x - a)(w - b) = Σxw - bΣx - a(Σw - bn)
        if not is_zero(weights):
            value = apply("sub", value, apply("mul", weights.zero, total(x)))
        if not is_zero(data):
            rest: Value = total(w)
            if not is_zero(weights):
                count = IndexValue(Index.of(terms), DType.INT32)
                rest = apply("sub", rest, apply("mul", weights.zero, count))
            value = apply("sub", value, apply("mul", data.zero, rest))
        value = cast(value, dtype)
        if scales := [cast(line.scale, dtype) for line in plain if line.scale]:
            value = apply("mul", value, apply("mul", *scales) if scales[1:] else scales[0])
        return Stage(stage.write, stage.axes, value)

    def _maximum(self, stage: Stage) -> Stage | None:
        line = self._line(stage.value, stage) if stage.operation == "max" else None
        if not (line and line.scale) or stage.guards:
            return None
        scales = self._known(line.scale, stage)
        if scales is None or (scales <= 0).any() or line.names & {a.name for a in stage.reduce}:
            return None
        peaks = self._stored(stage.axes, line.byte, stage.reduce, "max")
        line = _Line(peaks, line.zero, line.scale)
        found = Stage(stage.write, stage.axes, line.formula(stage.value.dtype))
        self._remember(found, line)
        return found

    def _as_copy(self, stage: Stage) -> Stage:
        """The stage as a copy, if it gives back every byte, perhaps in the other sign."""
        varying = [load for load in accesses(stage.value) if not self._is_constant(load)]
        if stage.reduce or not stage.buffer.dtype.is_byte or len(varying) != 1 or stage.tables:
            return stage
        (byte,), axis = varying, Axis("byte", 256)
        each = Buffer.of(":bytes", byte.dtype, axis.extent).at(axis.var)
        value = rewrite(stage.value, lambda node: each if node == byte else node)
        if not byte.dtype.is_byte or names(value) != {axis.name} or non_address_indices(value):
            return stage
        given = (np.arange(axis.extent) + byte.dtype.least).astype(byte.dtype.numpy)
        arrays = ChainMap({each.buffer.name: given}, self._builder.constants)
        table = evaluate(Stage.of("table", (axis,), value), arrays)
        if (table != np.arange(axis.extent) + stage.buffer.dtype.least).any():
            return stage
        if byte.dtype == stage.buffer.dtype:
            return replace(stage, value=byte)
        copy = Stage.of(f"{stage.name}.{SIGNS[byte.dtype]}", stage.axes, byte)
        self._builder.append(copy)
        self._flipped |= {stage.name: copy.name, copy.name: stage.name}
        return replace(stage, value=_flip(copy.buffer.at(*position(stage.axes))))


def _holds_bytes(value: Value) -> bool:
    """Whether the value's type holds any difference of two bytes."""
    return value.dtype.bits > 8 and value.dtype.is_signed


def _flip(byte: Value) -> Value:
    """The byte in the other sign, which is 128 more or less."""
    other = DType.INT8 if byte.dtype is DType.UINT8 else DType.UINT8
    return cast(apply("bitwisexor", cast(byte, DType.UINT8), Const(128, DType.UINT8)), other)
