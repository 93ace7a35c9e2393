"""Open a network for the CPU, with the best kernels that this machine can run."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from nltsp.errors import InputError
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.library import Library, default_threads, lacking_for, open_library
from tuner.artifacts.cpu.chips import labelled
from tuner.artifacts.cpu.weights import StoredWeights
from tuner.artifacts.exports import current, has_current, open_current, read_whole
from tuner.artifacts.mixed.network import MixedNetwork, pipeline_of
from tuner.artifacts.network import Network
from tuner.artifacts.network_files import (
    DESCRIPTION,
    LIBRARY,
    REMEDY,
    TASKS,
    ChipNetwork,
    code_digest,
    read_description,
)


def open_network(folder: Path, threads: int | None) -> Network:
    if not has_current(folder, DESCRIPTION):
        raise InputError(
            f"{folder} holds a kernel for each task of a network, and no whole network. "
            f"Tune it again with this --out and --trials 0, or load a folder that {TASKS} lists."
        )
    label, chip, weights = read_whole(folder, DESCRIPTION, lambda: _best(folder))
    threads, networks = threads or default_threads(chip.target), []
    if chip.parts:
        handle = open_library(chip.library, chip.target, threads)
        networks = [Callee(Library(handle, plan)).with_weights(own) for plan, own in chip.parts]
    path = current(folder.absolute(), labelled(LIBRARY if chip.parts else DESCRIPTION, label))
    if chip.mix is None:
        return Network(networks[0].plan, weights.guarding(networks[0]), chip.outcome, path, threads)
    pipeline = pipeline_of(chip.mix, networks, chip.files, threads)
    call = weights.guarding(pipeline)
    if changes := chip.mix.changes:
        from tuner.artifacts.mixed.changing import ChangingCall

        call = ChangingCall(chip.mix, call, chip.files[changes.first.name])
    return MixedNetwork(chip.mix, pipeline, call, chip.outcome, path, threads)


def read_chip_network(folder: Path) -> ChipNetwork:
    """Read the network in a folder. No other run may be writing to that folder."""
    return _best(folder)[1]


def _best(folder: Path) -> tuple[str, ChipNetwork, StoredWeights]:
    """The best network that this CPU can run, or else the oldest chip's, with its label."""
    description = read_description(folder)
    for label in ("", *description.others):
        description = read_description(folder, label) if label else description
        library, name = b"", labelled(LIBRARY if description.plans else DESCRIPTION, label)
        if description.plans:
            with _opened(folder, name) as file:
                library = file.read()
        if code_digest(library, description.plan, description.mix) != description.sha256:
            raise _damaged(folder / name)
        if not (library and lacking_for(library, description.target)):
            break
    sums, mix = (description.weights_bytes, description.weights_crc32), description.mix
    weights = _checked(folder, description.weights_file, *sums)
    parts = [(plan.plan(weights.array.size), weights.array) for plan in description.plans]
    files = {
        x.name: _checked(folder, x.name, x.size_bytes, x.crc32) for x in (mix.files if mix else ())
    }
    about = description.target, description.outcome
    return label, ChipNetwork(*about, library, parts, mix, files), weights


@contextmanager
def _opened(folder: Path, name: str) -> Iterator[BufferedReader]:
    try:
        with open_current(folder, name) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {folder / name}: {error.strerror}. {REMEDY}") from error


def _checked(folder: Path, name: str, size_bytes: int, crc32: int) -> StoredWeights:
    with _opened(folder, name) as file:
        if not (weights := StoredWeights(file, size_bytes, crc32)).is_intact():
            raise _damaged(folder / name)
    return weights


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged, or is not the one that {DESCRIPTION} describes. {REMEDY}"
    )
