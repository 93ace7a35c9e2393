"""A network's folder: check that it is ours to write in, and export to it."""

from collections.abc import Iterator
from contextlib import contextmanager

from nltsp.errors import InputError, TuningError
from nltsp.log import RecordLog
from tuner.folder import keep_model, make_logs
from tuner.manifest import Manifest
from tuner.network import files
from tuner.network.part import Part, fingerprint, workloads_of
from tuner.network.session import Tuned
from tuner.request import Options


def open_folder(options: Options, parts: list[Part], exports: bool = True) -> RecordLog:
    """Returns its log. Never overwrite a user's file, or another network or kernel."""
    out, whole = options.out, options.target.kind == "cpu"
    if Manifest.exists(out):
        raise InputError(f"{out} holds an operator's kernel. Pass another --out.")
    if not (out / "records.jsonl").exists() and not files.layers_in(out):
        for name in (
            files.DESCRIPTION,
            files.TASKS,
            files.LIBRARY,
            files.WEIGHTS,
            "weights.npz",
            "model.npz",
        ):
            if (out / name).exists():
                raise InputError(
                    f"{out / name} is not from a tuning run. Move it, or pass another --out."
                )
    other_kind = (out / (files.TASKS if whole and exports else files.DESCRIPTION)).exists()
    if other_kind or (exports and files.layers_in(out) not in ("", fingerprint(parts))):
        raise InputError(
            f"{out} holds another network, or one for other sizes or another target. "
            "Pass another --out."
        )
    return make_logs(options, [workload.spec for workload, _ in workloads_of(parts)][:1])[0]


def export(options: Options, tuned: Tuned) -> None:
    (steps,), layers = tuned.assembly.steps, fingerprint(tuned.parts)
    with writing(options):
        library = tuned.assembly.library
        files.write_network(options.out, layers, options.target, tuned.outcome, steps, library)
        keep_model(tuned.ranker.model, options.out)


@contextmanager
def writing(options: Options) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TuningError(
            f"cannot write the network in {options.out}: {error.strerror}. The records are safe; "
            "make room, and run again with --trials 0."
        ) from error
