"""What the steps call beside torch's own operators and the kernels."""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .attending import attended, hides_the_future
from .attending import key_masks as key_masks
from .forms import flattened

_PLAIN_FORMATS, _ND = (0, 2, 30), 2
_ALIGNMENT = 512
# The least number that rounds to infinity.
_BEYOND_FLOAT16 = 65520.0


def view(buffer: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return buffer.as_strided(shape, strides, buffer.storage_offset() + offset)


def empty(shape: Any, strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def laid(tensor: Tensor, shape: Any, strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The tensor in the layout that was recorded, because kernels see raw memory.

    Another device or release may lay a result out in another way.
    """
    if tensor.device.type == "npu":
        vendor = importlib.import_module("torch_npu")
        if int(vendor.get_npu_format(tensor)) not in _PLAIN_FORMATS:
            tensor = vendor.npu_format_cast(tensor, _ND)
    if tensor.shape != shape:
        tensor = tensor.reshape(shape)
    if tensor.dtype == dtype and has_strides(tensor, strides) and not tensor.is_conj():
        return tensor
    return empty(shape, strides, dtype, tensor.device).copy_(tensor)


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    return lie_alike(tensor.shape, tensor.stride(), strides)


def lie_alike(shape: Sequence[int], ours: Sequence[int], theirs: Sequence[int]) -> bool:
    return ours == theirs or all(
        n == 1 or a == b for n, a, b in zip(shape, ours, theirs, strict=True)
    )


def has_native(name: str, device: torch.device) -> bool:
    return device.type == "npu" and hasattr(torch.ops.npu, name)


def literal(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def draw(keep: float, layouts: Sequence[tuple[Any, Any]], device: torch.device) -> list[Tensor]:
    """Dropout's masks, as bools. The NPU's own have a bit for an element, which suits no kernel.

    On the CPU they are drawn one by one, and so are eager's.
    """
    sizes = [-(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT for shape, _ in layouts]
    whole = torch.empty(sum(sizes), dtype=torch.bool, device=device)
    starts = itertools.accumulate(sizes, initial=0)
    masks = [view(whole, *layout, at) for layout, at in zip(layouts, starts, strict=False)]
    for each in masks if device.type == "cpu" else [whole]:
        each.bernoulli_(keep)
    return masks


def masked(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return x * mask * scale


def widened(x: Tensor) -> Tensor:
    """A float16 gradient in float32. One that was never rounded overflows as if it had been.

    So loss scaling skips the steps that it would skip in eager PyTorch.
    """
    if x.dtype == torch.float16:
        return x.float()
    return torch.where(x.abs() >= _BEYOND_FLOAT16, x * math.inf, x)


def check_labels(labels: Tensor, classes: int, ignored: int) -> None:
    """Raise if a label is outside the classes. One copy to the host costs less than launches."""
    labels = labels.cpu().long()
    strays = labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]
    if len(strays):
        raise IndexError(f"Target {int(strays[0])} is out of bounds.")


def check_probabilities(x: Tensor, name: str) -> None:
    if not bool((x.clamp(0, 1) == x).all()):
        raise RuntimeError(f"all elements of {name} should be between 0 and 1")


def rms_norm(x: Tensor, weight: Tensor | None, dims: int, eps: float) -> Any:
    if weight is not None and _suits_rms_norm(x, weight):
        return torch.ops.npu.npu_rms_norm(x, weight, eps)
    wide = _wide(x)
    rstd = torch.rsqrt((wide * wide).mean([*range(-dims, 0)], keepdim=True) + eps)
    return (wide * rstd if weight is None else wide * rstd * weight), rstd


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor, dims: int
) -> Any:
    if weight is not None and _suits_rms_norm(x, weight):
        return torch.ops.npu.npu_rms_norm_backward(grad, x, weight, rstd)
    unit, grad = _wide(x) * rstd, _wide(grad)
    scaled = grad if weight is None else grad * weight
    to_x = (scaled - unit * (scaled * unit).mean([*range(-dims, 0)], keepdim=True)) * rstd
    return to_x, None if weight is None else (grad * unit).sum_to_size(weight.shape)


def _suits_rms_norm(x: Tensor, weight: Tensor) -> bool:
    return has_native("npu_rms_norm", x.device) and weight.dtype == x.dtype and 2 <= x.dim() <= 8


def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    """Batch norm that saves the inverse deviation, where the vendor's saves the variance."""
    training, _, eps = rest
    running = [each.clone() if training and each is not None else each for each in (mean, var)]
    y = functional.batch_norm(x, running[0], running[1], weight, bias, *rest)
    if training:
        var, mean = torch.var_mean(_wide(x), [0, *range(2, x.dim())], correction=0)
    return y, mean.clone(), torch.rsqrt(_wide(var) + eps), *running


def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Any, mean: Tensor, invstd: Tensor, training: bool, eps: float
) -> Any:
    """Batch norm's gradients. An NPU runs the forward pass again, to get what the vendor saves."""
    weight, dims = x.new_ones(x.shape[1]) if weight is None else weight, [0, *range(2, x.dim())]
    if not training:
        mean, scale = (each.view(-1, *[1] * (x.dim() - 2)) for each in (mean, invstd * weight))
        return grad * scale, (grad * (x - mean)).sum(dims) * invstd, grad.sum(dims)
    if x.device.type == "cpu":
        rest = None, None, mean, invstd, True, eps, [True] * 3
        return torch.ops.aten.native_batch_norm_backward(grad, x, weight.to(mean.dtype), *rest)
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in (x, weight, torch.zeros_like(weight))]
        y = functional.batch_norm(leaves[0], None, None, leaves[1], leaves[2], True, 0.0, eps)
    return torch.autograd.grad(y, leaves, grad)


def native_layer_norm_backward(grad: Tensor, x: Tensor, shape: Any, *rest: Any) -> Any:
    """Layer norm's gradients. Only the CPU wants the statistics in the parameters' type."""
    mean, rstd, weight, *_ = rest
    if x.device.type == "cpu":
        mean, rstd = (each.to((x if weight is None else weight).dtype) for each in (mean, rstd))
    return torch.ops.aten.native_layer_norm_backward(grad, x, shape, mean, rstd, *rest[2:])


def is_causal(mask: Tensor) -> bool:
    """Whether a square mask shows each query just the keys up to its own. It waits for the NPU."""
    return hides_the_future(~mask)


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, causal: bool, **options: Any
) -> Any:
    """Attention. What the device's own gradient needs stays in the graph of the second result."""
    with torch.enable_grad():
        q, k, v = (each.detach().requires_grad_() for each in (q, k, v))
        y = functional.scaled_dot_product_attention(
            q, k, v, None if causal else mask, dropout, causal, **options
        )
    return y.detach(), y, q, k, v


def masked_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """Attention that was written out. It takes what `attended` does, and gives as `attention`."""
    vendor = has_native("npu_fusion_attention", q.device) and torch.ops.npu.npu_fusion_attention
    with torch.enable_grad():
        q, k, v = (each.detach().requires_grad_() for each in (q, k, v))
        y = attended(vendor, q, k, v, *rest)
    return y.detach(), y, q, k, v


def attention_backward(grad: Tensor, y: Tensor, *leaves: Tensor) -> Any:
    return torch.autograd.grad(y, leaves, grad, retain_graph=True)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def default_loss(output: Any) -> Any:
    """The loss where none is given: the output's own `loss`, or else its mean square."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return own if isinstance(own, Tensor) else mean_square(output)


def mean_square(output: Any) -> Any:
    """The mean square of the output. Those of several outputs are added."""
    tensors: list[Tensor] = []
    flattened(output, tensors, {})
    first, *others = (each.square().mean() for each in tensors if each.is_floating_point())
    return sum(others, first)
