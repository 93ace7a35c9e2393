"""Random stages that pad, guard and broadcast, each beside its values in numpy."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.values.nodes import Buffer, Const, Select, Value, apply, cast
from tests.support.generated import generators

_SIZES = (1, 2, 3, 5, 8, 17, 24, 70)
_UNARY = {"exp": np.exp, "fabs": np.abs, "tanh": np.tanh}
_BINARY = {"add": np.add, "mul": np.multiply, "max": np.maximum}
_COMBINERS = {"add": np.sum, "max": np.max, "min": np.min}


@dataclass(frozen=True)
class Known:
    """A value, and what it is at each point of the stage's axes."""

    value: Value
    array: np.ndarray


class RandomAlgorithm:
    """`algorithm` gives `expected` for the arrays in `inputs`. `draw` is Hypothesis's."""

    def __init__(self, draw):
        self._draw, self._rng = draw, draw(generators)
        self._dtype = self._pick(["float32", "float32", "float16"])
        self._buffers, self._stages, self.inputs = [], [], []
        sizes = [71] * 3
        while np.prod(sizes) > 5000:
            sizes = [self._pick(_SIZES) for _ in range(self._pick([1, 2, 2, 3, 3]))]
        self._axes = tuple(map(Axis, "ijk", sizes))
        self._grid = dict(zip("ijk", np.indices(sizes), strict=False))
        combine = self._pick(["", "", "add", "add", "max", "min"]) if len(sizes) > 1 else ""
        if combine == "add" and len(sizes) == 3 and self._chance(7):
            i, j, k = self._axes
            last = self._both("mul", self._element([i, k]), self._element([k, j]))
        else:
            last = self._formula(2)
        spatial = self._axes[: len(sizes) - bool(combine)]
        stage = Stage.of("y", spatial, last.value, self._axes[len(spatial) :])
        stages = *self._stages, replace(stage, combine=combine or "add")
        self.algorithm = Algorithm("direct", (*self._buffers,), (stage.buffer,), stages)
        self.expected = _COMBINERS[combine](last.array, -1) if combine else last.array

    def _pick(self, options):
        return self._draw(st.sampled_from(options))

    def _chance(self, tenths):
        """True so many times in ten. It shrinks toward False."""
        return self._pick(range(10)) >= 10 - tenths

    def _formula(self, depth):
        if not depth or not self._chance(7):
            own = [axis for axis in self._axes if self._chance(7)]
            return self._element(own[:: self._pick([1, 1, 1, -1])])
        if not self._chance(8):
            op, x = self._pick([*_UNARY]), self._formula(0)
            return Known(apply(op, x.value), _UNARY[op](x.array))
        return self._both(self._pick([*_BINARY]), *(self._formula(depth - 1) for _ in range(2)))

    def _both(self, op, left, right):
        return Known(apply(op, left.value, right.value), _BINARY[op](left.array, right.array))

    def _element(self, axes):
        """Of a new array, which is only as large as the guards around the load need."""
        index = [axis.var * self._pick([1, 1, 1, 2]) - self._pick([0, 0, 1, 3]) for axis in axes]
        if index and self._chance(2):
            index[-1] += self._pick(self._axes).var
        index = [at - at.offset if self._at(at).max() < 0 else at for at in index]
        guards = [at for at in index if at.offset < 0]
        guards += [self._guard() for _ in range(self._pick([0, 1, 1, 2]))]
        holds = np.ones_like(self._grid["i"], bool)
        for guard in guards:
            holds &= self._at(guard) >= 0
        if not holds.any():
            return self._element(axes)
        places = [np.where(holds, self._at(at), 0) for at in index] or [holds * 0]
        source = self._array([int(each.max()) + 1 for each in places])
        load, array = source.value.buffer.at(*index or [0]), source.array[tuple(places)]
        if guards:
            outside = self._pick([0, 0, 0, 1.5, -2])
            load = Select(tuple(guards), load, Const(outside, load.dtype))
            array = np.where(holds, array, outside)
        return Known(cast(load, "float32"), array)

    def _guard(self):
        axis, other = self._pick(self._axes), self._pick(self._axes)
        bound = self._pick(range(axis.extent))
        simple = [bound - axis.var, axis.var - bound] * 2
        return self._pick(
            [*simple, bound - axis.var - other.var, axis.var - other.var, -(axis.var % 2)]
        )

    def _at(self, index):
        return Index.of(index).evaluate(dict(self._grid)) + self._grid["i"] * 0

    def _array(self, shape):
        """An input, or a stage that computes on one or pads one."""
        kind, name = self._pick(["input", "input", "exp", "pad"]), f"x{len(self._buffers)}"
        buffer = Buffer.of(name, self._dtype, *shape)
        self._buffers.append(buffer)
        self.inputs.append(self._rng.uniform(-1, 1, shape).astype(self._dtype))
        axes, array = tuple(map(Axis, "abc", shape)), self.inputs[-1].astype(np.float64)
        value = buffer.at(*(axis.var for axis in axes))
        if kind == "exp":
            value, array = apply("exp", cast(value, "float32")), np.exp(array)
        elif kind == "pad":
            value, array[0] = Select((axes[0].var - 1,), value, Const(0.5, self._dtype)), 0.5
        if kind != "input":
            self._stages.append(Stage.of(f"{name}_{kind}", axes, value))
            value = self._stages[-1].write
        return Known(value, array)
