"""The harness as a cluster's node uses it: the order that it is given, and what serves that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from measure.checks.verify import Problem
from nltsp.ir.target import Target
from nltsp.outcome import Outcome


@dataclass(frozen=True)
class RunSpec:
    """All that a node must know of a run. The fields are the arguments of `CpuWorkers`."""

    problems: Sequence[Problem]
    target: Target
    seed: int
    timeout_s: float | None
    cold_bytes: int


class NodeWorker:
    """One that builds turns programs into binaries. One that times takes them, or None for each."""

    def start(self) -> None:
        """Return once its workers are warm."""

    def close(self) -> None:
        pass


def in_order(outcomes: Iterator[tuple[int, Outcome]]) -> list[Outcome]:
    return [outcome for _, outcome in sorted(outcomes, key=lambda pair: pair[0])]
