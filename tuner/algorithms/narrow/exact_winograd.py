"""Winograd's algorithm for bytes, which is exact.

The matrices are scaled to whole numbers, so the data and the weights fit in 16 bits. The results
are then a multiple of the sums, modulo 2³². That gives the sums if they leave room for the
multiple's factors of two.
"""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from math import isqrt, lcm, prod

from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Const, Value, apply, cast, uncast
from nltsp.ir.values.queries import names
from tuner.algorithms import winograd
from tuner.algorithms.winograd import Transforms
from tuner.algorithms.winograd.toom_cook import Matrices, transforms

_TILES = (2, 4)
# The magnitude of a signed byte, and so of an unsigned one less this.
_BYTE = 128
# Each of the two passes over the weights may make them this much larger.
_MAX_GROWTH = isqrt(int(DType.INT16.most) // _BYTE)


def algorithms(direct: Algorithm, least_saving: float) -> Iterator[Algorithm]:
    """One algorithm for each size of tile that needs `least_saving` times fewer products."""
    for stage in direct.stages:
        if stage.value.dtype is not DType.INT32 or not (found := winograd.match(direct, stage)):
            continue
        terms, data = prod(axis.extent for axis in stage.reduce), uncast(found.data).dtype
        if found.window != (3, 1):
            continue
        if varies(terms) or not data.is_byte or uncast(found.weight).dtype is not DType.INT8:
            continue
        own = tuple(axis for axis in stage.axes if axis.name in names(found.weight))
        centre = Const(data.least + _BYTE, DType.INT32)
        weights = apply("mul", found.weight, centre)
        removed = Stage.of(f"{stage.name}_removed", own, weights, stage.reduce)
        for m in (m for m in _TILES if 9 * m**2 >= least_saving * (m + 2) ** 2):
            matrices, multiple = _whole(m)
            twos = multiple & -multiple
            if terms * _BYTE**2 * twos > DType.INT32.most:
                continue
            rule = _Whole(matrices, centre, multiple, removed.write)
            name, before = f"winograd{m}", (removed,) if centre.number else ()
            made = winograd.transformed(direct, stage, found, rule, before)
            yield replace(made, name=name)
        return


def _whole(m: int) -> tuple[Matrices, int]:
    """Matrices of whole numbers, and the multiple of the sums that they give.

    As much of the scale as fits goes into the weights, where it costs nothing.
    """
    data, weights, result = transforms(m)
    whole = lcm(*(x.denominator for row in weights for x in row))

    def fits(row: list[Fraction], scale: int) -> bool:
        is_whole = not whole % scale and all((x * scale).denominator == 1 for x in row)
        return is_whole and sum(map(abs, row)) * scale <= _MAX_GROWTH

    scales = [max(n for n in range(1, whole + 1) if fits(row, n)) for row in weights]
    weights = [[x * scale for x in row] for row, scale in zip(weights, scales, strict=True)]
    result = [[x * whole / n for x, n in zip(row, scales, strict=True)] for row in result]
    return (data, weights, result), whole**2


class _Whole(Transforms):
    def __init__(self, matrices: Matrices, centre: Const, multiple: int, removed: Value) -> None:
        super().__init__(matrices, DType.INT16)
        self._centre, self._multiple, self._removed = centre, multiple, removed

    def data(self, element: Value) -> Value:
        wide, centre = cast(element, self.dtype), Const(self._centre.number, self.dtype)
        return apply("sub", wide, centre) if centre.number else wide

    def result(self, value: Value) -> Value:
        twos = self._multiple & -self._multiple
        inverse = (pow(self._multiple // twos, -1, 2**32) + 2**31) % 2**32 - 2**31
        value = value if inverse == 1 else apply("mul", value, Const(inverse, value.dtype))
        value = apply("rshift", value, Const(twos.bit_length() - 1, value.dtype))
        return apply("add", value, self._removed) if self._centre.number else value
