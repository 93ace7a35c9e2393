"""Autocast as an NPU has it, for tensors on the CPU.

The CPU's own casts other operators: it leaves softmax, norms, powers and sums in half precision.
The lists here are those of torch_npu, which are CUDA's but for upsampling and RMS norm.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from nltsp.errors import InputError
from tuner.training.recording.recorder import operator

# These take their operands in half precision.
NARROWING = """_convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d
conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv
linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
rnn_relu_cell scaled_dot_product_attention"""
# These take theirs in float32.
WIDENING = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm
frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp norm.Scalar
norm.ScalarOpt_dim"""
# These give float32, unless the call names a type.
ACCUMULATING = """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList"""
# These take all operands in the type of the widest.
PROMOTING = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"
_KEY = "AutocastCPU"
_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_CASTABLE = (torch.float32, *_TYPES.values())
# torch's functions that take a device's name first. Without torch_npu they refuse "npu".
_BY_DEVICE = "is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype"


def autocast_type(given: Any) -> torch.dtype | None:
    """The type that the user has named, or else that of the autocast around this call, if any."""
    if given is None:
        kinds = ["npu"] * (torch._C._get_privateuse1_backend_name() == "npu") + ["cpu"]
        return next(map(torch.get_autocast_dtype, filter(torch.is_autocast_enabled, kinds)), None)
    if (name := str(given).removeprefix("torch.")) not in _TYPES:
        raise InputError(f"autocast is {given!r:.100}. Give bfloat16 or float16.")
    return _TYPES[name]


@contextmanager
def npu_autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """A context in which the CPU passes for an NPU, under autocast to `dtype` or under none.

    Code within it may turn autocast on or off for either device. Other threads must not use it.
    """
    policy, library = _AutocastPolicy(), torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(_KEY)
    kernels: dict[str, Any] = {
        name.removeprefix("aten::"): torch.library.fallthrough_kernel
        for name in registered
        if name.startswith("aten::")
    }
    with ExitStack() as stack:
        stack.callback(library._destroy)
        with warnings.catch_warnings(action="ignore"):
            for name, kernel in (kernels | policy.kernels()).items():
                library.impl(name, kernel, _KEY)  # type: ignore[no-untyped-call]
        stack.enter_context(knowing_npus())
        stack.enter_context(mock.patch.object(torch, "clear_autocast_cache", policy.cache.clear))
        # A `torch.autocast` that is off would keep the casts of the regions within it.
        stack.callback(torch.set_autocast_enabled, "cpu", torch.is_autocast_enabled("cpu"))
        stack.callback(torch.set_autocast_dtype, "cpu", torch.get_autocast_dtype("cpu"))
        torch.set_autocast_enabled("cpu", False)
        torch.set_autocast_dtype("cpu", torch.float16)  # An NPU's default.
        if dtype:
            stack.enter_context(torch.autocast("cpu", dtype))
        yield


@contextmanager
def knowing_npus() -> Iterator[None]:
    """A context in which autocast for "npu" is autocast for the CPU."""

    def for_the_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: function(*("cpu" if each == "npu" else each for each in args))

    homes = [(torch, name) for name in _BY_DEVICE.split()]
    with ExitStack() as stack:
        for home, name in (*homes, (torch.amp.autocast_mode, "is_autocast_available")):
            stack.enter_context(mock.patch.object(home, name, for_the_cpu(getattr(home, name))))
        yield


class _AutocastPolicy:
    """Autocast's kernels. As in eager, a weight is cast once for each outermost region."""

    def __init__(self) -> None:
        self.cache: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}

    def kernels(self) -> dict[str, Callable[..., Any]]:
        rules = {
            NARROWING: self._narrowed,
            WIDENING: self._widened,
            ACCUMULATING: self._accumulated,
            PROMOTING: self._promoted,
            "binary_cross_entropy": _refused,
        }
        return {
            name: functools.partial(_without_autocast, rule, name)
            for names, rule in rules.items()
            for name in names.split()
        }

    def _narrowed(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self._in(torch.get_autocast_dtype("cpu"), function, args, kwargs)

    def _widened(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self._in(torch.float32, function, args, kwargs)

    def _accumulated(self, function: Any, args: Any, kwargs: Any) -> Any:
        names = (each.name for each in function._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("dtype") is None and args[0].dtype in _CASTABLE:
            given["dtype"] = torch.float32
        return function(**given)

    def _promoted(self, function: Any, args: Any, kwargs: Any) -> Any:
        types = {each.dtype for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        rule = self._widened if torch.float32 in types else self._narrowed
        return rule(function, args, kwargs)

    def _in(self, dtype: torch.dtype, function: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda each: self._cast(each, dtype), (args, kwargs))
        return function(*args, **kwargs)

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype == dtype or tensor.dtype not in _CASTABLE:
            return tensor
        is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
        if not (is_weight and torch.is_grad_enabled() and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if (key := (id(tensor), dtype)) not in self.cache:
            self.cache[key] = tensor, tensor.to(dtype)  # The weight is held, so its id stays taken.
        return self.cache[key][1]


def _without_autocast(rule: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    function = operator(f"aten.{name}" if "." in name else f"aten.{name}.default")
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))
    with torch._C._ExcludeDispatchKeyGuard(keys):
        return rule(function, args, kwargs)


def _refused(*_: Any) -> Any:
    raise InputError(
        "an NPU refuses binary_cross_entropy under autocast. Use binary_cross_entropy_with_logits."
    )
