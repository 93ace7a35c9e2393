"""The kinds of kernel: which to check, and which to avoid because they fault."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from nltsp.cost.models.model import CostModel
from nltsp.outcome import Status
from nltsp.schedule.batch import Ints
from nltsp.schedule.sketch import Candidate, Sketch
from scripts.data.sampling import population
from tuner.backends.space import Space
from tuner.search.ranking import Ranked, Ranker
from tuner.workloads.spec import keys_of

# Each of these costs a new worker, which takes as long as hundreds of trials.
FAULTS = (Status.RUN_ERROR, Status.CRASH, Status.TIMEOUT, Status.OUT_OF_MEMORY)
MAX_FAULTS = 2  # of one workload
_COPIES, _PIPELINE = "pipeline.copies", "pipeline."
_OF_A_SKETCH = 3
# The kinds that draws of the operators in float32, float16 and int32 miss: the other matrix
# instructions, each on whole vectors and on ragged rows, and attention's masks, groups and parts.
OTHER_KINDS = [
    *(
        f"{spec},dtype={dtype}"
        for spec in ("matmul:m=72,n=80,k=400,bias=1", "conv2d:h=9,w=7,ci=20,co=36")
        for dtype in ("bfloat16", "int8")
    ),
    "layer_norm:m=38,n=130,dtype=bfloat16",
    *(
        f"attention:{sizes},dtype={dtype}"
        for sizes in ("b=4,m=150,n=150,d=64,group=2,causal=1", "b=6,m=1,n=700,d=72,group=3")
        for dtype in ("float32", "float16", "bfloat16")
    ),
]


@dataclass(frozen=True, order=True)
class KernelKind:
    """A sketch in one data type. With `copies`, chunks go to shared memory by `cp.async`."""

    sketch: str
    dtype: str
    copies: bool

    @staticmethod
    def of(spec: str, sketch: str, decisions: Mapping[str, int]) -> "KernelKind":
        return KernelKind(sketch, keys_of(spec)[1]["dtype"], decisions.get(_COPIES, 1) > 1)

    def __str__(self) -> str:
        copies = " with cp.async" if self.copies else ""
        return f"{self.sketch}{copies} in {self.dtype}"


def is_among(kinds: Container[KernelKind], spec: str, candidate: Candidate) -> bool:
    return KernelKind.of(spec, candidate.sketch.name, candidate.decisions) in kinds


class AvoidingRanker(Ranker):
    """A ranker that leaves out the kinds of kernel that have faulted."""

    def __init__(self, model: CostModel, space: Space, avoided: Container[KernelKind]) -> None:
        super().__init__(model, space.target)
        self._spec, self._avoided = space.spec, avoided

    def rank(self, sketch: Sketch, population: Ints) -> Ranked:
        names = [hole.name for hole in sketch.holes]
        copies = population[:, names.index(_COPIES)] if _COPIES in names else 1
        kept = np.ones(len(population), np.bool_)
        for value in (1, 2):
            if KernelKind.of(self._spec, sketch.name, {_COPIES: value}) in self._avoided:
                kept &= copies != value
        return super().rank(sketch, population[kept])


def pipeline_of(decisions: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(value for name, value in decisions.items() if name.startswith(_PIPELINE))


def candidates_to_check(space: Space, thorough: bool, rng: np.random.Generator) -> list[Candidate]:
    """A few random candidates of each sketch, with different pipelines, or all if `thorough`."""
    found: dict[int, Candidate] = {}
    for sketch in space.sketches:
        lots = [Candidate(sketch, tuple(row)) for row in population(sketch, rng, 400).tolist()]
        unlike = [*{pipeline_of(each.decisions) or each.values: each for each in lots}.values()]
        has_pipeline = bool(pipeline_of(sketch.default.decisions))
        found |= {c.key: c for c in unlike[: None if thorough and has_pipeline else _OF_A_SKETCH]}
    return [*found.values()]
