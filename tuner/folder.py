"""A run's folder: check that it is ours to write in, and export the kernels to it."""

import contextlib
from dataclasses import replace
from pathlib import Path

from measure.ascend.script import MARK, script_text
from measure.bundle import is_bundle
from nltsp.algorithm import Algorithm
from nltsp.errors import InputError, TuningError
from nltsp.files import replacing
from nltsp.log import RecordLog
from nltsp.models.files import KINDS, save_model
from nltsp.nest import Nest
from nltsp.outcome import Outcome, Source, Verified
from nltsp.record import Record
from tuner.finding import Finding
from tuner.manifest import Manifest, NewerKernelError, digest
from tuner.request import Request
from tuner.store import log_path
from tuner.workloads.in_torch import stage_by_stage

# The winner, and then the runners-up: an estimate can be wrong about their order.
SOURCE_FILES = ("kernel.py", *(f"kernel_{rank}.py" for rank in range(2, 6)))
_CHECKS = {
    Verified.DEVICE: "checked on the device",
    Verified.INTERPRETER: "checked in the vendor's interpreter",
    Verified.COMPILED: "compiled, but not checked",
    Verified.NO: "neither compiled nor checked",
}


def open_logs(request: Request) -> list[RecordLog]:
    """The run's own log and the store's, made now so that a bad folder shows before any work."""
    _check_folder(request)
    paths = {"--out": request.out / "records.jsonl"}
    if request.store is not None:
        paths["--store"] = log_path(request.store, request.workload.spec)
    for option, path in paths.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
        except OSError as error:
            raise InputError(
                f"cannot write in {path.parent}: {error.strerror}. Pass another {option}."
            ) from error
    return [RecordLog(path) for path in paths.values()]


def _check_folder(request: Request) -> None:
    """Never overwrite a user's file, or the kernel of another workload or kind of target."""
    if request.bundle and request.bundle.exists() and not is_bundle(request.bundle):
        raise InputError(f"{request.bundle} is not a bundle. Move it, or pass another --bundle.")
    for path in (request.out / name for name in SOURCE_FILES[1:]):
        if path.exists() and not (path.is_file() and MARK.encode() in path.read_bytes()[:200]):
            raise InputError(f"{path} is not from a tuning run. Move it, or pass another --out.")
    if not Manifest.exists(request.out):
        ours = (request.out / "records.jsonl").exists()
        for path in (request.out / name for name in ("kernel.so", "kernel.py", "model.npz")):
            if path.exists() and not ours:
                raise InputError(
                    f"{path} is not from a tuning run. Move it, or pass another --out."
                )
        return
    try:
        there = Manifest.read(request.out).record
    except NewerKernelError:
        raise
    except InputError as error:
        if (request.out / "records.jsonl").exists():
            return
        raise InputError(
            f"{request.out} has a kernel.json of its own. Pass another --out."
        ) from error
    if (there.workload, there.target.kind) != (request.workload.spec, request.target.kind):
        raise InputError(
            f"{request.out} holds the kernel of {there.workload} on {there.target}. "
            "Pass another --out."
        )
    measured = there.outcome.source is Source.MEASURED and there.target.kind != "cpu"
    if measured and there.target != request.target:
        raise InputError(
            f"{request.out} holds a kernel that was measured on {there.target}. "
            f"Pass --target {there.target}, or another --out."
        )


def kept_export(request: Request, findings: list[Finding]) -> tuple[Record, list[Path]] | None:
    """What the folder holds, if it is estimated and the findings are only the model's guesses."""
    if any(finding.best[0][1].latency_us for finding in findings):
        return None
    with contextlib.suppress(InputError):
        there = Manifest.read(request.out).record
        files = [request.out / name for name in SOURCE_FILES]
        if there.latency_us and there.target == request.target and files[0].exists():
            return there, [path for path in files if path.exists()]
    return None


def export(request: Request, findings: list[Finding]) -> tuple[Record, list[Path]]:
    """The winner's record, and the files of the kernels, best first. A finding is one bucket's."""
    problem, last = request.workload.problem, findings[-1]
    record = replace(last.best[0][1], workload=request.workload.spec)
    # The file is only as sure as its least sure bucket.
    outcomes = [shown(finding.best[0][1].outcome) for finding in reversed(findings)]
    record = replace(record, outcome=max(outcomes, key=lambda o: [*Verified].index(o.verified)))
    if last.library:
        files, interface = {"kernel.so": last.library[0]}, last.library[1]
    else:
        names = SOURCE_FILES[: max(len(finding.best) for finding in findings)]
        files = {name: _script(request, findings, rank).encode() for rank, name in enumerate(names)}
        interface = None
    first, *others = files
    arrays = problem.inputs, problem.outputs, problem.constants
    try:
        Manifest(record, *arrays, first, digest(files[first]), interface).write(
            request.out, files[first]
        )
        for name in others:
            with replacing(request.out / name) as draft:
                draft.write_bytes(files[name])
        for name in set(SOURCE_FILES[1:]) - set(others):
            (request.out / name).unlink(missing_ok=True)
        model, path = last.ranker.model, request.out / "model.npz"
        if model.kind in KINDS and (model.has_adapted or not path.exists()):
            save_model(model, path)
    except OSError as error:
        raise TuningError(
            f"cannot write the kernel in {request.out}: {error.strerror}. The records are safe; "
            "make room, and run again with --trials 0."
        ) from error
    return record, [request.out / name for name in files]


def shown(outcome: Outcome) -> Outcome:
    """An interpreter's time says nothing of a device's, so it is never given as a kernel's."""
    if outcome.source is not Source.INTERPRETED:
        return outcome
    return replace(outcome, source=Source.PREDICTED, times_us=())


def twin_note(request: Request, outcome: Outcome) -> str:
    """The vendor's interpreter cannot multiply bfloat16."""
    problem = request.workload.problem
    narrow = "bfloat16" in [problem.precision, *(t.dtype for t in problem.inputs + problem.outputs)]
    return ", as a float32 twin" * (narrow and outcome.source is Source.ESTIMATED)


def _script(request: Request, findings: list[Finding], rank: int) -> str:
    workload, about, programs = request.workload, [], []
    for finding in findings:
        candidate, record = finding.best[min(rank, len(finding.best) - 1)]
        outcome = shown(record.outcome)
        checks = _CHECKS[outcome.verified] + twin_note(request, outcome)
        time = f"{outcome.latency_us:.4g} us, " if outcome.latency_us else ""
        about += [
            record.workload,
            f"    {record.sketch}: {time}{outcome.source}; {checks}",
        ]
        assert isinstance(candidate.program, Nest)
        programs.append(candidate.program)
    assert isinstance(workload.algorithm, Algorithm)
    operator = (workload.in_torch or stage_by_stage(workload.algorithm)).source()
    return script_text(programs, workload.problem, request.target, workload.label, about, operator)
