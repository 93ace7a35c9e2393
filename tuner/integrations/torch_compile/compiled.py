"""What Dynamo calls in the place of one of its graphs."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from nltsp.cost.torch_modes import in_default_modes
from nltsp.errors import InputError, TuningError
from nltsp.runtime.package.kinds import is_interpreted, kind_of
from tuner.integrations.torch_compile.building import GraphTuner
from tuner.integrations.torch_compile.devices import HOST, device_of
from tuner.integrations.torch_compile.pieces import Call
from tuner.integrations.torch_compile.tracing import (
    LeftError,
    fix_floats,
    forward_of,
    is_transformed,
    name_of,
    traced,
)
from tuner.integrations.torch_compile.versions import BUILDING, Versions
from tuner.session.options import Caller, from_keywords
from tuner.session.setup import Setup

logger = logging.getLogger("tuner")


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Call:
    """The backend of `torch.compile`. A graph's first call tunes it for all its sizes."""
    device = device_of(examples)
    given = {"target": kind_of(device) or "cpu", **(options or {})}
    setup = Setup.of(from_keywords(Caller.COMPILE, given))
    if not (setup.backend.linker or setup.backend.packager):
        raise InputError(
            f"this backend cannot tune for {setup.target}. Leave the option target out."
        )
    # For the CPU, whatever lies on a device is left to PyTorch.
    return _Compiled(graph, examples, setup, HOST if setup.backend.linker else device)


class _Compiled:
    """A compiled graph. It runs in eager PyTorch once it `_is_left`."""

    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], setup: Setup, device: torch.device
    ) -> None:
        self._device = device
        self._graph, self._eager, self._setup = graph, forward_of(graph), setup
        self._names = [*map(name_of, graph.graph.find_nodes(op="placeholder"))]
        self._versions: Versions | None = None
        self._is_left, self._said = False, set[str]()
        self._symbolic: fx.GraphModule | None = None
        sizes = [x for x in examples if isinstance(x, torch.SymInt)]
        if kind_of(device) != setup.target.kind and not (device == HOST and is_interpreted()):
            self._give_up(f"its tensors are on {device}, and the target is {setup.target}")
        elif not is_transformed(device):
            fix_floats()
        if sizes and not (self._is_left or is_transformed(device)):
            # Dynamo guards what a trace assumes of the sizes, but only until this returns.
            try:
                with BUILDING:
                    self._symbolic = traced(graph, examples)
            except LeftError as reason:
                self._give_up(str(reason))

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        return (self._call_for(inputs) or self._eager)(*inputs)

    def _call_for(self, inputs: Sequence[Any]) -> Call | None:
        if self._is_left:
            return None
        if is_transformed(self._device):
            self._leave("autocast, forward mode or a torch.func transform is on")
            return None
        try:
            return (self._versions or self._first_versions(inputs)).call_for(inputs)
        except (LeftError, TuningError) as reason:
            self._give_up(str(reason))
            return None

    def _first_versions(self, inputs: Sequence[Any]) -> Versions:
        with BUILDING, in_default_modes():
            if self._versions is None:
                module = self._symbolic or traced(self._graph, inputs)
                builder = GraphTuner(
                    self._graph, module, inputs, self._setup, self._device, self._on_backward
                )
                self._versions = Versions(builder, self._names)
            return self._versions

    def _on_backward(self) -> None:
        """Leave the graph to PyTorch. Calls without gradients have another, which stays tuned."""
        self._give_up("its gradients are used, and to get them PyTorch must run it anyway")

    def _give_up(self, reason: str) -> None:
        self._is_left, self._versions = True, None
        self._leave(reason)

    def _leave(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            logger.warning("a graph runs in eager PyTorch: %s", reason)
