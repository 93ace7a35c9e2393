"""For a GPU or an NPU: a kernel for each of a network's tasks, and a list of those with none."""

import json
import math
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from measure.checks.verify import KINDS
from nltsp.codec import encode
from nltsp.errors import InputError, NltspError, TuningError
from tuner.artifacts.manifest import digest
from tuner.artifacts.network_files import NETWORK_FORMAT, TASK_WEIGHTS, TASKS
from tuner.artifacts.ownership import RECORDS
from tuner.backends.sketches import was_renamed
from tuner.backends.space import Space
from tuner.graph.evaluate import AlgorithmReference
from tuner.search.budget import Budget
from tuner.session.checks.flow import ValueFlow
from tuner.session.folder import exported_record
from tuner.session.network.folder import writing
from tuner.session.network.identity import NetworkFile
from tuner.session.network.part import Subgraph, workloads_of
from tuner.session.options import Options
from tuner.session.run import Result, tune
from tuner.workloads.workload import Irregular, Workload

# With less than this, starting a device would leave no time for a trial.
_LEAST_S = 8.0


@dataclass(frozen=True)
class TaskKernel:
    """It has a `result`, or else the `reason` why not."""

    workload: Workload
    folder: Path
    result: Result | None = None
    reason: str = ""


def tune_each(
    part: Subgraph,
    file: NetworkFile,
    options: Options,
    budget: Budget,
    told: Callable[[TaskKernel], None] = lambda _: None,
) -> list[TaskKernel]:
    """Each is tuned as an operator is, in a folder of its own. The more work, the more time."""
    if options.bundle:
        raise InputError("--bundle takes an operator, and no network. Leave it out.")
    pairs, done = workloads_of([part]), dict[int, TaskKernel]()
    needs = [(workload.problem.flops * count) ** 0.5 for workload, count in pairs]
    # Where trials are counted, the small tasks have theirs before a large one takes whole batches.
    waiting = sorted(range(len(pairs)), reverse=len(pairs) <= budget.trials < math.inf)
    while waiting:
        share = budget.share(sum(needs[each] for each in waiting) / needs[waiting[0]])
        workload, _ = pairs[at := waiting.pop(0)]
        workload = _as_an_operator(workload, part)
        task = TaskKernel(workload, _folder_for(workload, at, options.out / "tasks"))
        share.trials = min(share.trials, max(budget.trials - budget.used_trials - len(waiting), 1))
        if share.end - time.monotonic() < _LEAST_S:
            share.trials = 0
        done[at] = task = _tuned(task, options, share)
        budget.used_trials += share.used_trials
        told(task)
        if task.result and task.result.interrupted:
            raise KeyboardInterrupt
    found = [done[at] for at in sorted(done)]
    with writing(options, [part], file) as draft:
        _write(draft, part, file, options, found)
    if not any(task.result for task in found):
        raise TuningError(
            f"no task has a kernel for {options.target}. For example: {found[0].reason}"
        )
    return found


def _as_an_operator(workload: Workload, part: Subgraph) -> Workload:
    """No original checks it, so its own check must know what its formula is good for."""
    if isinstance(workload.algorithm, Irregular):
        return workload
    flow = ValueFlow([next(k for k in part.layers if k.task.spec == workload.spec)])
    problem = replace(
        workload.problem,
        kinds=tuple(kind for kind in KINDS if kind not in flow.kinds_to_avoid),
        as_written=AlgorithmReference(workload.algorithm, wide=False),
    )
    return replace(workload, problem=problem)


def _folder_for(workload: Workload, at: int, tasks: Path) -> Path:
    """An earlier release may have read the same file into another task of the same name.

    That export stays, and the new folder starts with a copy of its records.
    """
    name = re.sub(r"\W+", "-", f"{at:02} {workload.label}".replace("×", "x"))
    if not (there := exported_record(tasks / name)) or there.workload == workload.spec:
        return tasks / name
    folder, records = tasks / f"{name}-{digest(workload.spec.encode())[:6]}", tasks / name / RECORDS
    if was_renamed(there.workload) and not folder.exists():
        with suppress(OSError):  # Tuning then says why the folder cannot be written.
            folder.mkdir()
            shutil.copy(records, folder)
    return folder


def _tuned(task: TaskKernel, options: Options, budget: Budget) -> TaskKernel:
    if isinstance(task.workload.algorithm, Irregular):
        return replace(task, reason=task.workload.algorithm.reason)
    request = replace(options, out=task.folder).for_workload(task.workload)
    try:
        # What the rules refuse gets no folder.
        Space.of(task.workload, options.target, on_device=options.has_devices)
        return replace(task, result=tune(request, budget))
    except NltspError as error:
        return replace(task, reason=str(error))


def _write(
    draft: Path, part: Subgraph, file: NetworkFile, options: Options, tasks: list[TaskKernel]
) -> None:
    """The list, and the weights as the kernels take them, with batch norms folded in."""
    numbers = {task.workload.spec: at for at, task in enumerate(tasks)}
    listed = {
        "format": NETWORK_FORMAT,
        "layers": file.layers,
        "origin": encode(file.origin(options.out)),
        "target": str(options.target),
        "inputs": {tensor.name: name for name, tensor in part.inputs.items()},
        "outputs": {tensor.name: name for name, tensor in part.outputs.items()},
        "tasks": [
            {"workload": task.workload.spec}
            | (
                {"folder": f"tasks/{task.folder.name}"}
                if task.result
                else {"unsupported": task.reason}
            )
            for task in tasks
        ],
        "steps": [
            {"label": layer.label, "task": numbers[layer.task.spec], "buffers": layer.buffers}
            for layer in part.layers
        ],
    }
    weights = {
        f"{at}.{n}": a for at, layer in enumerate(part.layers) for n, a in layer.weights.items()
    }
    np.savez(draft / TASK_WEIGHTS, allow_pickle=False, **weights)
    (draft / TASKS).write_text(json.dumps(listed, indent=1) + "\n", encoding="utf-8")
