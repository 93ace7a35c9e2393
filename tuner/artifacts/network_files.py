"""An exported network: `network.json`, and the library and the weights that it describes."""

import functools
import itertools
import json
import logging
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nltsp.codec import encode
from nltsp.errors import InputError
from nltsp.ir.target import Target
from nltsp.outcome import Outcome
from nltsp.runtime.arrays import Array
from nltsp.runtime.c.plan_file import ChipExport, FileEntry, PlannedLibrary
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.library import Library, lacking_for, open_library
from nltsp.runtime.plan import Plan
from tuner.artifacts.cpu.chips import check_labels, labelled
from tuner.artifacts.cpu.weights import StoredWeights, shared
from tuner.artifacts.exports import current, has_current, open_current, read_whole, retire
from tuner.artifacts.manifest import NewerKernelError, digest, read_versioned
from tuner.artifacts.network import Network
from tuner.artifacts.stored_plan import StoredPlan

logger = logging.getLogger(__name__)

NETWORK_FORMAT = 2
DESCRIPTION, LIBRARY, WEIGHTS, TASKS = "network.json", "network.so", "weights.bin", "tasks.json"
TASK_WEIGHTS = "weights.npz"
_CHUNK_BYTES = 1 << 20
_REMEDY = "Copy the folder again, or tune again with this --out and --trials 0 to write it afresh."


@dataclass(frozen=True)
class Origin:
    """The user's file that an export was made from. Format 1 does not store it.

    `places` are hashes of the file's path, both relative to the export's folder and absolute. They
    are hashed so that a shared folder reveals nothing of its maker's disk. `weights` is a hash of
    the file's weights.
    """

    name: str
    places: tuple[str, ...]
    weights: str


@dataclass(frozen=True)
class Description:
    """The contents of `network.json`.

    `layers` is a fingerprint of what the network computes, whatever its weights. `sha256` covers
    the library and the plan, because a library called by another's plan would corrupt memory.
    `others` has the labels of a fleet's older chips, each with a description and a library.
    """

    layers: str
    target: Target
    outcome: Outcome
    plan: StoredPlan
    sha256: str
    weights_bytes: int
    weights_crc32: int
    origin: Origin | None = None
    weights_file: str = WEIGHTS
    others: tuple[str, ...] = ()

    def check(self) -> None:
        """Raise `ValueError` for an impossible value in a field that no checksum covers."""
        self.target.check()
        check_labels(self.others)
        stack_bytes = self.plan.stack_bytes
        if not self.outcome.latency_us or (isinstance(stack_bytes, int) and stack_bytes < 0):
            raise ValueError("its time or its stack is impossible")
        if not re.fullmatch(r"weights(_[0-9]{1,9})?\.bin", self.weights_file):
            raise ValueError(f"its weights cannot be in {self.weights_file!r:.40}")
        names = [tensor.name for tensor in self.plan.inputs + self.plan.outputs]
        if len({*names}) < len(names):
            raise ValueError("two of its arrays have one name")


class ChipNetwork(NamedTuple):
    """A network as it was built for one target."""

    target: Target
    outcome: Outcome
    library: bytes
    plan: Plan
    weights: Array


@dataclass(frozen=True)
class ListedTask:
    workload: str


@dataclass(frozen=True)
class Listing:
    """The part of `tasks.json` that nltsp reads back. The rest is for the user."""

    layers: str
    tasks: tuple[ListedTask, ...] = ()
    origin: Origin | None = None

    def check(self) -> None:
        pass


def holds_network(folder: Path) -> bool:
    return has_current(folder, DESCRIPTION) or has_current(folder, TASKS)


def read_description(folder: Path, label: str = "") -> Description:
    path = folder / labelled(DESCRIPTION, label)
    return read_versioned(Description, path, "network", NETWORK_FORMAT, _REMEDY)


def read_listing(folder: Path) -> Listing:
    return read_versioned(Listing, folder / TASKS, "network", NETWORK_FORMAT, _REMEDY)


def exported(folder: Path) -> Description | Listing | None:
    """The description of the network in this folder, or None if there is none that can be read."""
    try:
        return read_listing(folder) if has_current(folder, TASKS) else read_description(folder)
    except NewerKernelError:
        raise
    except InputError:
        return None


def write_network(
    draft: Path, folder: Path, layers: str, origin: Origin, chips: Mapping[str, ChipNetwork]
) -> list[ChipExport]:
    """Write a network's files into the `draft` of an export to `folder`.

    `chips` has the networks by their labels, best first. Returns what the C interface needs.
    """
    plans, pieces = shared([(chip.plan, chip.weights) for chip in chips.values()])
    crc32 = functools.reduce(lambda crc32, piece: zlib.crc32(piece.data, crc32), pieces, 0)
    sums, there = (sum(piece.size for piece in pieces), crc32), exported(folder)
    name, exports = _name_for_weights(draft, folder, sums), []
    with (draft / name).open("wb") as file:
        file.writelines(piece.data for piece in pieces)
    for (label, chip), plan in zip(chips.items(), plans, strict=True):
        stored, others = StoredPlan.of(plan), () if label else tuple(chips)[1:]
        about = layers, chip.target, chip.outcome, stored, _digest(chip.library, stored)
        data = encode(Description(*about, *sums, origin, name, others))
        text = json.dumps({"format": NETWORK_FORMAT} | data, allow_nan=False) + "\n"
        (draft / labelled(LIBRARY, label)).write_bytes(chip.library)
        (draft / labelled(DESCRIPTION, label)).write_text(text, encoding="utf-8")
        planned = labelled(LIBRARY, label), chip.library, plan, FileEntry(name, *sums)
        exports.append(ChipExport(chip.target, [PlannedLibrary(*planned)]))
    dropped = {*there.others} - {*chips} if isinstance(there, Description) else ()
    retire(draft, [labelled(each, label) for label in dropped for each in (LIBRARY, DESCRIPTION)])
    return exports


def _name_for_weights(draft: Path, folder: Path, sums: tuple[int, int]) -> str:
    """A name for the file of weights that replaces no file of the user's.

    Only a checksum can show that an existing file of weights is ours.
    """
    last, there = None, exported(folder)
    if isinstance(there, Description):
        is_ours = _has(folder / there.weights_file, there.weights_bytes, there.weights_crc32)
        last = there.weights_file if is_ours else None
    names = itertools.chain([WEIGHTS], (f"weights_{number}.bin" for number in itertools.count(2)))
    name = next(
        n for n in names if n == last or not os.path.lexists(folder / n) or _has(folder / n, *sums)
    )
    if last and last != name:
        retire(draft, [last])
    if name != WEIGHTS:
        message = "%s is damaged or is not from a tuning run. It is kept, and the weights go to %s."
        logger.warning(message, folder / WEIGHTS, name)
    return name


def _has(path: Path, size_bytes: int, crc32: int) -> bool:
    if not path.is_file() or path.stat().st_size != size_bytes:
        return False
    found = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            found = zlib.crc32(chunk, found)
    return found == crc32


def open_network(folder: Path, threads: int | None) -> Network:
    if not has_current(folder, DESCRIPTION):
        raise InputError(
            f"{folder} holds a kernel for each task of a network, and no whole network. "
            f"Tune it again with this --out and --trials 0, or load a folder that {TASKS} lists."
        )
    label, chip, weights = read_whole(folder, DESCRIPTION, lambda: _best(folder))
    handle = open_library(chip.library, chip.target, threads)
    network = Callee(Library(handle, chip.plan)).with_weights(chip.weights)
    path = current(folder.absolute(), labelled(LIBRARY, label))
    return Network(chip.plan, weights.guarding(network), chip.outcome, path, handle.threads)


def read_chip_network(folder: Path) -> ChipNetwork:
    """The network in a folder that no other run writes to."""
    return _best(folder)[1]


def _best(folder: Path) -> tuple[str, ChipNetwork, StoredWeights]:
    """The best network that this CPU can run, or else the oldest chip's, with its label."""
    description = read_description(folder)
    try:
        for label in ("", *description.others):
            description = read_description(folder, label) if label else description
            with open_current(folder, labelled(LIBRARY, label)) as file:
                library = file.read()
            if _digest(library, description.plan) != description.sha256:
                raise _damaged(folder / labelled(LIBRARY, label))
            if not lacking_for(library, description.target):
                break
        with open_current(folder, description.weights_file) as file:
            weights = StoredWeights(file, description.weights_bytes, description.weights_crc32)
    except OSError as error:
        name = error.filename or folder / description.weights_file
        raise InputError(f"cannot read {name}: {error.strerror}. {_REMEDY}") from error
    if not weights.is_intact():
        raise _damaged(folder / description.weights_file)
    built = library, description.plan.plan(weights.array.size), weights.array
    return label, ChipNetwork(description.target, description.outcome, *built), weights


def _digest(library: bytes, plan: StoredPlan) -> str:
    shapes = [[tensor.dtype, tensor.shape] for tensor in plan.inputs + plan.outputs]
    calls = [[step.kernel, step.arguments] for step in plan.steps]
    numbers = [shapes, calls, plan.arena_bytes, sorted(plan.checks.values())]
    if plan.ranges:
        numbers += [[[step.sizes, step.when] for step in plan.steps], plan.stack_bytes]
        numbers += [encode(plan.ranges), [[r.margin, r.is_exact] for r in plan.requirements]]
    if plan.caches:
        numbers.append(encode(plan.caches))
    return digest(library + json.dumps(numbers).encode())


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged, or is not the one that {DESCRIPTION} describes. {_REMEDY}"
    )
