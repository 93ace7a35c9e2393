"""A run's folder: check that it is ours to write in, and export the kernels to it."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from measure.workers.bundle import is_bundle
from nltsp.codegen.gpu.printer import module_text
from nltsp.cost.models.files import KINDS, is_model, save_model
from nltsp.cost.models.model import CostModel
from nltsp.errors import InputError, TuningError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.nest import Nest
from nltsp.outcome import Outcome, Source, Verified
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from nltsp.runtime.gpu.compilers import ASSEMBLIES, DCU_STAND_IN, DCUS, SOURCES, assembly_of
from tuner.artifacts.exports import exporting, retire, settled
from tuner.artifacts.manifest import (
    MANIFEST,
    WINOGRAD_LIBRARY,
    Manifest,
    NewerKernelError,
    Winograd,
    digest,
)
from tuner.artifacts.network_files import holds_network
from tuner.artifacts.ownership import RECORDS, check_ours, foreign, has_records, is_ours
from tuner.artifacts.winograd.summation import filters_of
from tuner.backends.ascend.script import MARK, script_text
from tuner.search.store import log_path
from tuner.session.finding import SearchResult
from tuner.session.options import Options, Request
from tuner.workloads.in_torch import stage_by_stage

logger = logging.getLogger(__name__)

LIBRARY, MODEL = "kernel.so", "model.npz"
# The winner, and then the runners-up: an estimate can be wrong about their order.
SOURCE_FILES = ("kernel.py", *(f"kernel_{rank}.py" for rank in range(2, 6)))
_OWN_FILES: dict[str, tuple[str, ...]] = {
    "cpu": (LIBRARY, WINOGRAD_LIBRARY),
    "ascend": SOURCE_FILES,
    **{kind: (SOURCES[kind], ASSEMBLIES[kind]) for kind in SOURCES},
}
_CHECKS = {
    Verified.DEVICE: "checked on the device",
    Verified.INTERPRETER: "checked in the vendor's interpreter",
    Verified.COMPILED: "compiled, but not checked",
    Verified.NO: "neither compiled nor checked",
}


def open_logs(request: Request) -> list[RecordLog]:
    """The run's own log and the store's, made now so that a bad folder shows before any work."""
    with checking(request.out):
        _check_folder(request)
    return make_logs(request, [request.workload.spec])


@contextlib.contextmanager
def checking(out: Path) -> Iterator[None]:
    """Around a look at what the folder holds, so that no export is half in place meanwhile."""
    try:
        with settled(out) if out.is_dir() else contextlib.nullcontext():
            yield
    except OSError as error:
        raise _unwritable(out, "--out", error) from error


def _unwritable(folder: Path, option: str, error: OSError) -> InputError:
    return InputError(f"cannot write in {folder}: {error.strerror}. Pass another {option}.")


def make_logs(options: Options, specs: list[str]) -> list[RecordLog]:
    """The run's own, and then the store's for each of the workloads."""
    paths = [("--out", options.out / RECORDS)]
    paths += [("--store", log_path(options.store, spec)) for spec in specs if options.store]
    for option, path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if option == "--out" and not (
                Manifest.exists(options.out) or holds_network(options.out)
            ):
                check_ours(options.out, [RECORDS])
            path.open("ab").close()
        except OSError as error:
            raise _unwritable(path.parent, option, error) from error
    return [RecordLog(path) for _, path in paths]


def _check_folder(request: Request) -> None:
    """Never overwrite a user's file, or the kernel of another workload or kind of target."""
    if holds_network(request.out):
        raise InputError(f"{request.out} holds a network. Pass another --out.")
    if request.bundle and request.bundle.exists() and not is_bundle(request.bundle):
        raise InputError(f"{request.bundle} is not a bundle. Move it, or pass another --bundle.")
    there = exported_record(request.out)
    check_ours(request.out, [MANIFEST, *_OWN_FILES[request.target.kind]])
    check_model(request.out, is_run=bool(there))
    if there is None:
        return
    if (there.workload, there.target.kind) != (request.workload.spec, request.target.kind):
        raise InputError(
            f"{request.out} holds the kernel of {there.workload} on {there.target}. "
            "Pass another --out."
        )
    measured = there.outcome.source is Source.MEASURED and there.target.kind != "cpu"
    if measured and there.target != request.target:
        if str(there.target) == str(request.target):
            how = "a bundle's GPU" if there.target.device == there.target.chip else "a device here"
            raise InputError(
                f"{request.out} holds a kernel that was measured on {how} ({there.target.device}), "
                "and this run would use another. Go on as that run did, or pass another --out."
            )
        raise InputError(
            f"{request.out} holds a kernel that was measured on {there.target}. "
            f"Pass --target {there.target}, or another --out."
        )


def exported_record(folder: Path) -> Record | None:
    """The record of the kernel that is there, if one can be read."""
    try:
        return Manifest.read(folder).record
    except NewerKernelError:
        raise
    except InputError:
        return None


def check_model(out: Path, is_run: bool) -> None:
    """A model in a folder that no run has used is one that the user trained."""
    if (out / MODEL).exists() and not (is_run or has_records(out)):
        raise foreign(out / MODEL)


def kept_export(request: Request, findings: list[SearchResult]) -> tuple[Record, list[Path]] | None:
    """What the folder holds, if it is estimated and the findings are only the model's guesses."""
    if any(finding.best[0][1].latency_us for finding in findings):
        return None
    with contextlib.suppress(InputError):
        there = Manifest.read(request.out).record
        files = [request.out / name for name in SOURCE_FILES]
        if there.latency_us and there.target == request.target and files[0].exists():
            return there, [path for path in files if path.exists()]
    return None


def export(request: Request, findings: list[SearchResult]) -> tuple[Record, list[Path]]:
    """The winner's record, and the files of the kernels, best first. A finding is one bucket's."""
    problem, last = request.workload.problem, findings[-1]
    record = replace(last.best[0][1], workload=request.workload.spec)
    # The file is only as sure as its least sure bucket.
    outcomes = [shown(finding.best[0][1].outcome) for finding in reversed(findings)]
    record = replace(record, outcome=max(outcomes, key=lambda o: [*Verified].index(o.verified)))
    winograd = None
    if last.library and last.plain:
        direct = request.workload.algorithm
        filters = filters_of(direct) if isinstance(direct, Algorithm) else None
        assert filters
        (content, interface), (fast, called) = last.plain.library, last.library
        files = {LIBRARY: content, WINOGRAD_LIBRARY: fast}
        winograd = Winograd(digest(fast), called, filters, last.plain.record)
    elif last.library:
        files, interface = {LIBRARY: last.library[0]}, last.library[1]
    elif request.target.is_gpu:
        files, interface = _gpu_files(request, last), None
    else:
        names = SOURCE_FILES[: max(len(finding.best) for finding in findings)]
        files = {name: _script(request, findings, rank).encode() for rank, name in enumerate(names)}
        interface = None
    first = next(iter(files))
    arrays = problem.inputs, problem.outputs, problem.constants
    try:
        with exporting(request.out) as draft:
            _check_folder(request)  # It may have changed during the search.
            Manifest(record, *arrays, first, digest(files[first]), interface, winograd).write(draft)
            for name, content in files.items():
                (draft / name).write_bytes(content)
            others = {*_OWN_FILES[request.target.kind]} - {*files}
            retire(draft, [name for name in others if is_ours(request.out / name)])
            keep_model(last.ranker.model, request.out, draft)
    except OSError as error:
        raise TuningError(
            f"cannot write the kernel in {request.out}: {error.strerror}. The records are safe; "
            "make room, and run again with --trials 0."
        ) from error
    return record, [request.out / name for name in files if name == first or name in SOURCE_FILES]


def keep_model(model: CostModel, folder: Path, draft: Path) -> None:
    if (path := folder / MODEL).exists() and not is_model(path):
        logger.warning("%s is not a model, so it stays, and this run's is not saved.", path)
    elif model.kind in KINDS and (model.has_adapted or not path.exists()):
        save_model(model, draft / MODEL)


def shown(outcome: Outcome) -> Outcome:
    """An interpreter's time says nothing of a device's, so it is never given as a kernel's."""
    if outcome.source is not Source.INTERPRETED:
        return outcome
    return replace(outcome, source=Source.PREDICTED, times_us=())


def twin_note(request: Request, outcome: Outcome) -> str:
    """The vendor's interpreter cannot multiply bfloat16."""
    narrow = request.workload.problem.has_bfloat16
    return ", as a float32 twin" * (narrow and outcome.source is Source.ESTIMATED)


def checks(request: Request, outcome: Outcome) -> str:
    """How far a kernel was verified, in words."""
    text = _CHECKS[outcome.verified] + twin_note(request, outcome)
    if request.target.is_gpu and outcome.verified is Verified.INTERPRETER:
        text = "checked through OpenCL on a CPU, with a warp's instructions emulated"
    if request.target.chip in DCUS and outcome.verified not in (Verified.DEVICE, Verified.NO):
        text += f"; a public compiler takes it for a {DCU_STAND_IN}"
    return text


def _about(request: Request, record: Record) -> list[str]:
    outcome = shown(record.outcome)
    time = f"{outcome.latency_us:.4g} us, " if outcome.latency_us else ""
    time += f"{outcome.wall_us:.4g} us for a call from Python, " if outcome.wall_us else ""
    return [
        record.workload,
        f"    {record.sketch}: {time}{outcome.source}; {checks(request, outcome)}",
    ]


def _gpu_files(request: Request, finding: SearchResult) -> dict[str, bytes]:
    (winner, record), target = finding.best[0], request.target
    assert isinstance(winner.program, Nest)
    about = [f"Kernels for {target}, {MARK}.", *_about(request, record), ""]
    source = module_text(winner.program, request.workload.problem, target, about)
    files = {SOURCES[target.kind]: source}
    files[ASSEMBLIES[target.kind]] = finding.assembly or assembly_of(source)
    return {name: text.encode() for name, text in files.items() if text}


def _script(request: Request, findings: list[SearchResult], rank: int) -> str:
    workload, about, programs = request.workload, [], []
    for finding in findings:
        candidate, record = finding.best[min(rank, len(finding.best) - 1)]
        about += _about(request, record)
        assert isinstance(candidate.program, Nest)
        programs.append(candidate.program)
    assert isinstance(workload.algorithm, Algorithm)
    operator = (workload.in_torch or stage_by_stage(workload.algorithm)).source()
    return script_text(programs, workload.problem, request.target, workload.label, about, operator)
