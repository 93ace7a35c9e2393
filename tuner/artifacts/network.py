"""A tuned network, as users call it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nltsp.ir.sizes import varies
from nltsp.outcome import Outcome
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.call import BoundPlan
from nltsp.runtime.input_sizes import in_order
from nltsp.runtime.plan import Plan
from nltsp.runtime.ranges import Ranges
from tuner.artifacts.gradients import refusing_gradients

Described = tuple[str, tuple[int | str, ...]]


class Network:
    """A tuned network. Get one from `tuner.autotune` or `tuner.load`.

    `network(*inputs)` takes numpy arrays or torch tensors, and returns a fresh output of the same
    kind, or a tuple if there are several. `out=` reuses buffers. Calls are safe from several
    threads. Any input may be given by its name, as in `network(**tokenizer(text))`.
    """

    def __init__(
        self, plan: Plan, call: Callable[..., Any], outcome: Outcome, path: Path, threads: int = 0
    ) -> None:
        self._plan, self._outcome, self._path, self._threads = plan, outcome, path, threads
        self._call = refusing_gradients(call)
        self._names = [tensor.name for tensor in plan.inputs]

    @staticmethod
    def on_the_cpu(network: BoundPlan, outcome: Outcome, path: Path) -> "Network":
        return Network(network.plan, network, outcome, path, network.library.handle.threads)

    def __call__(self, /, *inputs: Any, out: Any = None, **feeds: Any) -> Any:
        if out is not None and "out" in self._names[len(inputs) :]:
            feeds["out"], out = out, None
        return self._call(*(in_order(self._names, inputs, feeds) if feeds else inputs), out=out)

    @property
    def ranges(self) -> dict[str, range]:
        """The sizes that were tuned for, by the name of each dimension that a call may vary."""
        return dict(each.given for each in self._plan.ranges.each)

    @property
    def inputs(self) -> dict[str, Described]:
        """The dtype and shape of each input, by name and in order. A size that varies is text."""
        return _described(self._plan.inputs)

    @property
    def outputs(self) -> dict[str, Described]:
        """The dtype and shape of each output, by name and in order."""
        return _described(self._plan.outputs)

    @property
    def latency_us(self) -> float | None:
        """The time of a call, at one of any ranges' sizes. See `source` for its origin."""
        return self._outcome.latency_us

    @property
    def source(self) -> str:
        return self._outcome.source.value

    @property
    def verified(self) -> str:
        return self._outcome.verified.value

    @property
    def peak_bytes(self) -> int:
        """The memory that a call needs for activations, its outputs included, and for scratch.

        With ranges, it is the most for any size within them.
        """
        return self._plan.peak_bytes(self._threads)

    @property
    def path(self) -> Path:
        """The exported library, or the package."""
        return self._path

    @property
    def threads(self) -> int:
        """The most threads that a call on the CPU uses."""
        return self._threads

    @property
    def signature(self) -> tuple[Sequence[Tensor] | None, Ranges]:
        """The inputs as tensors, if they all are such, and the dimensions of their shapes."""
        return self._plan.inputs, self._plan.ranges

    def __repr__(self) -> str:
        if ranges := self._plan.ranges:
            return f"<Network for {ranges}>"
        layers = len({call.layer for call in self._plan.calls})
        time = f"{self.latency_us:.4g} us " if self.latency_us else ""
        return f"<Network of {layers} layers: {time}{self.source}>"


def _described(tensors: tuple[Tensor, ...]) -> dict[str, Described]:
    # Plain strings, because a user may pickle these for a process that has no nltsp.
    return {
        tensor.name: (str(tensor.dtype), tuple(str(n) if varies(n) else n for n in tensor.shape))
        for tensor in tensors
    }
