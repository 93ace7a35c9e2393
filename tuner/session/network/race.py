"""Choose among each task's finalists by their times inside the network.

A trial's time is only as true as the machine was steady. So whole networks take turns: the one of
the winners so far, and one with a challenger in every task. A task's layers are compared within a
turn.
"""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nltsp.runtime.arrays import Array
from nltsp.schedule.sketch import Candidate
from tuner.session.network.assembly import Assembly, Branch, Programs
from tuner.session.network.part import Subgraph
from tuner.session.network.task import LayerTask

_MIN_TURNS = 4
_FINAL_HEATS, _FINAL_WEIGHT = 2, 2

Assembler = Callable[[Programs], Assembly]


def layer_times_us(parts: Sequence[Subgraph], assembly: Assembly, runs: int = 1) -> Array:
    """The time of each layer of all the parts, in a row for each run."""
    pairs = zip(parts, assembly.networks, strict=True)
    return np.hstack([n.library.times_us(n.arrays(part.examples), runs) for part, n in pairs])


def race(
    parts: Sequence[Subgraph],
    tasks: Sequence[LayerTask],
    assemble: Assembler,
    heat_s: float,
    end: float,
) -> None:
    """Set the tasks' winners. The shortest heat takes `heat_s`, and all are over by `end`."""
    finalists = {task: found for task in tasks if len(found := task.finalists()) > 1}
    fitting = int((end - time.monotonic()) / heat_s) - 1
    if not finalists or fitting < 1:
        return
    finals = min(_FINAL_HEATS, fitting // 3)
    heats = min(max(map(len, finalists.values())) - 1, fitting - finals * _FINAL_WEIGHT)
    programs = {task.spec: [Branch(task.program)] for task in tasks}
    specs = np.array([layer.task.spec for part in parts for layer in part.layers])
    holder = assemble(programs)
    # For each finalist, the logarithm of its time over the holder's, in each turn.
    behind = {task: {found[0]: [0.0]} for task, found in finalists.items()}

    def heat(challengers: Mapping[LayerTask, Candidate], seconds: float) -> None:
        stop, turns = time.monotonic() + seconds, 0
        rival = assemble(programs | {t.spec: [Branch(c.program)] for t, c in challengers.items()})
        while turns < _MIN_TURNS or time.monotonic() < stop:
            (theirs,), (ours,) = (layer_times_us(parts, each) for each in (holder, rival))
            for task, challenger in challengers.items():
                own = specs == task.workload.spec
                gap = np.log(ours[own].sum() / theirs[own].sum())
                behind[task].setdefault(challenger, []).append(gap)
            turns += 1

    def ranked(task: LayerTask) -> list[Candidate]:
        return sorted(behind[task], key=lambda candidate: float(np.median(behind[task][candidate])))

    for at in range(1, heats + 1):
        share = (end - time.monotonic()) / (heats + 1 - at + finals * _FINAL_WEIGHT)
        heat({task: found[at] for task, found in finalists.items() if at < len(found)}, share)
    others = {t: [c for c in ranked(t) if c is not found[0]] for t, found in finalists.items()}
    for at in range(min(finals, heats)):
        share = (end - time.monotonic()) / (finals - at)
        heat({task: found[at] for task, found in others.items() if at < len(found)}, share)
    for task in finalists:
        task.winner = ranked(task)[0]
