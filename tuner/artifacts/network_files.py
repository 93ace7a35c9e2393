"""An exported network: `network.json`, and the library and the weights that it describes."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from nltsp.codec import encode
from nltsp.errors import InputError
from nltsp.ir.target import Target
from nltsp.outcome import Outcome
from nltsp.runtime.arrays import Array
from nltsp.runtime.plan import Plan
from tuner.artifacts.cpu.chips import check_labels, labelled
from tuner.artifacts.cpu.weights import StoredWeights
from tuner.artifacts.exports import has_current
from tuner.artifacts.manifest import NewerKernelError, digest, read_versioned
from tuner.artifacts.mixed.stored import StoredMix
from tuner.artifacts.stored_plan import StoredPlan

NETWORK_FORMAT = 2
DESCRIPTION, LIBRARY, WEIGHTS, TASKS = "network.json", "network.so", "weights.bin", "tasks.json"
TASK_WEIGHTS = "weights.npz"
REMEDY = "Copy the folder again, or tune again with this --out and --trials 0 to write it afresh."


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
    return read_versioned(Description, path, "network", NETWORK_FORMAT, REMEDY)


def read_listing(folder: Path) -> Listing:
    return read_versioned(Listing, folder / TASKS, "network", NETWORK_FORMAT, REMEDY)


def exported(folder: Path) -> Description | Listing | None:
    """The description of the network in this folder, or None if there is none that can be read."""
    try:
        return read_listing(folder) if has_current(folder, TASKS) else read_description(folder)
    except NewerKernelError:
        raise
    except InputError:
        return None


def code_digest(library: bytes, plan: StoredPlan | None, mix: StoredMix | None) -> str:
    """The `sha256` of a description."""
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
