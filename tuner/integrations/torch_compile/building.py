"""Tune a graph for one set of weights, and keep what beats eager PyTorch."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from nltsp.cache.entries import users_cache
from nltsp.errors import InputError
from nltsp.terminal import console
from tuner.integrations.torch_compile import racing
from tuner.integrations.torch_compile.devices import keeping_random_numbers, waited_for
from tuner.integrations.torch_compile.gradients import Gradients
from tuner.integrations.torch_compile.kernels import PieceExample, copy_of
from tuner.integrations.torch_compile.pieces import Call, Piece, Pieces
from tuner.integrations.torch_compile.tracing import (
    LeftError,
    is_differentiated,
    is_foreign,
    is_held,
    layout_of,
    returns_an_input,
    storages_of,
    written_inputs,
)
from tuner.integrations.torch_compile.weights.packing import packed_inputs
from tuner.integrations.torch_compile.weights.watch import WeightWatch
from tuner.report.terminal import progress
from tuner.session.checks.memo import NetworkMemo
from tuner.session.network.part import Subgraph
from tuner.session.network.run import tune_in_memory
from tuner.session.setup import Setup, budget_of

logger = logging.getLogger("tuner")

_LEFT = "runs in eager PyTorch"
_NEW = NetworkMemo()


class ExampleError(Exception):
    """Eager PyTorch itself raises for these inputs, so they are no example to tune on."""


@dataclass(frozen=True)
class Build:
    """A tuned graph. `run` is right for as long as the `watch` sees no change of the weights."""

    run: Call
    watch: WeightWatch


class GraphTuner:
    """A graph, with the `module` that is its trace. It holds no weights, and can build for any.

    `weights` has the positions of the inputs that a build may keep copies of. For an NPU or a GPU
    those are only frozen parameters, because a watch would have to wait for the `device`.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        setup: Setup,
        device: torch.device,
        on_backward: Callable[[], None],
    ) -> None:
        self._graph, self._setup, self._on_backward = graph, setup, on_backward
        self._device, self._said = device, set[str]()
        self._written, self._learns = written_inputs(module), is_differentiated(graph)
        self._has_foreign = any(map(is_foreign, module.graph.nodes))
        # The ATen graph does not show where gradients were switched off.
        self._is_recorded = self._learns or (
            torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
        )
        if self._learns and not torch.is_grad_enabled():
            raise LeftError("it switches gradients on")
        if self._learns and not setup.backend.linker:
            raise LeftError("it needs gradients on a device. For inference, use torch.no_grad()")
        if self._learns and self._written:
            raise LeftError(
                "it needs gradients, and writes to an input or a buffer, as a cache or a batch "
                "norm in training does. For inference, use torch.no_grad()"
            )
        if self._is_recorded and returns_an_input(module):
            raise LeftError("gradients are on, and it returns an input or a view of one")
        held = [at for at, n in enumerate(graph.graph.find_nodes(op="placeholder")) if is_held(n)]
        packed = packed_inputs(module, inputs, held, setup.options.freeze, device)
        own = [
            at
            for at, x in enumerate(inputs)
            if isinstance(x, torch.nn.Parameter) and x.device == device
        ]
        if not setup.backend.linker:
            packed = [at for at in packed if setup.options.freeze and at in own]
        nodes = module.graph.find_nodes(op="placeholder")
        self._positions = {node: at for at, node in enumerate(nodes)}
        self._pieces = Pieces(module, [nodes[at] for at in packed], device)
        lasting = (
            own if setup.backend.linker else [at for at in (*own, *held) if at not in self._written]
        )
        self._storages = storages_of(*(nodes[at] for at in lasting))
        self.parameters = [at for at in own if self._learns or at in packed]
        self.weights = sorted({*packed, *self.parameters})

    def watch(self, inputs: Sequence[Any], positions: Iterable[int]) -> WeightWatch:
        trusted = self.parameters if self._setup.options.freeze else ()
        return WeightWatch(inputs, sorted({*positions}.difference(trusted)), self._setup.target)

    def build(self, inputs: Sequence[Any], searches: bool) -> Build:
        """Build for these weights. It `searches` only if the user has given a budget.

        Otherwise the kernels come from the records, or are the model's first choices.
        It changes neither the inputs nor the state of random numbers.
        """
        setup, builds = self._setup, list[Build]()
        budget = budget_of(setup.options, is_network=True)
        if budget.is_default or not searches:
            budget = budget_of(setup.options._replace(trials=0), is_network=True)

        def race(networks: Sequence[Callable[..., Any]], times: NetworkMemo = _NEW) -> list[str]:
            pairs = zip(parts, networks, strict=True)
            tuned = {sample: sample.tuned(network) for sample, network in pairs}
            question = (
                "beats eager",
                self._graph.code,
                setup.options.freeze,
                torch.get_num_threads(),
            )
            if has_won := times.recalled(question):
                calls, losses = {sample.piece: call for sample, call in tuned.items()}, list[str]()
            else:
                calls, losses = self._winners(tuned, inputs)
            if calls:
                build = self._joined(calls, gradients, inputs)
                is_raced = has_won or not (samples[1:] or left or gradients)
                if loss := "" if is_raced else self._loss(build, inputs):
                    losses.append(f"the whole graph: {loss}")
                if setup.memory or not loss:
                    builds.append(build)
            if not losses:
                times.remember(question, True)
            self._say("kept for the memory goal" if setup.memory else _LEFT, losses)
            return losses

        with keeping_random_numbers(self._device):
            samples = self._samples(inputs)
            gradients = Gradients(self._graph, inputs, self._on_backward) if self._learns else None
        parts, left = self._parts(samples)
        self._say(_LEFT, left)
        if not parts:
            raise LeftError("nothing in it can be tuned")
        run, errors = ("torch", [*parts.values()], setup, budget, left), console(stderr=True)
        with progress(errors) if errors.is_terminal else nullcontext() as observer:
            if setup.backend.linker:
                tune_in_memory(*run, False, lambda t: race(t.assembly.networks, t.times), observer)
            else:
                from tuner.session.package.in_memory import package_in_memory  # It imports TVM.

                package_in_memory(*run, self._device, race, observer)
        if not builds:
            raise LeftError("PyTorch is faster")
        return builds[0]

    def _samples(self, inputs: Sequence[Any]) -> list[PieceExample]:
        """Run the graph in pieces. The results must lie in memory as eager's do."""
        if not self._pieces.found:
            return []
        samples = [PieceExample(piece, self._pieces) for piece in self._pieces.found]
        given = self._spared(inputs)
        try:
            with torch.no_grad():
                results = self._pieces.joined({s.piece: s.record for s in samples})(*given)
        except Exception as error:  # A view may rely on strides that the trace only guessed.
            self._eagers_layout(inputs)
            raise LeftError(f"its trace does not run ({error!s:.200})") from error
        layout, cache = layout_of([*given, *results]), users_cache()
        key = "layout", self._graph.code, self._pieces.code, layout, self._device
        # A foreign operator, such as a collective, must run as often in each of several processes.
        if self._has_foreign or not cache.get(key):
            if layout != self._eagers_layout(inputs):
                raise LeftError("its trace gives results of other strides than PyTorch's")
            cache.put(key, True)
        return samples

    def _eagers_layout(self, inputs: Sequence[Any]) -> list[object]:
        given = self._spared(inputs)
        try:
            return layout_of([*given, *self._graph.forward(*given)])
        except Exception as error:  # It is for the caller, who will get it from a call of its own.
            raise ExampleError from error

    def _spared(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs, with copies of those that the graph writes to."""
        return [copy_of(x) if at in self._written else x for at, x in enumerate(inputs)]

    def _weights_of(self, pieces: Iterable[Piece]) -> list[int]:
        return [self._positions[node] for piece in pieces for node in piece.weights]

    def _parts(
        self, samples: Sequence[PieceExample]
    ) -> tuple[dict[PieceExample, Subgraph], list[str]]:
        """The pieces that can be read, and all that is left to PyTorch, with the reasons."""
        parts, left = dict[PieceExample, Subgraph](), [*self._pieces.left]
        for sample in samples:
            try:
                with torch.no_grad():
                    parts[sample] = sample.part(self._storages, self._setup.precision)
            except InputError as error:
                reason = str(error).partition("\n")[0].partition(". ")[0]
                left.append(f"{sample.piece.label}: {reason}")
        return parts, [*dict.fromkeys(left)]

    def _winners(
        self, calls: Mapping[PieceExample, Call], inputs: Sequence[Any]
    ) -> tuple[dict[Piece, Call], list[str]]:
        """The calls to keep, and a line for each that is slower than PyTorch."""
        kept, losses = dict[Piece, Call](), list[str]()
        for sample, call in calls.items():
            watch = self.watch(inputs, self._weights_of([sample.piece]))
            ours = partial(_watched, watch, inputs, call, sample.given)
            with torch.no_grad():
                if loss := self._raced(ours, partial(sample.eager, *sample.given)):
                    losses.append(f"{sample.piece.label}: {loss}")
            if self._setup.memory or not loss:
                kept[sample.piece] = call
        return kept, losses

    def _joined(
        self, calls: Mapping[Piece, Call], gradients: Gradients | None, inputs: Sequence[Any]
    ) -> Build:
        run = self._pieces.joined(calls)
        run = partial(_unrecorded, run) if self._is_recorded else run
        if gradients is None:
            return Build(run, self.watch(inputs, self._weights_of(calls)))
        trusted = self.parameters if self._setup.options.freeze else ()
        copies = {at: inputs[at].detach().clone() for at in self.weights if at not in trusted}
        return Build(
            lambda *given: gradients.attached(
                run(*given), given, copies | {at: given[at] for at in trusted}
            ),
            self.watch(inputs, self.weights),
        )

    def _loss(self, build: Build, inputs: Sequence[Any]) -> str:
        """How much slower the whole tuned graph is than PyTorch, in words, if it is slower.

        A call that changes a state is given the same state each time.
        A foreign operator, such as a collective, must not run as often as the clock may say.
        """
        if self._has_foreign:
            return ""
        with keeping_random_numbers(self._device):
            return self._raced(
                lambda: _watched(build.watch, inputs, build.run, self._spared(inputs)),
                lambda: self._graph.forward(*self._spared(inputs)),
            )

    def _raced(self, ours: Callable[[], object], eager: Callable[[], object]) -> str:
        return racing.loss(waited_for(ours, self._device), waited_for(eager, self._device))

    def _say(self, heading: str, lines: Sequence[str]) -> None:
        """Log each line once, however often the graph is built."""
        for line in lines:
            if line not in self._said:
                self._said.add(line)
                logger.warning("%s: %s", heading, line)


def _watched(watch: WeightWatch, inputs: Sequence[Any], call: Call, given: Sequence[Any]) -> None:
    watch.changed(inputs)
    call(*given)


def _unrecorded(run: Call, *inputs: Any) -> list[Any]:
    """A view that is made without gradients cannot be written with them, unless it is detached."""
    with torch.no_grad():
        return [y.detach() if isinstance(y, Tensor) else y for y in run(*inputs)]
