"""A graph of ATen operators as an original, whose reference is eager PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from nltsp.cache.keys import digest_of
from nltsp.runtime.arrays import Array, Tensor, as_bytes
from nltsp.runtime.input_sizes import example_point
from nltsp.runtime.ranges import NO_RANGES, Ranges
from nltsp.runtime.torch_arrays import array_of, tensor_of
from tuner.graph.ops.term import Term
from tuner.importers.aten.reader import Reader
from tuner.importers.aten.rule import name_of
from tuner.importers.aten.tensors import memory_order
from tuner.importers.original import Original

_HALVES = (torch.float16, torch.bfloat16)
# Their mean of an infinity and numbers is infinite or NaN, by where the infinity stands.
_RUNNING_MEANS = ("var_mean", "std_mean")


def original(
    module: fx.GraphModule,
    inputs: Mapping[str, fx.Node],
    constants: Mapping[fx.Node, torch.Tensor],
    examples: tuple[Array, ...],
    source: Callable[..., Any] | None = None,
    ranges: Ranges = NO_RANGES,
    shapes: Sequence[Sequence[int]] = (),
    guards: Sequence[Any] = (),
) -> Original:
    """Read a traced module, with eager PyTorch as its reference.

    The first three arguments are those of `read`. `source` is what the module was traced from.
    The rest are as in `Reader`.
    """
    reader = Reader(ranges)
    graph = reader.whole(module, inputs, constants, shapes, guards)
    names = dict[str, fx.Node]()
    for node, meaning in reader.meanings.items():
        if isinstance(meaning, Term) and meaning.held and node.op == "call_function":
            names.setdefault(meaning.held.name, node)
    placeholders = module.graph.find_nodes(op="placeholder")

    def given(arrays: Sequence[Array]) -> dict[fx.Node, torch.Tensor]:
        pairs = zip(inputs.values(), arrays, strict=True)
        return {node: _as_traced(tensor_of(array), node.meta["val"]) for node, array in pairs}

    def called(function: Callable[..., Any], tensors: Mapping[fx.Node, Any]) -> list[Array]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = function(*(tensors[node] for node in placeholders if node in tensors))
        return [*map(array_of, pytree.tree_leaves(results))]

    def run(*arrays: Array) -> list[Array]:
        if source:
            return called(source, given(arrays))
        return called(module, {**constants, **given(arrays)})

    def inner(*arrays: Array) -> dict[str, Array]:
        steps = fx.Interpreter(module, garbage_collect_values=False)
        called(steps.run, {**constants, **given(arrays)})
        return {name: array_of(steps.env[node]) for name, node in names.items()}

    def wide(*arrays: Array) -> list[Array]:
        return called(_Widened(module).run, {**constants, **given(arrays)})

    outputs = tuple(f"output{at}" for at in range(len(graph.outputs)))
    sizes = frozenset(reader.builder.table_sizes)
    traced = pytree.tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    has_halves = any(getattr(each, "dtype", None) in _HALVES for each in traced)
    parts = run, "PyTorch", inner, wide if has_halves else None, sizes
    is_exact = not any(name_of(node.target) in _RUNNING_MEANS for node in module.graph.nodes)
    point = example_point([*map(Tensor.of, graph.inputs)], ranges, examples)
    found = Original(graph, tuple(inputs), outputs, examples, *parts)
    contents = [module.code.encode(), *map(as_bytes, graph.constants.values())]
    found = replace(found, exact_at_extremes=is_exact, point=point, source=digest_of(contents))
    # Our own examples were drawn before it was known what the operators require of the sizes.
    return found if graph.ranges.allows(point) else found.at(graph.ranges.small_points(1)[0])


def _as_traced(tensor: torch.Tensor, traced: torch.Tensor) -> torch.Tensor:
    """The tensor in the traced one's memory order, on which `view` and `as_strided` depend."""
    if (order := memory_order(traced)) == sorted(order):
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


class _Widened(fx.Interpreter):
    """Runs a graph with float32 in place of half precision."""

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.float() if value.dtype in _HALVES else value
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value

        return pytree.tree_map(widened, super().fetch_args_kwargs_from_env(n))
