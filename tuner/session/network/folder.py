"""A network's folder: check that it is ours to write in, and export to it."""

import filecmp
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nltsp.cost.models.model import CostModel
from nltsp.errors import InputError, TuningError
from tuner.artifacts import network_files
from tuner.artifacts.cpu.c_files import write_c_files
from tuner.artifacts.cpu.opening import read_chip_network
from tuner.artifacts.cpu.writing import write_network
from tuner.artifacts.exports import exporting
from tuner.artifacts.manifest import Manifest, digest
from tuner.artifacts.ownership import RECORDS, check_ours, foreign, has_records
from tuner.artifacts.package_files import check_package_is_ours
from tuner.session.folder import check_bundle, check_model, checking, keep_model, make_logs
from tuner.session.network.identity import NetworkFile, reported_file, resembles
from tuner.session.network.part import Subgraph, fingerprint, workloads_of
from tuner.session.setup import Setup

logger = logging.getLogger(__name__)

_WHOLE, _BY_TASK = (
    (network_files.DESCRIPTION, network_files.LIBRARY),
    (network_files.TASKS, network_files.TASK_WEIGHTS),
)


def with_default_folder(
    setup: Setup, label: str, parts: Sequence[Subgraph], file: NetworkFile | None = None
) -> Setup:
    """The setup with the default `out`. Two files never share one, even if they are alike."""
    target, runs = setup.target, Path("runs")
    ending = f"{target.kind}-{target.chip}" + ("-small" if setup.memory else "")
    mark = (file.layers if file else fingerprint(parts))[:6]
    if file is None:
        return replace(setup, out=runs / f"{label}-{mark}-{ending}")
    for folder in sorted(runs.glob(f"{label}-??????-{ending}")):
        if _is_earlier_run(folder, parts, file):
            return replace(setup, out=folder)
    return replace(setup, out=runs / f"{label}-{mark}-{file.origin(runs).places[0][:6]}-{ending}")


def _is_earlier_run(folder: Path, parts: Sequence[Subgraph], file: NetworkFile) -> bool:
    """Whether a default folder of format 1, whose name has only the layers, is this file's."""
    if (there := network_files.exported(folder)) is None:
        return False
    if there.origin:
        return there.layers == file.layers and there.origin.is_at(file.path, folder)
    return reported_file(folder) == file.path and resembles(folder, parts)


def open_folder(setup: Setup, parts: Sequence[Subgraph], file: NetworkFile | None = None) -> None:
    """Check the folder, and make its log. With no `file`, it gets only records and a report."""
    with checking(setup.out):
        _check_folder(setup, parts, file)
    make_logs(setup, [workload.spec for workload, _ in workloads_of(parts)][:1])


def with_a_folder(setup: Setup, label: str, parts: Sequence[Subgraph]) -> Setup:
    """The setup of a program's parts, with a folder that has been checked."""
    if setup.options.out is None:
        setup = with_default_folder(setup, label, parts)
    open_folder(setup, parts)
    return setup


def _check_folder(setup: Setup, parts: Sequence[Subgraph], file: NetworkFile | None) -> None:
    """Never overwrite a user's file, or another network or kernel."""
    out, whole = setup.out, setup.backend.linker is not None
    if Manifest.exists(out):
        raise InputError(f"{out} holds an operator's kernel. Pass another --out.")
    there, names = network_files.exported(out), _WHOLE if whole else _BY_TASK
    check_ours(out, [network_files.DESCRIPTION, network_files.TASKS, *(names if file else ())])
    check_ours(out, setup.files_of_others(names))
    is_other = network_files.holds_network(out) and not (file and (out / names[0]).exists())
    if file and there and not is_other:
        is_other = there.layers != file.layers and bool(there.origin or not resembles(out, parts))
    if is_other:
        raise InputError(
            f"{out} holds another network, or one for other sizes, another target or another "
            "--precision. Pass another --out."
        )
    if file is None:
        return
    check_model(out, is_run=bool(there))
    check_bundle(setup)
    if not whole:
        check_package_is_ours(out)
    if whole and (out / network_files.WEIGHTS).exists() and not (there or has_records(out)):
        raise foreign(out / network_files.WEIGHTS)
    if there and (name := _other_file(out, there.origin, file)):
        raise InputError(
            f"{out} holds the export of another model, from another file named {name!r:.100}. "
            f"Pass another --out. To reuse the tuning, copy {RECORDS} there."
        )


def _other_file(out: Path, origin: network_files.Origin | None, file: NetworkFile) -> str:
    """The name of the file that the folder's export is of, if that is known to be another."""
    if origin:
        return "" if file.made(origin, out) else origin.name
    reported = reported_file(out)
    return reported.name if reported and not filecmp.cmp(reported, file.path, False) else ""


def export(
    setup: Setup,
    parts: Sequence[Subgraph],
    network: network_files.ChipNetwork,
    file: NetworkFile,
    model: CostModel | None,
) -> None:
    """Export the network, with those of any fleet's members."""
    out = setup.out
    with writing(setup, parts, file) as draft:
        members = {m.label: read_chip_network(m.folder) for m in setup.members}
        about = file.layers, file.origin(out), {"": network} | members
        write_c_files(draft, out, write_network(draft, out, *about))
        if model:
            keep_model(model, out, draft)


@contextmanager
def writing(setup: Setup, parts: Sequence[Subgraph], file: NetworkFile) -> Iterator[Path]:
    """The draft of an export. The folder is checked again, because it may have changed."""
    try:
        with exporting(setup.out) as draft:
            _check_folder(setup, parts, file)
            _keep_format_1(setup.out)
            yield draft
    except OSError as error:
        raise unwritten(setup.out, error) from error


def unwritten(out: Path, error: OSError) -> TuningError:
    return TuningError(
        f"cannot write the network in {out}: {error.strerror}. The records are safe; make room, "
        "and run again with --trials 0."
    )


def _keep_format_1(out: Path) -> None:
    """Copy an export of format 1 aside, because nothing proves that it is of the same model."""
    if (there := network_files.exported(out)) is None or there.origin:
        return
    names = (
        (*_WHOLE, network_files.WEIGHTS)
        if isinstance(there, network_files.Description)
        else _BY_TASK
    )
    (kept := out / f"previous-{digest((out / names[0]).read_bytes())[:6]}").mkdir(exist_ok=True)
    for name in filter(lambda name: (out / name).exists(), names):
        shutil.copy(out / name, kept)
    logger.warning("The export of an earlier release is kept in %s, which you may delete.", kept)
