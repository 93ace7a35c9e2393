"""Decide which output is right, where there is no reference but the other configurations.

The model's favourites are much alike, and may share a fault. So a winner needs witnesses that
differ from it in every knob. If any disagrees, a fair draw of the whole space votes.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from tuner.triton.ranking import RankedConfig
from tuner.triton.space import knobs_of
from tuner.triton.trials.tensors import Outputs, TensorGuard

_VOTERS = 15


@dataclass(eq=False)
class Camp:
    """The configurations that gave one output."""

    outputs: Outputs
    members: list[RankedConfig] = field(default_factory=list)


class OutputVote:
    def __init__(self, guard: TensorGuard) -> None:
        self._guard = guard
        self.camps: list[Camp] = []
        self.right: Camp | None = None

    def add(self, ranked: RankedConfig, outputs: Outputs) -> None:
        camp = next((c for c in self.camps if self._guard.agree(c.outputs, outputs)), None)
        if camp is None:
            self.camps.append(camp := Camp(outputs))
        camp.members.append(ranked)
        if len(self.camps) > 2 and len(camp.members) == 1:
            # Many outputs would fill the device.
            camp.outputs = [each.cpu() for each in outputs]

    def witness(self, winner: RankedConfig, untried: Sequence[RankedConfig]) -> RankedConfig | None:
        """The configuration that varies the most of the knobs which no member has varied yet."""
        ours = knobs_of(winner.config)
        others = [knobs_of(each.config) for camp in self.camps for each in camp.members]
        fixed = [name for name in ours if all(each.get(name) == ours[name] for each in others)]

        def merit(ranked: RankedConfig) -> tuple[int, float]:
            knobs = knobs_of(ranked.config)
            # Of equals the smallest, which compiles soonest and has the shortest tails.
            size = sum(value for value in knobs.values() if type(value) is int)
            return sum(knobs.get(name) != ours[name] for name in fixed), -size

        best = max(untried, key=merit, default=None)
        return best if best and merit(best)[0] else None

    def voters(self, everyone: Sequence[RankedConfig]) -> list[RankedConfig]:
        listed = sorted(everyone, key=lambda each: each.order)
        return listed if len(listed) <= _VOTERS else random.Random(0).sample(listed, _VOTERS)

    def decide(self, voters: Sequence[RankedConfig]) -> None:
        """Take the output of most voters; of equals, the most complete, then the first listed."""

        def support(camp: Camp) -> tuple[int, int, int]:
            first = min(each.order for each in camp.members)
            return (
                sum(each in voters for each in camp.members),
                -self._guard.gaps_in(camp.outputs),
                -first,
            )

        self.right = max(self.camps, key=support)

    def is_wrong(self, ranked: RankedConfig) -> bool:
        return self.right is not None and ranked not in self.right.members
