"""What a cluster's node is told about a run, and the role of the workers that serve the run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from measure.checks.verify import Problem
from nltsp.ir.target import Target
from nltsp.outcome import Outcome


@dataclass(frozen=True)
class RunSpec:
    """All that a node must know of a run. The last fields are as in `DeviceSettings`."""

    problems: Sequence[Problem]
    target: Target
    seed: int
    timeout_s: float | None
    cold_bytes: int


class NodeWorker:
    """Builds or times programs on a cluster's node.

    One that builds turns programs into binaries. One that times is given each program's binary, or
    None if it must build the program itself.
    """

    def start(self) -> None:
        """Return once the worker's processes are ready."""

    def close(self) -> None:
        pass


def in_order(outcomes: Iterator[tuple[int, Outcome]]) -> list[Outcome]:
    return [outcome for _, outcome in sorted(outcomes, key=lambda pair: pair[0])]
