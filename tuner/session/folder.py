"""A run's folder: check that it is ours to write in, and export the kernels to it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from measure.workers.bundle import is_bundle
from nltsp.cost.models.files import KINDS, is_model, save_model
from nltsp.cost.models.model import CostModel
from nltsp.errors import InputError, TuningError
from nltsp.outcome import Source, Verified
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from tuner.artifacts.cpu.c_files import of_kernel, write_c_files
from tuner.artifacts.cpu.chips import labelled
from tuner.artifacts.exports import exporting, retire, settled
from tuner.artifacts.manifest import (
    MANIFEST,
    Manifest,
    NewerKernelError,
    digest,
)
from tuner.artifacts.network_files import holds_network
from tuner.artifacts.ownership import RECORDS, check_ours, foreign, has_records, is_ours
from tuner.backends.exported import Built, Finalist, Schedule, Winners
from tuner.report.results import SearchResult, shown
from tuner.search.store import log_path
from tuner.session.ranges.cover import Variant
from tuner.session.setup import Setup
from tuner.workloads.workload import Workload

logger = logging.getLogger(__name__)

MODEL = "model.npz"


def open_logs(setup: Setup, workload: Workload) -> list[RecordLog]:
    """The run's own log and the store's, made now so that a bad folder shows before any work."""
    with checking(setup.out):
        _check_folder(setup, workload)
    return make_logs(setup, [workload.spec])


@contextlib.contextmanager
def checking(out: Path) -> Iterator[None]:
    """Keep other runs from exporting to the folder while its contents are checked."""
    try:
        with settled(out) if out.is_dir() else contextlib.nullcontext():
            yield
    except OSError as error:
        raise _unwritable(out, "--out", error) from error


def _unwritable(folder: Path, option: str, error: OSError) -> InputError:
    return InputError(f"cannot write in {folder}: {error.strerror}. Pass another {option}.")


def make_logs(setup: Setup, specs: list[str]) -> list[RecordLog]:
    """Make the run's own log, and then the store's log of each of the workloads."""
    paths = [("--out", setup.out / RECORDS)]
    paths += [("--store", log_path(setup.store, spec)) for spec in specs if setup.store]
    for option, path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if option == "--out" and not (Manifest.exists(setup.out) or holds_network(setup.out)):
                check_ours(setup.out, [RECORDS])
            path.open("ab").close()
        except OSError as error:
            raise _unwritable(path.parent, option, error) from error
    return [RecordLog(path) for _, path in paths]


def _check_folder(setup: Setup, workload: Workload) -> None:
    """Never overwrite a user's file, or the kernel of another workload or kind of target."""
    if holds_network(setup.out):
        raise InputError(f"{setup.out} holds a network. Pass another --out.")
    check_bundle(setup)
    there, backend = exported_record(setup.out), setup.backend
    check_ours(setup.out, [*_names(setup), *setup.files_of_others(_names(setup))])
    check_model(setup.out, is_run=bool(there))
    if there is None:
        return
    if (there.workload, there.target.kind) != (workload.spec, setup.target.kind):
        raise InputError(
            f"{setup.out} holds the kernel of {there.workload} on {there.target}. "
            "Pass another --out."
        )
    # An accelerator may not be at hand again, so what was measured on one is not replaced.
    measured = there.outcome.source is Source.MEASURED and backend.accelerator
    if measured and there.target.identity != setup.target.identity:
        if str(there.target) == str(setup.target):
            how = "a device here" if there.target.names_its_part else "a bundle's GPU"
            raise InputError(
                f"{setup.out} holds a kernel that was measured on {how} ({there.target.device}), "
                "and this run would use another. Go on as that run did, or pass another --out."
            )
        raise InputError(
            f"{setup.out} holds a kernel that was measured on {there.target}. "
            f"Pass --target {there.target}, or another --out."
        )


def check_bundle(setup: Setup) -> None:
    if setup.bundle and setup.bundle.exists() and not is_bundle(setup.bundle):
        raise InputError(f"{setup.bundle} is not a bundle. Move it, or pass another --bundle.")


def exported_record(folder: Path) -> Record | None:
    """The record of the kernel that is there, if one can be read."""
    try:
        return Manifest.read(folder).record
    except NewerKernelError:
        raise
    except InputError:
        return None


def check_model(out: Path, is_run: bool) -> None:
    """Refuse a folder that has a model but no run, because the user has trained that model."""
    if (out / MODEL).exists() and not (is_run or has_records(out)):
        raise foreign(out / MODEL)


def kept_export(setup: Setup, findings: list[SearchResult]) -> tuple[Record, list[Path]] | None:
    """What the folder holds, if it is estimated and the findings are only the model's guesses."""
    if any(finding.best[0][1].latency_us for finding in findings):
        return None
    with contextlib.suppress(InputError):
        there = Manifest.read(setup.out).record
        files = [setup.out / name for name in setup.backend.kernel_files]
        if (
            there.latency_us
            and there.target.identity == setup.target.identity
            and files[0].exists()
        ):
            return there, [path for path in files if path.exists()]
    return None


def export(
    setup: Setup,
    largest: Workload,
    findings: list[SearchResult],
    winners: Winners,
    model: CostModel,
) -> tuple[Record, list[Path]]:
    """The winner's record, and the files of the kernels, best first.

    There is a finding for each anchor. The record is that of the last, which is the `largest`.
    """
    workload, problem = winners.workload, largest.problem
    record = replace(findings[-1].best[0][1], workload=workload.spec)
    # The file is only as sure as its least sure schedule.
    outcomes = [shown(record.outcome), *(each.record.outcome for each, _ in winners.ranked(0))]
    verified = max((outcome.verified for outcome in outcomes), key=[*Verified].index)
    record = replace(record, outcome=replace(outcomes[0], verified=verified))
    backend, sizes = setup.backend, (workload.ranges.each, tuple(n for _, n in problem.point))
    files, interface, winograd = backend.export(winners)
    first = next(iter(files))
    arrays = problem.inputs, problem.outputs, problem.constants
    try:
        with exporting(setup.out) as draft:
            _check_folder(setup, workload)  # It may have changed during the search.
            main = first, digest(files[first])
            _write(
                setup, draft, Manifest(record, *arrays, *main, interface, winograd, *sizes), files
            )
            keep_model(model, setup.out, draft)
    except OSError as error:
        raise TuningError(
            f"cannot write the kernel in {setup.out}: {error.strerror}. The records are safe; "
            "make room, and run again with --trials 0."
        ) from error
    return record, [setup.out / name for name in files if name in backend.kernel_files]


def _write(setup: Setup, draft: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    """Write the kernel with those of a fleet's members, and retire the files that are left over."""
    members = {member.label: member.folder for member in setup.members}
    chips = {"": (replace(manifest, others=tuple(members)), files)}
    for label, folder in members.items():
        chips[label] = (own := Manifest.read(folder)), own.contents(folder)
    for label, (own, contents) in chips.items():
        own.write(draft, label)
        for name, content in contents.items():
            (draft / labelled(name, label)).write_bytes(content)
    if manifest.interface:
        write_c_files(draft, setup.out, [of_kernel(*chips[label], label) for label in chips])
    labels = [*chips]
    with contextlib.suppress(InputError):
        labels += Manifest.read(setup.out).others
    names = {labelled(name, label) for name in _names(setup) for label in labels}
    retire(draft, [n for n in names if not (draft / n).exists() and is_ours(setup.out / n)])


def _names(setup: Setup) -> list[str]:
    """The names of all the files that a kernel may have."""
    return [MANIFEST, *setup.backend.kernel_files, *setup.backend.other_files]


def winners_of(
    setup: Setup,
    workload: Workload,
    findings: list[SearchResult],
    variants: Sequence[Variant],
    library: Built | None,
) -> Winners:
    """What the backend exports. Each variant is the winner of one of the findings."""

    def finalists(finding: SearchResult) -> list[Finalist]:
        return [
            Finalist(
                candidate.program,
                replace(record, outcome=shown(record.outcome)),
                None if rank else finding.built,
            )
            for rank, (candidate, record) in enumerate(finding.best)
        ]

    by_winner = {finding.best[0][0].program: finding for finding in findings}
    used = [by_winner[variant.candidate.program] for variant in variants]
    schedules = [Schedule(finalists(f), v.when) for f, v in zip(used, variants, strict=True)]
    plain = next((f.plain for f in reversed(findings) if f.plain and f in used), None)
    beside = Finalist(plain.candidate.program, plain.record, plain.built) if plain else None
    return Winners(workload, setup.target, schedules, beside, library)


def keep_model(model: CostModel, folder: Path, draft: Path) -> None:
    if (path := folder / MODEL).exists() and not is_model(path):
        logger.warning("%s is not a model, so it stays, and this run's is not saved.", path)
    elif model.kind in KINDS and (model.has_adapted or not path.exists()):
        save_model(model, draft / MODEL)
