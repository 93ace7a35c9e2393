"""What Dynamo calls in the place of one of its graphs."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from nltsp.errors import InputError, TuningError
from tuner.integrations.torch_compile.building import GraphTuner
from tuner.integrations.torch_compile.pieces import Call
from tuner.integrations.torch_compile.tracing import (
    LeftError,
    forward_of,
    is_fixed,
    is_transformed,
    name_of,
)
from tuner.integrations.torch_compile.versions import BUILDING, Versions
from tuner.session.options import Caller, from_keywords
from tuner.session.setup import Setup
from tuner.session.torch_modes import in_default_modes

logger = logging.getLogger("tuner")

_MAX_SIZES = 8


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Call:
    """The backend of `torch.compile`. It tunes on the first call, which shows all the sizes."""
    setup = Setup.of(from_keywords(Caller.COMPILE, options or {}))
    if setup.backend.linker is None:
        raise InputError("this backend tunes for the CPU only. Leave the option target out.")
    return _Compiled(graph, setup)


class _Compiled:
    """A compiled graph, with versions for each set of sizes, or None where eager PyTorch runs."""

    def __init__(self, graph: fx.GraphModule, setup: Setup) -> None:
        self._graph, self._eager, self._setup = graph, forward_of(graph), setup
        nodes = graph.graph.find_nodes(op="placeholder")
        self._names = [*map(name_of, nodes)]
        self._varying = [at for at, node in enumerate(nodes) if not is_fixed(node)]
        self._sizes: dict[object, Versions | None] = {}
        self._is_trained, self._said = False, set[str]()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        return (self._call_for(inputs) or self._eager)(*inputs)

    def _call_for(self, inputs: Sequence[Any]) -> Call | None:
        if self._is_trained:
            return None
        if is_transformed():
            self._leave("autocast, forward mode or a torch.func transform is on")
            return None
        key = tuple([_sizes_of(inputs[at]) for at in self._varying])
        try:
            versions = self._sizes.get(key) or self._versions(key, inputs)
            return versions.call_for(inputs) if versions else None
        except (LeftError, TuningError) as reason:
            self._sizes[key] = None
            self._leave(str(reason))
            return None

    def _versions(self, key: object, inputs: Sequence[Any]) -> Versions | None:
        if key in self._sizes:
            return self._sizes[key]
        if len(self._sizes) >= _MAX_SIZES:
            self._leave(f"it has been tuned for {_MAX_SIZES} other sets of sizes")
            return None
        with BUILDING, in_default_modes():
            if key not in self._sizes:
                builder = GraphTuner(self._graph, inputs, self._setup, self._on_backward)
                self._sizes[key] = Versions(builder, self._names)
            return self._sizes.get(key)

    def _on_backward(self) -> None:
        """Leave the graph to PyTorch. Calls without gradients have another, which stays tuned."""
        self._is_trained, self._sizes = True, {}
        self._leave("its gradients are used, and to get them PyTorch must run it anyway")

    def _leave(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            logger.warning("a graph runs in eager PyTorch: %s", reason)


def _sizes_of(value: Any) -> object:
    if not isinstance(value, Tensor):
        return value
    return value.shape, value.stride() if value.layout is torch.strided else None
