"""A mixed network, as users call it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nltsp.outcome import Outcome
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.call import BoundPlan
from nltsp.runtime.plan import Plan
from nltsp.runtime.ranges import Ranges
from tuner.artifacts.cpu.weights import StoredWeights
from tuner.artifacts.mixed.in_onnx import OnnxStretch
from tuner.artifacts.mixed.pipeline import Leg, MixedCall, Run
from tuner.artifacts.mixed.stored import StoredMix, StoredPort
from tuner.artifacts.network import Described, Network


def pipeline_of(
    mix: StoredMix, tuned: Sequence[BoundPlan], files: Mapping[str, StoredWeights], threads: int
) -> MixedCall:
    """Join the stretches of a mixed network into one call.

    `tuned` has a network for each stretch that has a plan. `files` has every stretch's, by name.
    """
    networks, legs = iter(tuned), []
    for stretch in mix.stretches:
        own = [files[file.name] for file in stretch.files]
        left: Run | None = None
        if own and mix.is_in_torch:
            from tuner.artifacts.mixed.in_torch import TorchStretch

            left = TorchStretch(own)
        elif own:
            left = session = OnnxStretch(stretch.inputs, own, threads, alone=not tuned)
            if not stretch.plan:
                session.opened()
        legs.append(Leg(stretch, next(networks) if stretch.plan else None, left))
    return MixedCall(mix, legs)


class MixedNetwork(Network):
    """A network of which some parts run in the original's framework, which it needs to load."""

    def __init__(
        self,
        mix: StoredMix,
        pipeline: MixedCall,
        call: Callable[..., Any],
        outcome: Outcome,
        path: Path,
        threads: int,
    ) -> None:
        plan = Plan(pipeline.tensors, (), (), ranges=pipeline.ranges)
        super().__init__(plan, call, outcome, path, threads)
        self._mix, self._names = mix, [port.name for port in mix.users_ports[0]]
        self._plans = [leg.tuned.plan for leg in pipeline.legs if isinstance(leg.tuned, BoundPlan)]

    @property
    def inputs(self) -> dict[str, Described]:
        return _described(self._mix.users_ports[0])

    @property
    def outputs(self) -> dict[str, Described]:
        return _described(self._mix.users_ports[1])

    @property
    def changed(self) -> Sequence[str]:
        """The names of the inputs and the buffers that a call changes."""
        return self._mix.changes.names if self._mix.changes else ()

    @property
    def peak_bytes(self) -> int:
        """The memory that the tuned stretches need. The framework's own is not known."""
        return sum(plan.peak_bytes(self._threads) for plan in self._plans)

    @property
    def signature(self) -> tuple[Sequence[Tensor] | None, Ranges]:
        tensors, ranges = super().signature
        return tensors if len(tensors or ()) == len(self._names) else None, ranges

    def __repr__(self) -> str:
        counts = f"{len(self._plans)} of {len(self._mix.stretches)}"
        return f"<Network with {counts} stretches tuned, and the rest in {self._mix.peer}>"


def _described(ports: Sequence[StoredPort]) -> dict[str, Described]:
    return {
        port.name: (port.dtype, ("...",) if port.shape is None else port.shape) for port in ports
    }
