"""The stretches of a mixed network, as `network.json` stores them."""

import re
from dataclasses import dataclass

from nltsp.runtime.ranges import Range
from nltsp.runtime.stored import Stored, StoredRequirement, StoredTensor
from tuner.artifacts.stored_plan import StoredPlan

# The package that runs what is left, for each peer.
PACKAGES = {"ONNX Runtime": "onnxruntime", "PyTorch": "torch"}


@dataclass(frozen=True)
class StoredFile:
    """A file beside `network.json`. Its name has its checksum, so it replaces no other file."""

    name: str
    size_bytes: int
    crc32: int


@dataclass(frozen=True)
class StoredPort:
    """An input or an output, as users see it. With no `shape`, not even its rank is known."""

    name: str
    dtype: str
    shape: tuple[Stored, ...] | None = None


@dataclass(frozen=True)
class Carrier:
    """An empty array that tells a plan one size: the extent of the named `value` along `axis`."""

    value: str
    axis: int


@dataclass(frozen=True)
class StoredStretch:
    """A stretch that computes some named values from others.

    It is tuned if it has a `plan`, which takes the `carriers` after the `inputs`. `files` are a
    model and its weights for the framework. If it has both, the framework runs only the calls that
    the plan refuses.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    plan: StoredPlan | None = None
    carriers: tuple[Carrier, ...] = ()
    files: tuple[StoredFile, ...] = ()


@dataclass(frozen=True)
class StoredChanges:
    """What a call changes. The mix's last outputs are new values for the inputs with these `names`.

    Its last inputs are the `buffers`, which users do not give. They start as in the file `first`.
    """

    names: tuple[str, ...]
    buffers: tuple[str, ...]
    first: StoredFile


@dataclass(frozen=True)
class StoredMix:
    """The `stretches` in their order. `tensors` are the `inputs` that are arrays of numbers."""

    peer: str
    inputs: tuple[StoredPort, ...]
    outputs: tuple[StoredPort, ...]
    tensors: tuple[StoredTensor, ...]
    ranges: tuple[Range, ...]
    requirements: tuple[StoredRequirement, ...]
    stretches: tuple[StoredStretch, ...]
    changes: StoredChanges | None = None

    @property
    def users_ports(self) -> tuple[tuple[StoredPort, ...], tuple[StoredPort, ...]]:
        """The inputs that a user gives, and the outputs that a user gets."""
        if not (changes := self.changes):
            return self.inputs, self.outputs
        given = tuple(port for port in self.inputs if port.name not in changes.buffers)
        return given, self.outputs[: -len(changes.names)]

    @property
    def is_in_torch(self) -> bool:
        return PACKAGES[self.peer] == "torch"

    @property
    def files(self) -> list[StoredFile]:
        files = [file for stretch in self.stretches for file in stretch.files]
        return [*files, self.changes.first] if self.changes else files

    def check(self) -> None:
        if self.peer not in PACKAGES:
            raise ValueError(f"its parts cannot run in {self.peer!r:.40}")
        for file in self.files:
            if not re.fullmatch(r"left-[0-9a-f]{8,16}\.\w{1,8}", file.name):
                raise ValueError(f"it cannot have a file {file.name!r:.40}")
