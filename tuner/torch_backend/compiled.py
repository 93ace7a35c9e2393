"""What Dynamo calls in the place of one of its graphs."""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import OutputKind

from nltsp.errors import InputError, TuningError, unknown
from tuner.importers.exported import decomposed, quietly
from tuner.network.run import tune_in_memory
from tuner.request import budget_of, options_of
from tuner.torch_backend.pieces import Pieces

logger = logging.getLogger("tuner")

_OPTIONS = (
    "time",
    "trials",
    "target",
    "threads",
    "objective",
    "max_memory",
    "seed",
    "out",
    "store",
    "model",
    "winograd",
    "timeout",
)
_MAX_VERSIONS, _MAX_CHANGES = 8, 2
_SAMPLE_BYTES = 64

Call = Callable[..., Sequence[Any]]


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Call:
    """`options` are `tuner.autotune`'s. The first call tunes, for only then are all sizes known."""
    return _Compiled(graph, examples, dict(options or {}))


class _Compiled:
    """It has a version for each set of sizes and weights that it has been called with."""

    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], given: dict[str, Any]
    ) -> None:
        for name in given.keys() - _OPTIONS:
            raise unknown("option", str(name), _OPTIONS)
        self._limits = given.pop("time", None), given.pop("trials", None)
        budget_of(*self._limits)
        self._graph = graph
        self._options = options_of("", **given)
        self._has_out = bool(given.get("out"))
        if self._options.target.kind != "cpu":
            raise InputError("this backend tunes for the CPU only. Leave the option target out.")
        nodes = graph.graph.find_nodes(op="placeholder")
        weights = [*map(_is_weight, nodes, examples)]
        self._weights = [at for at, is_weight in enumerate(weights) if is_weight]
        self._free = [
            at for at, x in enumerate(examples) if isinstance(x, Tensor) and not weights[at]
        ]
        self._versions: dict[object, tuple[_Watch, Call | None]] = {}
        self._changes, self._lock = 0, threading.Lock()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        weights = [inputs[at] for at in self._weights]
        key = (*map(_kind, inputs), *(weight.data_ptr() for weight in weights))
        if (known := self._versions.get(key)) is None or (known[1] and known[0].changed()):
            with self._lock:
                if self._versions.get(key) is known:
                    self._versions[key] = _Watch(weights), self._version(inputs, bool(known))
        if (fast := self._versions[key][1]) is None:
            return self._graph(*inputs)  # type: ignore[no-any-return]
        if _learns(inputs):
            return _Recomputed.apply(self._graph, lambda: fast(*inputs), *inputs)  # type: ignore[no-any-return,no-untyped-call]
        return fast(*inputs)

    def _version(self, inputs: Sequence[Any], changed: bool) -> Call | None:
        self._changes += changed
        try:
            if self._changes > _MAX_CHANGES:
                raise _LeftError("its weights keep changing, as in training")
            if len(self._versions) >= _MAX_VERSIONS and not changed:
                raise _LeftError(f"it has been tuned for {_MAX_VERSIONS} other sizes or weights")
            return self._tuned(inputs, changed)
        except (_LeftError, TuningError) as reason:
            logger.warning("a graph runs in eager PyTorch: %s", reason)
            return None

    def _tuned(self, inputs: Sequence[Any], changed: bool) -> Call:
        budget, free = budget_of(*self._limits, is_network=True), self._free
        budget.trials = 0 if changed else budget.trials
        if torch.is_autocast_enabled("cpu"):
            raise _LeftError("autocast is on")
        with torch.no_grad():
            pieces = Pieces(
                _exported(_Bound(self._graph, inputs, free), inputs, free),
                [inputs[at] for at in free],
            )
        if pieces.is_random and _learns(inputs):
            raise _LeftError("it draws random numbers, and needs gradients")
        left = [*dict.fromkeys(pieces.left)]
        for line in left:
            logger.warning("runs in eager PyTorch: %s", line)
        if not (parts := [piece.part for piece in pieces.found]):
            raise _LeftError("nothing in it can be tuned")
        options = self._options
        tuned = tune_in_memory("torch", parts, options, self._has_out, budget, left, resumes=False)
        joined = pieces.joined([steps.call for steps in tuned.assembly.steps])
        return lambda *given: joined(*(given[at] for at in free))


class _Watch:
    """It holds the weights, so that no others come to lie at their addresses.

    Fused optimizers, batch norms and inference mode change a tensor without counting that in its
    version, so some of its bytes are watched too.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = [weight.detach() for weight in weights]
        self._counted = [weight for weight in self._weights if not weight.is_inference()]
        self._samples = [
            (ctypes.c_char * min(_SAMPLE_BYTES, size - at)).from_address(weight.data_ptr() + at)
            for weight in weights
            if weight.is_cpu and (size := weight.nbytes) and _is_dense(weight)
            for at in (0, size // 2)
        ]
        self._first = self._state()

    def changed(self) -> bool:
        return self._state() != self._first

    def _state(self) -> object:
        return [weight._version for weight in self._counted], b"".join(self._samples)


def _learns(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.permute(tensor.dim_order()).is_contiguous()


class _LeftError(Exception):
    """The whole graph is left to PyTorch. Its text is the reason."""


def _is_weight(node: fx.Node, example: Any) -> bool:
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, torch.nn.Parameter) or (
        isinstance(example, Tensor) and bool(is_static)
    )


def _kind(value: Any) -> object:
    return (value.shape, value.dtype) if isinstance(value, Tensor) else value


class _Bound(torch.nn.Module):
    """The graph with all but its `free` inputs fixed."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any], free: list[int]) -> None:
        super().__init__()
        self.whole, self._free, self._count = graph, free, len(inputs)
        for at, value in enumerate(inputs):
            if at not in free and isinstance(value, Tensor):
                self.register_buffer(f"input{at}", value.detach())
            elif at not in free:
                setattr(self, f"input{at}", value)

    def forward(self, *tensors: Tensor) -> Any:
        given = dict(zip(self._free, tensors, strict=True))
        return self.whole(
            *(
                given[at] if at in given else getattr(self, f"input{at}")
                for at in range(self._count)
            )
        )


def _exported(
    module: _Bound, inputs: Sequence[Any], free: list[int]
) -> torch.export.ExportedProgram:
    examples = tuple(inputs[at].detach().clone() for at in free)
    try:
        with quietly():
            program = decomposed(torch.export.export(module, examples))
    except Exception as error:  # It raises whatever the traced code does.
        raise _LeftError(f"torch.export cannot trace it ({error!s:.200})") from error
    if any(
        spec.kind is not OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs
    ):
        raise _LeftError("it changes its inputs or buffers; for inference, call eval() first")
    given = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    results = [getattr(node, "meta", {}).get("val") for node in program.graph.output_node().args[0]]
    held = [
        [x.untyped_storage()._cdata for x in each if isinstance(x, Tensor)]
        for each in (given, results)
    ]
    if set(held[0]) & set(held[1]):
        raise _LeftError("it returns a view of an input")
    return program


class _Recomputed(torch.autograd.Function):
    """The tuned graph runs forward. For gradients, PyTorch runs its own again."""

    @staticmethod
    def forward(context: Any, eager: Call, fast: Call, *inputs: Any) -> Any:
        context.eager = eager
        context.others = [None if isinstance(x, Tensor) else x for x in inputs]
        context.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        context.set_materialize_grads(False)
        return tuple(fast())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: Any) -> Any:
        inputs = [
            other if x is None else x.detach().requires_grad_(x.requires_grad)
            for x, other in zip(context.saved_tensors, context.others, strict=True)
        ]
        with torch.enable_grad():
            pairs = zip(context.eager(*inputs), gradients, strict=True)
            used = [
                (y, gradient) for y, gradient in pairs if gradient is not None and y.requires_grad
            ]
        torch.autograd.backward([y for y, _ in used], [gradient for _, gradient in used])
        return None, None, *(getattr(x, "grad", None) for x in inputs)
