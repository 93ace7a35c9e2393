"""Ask PyTorch what one call of an operator is made of. This leans on its private modules."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any

import torch
import torch._refs.nn.functional
import torch._refs.special
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from nltsp.ir.sizes import Size, value_at, varies
from nltsp.runtime.ranges import Ranges
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.term import Term

# On some of PyTorch's own samples, their decompositions do not give what their kernels do.
_UNFAITHFUL = frozenset(
    [
        "_softmax_backward_data",
        "multi_margin_loss",
        "multilabel_margin_loss_forward",
        "_unsafe_masked_index",
        "linspace",
        "logspace",
    ]
)


@dataclass(frozen=True)
class _Operand:
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Setting:
    """An argument that is not a tensor. Its `text` tells 1 from 1.0, and 0.0 from -0.0."""

    value: Any
    text: str


def operands_of(arguments: Any) -> list[Any]:
    """The tensors and `Size`s among nested arguments, in the order that a decomposition takes."""
    if isinstance(arguments, dict):
        return operands_of([*arguments.values()])
    if isinstance(arguments, list | tuple):
        return [operand for each in arguments for operand in operands_of(each)]
    return [arguments] if isinstance(arguments, Term | torch.Tensor | Size) else []


def decomposition(
    operator: Any, args: Any, kwargs: dict[str, Any], ranges: Ranges
) -> tuple[torch.fx.Graph, list[Any]]:
    """The graph that PyTorch decomposes a call into, for dense tensors and with no mutation.

    It holds at the sizes that meet the guards, which come with it.
    """
    extents = (n for x in operands_of([args, kwargs]) for n in getattr(x, "shape", [x]))
    top = max(ranges.points, key=lambda point: prod(point.values()))
    hints = tuple((size, value_at(size, top)) for size in dict.fromkeys(filter(varies, extents)))
    found = _traced(operator, _frozen(args), tuple(kwargs), _frozen([*kwargs.values()]), hints)
    if isinstance(found, str):
        raise UnsupportedError(found)
    return found[0].graph, found[1]


def has_decomposition(operator: Any) -> bool:
    return _function(operator) is not None


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, Size):
        return value
    if isinstance(value, Term):
        return _Operand(getattr(torch, value.dtype), value.shape)
    if isinstance(value, torch.Tensor):
        return _Operand(value.dtype, tuple(value.shape))
    return _Setting(value, repr(value))


def _thawed(value: Any, tensor: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return [_thawed(each, tensor) for each in value]
    return tensor(value) if isinstance(value, _Operand | Size) else value.value


def pytorch_formula(operator: Any) -> Callable[..., Any] | None:
    """PyTorch's Python function that computes an operator from others, if it has a right one."""
    if operator.overloadpacket.__name__ in _UNFAITHFUL:
        return None
    return decomposition_table.get(operator) or getattr(operator, "impl_aten", None)


def _function(operator: Any) -> Callable[..., Any] | None:
    """The function to trace. A composite kernel comes first, because PyTorch itself runs that."""
    if operator.overloadpacket.__name__ not in _UNFAITHFUL and operator._can_decompose():
        return operator.decompose  # type: ignore[no-any-return]
    return pytorch_formula(operator)


@lru_cache(maxsize=1 << 10)
def _traced(
    operator: Any, args: Any, keys: tuple[str, ...], values: Any, hints: tuple[tuple[int, int], ...]
) -> tuple[torch.fx.GraphModule, list[Any]] | str:
    """The traced decomposition of a call with its guards, or the reason that there is none."""
    if (function := _function(operator)) is None:
        return f"there is no kernel for {operator}"

    def call(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        own, named = _thawed((args, values), lambda _: next(given))
        result = function(*own, **dict(zip(keys, named, strict=True)))
        if result is NotImplemented:
            raise NotImplementedError("it has none for these arguments")
        return [*result] if isinstance(result, list | tuple) else [result]

    operands, env = list[Any](), ShapeEnv() if hints else None
    _thawed((args, values), operands.append)
    try:
        with quietly(), torch._guards.tracing(None), torch.backends.mkldnn.flags(enabled=False):
            symbols = {size: _symbol(env, at, hint) for at, (size, hint) in enumerate(hints)}
            with FakeTensorMode(allow_non_fake_inputs=True, shape_env=env):
                fakes = [
                    torch.empty([symbols.get(n, n) for n in x.shape], dtype=x.dtype)
                    if isinstance(x, _Operand)
                    else symbols[x]
                    for x in operands
                ]
            pure = dispatch_functionalize(call, FunctionalTensorMode())
            module = make_fx(pure, tracing_mode="symbolic" if env else "fake")(*fakes)
            return module, [guard.expr for guard in env.guards] if env else []
    except Exception as error:  # A decomposition raises whatever comes.
        return f"PyTorch cannot decompose {operator} ({error!s:.200})".replace("\n", " ")


def _symbol(env: Any, number: int, hint: int) -> Any:
    from torch._dynamo.source import ConstantSource  # Dynamo takes a second to import.

    source, hint = ConstantSource(f"size{number}"), max(hint, 2)
    return env.create_symintnode(env.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence PyTorch's tracers, and turn off the caller's autocast, which they would record."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.autocast("cpu", enabled=False):
            yield
    finally:
        logging.disable(level)
