"""Attention that was written out, by the vendor's kernel wherever the masks' values allow it.

The conditions on `npu_fusion_attention` are from its documents. It has never been called on an NPU.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# What is done to the scaled scores: "add" a tensor, or put a number where a mask says "hide", or
# where it does not say "show". The tensor has four dimensions.
MaskStep = tuple[Tensor, str, float]
# A key with a score this low gets no share at all.
HIDING = -1e9
# Beside a larger bias, rounding would take digits from the scores that matter.
_SMALL_BIAS = 8.0
# The vendor's mode for causal attention, which takes a mask of this size whatever the length.
_CAUSAL_MODE, _CAUSAL_SIZE = 2, 2048


@dataclass(frozen=True)
class KeyMasks:
    """The steps as one mask of `hidden` keys and one `bias`, which is added before scaling.

    Unless they `fit`, some query sees no key, or only keys with a large bias. The vendor's kernel
    then gives another result than the steps do.
    """

    steps: Sequence[MaskStep]
    fit: bool = True
    hidden: Tensor | None = None
    bias: Tensor | None = None
    is_causal: bool = False


def key_masks(
    steps: Sequence[MaskStep], shape: Sequence[int], dtype: torch.dtype, scale: float
) -> KeyMasks:
    """Look at the masks of scores of this shape, which waits for the device."""
    masks = [each if way == "hide" else ~each for each, way, _ in steps if way != "add"]
    biases = [each for each, way, _ in steps if way == "add"]
    hidden = functools.reduce(torch.logical_or, masks) if masks else None
    bias = functools.reduce(torch.add, biases) if biases else None
    batch, heads, rows, keys = shape
    if bias is not None:
        seen = bias if hidden is None else bias.where(~hidden, -math.inf)
        if not float(seen.amax(-1).abs().amax()) <= _SMALL_BIAS:
            return KeyMasks(steps, fit=False)
        least = max(HIDING / scale, torch.finfo(dtype).min)
        # A bias with a row for each query is large, and as a mask it may turn out to be causal.
        low = seen <= max(least * scale, torch.finfo(seen.dtype).min) if seen.shape[2] > 1 else None
        if low is not None and (low | (seen == 0)).all():
            hidden, bias = low, None
        else:
            sizes = (batch, heads, 1) if bias.shape[2] == 1 else (len(bias), heads, rows)
            bias = (bias / scale).to(dtype).expand(*sizes, keys).clamp(min=least).contiguous()
    if hidden is None:
        return KeyMasks(steps, bias=bias)
    if hidden.shape[2:] == (keys, keys) == (rows, keys) and hides_the_future(hidden):
        return KeyMasks(steps, bias=bias, is_causal=True)
    if not biases and hidden.all(-1).any():
        return KeyMasks(steps, fit=False)
    own = hidden.shape[:2] if hidden.shape[1] == 1 else (batch, heads)
    return KeyMasks(steps, hidden=hidden.expand(*own, rows, keys).contiguous(), bias=bias)


def hides_the_future(hidden: Tensor) -> bool:
    """Whether a square mask hides just the keys after each query."""
    return torch.equal(hidden, _future(hidden.shape[-1], hidden.device).expand_as(hidden))


@functools.lru_cache(8)
def _future(size: int, device: torch.device) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device=device).triu(1)


def attended(
    vendor: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: KeyMasks | None,
    scale: float,
    dropout: float,
) -> Tensor:
    """Attention over batch, heads and tokens. `vendor` is `npu_fusion_attention`, or False."""
    masks = masks or KeyMasks(())
    if not masks.fit:
        return _written_out(q, k, v, masks.steps, scale, dropout)
    if vendor:
        return _by_the_vendor(vendor, (q, k, v), masks, scale, dropout)
    hidden = _future(k.shape[2], q.device) if masks.is_causal else masks.hidden
    bias = q.new_zeros(1, 1) if masks.bias is None else masks.bias * scale
    bias = bias if hidden is None else bias.where(~hidden, -math.inf)
    return functional.scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale)


def _by_the_vendor(
    vendor: Any, operands: Sequence[Tensor], masks: KeyMasks, scale: float, dropout: float
) -> Tensor:
    q = operands[0]
    tokens_first = not all(each.is_contiguous() for each in operands)
    y: Tensor = vendor(
        *(each.transpose(1, 2) if tokens_first else each for each in operands),
        q.shape[1],
        "BSND" if tokens_first else "BNSD",
        pse=masks.bias,
        atten_mask=_future(_CAUSAL_SIZE, q.device) if masks.is_causal else masks.hidden,
        scale=scale,
        keep_prob=1 - dropout,
        sparse_mode=_CAUSAL_MODE if masks.is_causal else 0,
    )[0]
    return y.transpose(1, 2) if tokens_first else y


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, steps: Sequence[MaskStep], scale: float, dropout: float
) -> Tensor:
    scores = q @ k.transpose(2, 3) * scale
    for each, way, fill in steps:
        if way == "add":
            scores = scores + each
        else:  # The scores may have been widened for a number that half precision lacks.
            scores = scores.float() if -math.inf < fill < torch.finfo(scores.dtype).min else scores
            scores = scores.masked_fill(each if way == "hide" else ~each, fill)
    shares = scores.softmax(-1, dtype=torch.float32).to(v.dtype)
    return functional.dropout(shares, dropout) @ v
