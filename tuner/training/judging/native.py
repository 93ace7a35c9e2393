"""Find a fused operator of torch_npu's that gives the same values as a rewrite.

The formulas and conditions are from the documents of torch_npu 2.7.1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nltsp.ir.values.nodes import Const
from tuner.training.ops import Op, View
from tuner.training.rewrite import Rewrite
from tuner.training.standalone.operators import rms_norm
from tuner.training.standalone.samples import compared

_LIMIT = 2e-5
# Only on small inputs can one epsilon be told from another.
_SCALES = (1.0, 1e-3)


@dataclass(frozen=True)
class _Operator:
    """An operator that takes `rows` matrices, `weights` vectors, and perhaps an epsilon."""

    name: str
    rows: int
    weights: int
    formula: Callable[..., Sequence[Tensor]]
    rest: tuple[Any, ...] = ()
    only_epsilon: float | None = None


def _add_layer_norm(a: Tensor, b: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> Any:
    return *torch.native_layer_norm(a + b, gamma.shape, gamma, beta, eps), a + b


_OPERATORS = (
    _Operator("npu_rms_norm", 1, 1, lambda x, gamma, eps: rms_norm(x, gamma, 1, eps)),
    _Operator("npu_add_rms_norm", 2, 1, lambda a, b, w, eps: (*rms_norm(a + b, w, 1, eps), a + b)),
    _Operator("npu_add_layer_norm", 2, 2, _add_layer_norm, (True,), 1e-5),
    _Operator(
        "npu_swiglu", 1, 0, lambda x: [functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]]
    ),
)


def native_of(
    rewrite: Rewrite, inputs: Callable[[], list[Tensor]], compute: Callable[[list[Tensor]], Any]
) -> Op | None:
    """The vendor's operator for a rewrite, or None. `compute` gives eager's results."""
    views = [rewrite.layouts[buffer] for buffer in rewrite.inputs]
    kernels = rewrite.lowered.kernels
    if (
        len(kernels) != 1
        or kernels[0].is_product
        or not 0 < len(views) <= 4
        or len({v.dtype for v in views}) > 1
    ):
        return None
    if not (candidates := list(_candidates(rewrite, views))):
        return None
    samples = [[each * scale for each in inputs()] for scale in _SCALES]
    expected = [compute(each) for each in samples]
    for operator, args in candidates:
        found = [
            _places(operator, args, views, *pair) for pair in zip(samples, expected, strict=True)
        ]
        if found[0] and found[0] == found[1]:
            results = [
                None if at is None else rewrite.layouts[rewrite.wanted[at]] for at in found[0]
            ]
            if all(r is None or r.dtype in (views[0].dtype, "float32") for r in results):
                name, phase = f"npu.{operator.name}.default", rewrite.members[0].phase
                is_listed = len(results) > 1
                return Op(
                    name, args + operator.rest, {}, tuple(results), phase, is_listed=is_listed
                )
    return None


def _candidates(rewrite: Rewrite, views: list[View]) -> Iterator[tuple[_Operator, tuple[Any, ...]]]:
    (group,) = (kernel.group for kernel in rewrite.lowered.kernels)
    rows = [view for view in views if view.size == max(v.size for v in views)]
    weights = [view for view in views if view not in rows]
    width = weights[0].size if weights else rows[0].shape[-1] if rows[0].shape else 0
    if not width or rows[0].size % width or any(view.size != width for view in weights):
        return
    if "float" not in rows[0].dtype or not all(
        rewrite.layouts[b].is_row_major for b in rewrite.wanted
    ):
        return
    matrices = [View.dense(v.buffer, v.dtype, (v.size // width, width)) for v in rows]
    vectors = [View.dense(view.buffer, view.dtype, (width,)) for view in weights]
    numbers = [node.number for node in group.nodes if isinstance(node, Const)]
    small = [float(f"{number:.6g}") for number in numbers if 0 < number < 0.01]
    for operator in (o for o in _OPERATORS if (o.rows, o.weights) == (len(rows), len(weights))):
        if not weights:
            size = prod(group.extents[name] for name in group.axes)
            if not width % 2 and not group.inner and 2 * size == rows[0].size:
                yield operator, tuple(matrices)
        for eps in (eps for eps in small if group.inner and operator.only_epsilon in (None, eps)):
            yield from ((operator, (*matrices, *own, eps)) for own in permutations(vectors) if own)


def _places(
    operator: _Operator, args: tuple[Any, ...], views: list[View], given: list[Tensor], wanted: Any
) -> list[int | None]:
    """The wanted buffer that each result equals. The list is empty unless all are matched."""
    tensors = {view.buffer: tensor for view, tensor in zip(views, given, strict=True)}
    operands = [
        tensors[a.buffer].as_strided(a.shape, a.strides) if isinstance(a, View) else a for a in args
    ]
    places: list[int | None] = []
    for result in (each.flatten() for each in operator.formula(*operands)):
        same = (at for at, each in enumerate(wanted) if each.numel() == len(result))
        places.append(
            next(
                (at for at in same if not compared(result, wanted[at].flatten(), _LIMIT).reason),
                None,
            )
        )
    return places if {*range(len(wanted))} <= {*places} else []
