"""For a GPU or an NPU: a kernel for each of a network's tasks, and the package that joins them."""

import json
import re
import shutil
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from measure.checks.verify import KINDS
from nltsp.codec import encode
from nltsp.errors import InputError, TuningError
from nltsp.ir.algorithm import Algorithm
from tuner.artifacts.manifest import digest
from tuner.artifacts.network_files import NETWORK_FORMAT, TASK_WEIGHTS, TASKS
from tuner.artifacts.ownership import RECORDS
from tuner.artifacts.package_files import replace_package
from tuner.backends.sketches import was_renamed
from tuner.graph.passes.fusion import is_heavy
from tuner.graph.reference import AlgorithmReference
from tuner.report.facts import TaskFacts
from tuner.report.network import checks_of
from tuner.report.results import NO_TRIAL, KernelsResult, PackageResult
from tuner.session.checks.flow import ValueFlow
from tuner.session.folder import exported_record
from tuner.session.kernel_task import KernelJob
from tuner.session.kernels import tune_kernels
from tuner.session.network.folder import unwritten, writing
from tuner.session.network.identity import NetworkFile
from tuner.session.network.part import Subgraph, layers_by_task, workloads_of
from tuner.session.package.run import make_package
from tuner.session.ranges.listed import ListedRanges
from tuner.session.ranges.operator import at_anchors
from tuner.session.session import Session
from tuner.session.setup import Setup
from tuner.workloads.workload import Irregular, Workload

# To write the weights, the list and the report, and for Python to shut down.
_WRITING_S = 1.0
_CHECK_SHARE, _MAX_CHECK_S = 0.15, 60.0
_ANCHORS = 3
_NEEDS = "It needs numpy, torch for the device, and what compiles its kernels: nothing of nltsp."


@dataclass(eq=False)
class LayerJob(KernelJob):
    """A task of a network. It is not exported if it has ranges, or the run has no file."""

    has_file: bool = True

    @property
    def is_exported(self) -> bool:
        return self.has_file and not self.workload.ranges

    @cached_property
    def anchors(self) -> list[Workload]:
        """Only products gain much by a schedule for each size."""
        stages = (
            self.workload.algorithm.stages if isinstance(self.workload.algorithm, Algorithm) else ()
        )
        return at_anchors(
            self.workload, self.setup.backend, _ANCHORS if any(map(is_heavy, stages)) else 1
        )


def tune_each(
    session: Session, part: Subgraph, file: NetworkFile, on_done: Callable[[KernelJob], None]
) -> KernelsResult:
    """Tune all the tasks together, export each as an operator is, and join them into a package."""
    setup, packager = session.setup, session.setup.backend.packager
    if part.ranges and not packager:
        raise InputError(
            f"a network takes no ranges on {setup.target}. Give one size for "
            f"{', '.join(part.ranges.names)} in --input-shape, or tune its operators with ranges."
        )
    jobs = tune_tasks(session, [part], on_done, has_file=True)
    made = make_package(setup, part, jobs, check_seconds(session)) if packager else None
    with writing(setup, [part], file) as draft:
        _write(draft, part, file, setup, jobs, made.result.left if made else {})
    if made:
        about = textwrap.fill(f"{_NEEDS} Verified: {checks_of(made.result)}.", 100)
        try:
            replace_package(setup.out, made.contents, about)
        except OSError as error:
            raise unwritten(setup.out, error) from error
    elif not any(job.result for job in jobs):
        raise TuningError(f"no task has a kernel for {setup.target}. For example: {jobs[0].error}")
    return result_of(session, part, jobs, made.result if made else None)


def tune_tasks(
    session: Session,
    parts: Sequence[Subgraph],
    on_done: Callable[[KernelJob], None],
    has_file: bool,
) -> list[KernelJob]:
    """Tune the parts' tasks together. Each has a folder for its records."""
    setup, jobs = session.setup, list[KernelJob]()
    for at, (workload, count) in enumerate(workloads_of(parts)):
        own = replace(setup, out=_folder_for(workload, at, setup.out / "tasks"))
        jobs.append(
            job := LayerJob(_as_an_operator(workload, parts), own, count, has_file=has_file)
        )
        with job.keeping_errors():  # What the rules refuse gets no folder.
            if isinstance(workload.algorithm, Irregular):
                raise InputError(workload.algorithm.reason)
            if workload.sized and not job.workload.ranges:
                raise InputError("it has an empty array at every size")
            job.space  # noqa: B018
        if job.error:
            on_done(job)
    after_s = _WRITING_S + (check_seconds(session) if setup.backend.packager else 0)
    if tune_kernels(session, [job for job in jobs if not job.error], lambda _: after_s, on_done):
        raise KeyboardInterrupt
    return jobs


def check_seconds(session: Session) -> float:
    """The time that is kept for the check of a package."""
    return min(_CHECK_SHARE * session.budget.seconds, _MAX_CHECK_S)


def result_of(
    session: Session, part: Subgraph, jobs: Sequence[KernelJob], package: PackageResult | None
) -> KernelsResult:
    layers = layers_by_task([part], package.layers_us if package else ())
    jobs = [job for job in jobs if job.workload.spec in layers]
    last, point = {k.task.spec: k for k in part.layers}, package.point if package else {}
    tasks = [
        _facts(job, last[job.workload.spec].at(point).task, layers[job.workload.spec])
        for job in jobs
    ]
    kernels = [job.result for job in jobs if job.result]
    records = [record for each in kernels for record in each.effort.records]
    effort = session.effort(records, sum(len(job.from_bundles) for job in jobs))
    bundle = kernels[0].bundle if kernels else None
    setup = session.setup
    return KernelsResult(setup.target, setup.out, tasks, kernels, effort, package, bundle)


def _facts(
    job: KernelJob, task: Workload, layers: Sequence[tuple[int, str, float | None]]
) -> TaskFacts:
    if job.result is None:
        return TaskFacts(task, layers, None, None, str(job.error))
    history, (_, winner) = job.result.findings[-1].history, job.result.findings[-1].best[0]
    latency_us = job.result.record.latency_us
    note = NO_TRIAL if latency_us and not history.best_us else ""
    timed = [(at, name, in_network_us or latency_us) for at, name, in_network_us in layers]
    return TaskFacts(task, timed, history, winner, note)


def _as_an_operator(workload: Workload, parts: Sequence[Subgraph]) -> Workload:
    """The task with a check of its own, and with the sizes that its layers give it."""
    if isinstance(workload.algorithm, Irregular):
        return workload
    uses = [(part, k) for part in parts for k in part.layers if k.task.spec == workload.spec]
    flow = ValueFlow([uses[0][1]])

    def checked(task: Workload) -> Workload:
        assert isinstance(task.algorithm, Algorithm)
        problem = replace(
            task.problem,
            kinds=tuple(kind for kind in KINDS if kind not in flow.kinds_to_avoid),
            as_written=AlgorithmReference(task.algorithm, wide=False),
        )
        return replace(task, problem=problem)

    if (sized := workload.sized) is None:
        return checked(workload)
    ranges = ListedRanges.of(workload, [(part.ranges, layer.sizes) for part, layer in uses])
    return replace(checked(workload), sized=lambda point: checked(sized(point)), ranges=ranges)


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
    draft: Path,
    part: Subgraph,
    file: NetworkFile,
    setup: Setup,
    tasks: list[KernelJob],
    left: Mapping[str, str],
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
        "tasks": [_listed(task, left.get(task.workload.spec)) for task in tasks],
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


def _listed(task: KernelJob, left: str | None) -> dict[str, str]:
    found = {"workload": task.workload.spec}
    if task.result is None:
        found["unsupported"] = str(task.error)
    elif task.is_exported:
        found["folder"] = f"tasks/{task.setup.out.name}"
    return found | ({"left_to_torch": left} if left else {})
