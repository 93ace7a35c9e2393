"""What the prior of a kind of target provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nltsp.cost.paths import Floats, Paths
from nltsp.ir.target import Memory, Target
from nltsp.schedule.batch import Ints

# The time that an accelerator takes to start a kernel.
LAUNCH_US = 2.0
# The share of a resource's time that shows even while another resource is the bound.
_EXPOSED = 0.15


@dataclass(frozen=True)
class ColdReads:
    """How a path reads the operands that are outside the caches. All are 0 if it has none.

    Reading them takes `cycles`, of which `waiting_cycles` are not hidden behind other work. Each of
    their elements is loaded so many `passes` times, by so many `readers` among the cores.
    """

    cycles: Floats | float = 0
    waiting_cycles: Floats | float = 0
    passes: Floats | float = 0
    readers: Floats | float = 0


@dataclass(frozen=True)
class Roofline:
    """A prior's estimate for each path: its time, one core's cycles, and the cores' imbalance."""

    latency_us: Floats
    compute_cycles: Floats
    memory_cycles: Floats
    imbalance: Floats
    cold: ColdReads = ColdReads()


@dataclass(frozen=True)
class WholeKernels:
    """A prior's estimate for kernels whose statements overlap too much to be timed one by one.

    `numbers` has, for each group of paths, each path's kernel, or -1 if it is in none of these.
    `columns` are the kernels' features.
    """

    numbers: list[Ints]
    latency_us: Floats
    columns: dict[str, Floats]


class Prior(ABC):
    """The analytic cost of one kind of target.

    `pretrained` names the shipped model that was trained on top of this prior, if there is one.
    """

    pretrained: str | None = None

    def as_issued(self, paths: Paths) -> Paths:
        """The paths as the prior and the model are to see them."""
        return paths

    @abstractmethod
    def roofline(self, paths: Paths, target: Target) -> Roofline: ...

    def whole_kernels(self, groups: Sequence[Paths], target: Target) -> WholeKernels | None:
        return None

    @abstractmethod
    def multiply_adds(self, target: Target, item_bytes: int) -> float:
        """The most multiply-adds that one core does in a cycle."""

    def outer_memory(self, target: Target) -> Memory:
        """The memory through which all of a core's operands pass first."""
        return target.memories[-1]

    def ceilings(self, target: Target, item_bytes: int) -> tuple[float, float]:
        """Nominal flops and bytes in a microsecond, with all cores at work."""
        cycles = 1e3 * target.clock_ghz * target.cores
        flops = 2 * self.multiply_adds(target, item_bytes) * cycles
        return flops, self.outer_memory(target).fill_bytes_per_cycle * cycles


def overlapped(first: Floats, second: Floats) -> Floats:
    """The cycles of two resources that work at the same time."""
    return np.maximum(first, second) + _EXPOSED * np.minimum(first, second)
