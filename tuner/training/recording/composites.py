"""Operators that PyTorch takes apart in another way for each device, recorded as an NPU has them.

Each is then one of `standalone.operators`, whose results are the same on every device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nltsp.errors import InputError
from tuner.training.ops import InnerWork, View, causal_share
from tuner.training.recording.recorder import Recorder, aten


def composites(recorder: Recorder) -> dict[str, Callable[..., Any]]:
    """The function that is recorded in place of each of these ATen operators."""

    def new(like: Tensor | None, *shape: int, dtype: torch.dtype | None = None) -> Tensor | None:
        with recorder.paused():
            if like is None:
                return None
            return like.new_empty(shape, dtype=dtype) if shape else torch.empty_like(like)

    def emit(word: str, args: Any, results: Any, **marks: Any) -> Any:
        return recorder.emit(f"operators.{word}", args, results, **marks)

    def dropout(x: Tensor, p: float, train: bool) -> Tensor:
        if not train or p in (0, 1):
            return x * 0 if train and p else x
        with recorder.paused():
            mask = torch.empty_like(x, dtype=torch.bool)
        emit(
            "draw",
            (1 - p, [(tuple(mask.shape), mask.stride())], x.device),
            [mask],
            random=True,
            is_listed=True,
        )

        def masked(each: Tensor) -> Any:
            return emit("masked", (each, mask, 1 / (1 - p)), [new(each)])

        return _apply(lambda: (masked(x)[0], masked), x)

    def rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: Any = None) -> Tensor:
        def forward() -> Any:
            rows = [*x.shape[: -len(shape)], *[1] * len(shape)]
            small = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
            results = [new(x, *x.shape), new(x, *rows, dtype=_wide(x))]
            args = x, weight, len(shape), small if eps is None else eps
            y, rstd = emit("rms_norm", args, results)
            return y, lambda grad: emit(
                "rms_norm_backward",
                (grad, x, weight, rstd, len(shape)),
                [new(x, *x.shape), new(weight)],
            )

        return _apply(forward, x, weight)

    def batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        *running, training, momentum, eps, _ = rest

        def forward() -> Any:
            statistics = [new(x, x.shape[1], dtype=_wide(x)) for _ in range(2)]
            args = x, weight, bias, *running, training, momentum, eps
            results = [new(x), *statistics, *(each if training else None for each in running)]
            y, mean, invstd, *_ = emit("batch_norm", args, results)
            return y, lambda grad: emit(
                "batch_norm_backward",
                (grad, x, weight, mean, invstd, training, eps),
                [new(x), new(weight), new(bias)],
            )

        return _apply(forward, x, weight, bias)

    looked_at: dict[View, View] = {}

    def whether_causal(mask: Tensor) -> View:
        """A handle for whether a call's mask is causal, because the kernel then skips half.

        Hugging Face's models ask that themselves, but not while they are recorded.
        """
        if (view := recorder.view(mask)) not in looked_at:
            work = InnerWork(2, 2 * view.size_bytes, view.size_bytes)
            (looked_at[view],) = emit("is_causal", (mask,), [], handles=1, eager=False, inner=work)
        return looked_at[view]

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        rest: tuple[Any, ...] = attn_mask, dropout_p, is_causal
        if attn_mask is not None and attn_mask.requires_grad:
            return aten._scaled_dot_product_attention_math(q, k, v, *rest, **options)[0]  # type: ignore[no-any-return]
        if attn_mask is not None and is_causal:
            raise InputError("attention is given both a mask and is_causal=True. Keep to one.")
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            is_square = attn_mask.shape[-2:] == (q.shape[-2],) * 2 == (k.shape[-2],) * 2
            if is_square and attn_mask.stride(-2) and causal_share(q.shape[-2]) < 1:
                rest = attn_mask, dropout_p, whether_causal(attn_mask)

        def forward() -> Any:
            batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3])  # type: ignore[no-untyped-call]
            heads = [max(q.shape[-3], k.shape[-3])] if q.dim() > 2 else []
            result = new(q, *batch, *heads, q.shape[-2], v.shape[-1])
            share = causal_share(q.shape[-2]) if is_causal else 1.0
            marks = {"kwargs": options, "handles": 4, "random": dropout_p > 0, "work_share": share}
            y, *handles = emit("attention", (q, k, v, *rest), [result], **marks)
            return y, lambda grad: emit(
                "attention_backward",
                (grad, *handles),
                [new(t, *t.shape) for t in (q, k, v)],
                work_share=share,
            )

        return _apply(forward, q, k, v)

    def one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
        """`one_hot` with a check. On tensors without data, PyTorch's own accepts any label."""
        classes = int(labels.max()) + 1 if num_classes == -1 else num_classes
        result = new(labels, *labels.shape, classes, dtype=torch.int64)
        return recorder.emit("aten.one_hot.default", (labels, classes), [result])[0]  # type: ignore[no-any-return]

    return {
        "one_hot": one_hot,
        "dropout": dropout,
        "dropout_": lambda x, p, train: x.copy_(dropout(x, p, train)) if train and p else x,
        "rms_norm": rms_norm,
        "batch_norm": batch_norm,
        "scaled_dot_product_attention": attention,
    }


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, *operands: Any) -> Any:
        result, ctx.gradients = run()
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise InputError(
                "the step takes a gradient with create_graph=True through dropout, attention, or "
                "an RMS or batch norm, whose second gradients cannot be recorded. Fuse a part."
            )
        return None, *ctx.gradients(grad)


def _apply(run: Callable[[], Any], *operands: Tensor | None) -> Tensor:
    """`run` gives the result, and a function from its gradient to those of the operands."""
    return _Recorded.apply(run, *operands)  # type: ignore[no-any-return, no-untyped-call]
