"""An exported network: `network.json`, and the library and the weights that it describes."""

import functools
import itertools
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from nltsp.codec import encode
from nltsp.cpus import available_cpus
from nltsp.errors import InputError
from nltsp.ir.target import Target
from nltsp.outcome import Outcome
from nltsp.runtime.arrays import Array
from nltsp.runtime.c.plan_file import ChipExport, FileEntry, PlannedLibrary
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.library import Library, lacking_for, open_library
from nltsp.runtime.plan import Plan
from tuner.artifacts.cpu.chips import check_labels, labelled
from tuner.artifacts.cpu.weights import StoredWeights, shared, sums_of
from tuner.artifacts.exports import current, has_current, open_current, read_whole, retire
from tuner.artifacts.manifest import NewerKernelError, digest, read_versioned
from tuner.artifacts.mixed.network import MixedNetwork, pipeline_of
from tuner.artifacts.mixed.stored import StoredMix
from tuner.artifacts.network import Network
from tuner.artifacts.stored_plan import StoredPlan

logger = logging.getLogger(__name__)

NETWORK_FORMAT = 2
DESCRIPTION, LIBRARY, WEIGHTS, TASKS = "network.json", "network.so", "weights.bin", "tasks.json"
TASK_WEIGHTS = "weights.npz"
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

    @staticmethod
    def places_of(file: Path, folder: Path) -> tuple[str, ...]:
        paths = os.path.relpath(file.resolve(), folder.resolve()), file.resolve()
        return tuple(digest(os.fsencode(each))[:16] for each in paths)

    def is_at(self, file: Path, folder: Path) -> bool:
        """Whether the export in `folder` was made from a file at this path."""
        return bool({*self.places} & {*self.places_of(file, folder)})


@dataclass(frozen=True)
class Description:
    """The contents of `network.json`.

    `layers` is a fingerprint of what the network computes, whatever its weights. `sha256` covers
    the library and the plan, because a library called by another's plan would corrupt memory.
    `others` has the labels of a fleet's older chips, each with a description and a library.
    A network of which parts are left to its framework has a `mix`, and no `plan`.
    """

    layers: str
    target: Target
    outcome: Outcome
    plan: StoredPlan | None
    sha256: str
    weights_bytes: int
    weights_crc32: int
    origin: Origin | None = None
    weights_file: str = WEIGHTS
    others: tuple[str, ...] = ()
    mix: StoredMix | None = None

    @property
    def plans(self) -> list[StoredPlan]:
        own = [each.plan for each in self.mix.stretches] if self.mix else [self.plan]
        return [*filter(None, own)]

    def check(self) -> None:
        """Raise `ValueError` for an impossible value in a field that no checksum covers."""
        self.target.check()
        check_labels(self.others)
        if self.mix:
            self.mix.check()
        elif not (self.plan and self.outcome.latency_us):
            raise ValueError("it has no plan, or an impossible time")
        if not re.fullmatch(r"weights(_[0-9]{1,9})?\.bin", self.weights_file):
            raise ValueError(f"its weights cannot be in {self.weights_file!r:.40}")
        for plan in self.plans:
            if isinstance(plan.stack_bytes, int) and plan.stack_bytes < 0:
                raise ValueError("its stack is impossible")
            names = [tensor.name for tensor in plan.inputs + plan.outputs]
            if len(set(names)) < len(names):
                raise ValueError("two of its arrays have one name")


class ChipNetwork(NamedTuple):
    """A network as it was built for one target: a plan with its weights, for each tuned part.

    A `mix` has any number of those, and the `files` that it names.
    """

    target: Target
    outcome: Outcome
    library: bytes
    parts: Sequence[tuple[Plan, Array]]
    mix: StoredMix | None = None
    files: Mapping[str, StoredWeights] = MappingProxyType({})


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
    plans, pieces = shared([part for chip in chips.values() for part in chip.parts])
    crc32 = functools.reduce(lambda crc32, piece: zlib.crc32(piece.data, crc32), pieces, 0)
    sums, earlier = (sum(piece.size for piece in pieces), crc32), _own_files(folder)
    name, exports, unwritten = _name_for_weights(draft, folder, sums), [], iter(plans)
    with (draft / name).open("wb") as file:
        file.writelines(piece.data for piece in pieces)
    for label, chip in chips.items():
        own = [next(unwritten) for _ in chip.parts]
        plan, mix = _stored(own, chip.mix)
        about = layers, chip.target, chip.outcome, plan, _digest(chip.library, plan, mix)
        others = () if label else tuple(chips)[1:]
        data = {"format": NETWORK_FORMAT} | encode(
            Description(*about, *sums, origin, name, others, mix)
        )
        text = json.dumps(data, allow_nan=False) + "\n"
        (draft / labelled(DESCRIPTION, label)).write_text(text, encoding="utf-8")
        if own:
            (draft / labelled(LIBRARY, label)).write_bytes(chip.library)
        for each in mix.files if mix else ():
            (draft / each.name).write_bytes(chip.files[each.name].array.data)
        if plan:
            planned = labelled(LIBRARY, label), chip.library, own[0], FileEntry(name, *sums)
            exports.append(ChipExport(chip.target, [PlannedLibrary(*planned)]))
    retire(draft, [each for each in earlier if not (draft / each).exists()])
    return exports


def _stored(
    plans: Sequence[Plan], mix: StoredMix | None
) -> tuple[StoredPlan | None, StoredMix | None]:
    """A description's `plan` and `mix`. A mix gets these plans in the place of its own."""
    stored = map(StoredPlan.of, plans)
    if mix is None:
        return next(stored), None
    stretches = (replace(each, plan=each.plan and next(stored)) for each in mix.stretches)
    return None, replace(mix, stretches=tuple(stretches))


def _own_files(folder: Path) -> list[str]:
    """The names of the files of the export that is in the folder, except its file of weights."""
    found, there = list[str](), exported(folder)
    for label in ("", *there.others) if isinstance(there, Description) else ():
        with suppress(InputError):
            own = read_description(folder, label)
            found.append(labelled(DESCRIPTION, label))
            if own.plans:
                found.append(labelled(LIBRARY, label))
            if own.mix:
                found += [file.name for file in own.mix.files]
    return found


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
    is_as_long = path.is_file() and path.stat().st_size == size_bytes
    return is_as_long and sums_of(path) == (size_bytes, crc32)


def open_network(folder: Path, threads: int | None) -> Network:
    if not has_current(folder, DESCRIPTION):
        raise InputError(
            f"{folder} holds a kernel for each task of a network, and no whole network. "
            f"Tune it again with this --out and --trials 0, or load a folder that {TASKS} lists."
        )
    label, chip, weights = read_whole(folder, DESCRIPTION, lambda: _best(folder))
    threads, networks = threads or min(chip.target.cores, available_cpus()), []
    if chip.parts:
        handle = open_library(chip.library, chip.target, threads)
        networks = [Callee(Library(handle, plan)).with_weights(own) for plan, own in chip.parts]
    path = current(folder.absolute(), labelled(LIBRARY if chip.parts else DESCRIPTION, label))
    if chip.mix is None:
        return Network(networks[0].plan, weights.guarding(networks[0]), chip.outcome, path, threads)
    pipeline = pipeline_of(chip.mix, networks, chip.files, threads)
    return MixedNetwork(chip.mix, pipeline, weights.guarding(pipeline), chip.outcome, path, threads)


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
        if _digest(library, description.plan, description.mix) != description.sha256:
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
        raise InputError(f"cannot read {folder / name}: {error.strerror}. {_REMEDY}") from error


def _checked(folder: Path, name: str, size_bytes: int, crc32: int) -> StoredWeights:
    with _opened(folder, name) as file:
        if not (weights := StoredWeights(file, size_bytes, crc32)).is_intact():
            raise _damaged(folder / name)
    return weights


def _digest(library: bytes, plan: StoredPlan | None, mix: StoredMix | None) -> str:
    if plan is None:
        return digest(library + json.dumps(encode(mix)).encode())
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
