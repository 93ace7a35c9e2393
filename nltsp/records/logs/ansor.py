"""Ansor's logs. Today's TVM has no Ansor, so its steps are replayed here, on loops alone."""

import functools
import json
from collections.abc import Sequence
from math import prod
from typing import Any

from nltsp.cost.tvm_target import describe, settings_of, times_us
from nltsp.ir.nest import LoopKind
from nltsp.records.logs.ansor_stages import AnsorStage, stages_of
from nltsp.records.logs.ansor_tree import tree_of
from nltsp.records.logs.foreign import foreign_record
from nltsp.records.logs.keys import Functions
from nltsp.records.record import Record

_MAX_STEPS = 1000
_ANNOTATIONS = [
    *(
        (kind, "")
        for kind in (LoopKind.SERIAL, LoopKind.UNROLL, LoopKind.VECTOR, LoopKind.PARALLEL)
    ),
    (LoopKind.THREAD, "vthread.x"),
    *((LoopKind.THREAD, f"{level}Idx.{axis}") for axis in "xyz" for level in ("block", "thread")),
    (LoopKind.TENSOR, ""),
]


class AnsorReader:
    def __init__(self, functions: Functions) -> None:
        self._stages = functools.cache(lambda key: stages_of(functions.tensors(key)))

    def record(self, value: Any) -> Record | None:
        """The record of one line of a log, or None if its trial failed."""
        (key, target, *hardware), (_, steps) = value["i"]
        seconds, error, *_ = value["r"]
        if error or not (times := times_us(seconds)):
            return None
        settings = {"num-cores": hardware[0][0] if hardware else 0} | settings_of(target)
        tree = tree_of(replay(self._stages(key), steps))
        workload = f"ansor:{json.dumps(json.loads(key), separators=(',', ':'))}"
        return foreign_record(workload, describe(settings), tree, times)


def replay(unscheduled: Sequence[AnsorStage], steps: list[list[Any]]) -> list[AnsorStage]:
    if len(steps) > _MAX_STEPS:
        raise ValueError(f"it has more than {_MAX_STEPS:,} steps")
    stages = [stage.afresh() for stage in unscheduled]
    for step in steps:
        try:
            _apply(step, stages, steps)
        except IndexError:
            raise _misfit(step) from None
    return stages


def _misfit(step: list[Any]) -> ValueError:
    return ValueError(f"its step {step} does not fit the computation that --workloads gives")


def _apply(step: list[Any], stages: list[AnsorStage], steps: list[list[Any]]) -> None:
    kind, at, *arguments = step
    stage = stages[at]
    match kind, arguments:
        case "SP", [loop, extent, lengths, from_inside]:
            if extent and not stage.parent and stage.known_extent(loop) not in (None, extent):
                raise _misfit(step)
            stage.split(loop, lengths, bool(from_inside))
        case "FSP", [loop, source, count]:
            lengths = steps[source][4]
            stage.split(loop, [*lengths[: count - 1], prod(lengths[count - 1 :])], True)
        case "FFSP", [loop, sources, level, from_inside]:
            length = prod(steps[source][4][level] for source in sources)
            stage.split(loop, [length], bool(from_inside))
        case "FU", [loops]:
            stage.fuse(loops)
        case "RE", [order] if sorted(order) == list(range(len(stage.loops))):
            stage.loops = [stage.loops[loop] for loop in order]
        case "AN", [loop, annotation]:
            stage.loops[loop].kind, stage.loops[loop].binding = _ANNOTATIONS[annotation]
        case "PR", [loop, str(pragma)]:
            if pragma.startswith("auto_unroll_max_step$"):
                stage.loops[loop].unroll = int(pragma.partition("$")[2])
        case "SA", _:
            pass  # Padding a buffer's rows changes no loop.
        case "CA", [parent, loop]:
            stage.parent = stages[parent], stages[parent].loops[loop]
        case "CR", []:
            stage.parent, stage.inlined = None, False
        case "CI", []:
            stage.parent, stage.inlined = None, True
        case "CHR", [scope, readers]:
            stages.insert(at + 1, stage.cache_read(scope, [stages[each] for each in readers]))
        case "CHW", [scope]:
            stages.insert(at, stage.cache_write(scope))
        case "RF", [loop, position]:
            stages.insert(at, stage.factor(loop, position))
        case _:
            raise _misfit(step)
