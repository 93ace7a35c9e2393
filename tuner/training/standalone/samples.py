"""Random inputs and the comparison of results. Only trials need it, and not a user's package."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PERIOD, _CHUNK = 1_048_573, 1 << 18
# Larger values stand for a mask, and would hide any error beside them.
_ORDINARY = 5e3
# The share of a result's elements in which rounding may show, with inputs of both signs.
ILL_CONDITIONED = 1e-3


def sample(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    generator: torch.Generator,
    bound: int,
    positive: bool,
) -> Tensor:
    """A random tensor. A large one repeats, with a period that is prime."""
    count = min(size := math.prod(shape), _PERIOD)
    if not dtype.is_floating_point:
        values = torch.randint(2 if dtype == torch.bool else bound, (count,), generator=generator)
    elif positive:
        values = torch.rand(count, generator=generator) * 0.8 + 0.1
    else:
        values = torch.randn(count, generator=generator)
    return values.to(dtype).repeat(-(-size // max(count, 1))).as_strided(shape, strides)


def poisoned(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A filled tensor in place of `empty`, so that an element that is not written shows."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return tensor.fill_(torch.nan if dtype.is_floating_point else 90)


class Comparison(NamedTuple):
    """How values are wrong, if they are; and the shares that are wrong, and that could be told."""

    reason: str
    wrong: float
    known: float


def compared(ours: Tensor, right: Tensor, limit: float, whole: Tensor | None = None) -> Comparison:
    """Compare flat values. Where the right one is NaN, any will do.

    `limit` is a share of the value and of the largest ordinary one, in `whole` if that is given.
    """
    count, whole = max(len(right), 1), right if whole is None else whole
    if not right.is_floating_point():
        wrong = int((ours != right).sum())
        return Comparison(f"has {wrong} wrong elements" if wrong else "", wrong / count, 1)
    some = whole[:: len(whole) // _PERIOD + 1].abs()
    scale = float(torch.cat([some[some < _ORDINARY], some.new_full((1,), 1e-30)]).max())
    worst, wrong, unknown = 0.0, 0, 0
    for start in range(0, len(right), _CHUNK):
        got, wanted = ours[start : start + _CHUNK], right[start : start + _CHUNK]
        errors = (got - wanted).abs_() / wanted.abs().add_(scale)
        if not errors.max() <= limit:
            errors.masked_fill_(wanted.isnan() | (got == wanted), 0)
            if errors.isnan().any():
                return Comparison("has elements that are unwritten or not finite", 1, 0)
            worst, wrong = max(worst, float(errors.max())), wrong + int((errors > limit).sum())
            unknown += int(wanted.isnan().sum())
    reason = f"is off by {worst:.2g} of its size, and the limit is {limit:g}" if wrong else ""
    return Comparison(reason, wrong / count, 1 - unknown / count)
