"""The matrices of Winograd's algorithms along one axis, by Toom and Cook's construction."""

import functools
from fractions import Fraction
from math import prod

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
# With more products than this, the transforms round too much.
MAX_PRODUCTS = len(_POINTS) + 1

Matrix = list[list[Fraction]]
# Those for the data, for the weights and for the result.
Matrices = tuple[Matrix, Matrix, Matrix]


@functools.cache
def transforms(m: int, taps: int = 3, stride: int = 1) -> Matrices:
    """The matrices that give `m` outputs of a window that moves by `stride`.

    Each phase, which is every `stride`th tap and element, is a convolution of its own.
    """
    data, weights, result = Matrix(), Matrix(), [list[Fraction]() for _ in range(m)]

    def spread(row: list[Fraction], phase: int, length: int) -> list[Fraction]:
        whole = [Fraction(0)] * length
        whole[phase : phase + stride * len(row) : stride] = row
        return whole

    for phase in range(stride):
        own = _of_one_phase(m, len(range(phase, taps, stride)))
        data += [spread(row, phase, stride * (m - 1) + taps) for row in own[0]]
        weights += [spread(row, phase, taps) for row in own[1]]
        result = [row + more for row, more in zip(result, own[2], strict=True)]
    return data, weights, result


def _of_one_phase(m: int, taps: int) -> Matrices:
    if taps == 1:
        same = [[Fraction(row == column) for column in range(m)] for row in range(m)]
        return same, [[Fraction(1)]] * m, same
    points = [Fraction(point) for point in _POINTS[: m + taps - 2]]

    def with_roots(roots: list[Fraction]) -> list[Fraction]:
        polynomial = [Fraction(1)] + [Fraction(0)] * len(points)
        for root in roots:
            polynomial = [
                up - root * own
                for up, own in zip([Fraction(0), *polynomial], polynomial, strict=False)
            ]
        return polynomial

    def powers(count: int) -> Matrix:
        at_infinity = [Fraction(power == count - 1) for power in range(count)]
        return [[point**power for power in range(count)] for point in points] + [at_infinity]

    others = [[other for other in points if other != point] for point in points]
    scales = [
        prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)
    ]
    data = [with_roots(rest) for rest in [*others, points]]
    weights = [
        [x / scale for x in row] for row, scale in zip(powers(taps), [*scales, 1], strict=True)
    ]
    return data, weights, [list(column) for column in zip(*powers(m), strict=True)]
