"""A tuned network, as users call it."""

from pathlib import Path
from typing import Any

from nltsp.outcome import Outcome
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.call import BoundPlan
from tuner.artifacts.gradients import refusing_gradients


class Network:
    """A tuned network. Get one from `tuner.autotune` or `tuner.load`.

    `network(*inputs)` takes numpy arrays or torch tensors, and returns a fresh output of the same
    kind, or a tuple if there are several. `out=` reuses buffers. Calls are safe from several
    threads.
    """

    def __init__(self, network: BoundPlan, outcome: Outcome, path: Path) -> None:
        self._plan, self._outcome, self._path = network.plan, outcome, path
        self._call = refusing_gradients(network)
        self._peak_bytes = network.plan.peak_bytes(network.library.handle.threads)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        return self._call(*inputs, out=out)

    @property
    def inputs(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each input, by name and in order."""
        return _described(self._plan.inputs)

    @property
    def outputs(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The dtype and shape of each output, by name and in order."""
        return _described(self._plan.outputs)

    @property
    def latency_us(self) -> float | None:
        """The time of a call, as it was measured after tuning."""
        return self._outcome.latency_us

    @property
    def source(self) -> str:
        return self._outcome.source.value

    @property
    def verified(self) -> str:
        return self._outcome.verified.value

    @property
    def peak_bytes(self) -> int:
        """The memory that a call needs for activations, its outputs included, and for scratch."""
        return self._peak_bytes

    @property
    def path(self) -> Path:
        """The exported library."""
        return self._path

    def __repr__(self) -> str:
        return f"<Network of {len(self._plan.calls)} layers: {self.latency_us:.4g} us measured>"


def _described(tensors: tuple[Tensor, ...]) -> dict[str, tuple[str, tuple[int, ...]]]:
    # Plain strings, because a user may pickle these for a process that has no nltsp.
    return {tensor.name: (str(tensor.dtype), tensor.shape) for tensor in tensors}
