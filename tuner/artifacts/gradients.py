"""Make autograd raise where it would otherwise take a kernel's result for a constant."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nltsp.errors import NltspError
from nltsp.runtime.cpu.operands import is_torch

_MESSAGE = (
    "a tuned kernel has no gradient, and one was asked for through its result. Detach its inputs "
    "and weights to treat the result as a constant, or use torch.compile(backend='nltsp')."
)


def learning(values: Sequence[Any]) -> list[Any]:
    """The values that are torch tensors and require a gradient."""
    return [value for value in values if is_torch(value) and value.requires_grad]


def refusing_gradients(call: Callable[..., Any], weights: Sequence[Any] = ()) -> Callable[..., Any]:
    """Wrap a call, so that a backward pass to its inputs or to these `weights` raises an error."""

    def run(*inputs: Any, out: Any = None) -> Any:
        result = call(*inputs, out=out)
        if type(result) is np.ndarray:
            return result
        return _tied(result, (*inputs, *weights), is_fresh=out is None)

    return run


def _tied(result: Any, sources: Sequence[Any], is_fresh: bool) -> Any:
    """Attach the result to its `sources` in autograd's graph, by a node whose backward raises."""
    if (torch := sys.modules.get("torch")) is None:
        return result
    if torch.jit.is_tracing():
        raise NltspError("torch.jit.trace cannot record a tuned kernel. Call it outside the trace.")
    tensors = [each for each in sources if isinstance(each, torch.Tensor)]
    if any(torch.autograd.forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise NltspError(_MESSAGE)
    if not torch.is_grad_enabled():
        return result
    tensors = [each for each in tensors if each.requires_grad]
    for output in result if isinstance(result, (tuple, list)) else (result,):
        if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            continue
        # An `out` that has a history of its own no longer holds what that history computed.
        if output.grad_fn or (tensors and not output.requires_grad):
            function, tensor_class = _classes()
            function.apply(output, *tensors)
            if is_fresh:
                output.__class__ = tensor_class
    return result


@functools.cache
def _classes() -> tuple[Any, Any]:
    """The autograd function and the class of results, made late so that torch stays optional."""
    import torch

    class TunedKernel(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, output: Any, *sources: Any) -> Any:
            context.mark_dirty(output)
            return output

        @staticmethod
        def backward(context: Any, *gradients: Any) -> Any:
            raise NltspError(_MESSAGE)

    class Result(torch.Tensor):
        """A kernel's result. It can be converted or copied without `detach`."""

        __torch_function__ = torch.nn.Parameter.__torch_function__  # Operators give plain tensors.

        def numpy(self, *, force: bool = False) -> Any:
            return self.detach().numpy(force=force)

        def __deepcopy__(self, memo: Any) -> Any:
            return self.detach().clone()

        def __reduce_ex__(self, protocol: Any) -> Any:
            return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    return TunedKernel, Result
