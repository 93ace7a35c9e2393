"""An exported network: `network.json`, and the library and the weights that it describes."""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

from measure.arrays import Array, Tensor
from measure.cpu.library import open_library
from measure.cpu.steps import Plan, Steps
from nltsp.codec import encode
from nltsp.errors import InputError
from nltsp.files import replacing
from nltsp.outcome import Outcome
from nltsp.target import Target
from tuner.manifest import NewerKernelError, digest, read_versioned
from tuner.network.network import Network

NETWORK_FORMAT = 1
DESCRIPTION, LIBRARY, WEIGHTS, TASKS = "network.json", "network.so", "weights.bin", "tasks.json"
_REMEDY = "Copy the folder again, or tune again with this --out and --trials 0 to write it afresh."


@dataclass(frozen=True)
class Description:
    """`layers` is a fingerprint of what it computes, whatever its weights. `sha256` covers the
    library and the plan, for a library that is called by another's plan would corrupt memory."""

    layers: str
    target: Target
    outcome: Outcome
    plan: Plan
    sha256: str
    weights_bytes: int
    weights_crc32: int

    def check(self) -> None:
        """What the checksums do not cover."""
        self.target.check()
        if not self.outcome.latency_us or self.plan.stack_bytes < 0:
            raise ValueError("its time or its stack is impossible")
        names = [tensor.name for tensor in self.plan.inputs + self.plan.outputs]
        if len({*names}) < len(names):
            raise ValueError("two of its arrays have one name")


@dataclass(frozen=True)
class _Listing:
    """All that is read of `tasks.json`. The rest is for the user."""

    layers: str

    def check(self) -> None:
        pass


def holds_network(folder: Path) -> bool:
    return (folder / DESCRIPTION).is_file() or (folder / TASKS).is_file()


def read_description(folder: Path) -> Description:
    return read_versioned(Description, folder / DESCRIPTION, "network", NETWORK_FORMAT, _REMEDY)


def layers_in(folder: Path) -> str:
    """The fingerprint of the network that is there, if one can be read."""
    try:
        if (folder / TASKS).exists():
            return read_versioned(_Listing, folder / TASKS, "network", NETWORK_FORMAT, "").layers
        return read_description(folder).layers
    except NewerKernelError:
        raise
    except InputError:
        return ""


def write_network(
    folder: Path, layers: str, target: Target, outcome: Outcome, steps: Steps, library: bytes
) -> None:
    weights = steps.weights
    checks = _digest(library, steps.plan), weights.size, zlib.crc32(weights.data)
    description = Description(layers, target, outcome, steps.plan, *checks)
    text = json.dumps({"format": NETWORK_FORMAT} | encode(description), allow_nan=False) + "\n"
    with (
        replacing(folder / DESCRIPTION) as first,
        replacing(folder / LIBRARY) as second,
        replacing(folder / WEIGHTS) as third,
    ):
        third.write_bytes(weights.data)
        second.write_bytes(library)
        first.write_text(text, encoding="utf-8")


def open_network(folder: Path, threads: int | None) -> Network:
    if not (folder / DESCRIPTION).is_file():
        raise InputError(
            f"{folder} holds a kernel for each task of a network, and no whole network. "
            f"Load one of the folders that {TASKS} lists."
        )
    description = read_description(folder)
    try:
        library, weights = (folder / LIBRARY).read_bytes(), _weights(folder, description)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. {_REMEDY}") from error
    if _digest(library, description.plan) != description.sha256:
        raise _damaged(folder / LIBRARY)
    steps = Steps(open_library(library, description.target, threads), description.plan, weights)
    return Network(steps, description.outcome, folder.absolute() / LIBRARY)


def _weights(folder: Path, description: Description) -> Array:
    """They are read and not mapped, so that they lie in huge pages and outlast a retune."""
    with (folder / WEIGHTS).open("rb") as file:
        if os.fstat(file.fileno()).st_size == description.weights_bytes:
            weights = Tensor(WEIGHTS, "uint8", (description.weights_bytes,)).empty()
            file.readinto(weights.data)
            if zlib.crc32(weights.data) == description.weights_crc32:
                return weights
    raise _damaged(folder / WEIGHTS)


def _digest(library: bytes, plan: Plan) -> str:
    shapes = [[tensor.dtype, tensor.shape] for tensor in plan.inputs + plan.outputs]
    calls = [[step.kernel, step.arguments] for step in plan.steps]
    numbers = [shapes, calls, plan.arena_bytes, sorted(plan.checks.values())]
    return digest(library + json.dumps(numbers).encode())


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged, or is not the one that {DESCRIPTION} describes. {_REMEDY}"
    )
