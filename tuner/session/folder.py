"""A run's folder: check that it is ours to write in, and export the kernels to it."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from measure.workers.bundle import is_bundle
from nltsp.cost.models.files import KINDS, is_model, save_model
from nltsp.cost.models.model import CostModel
from nltsp.errors import InputError, TuningError
from nltsp.outcome import Outcome, Source, Verified
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from tuner.artifacts.exports import exporting, retire, settled
from tuner.artifacts.manifest import (
    MANIFEST,
    Manifest,
    NewerKernelError,
    digest,
)
from tuner.artifacts.network_files import holds_network
from tuner.artifacts.ownership import RECORDS, check_ours, foreign, has_records, is_ours
from tuner.backends.exported import Finalist, Winners
from tuner.search.store import log_path
from tuner.session.finding import SearchResult
from tuner.session.options import Options, Request

logger = logging.getLogger(__name__)

MODEL = "model.npz"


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
    there, backend = exported_record(request.out), request.backend
    check_ours(request.out, [MANIFEST, *backend.kernel_files, *backend.other_files])
    check_model(request.out, is_run=bool(there))
    if there is None:
        return
    if (there.workload, there.target.kind) != (request.workload.spec, request.target.kind):
        raise InputError(
            f"{request.out} holds the kernel of {there.workload} on {there.target}. "
            "Pass another --out."
        )
    # An accelerator may not be at hand again, so what was measured on one is not replaced.
    measured = there.outcome.source is Source.MEASURED and backend.accelerator
    if measured and there.target != request.target:
        if str(there.target) == str(request.target):
            how = "a device here" if there.target.names_its_part else "a bundle's GPU"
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
        files = [request.out / name for name in request.backend.kernel_files]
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
    backend = request.backend
    files, interface, winograd = backend.export(_winners(request, findings))
    first = next(iter(files))
    arrays = problem.inputs, problem.outputs, problem.constants
    try:
        with exporting(request.out) as draft:
            _check_folder(request)  # It may have changed during the search.
            Manifest(record, *arrays, first, digest(files[first]), interface, winograd).write(draft)
            for name, content in files.items():
                (draft / name).write_bytes(content)
            others = {*backend.kernel_files, *backend.other_files} - {*files}
            retire(draft, [name for name in others if is_ours(request.out / name)])
            keep_model(last.ranker.model, request.out, draft)
    except OSError as error:
        raise TuningError(
            f"cannot write the kernel in {request.out}: {error.strerror}. The records are safe; "
            "make room, and run again with --trials 0."
        ) from error
    return record, [request.out / name for name in files if name in backend.kernel_files]


def _winners(request: Request, findings: list[SearchResult]) -> Winners:
    by_bucket = [
        [
            Finalist(
                candidate.program,
                replace(record, outcome=shown(record.outcome)),
                None if rank else finding.built,
            )
            for rank, (candidate, record) in enumerate(finding.best)
        ]
        for finding in findings
    ]
    plain = findings[-1].plain
    beside = Finalist(plain.candidate.program, plain.record, plain.built) if plain else None
    return Winners(request.workload, request.target, by_bucket, beside)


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
