"""Random inputs and the comparison of results. Only trials need it, and not a user's package."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_PERIOD, _CHUNK = 1_048_573, 1 << 18
# Larger values stand for a mask, and would hide any error beside them.
_ORDINARY = 5e3


def integer_bound(shapes: Iterable[Sequence[int]]) -> int:
    """Integers below it are valid as classes of any of these."""
    return min([7, *(shape[-1] for shape in shapes if shape and shape[-1] > 1)])


def sample(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    generator: torch.Generator,
    bound: int,
    positive: bool,
) -> Tensor:
    """A large one repeats, with a period that is prime."""
    count = min(size := math.prod(shape), _PERIOD)
    if not dtype.is_floating_point:
        values = torch.randint(2 if dtype == torch.bool else bound, (count,), generator=generator)
    elif positive:
        values = torch.rand(count, generator=generator) * 0.8 + 0.1
    else:
        values = torch.randn(count, generator=generator)
    return values.to(dtype).repeat(-(-size // max(count, 1))).as_strided(shape, strides)


def disagreement(
    ours: Tensor, right: Tensor, limit: float, whole: Tensor | None = None
) -> tuple[str, float]:
    """How flat values are wrong, if they are, and the share of the right ones that is no NaN.

    `limit` is a share of the value and of the largest ordinary one, in `whole` if that is given.
    """
    if not right.is_floating_point():
        flipped = int((ours != right).sum())
        return f"has {flipped} wrong elements" * bool(flipped), 1.0
    some = (right if whole is None else whole)[
        :: len(right if whole is None else whole) // _PERIOD + 1
    ].abs()
    ordinary = torch.cat([some[some < _ORDINARY], some.new_zeros(1)])
    scale, unknown = max(float(ordinary.max()), 1e-30), 0
    for got, wanted in zip(ours.split(_CHUNK), right.split(_CHUNK), strict=True):  # type: ignore[no-untyped-call]
        errors = (got - wanted).abs_() / wanted.abs().add_(scale)
        if not (worst := float(errors.max())) <= limit:
            unknown += int(wanted.isnan().sum())
            worst = float(errors.masked_fill_(wanted.isnan() | (got == wanted), 0).max())
        if math.isnan(worst):
            return "has elements that are unwritten or not finite", 0.0
        if worst > limit:
            return f"is off by {worst:.2g} of its size, and the limit is {limit:g}", 0.0
    return "", 1 - unknown / max(len(right), 1)
