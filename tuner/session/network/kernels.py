"""For a GPU or an NPU: a kernel for each of a network's tasks, and a list of those with none."""

import json
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from measure.checks.verify import KINDS
from nltsp.codec import encode
from nltsp.errors import InputError, TuningError
from tuner.artifacts.manifest import digest
from tuner.artifacts.network_files import NETWORK_FORMAT, TASK_WEIGHTS, TASKS
from tuner.artifacts.ownership import RECORDS
from tuner.backends.sketches import was_renamed
from tuner.graph.reference import AlgorithmReference
from tuner.report.facts import TaskFacts
from tuner.report.results import NO_TRIAL, KernelsResult
from tuner.session.checks.flow import ValueFlow
from tuner.session.folder import exported_record
from tuner.session.kernels import KernelJob, tune_kernels
from tuner.session.network.folder import writing
from tuner.session.network.identity import NetworkFile
from tuner.session.network.part import Subgraph, layers_by_task, workloads_of
from tuner.session.session import Session
from tuner.session.setup import Setup
from tuner.workloads.workload import Irregular, Workload

# To write the weights, the list and the report, and for Python to shut down.
_WRITING_S = 1.0


def tune_each(
    session: Session, part: Subgraph, file: NetworkFile, on_done: Callable[[KernelJob], None]
) -> KernelsResult:
    """Tune all the tasks together, and export each as an operator is, in a folder of its own."""
    setup, jobs = session.setup, list[KernelJob]()
    if setup.bundle:
        raise InputError("--bundle takes an operator, and no network. Leave it out.")
    if part.ranges:
        raise InputError(
            f"a network takes ranges on the CPU only, not on {setup.target}. Give one size for "
            f"{', '.join(part.ranges.names)} in --input-shape, or tune its operators with ranges."
        )
    for at, (workload, count) in enumerate(workloads_of([part])):
        own = replace(setup, out=_folder_for(workload, at, setup.out / "tasks"))
        jobs.append(job := KernelJob(_as_an_operator(workload, part), own, count))
        with job.keeping_errors():  # What the rules refuse gets no folder.
            if isinstance(workload.algorithm, Irregular):
                raise InputError(workload.algorithm.reason)
            job.space  # noqa: B018
        if job.error:
            on_done(job)
    if tune_kernels(session, [job for job in jobs if not job.error], lambda _: _WRITING_S, on_done):
        raise KeyboardInterrupt
    with writing(setup, [part], file) as draft:
        _write(draft, part, file, setup, jobs)
    if not (kernels := [job.result for job in jobs if job.result]):
        raise TuningError(f"no task has a kernel for {setup.target}. For example: {jobs[0].error}")
    layers = layers_by_task([part])
    tasks = [_facts(job, layers[job.workload.spec]) for job in jobs]
    effort = session.effort([record for each in kernels for record in each.effort.records])
    return KernelsResult(setup.target, setup.out, tasks, kernels, effort)


def _facts(job: KernelJob, layers: Sequence[tuple[int, str, float | None]]) -> TaskFacts:
    if job.result is None:
        return TaskFacts(job.workload, layers, None, None, str(job.error))
    history, (_, winner) = job.result.findings[0].history, job.result.findings[0].best[0]
    latency_us = job.result.record.latency_us
    note = NO_TRIAL if latency_us and not history.best_us else ""
    timed = [(at, name, latency_us) for at, name, _ in layers]
    return TaskFacts(job.workload, timed, history, winner, note)


def _as_an_operator(workload: Workload, part: Subgraph) -> Workload:
    """The task with a check of its own, because no original network will check its kernel."""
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
    """The task's folder, or a new one if an earlier release has another task's kernel there.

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


def _write(
    draft: Path, part: Subgraph, file: NetworkFile, setup: Setup, tasks: list[KernelJob]
) -> None:
    """Write the list, and the weights as the kernels take them, with batch norms folded in."""
    numbers = {task.workload.spec: at for at, task in enumerate(tasks)}
    listed = {
        "format": NETWORK_FORMAT,
        "layers": file.layers,
        "origin": encode(file.origin(setup.out)),
        "target": str(setup.target),
        "inputs": {tensor.name: name for name, tensor in part.inputs.items()},
        "outputs": {tensor.name: name for name, tensor in part.outputs.items()},
        "tasks": [
            {"workload": task.workload.spec}
            | (
                {"folder": f"tasks/{task.setup.out.name}"}
                if task.result
                else {"unsupported": str(task.error)}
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
