"""What a package holds: its manifest, the sources of its calls, and its weights."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from nltsp.codec import NewerFormatError, check_format, decode, encode, parse_json
from nltsp.errors import InputError
from nltsp.outcome import Outcome
from nltsp.runtime.arrays import Array
from nltsp.runtime.plan import Call, Plan
from nltsp.runtime.stored import NamedPlan

PACKAGE_FORMAT = 1
MANIFEST, WEIGHTS = "package.json", "weights.bin"
# The file of the layers that are left to torch. Any other file of Python has Triton's kernels.
LAYERS = "layers.py"
_REMEDY = "Copy the folder again, or tune again with the same --out and --trials 0."


@dataclass(frozen=True)
class PackageManifest:
    """The contents of `package.json`. A call's kernel is named `FILE:FUNCTION`.

    `kind` and `chip` are the target's. `outcome` has the time, and how far the whole was verified.
    """

    kind: str
    chip: str
    plan: NamedPlan
    outcome: Outcome
    weights_crc32: int


@dataclass(frozen=True, eq=False)
class PackageContents:
    """A package in memory. `sources` has the text of each file that its calls name."""

    manifest: PackageManifest
    sources: Mapping[str, str]
    weights: Array

    @cached_property
    def plan(self) -> Plan:
        return self.manifest.plan.plan()

    @staticmethod
    def read(folder: Path) -> PackageContents:
        path = folder / MANIFEST
        try:
            check_format(data := parse_json(path.read_bytes()), "package", PACKAGE_FORMAT)
            manifest = decode(PackageManifest, data, "package")
            _check(plan := manifest.plan.plan())
            names = dict.fromkeys(map(file_of, plan.calls))
            sources = {name: (folder / name).read_text(encoding="utf-8") for name in names}
            weights = np.fromfile(folder / WEIGHTS, np.uint8)
        except NewerFormatError as error:
            raise InputError(f"{path} {error}. Upgrade nltsp, or import the package.") from None
        except OSError as error:
            message = f"cannot read {error.filename}: {error.strerror}. {_REMEDY}"
            raise InputError(message) from error
        except ValueError as error:
            raise InputError(f"cannot read {path}: {error}. {_REMEDY}") from error
        if (weights.size, zlib.crc32(weights.data)) != (
            plan.weights[0].size,
            manifest.weights_crc32,
        ):
            raise InputError(
                f"{folder / WEIGHTS} is damaged, or is not the one that {MANIFEST} describes. "
                f"{_REMEDY}"
            )
        return PackageContents(manifest, sources, weights)

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": PACKAGE_FORMAT} | encode(self.manifest), allow_nan=False)
        for name, content in {**self.sources, MANIFEST: text + "\n"}.items():
            (folder / name).write_text(content, encoding="utf-8")
        (folder / WEIGHTS).write_bytes(self.weights.data)


def file_of(call: Call) -> str:
    return call.kernel.partition(":")[0]


def function_of(call: Call) -> str:
    return call.kernel.partition(":")[2]


def _check(plan: Plan) -> None:
    names = {tensor.name for tensor in plan.arrays}
    if len(plan.weights) != 1 or len(plan.scratch) != 1 or len(names) != len(plan.arrays):
        raise ValueError("its arrays are not a network's")
    for tensor in (*plan.arrays, *(view for call in plan.calls for view in call.views)):
        tensor.check()
    for call in plan.calls:
        has_arrays = names.issuperset(place.array for place in call.arguments)
        is_beside = Path(file_of(call)).name == file_of(call)
        if not (has_arrays and is_beside) or len(call.views) != len(call.arguments):
            raise ValueError(f"its call of {call.kernel!r:.40} is impossible")
    if not names.issuperset(check.place.array for check in plan.checks):
        raise ValueError("a check has no array")
