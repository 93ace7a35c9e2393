"""Training's own formulas for operators, in terms of simpler operators.

Any operator that is not here is read by the importers' rule for it (see `by_rule`), or else by
PyTorch's decomposition. The tables at the end say why each formula is needed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.training.kernels.primitives import UnfusibleError
from tuner.training.standalone import operators

_GELU_TANH = math.sqrt(2 / math.pi)


def _element(x: Tensor, dims: Sequence[int], share: float) -> Tensor:
    """For each sum over the dims, the element that lies this far along all of them."""
    for dim in dims:
        x = x.narrow(dim, int(x.shape[dim] * share), 1)
    return x.float()


def _row_mean(x: Tensor, dims: list[int]) -> Tensor:
    """The mean of each row. In float32 it sums distances from one element, to keep digits."""
    if x.dtype != torch.float32:
        return x.float().mean(dims, True)
    first = _element(x, dims, 0)
    return first + (x - first).mean(dims, True)


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """Variance and mean: in two passes along rows, and otherwise in one, of shifted values."""
    dims = sorted(d % x.dim() for d in dim or range(x.dim()))
    count = math.prod(x.shape[d] for d in dims)
    if dims[0] > 0 and dims == [*range(dims[0], x.dim())]:
        mean = _row_mean(x, dims)
        variance = (x.float() - mean).square().mean(dims, True)
    else:
        # An outlier in the place of a typical value would make the variance cancel.
        a, b, c = (_element(x, dims, share) for share in (0.3, 0.5, 0.7))
        median = torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))
        shift = (near := x.float() - median).mean(dims, True)
        mean = median + shift
        variance = (near.square().mean(dims, True) - shift * shift).relu()
    if count <= (correction := 1 if correction is None else correction):
        raise UnfusibleError("it has too few values for a variance")
    both = variance * (count / (count - correction)), mean
    return both if keepdim else [each.squeeze(dims) for each in both]


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    dims = [*range(-len(shape), 0)]
    mean, x = _row_mean(x, dims), x.float()
    rstd = torch.rsqrt((x - mean).square().mean(dims, True) + eps)
    return _affine((x - mean) * rstd, weight, bias), mean, rstd


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    mean, rstd, weight, _, _ = rest
    dims, unit, grad = [*range(-len(shape), 0)], (x - mean) * rstd, grad.float()
    scaled = _affine(grad, weight, None)
    to_x = (scaled - scaled.mean(dims, True) - unit * (scaled * unit).mean(dims, True)) * rstd
    return to_x, (grad * unit).sum_to_size(shape), grad.sum_to_size(shape)


def _batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    mean, variance = running
    if training:
        variance, mean = _var_mean(x, [0, *range(2, x.dim())], correction=0)
        count = x.numel() / x.shape[1]
        running = [
            None if old is None else old * (1 - momentum) + new * momentum
            for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True)
        ]
    invstd = torch.rsqrt(variance.float() + eps)
    scale = _affine(invstd, weight, None)
    y = _affine(x.float() - _channels(mean, x), _channels(scale, x), _channels(bias, x))
    return y, mean, invstd, *running


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    mean, invstd, training, _ = rest
    dims, share = [0, *range(2, x.dim())], x.shape[1] / x.numel()
    centred, grad = x.float() - _channels(mean, x), grad.float()
    to_bias, to_weight = grad.sum(dims), (grad * centred).sum(dims) * invstd
    if training:
        slope = _channels(to_weight * invstd * share, x)
        grad = grad - _channels(to_bias * share, x) - centred * slope
    return grad * _channels(_affine(invstd, weight, None), x), to_weight, to_bias


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _channels(values: Any, x: Tensor) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (x.dim() - 2))


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return torch.sigmoid(x * (x * x * (2 * _GELU_TANH * 0.044715) + 2 * _GELU_TANH))
    return torch.erf(x * math.sqrt(0.5)) * 0.5 + 0.5


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x := x.float(), approximate)
    if approximate == "tanh":
        slope = (gate - gate * gate) * (x * x * (6 * _GELU_TANH * 0.044715) + 2 * _GELU_TANH)
    else:
        slope = torch.exp(x * x * -0.5) * (_GELU_TANH / 2)
    return grad * (gate + x * slope)


def _picked(x: Tensor, target: Tensor, weight: Any, ignored: int) -> tuple[Tensor, Tensor]:
    """A mask of each row's target class, and the row's weight."""
    hit = torch.arange(x.shape[-1], device=x.device) == target.unsqueeze(-1)
    counts = (target != ignored).float()
    return hit, counts if weight is None else counts * torch.where(hit, weight.float(), 0).sum(-1)


def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    hit, weights = _picked(x, target, weight, ignored)
    losses = torch.where(target != ignored, torch.where(hit, x.float(), 0).sum(-1) * -weights, 0)
    if reduction == 0 and x.dim() > 1:
        return losses, x.new_zeros(())
    return losses.sum() / (weights.sum() if reduction == 1 else 1), weights.sum()


def _nll_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    weight, reduction, ignored, total = rest
    hit, weights = _picked(x, target, weight, ignored)
    scale = weights * (grad.float() / total if reduction == 1 else grad.float())
    return torch.where(hit, torch.where(target != ignored, -scale, 0).unsqueeze(-1), 0)


def _softmax_backward(grad: Tensor, y: Tensor, dim: int, _: Any) -> Tensor:
    return (grad - (grad.float() * y).sum(dim, True)) * y


def _masked(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return operators.masked(x.float(), mask, scale)


def _select_backward(grad: Tensor, sizes: Sequence[int], dim: int, at: int) -> Tensor:
    return _padded(grad.unsqueeze(dim), dim % len(sizes), at % sizes[dim], sizes[dim])


def _slice_backward(grad: Tensor, sizes: Sequence[int], dim: int, *bounds: int) -> Tensor:
    start, _, step = slice(*bounds).indices(sizes[dim])
    dim, count = dim % len(sizes), grad.shape[dim]
    if step > 1:
        if count * step != sizes[dim] or start >= step:
            raise UnfusibleError("its steps do not divide the size")
        return _padded(grad.unsqueeze(dim + 1), dim + 1, start, step).flatten(dim, dim + 1)
    return _padded(grad, dim, start, sizes[dim])


def _padded(x: Tensor, dim: int, start: int, size: int) -> Tensor:
    sizes = start, size - start - x.shape[dim]
    before, after = (x.new_zeros(*x.shape[:dim], n, *x.shape[dim + 1 :]) for n in sizes)
    return torch.cat([each for each in (before, x, after) if each.shape[dim]], dim)


def _power(x: Tensor, exponent: float) -> Tensor:
    x = x.float()
    if exponent < 0:
        return x.rsqrt() if exponent == -0.5 else 1 / _power(x, -exponent)
    if exponent in (0, 0.5, 1):
        return x.sqrt() if exponent == 0.5 else x if exponent else torch.ones_like(x)
    if exponent % 0.5 or exponent > 8:
        raise UnfusibleError(f"there is no power of {exponent:g} in a kernel")
    return x * _power(x, exponent - 1)


def _lerp(x: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """Interpolate from the nearer end, so that a weight of 1 gives that end exactly."""
    gap, share = end.float() - x, weight.float() if isinstance(weight, Tensor) else weight
    forms: tuple[Tensor, Tensor] = x + gap * share, end - gap * (1 - share)
    if isinstance(share, Tensor):
        return torch.where(share.abs() < 0.5, *forms)
    return forms[abs(share) >= 0.5]


def _triangle(x: Tensor, diagonal: int, is_upper: bool) -> Tensor:
    rows, columns = (torch.arange(n, device=x.device).float() for n in x.shape[-2:])
    beyond = columns - (rows + diagonal).unsqueeze(-1)
    return torch.where(beyond >= 0 if is_upper else beyond <= 0, x, x.new_zeros(()))


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([each.unsqueeze(dim) for each in tensors], dim)


def _product_plus(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = (torch.mm(a, b) if a.dim() == 2 else torch.bmm(a, b)).float() * alpha
    return product + bias.float() * beta if beta else product


# The importers have a rule for each of these too. These formulas take fewer operations on a block,
# which matters on the NPU because each takes as long as loading half of the block.
_CHEAPER: dict[str, Callable[..., Any]] = {
    "addmm": _product_plus,  # The product is the `dot` that goes to the cube.
    "baddbmm": _product_plus,
    # `tanh` takes three times the instructions of `sigmoid`, and the gradient shares the gate.
    "gelu": lambda x, approximate="none": x * _gelu_gate(x.float(), approximate),
    "pow.Tensor_Scalar": _power,  # Kernels have no `pow`.
    # Half precision needs no shifted mean, and a variance across rows must take only one pass.
    "native_layer_norm": _layer_norm,
    "std.correction": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt(),
    "var.correction": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "var_mean.correction": _var_mean,
}
# The importers leave these to PyTorch's decompositions, which have gathers, arithmetic on integers,
# or more operations than a kernel needs.
_NOT_AS_DECOMPOSED: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, a, b, value=1: x + a.float() / b * value,
    "addcmul": lambda x, a, b, value=1: x + a.float() * b * value,
    "lerp": _lerp,
    "nll_loss_forward": _nll_loss,
    "stack": _stack,
    "tril": lambda x, diagonal=0: _triangle(x, diagonal, False),
    "triu": lambda x, diagonal=0: _triangle(x, diagonal, True),
}
# Gradients, and the operators that `recording.composites` records as one.
_OF_TRAINING: dict[str, Callable[..., Any]] = {
    "batch_norm": _batch_norm,
    "batch_norm_backward": _batch_norm_backward,
    "gelu_backward": _gelu_backward,
    "masked": _masked,
    "native_layer_norm_backward": _layer_norm_backward,
    "nll_loss_backward": _nll_loss_backward,
    "rms_norm": operators.rms_norm,
    "rms_norm_backward": operators.rms_norm_backward,
    "select_backward": _select_backward,
    "slice_backward": _slice_backward,
    "_softmax_backward_data": _softmax_backward,
    "widened": lambda x: operators.widened(x.float()),
}
# By an operator's name, without its overload unless that matters.
FORMULAS = _CHEAPER | _NOT_AS_DECOMPOSED | _OF_TRAINING
