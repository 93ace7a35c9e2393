"""`kernel.json`: what an exported kernel is, and how to call it."""

from __future__ import annotations

import hashlib
import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from nltsp.codec import NewerFormatError, check_format, decode, encode, parse_json
from nltsp.errors import InputError
from nltsp.files import read_up_to
from nltsp.records.record import Record
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.ranges import Range
from tuner.artifacts.cpu.chips import check_labels, labelled
from tuner.artifacts.exports import has_current, open_current
from tuner.backends.backend import Backend
from tuner.backends.exported import WINOGRAD_LIBRARY, Interface, Winograd
from tuner.backends.kinds import backend_of

KERNEL_FORMAT = 2
MANIFEST = "kernel.json"
MAX_MANIFEST_BYTES = 64 << 20


class _Checked(Protocol):
    def check(self) -> None:
        """Raise `ValueError` if what was read is inconsistent."""


_T = TypeVar("_T", bound=_Checked)


@dataclass(frozen=True)
class Manifest:
    """The contents of `kernel.json`.

    `record` is the winner's, with its final time. `constants` names the inputs to prepare. `file`
    lies beside the manifest. A library has an `interface`, and source code has none. `call_crc32`
    covers the arrays, because a call with other arrays than the library's would corrupt memory. If
    the winner sums by `winograd`, `file` is a plain kernel, which suits any weights.

    With `ranges`, the record's time and the arrays' shapes are those at the sizes of `point`.
    `others` has the labels of a fleet's older chips, each with a manifest and files of its own.
    """

    record: Record
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: tuple[str, ...]
    file: str
    sha256: str
    interface: Interface | None = None
    winograd: Winograd | None = None
    ranges: tuple[Range, ...] = ()
    point: tuple[int, ...] = ()
    call_crc32: int = 0
    others: tuple[str, ...] = ()

    def check(self) -> None:
        self.record.target.check()
        check_labels(self.others)
        if not self.file.isprintable() or "/" in self.file or len(self.file) > 100:
            raise ValueError(f"its file, {self.file!r:.40}, does not lie beside it")
        if self.call_crc32 != self._call_crc32():
            raise ValueError("its arrays are not those that the kernel was built for")

    def _call_crc32(self) -> int:
        if not (called := self.interface):
            return 0
        groups = self.inputs, self.outputs, called.packed, called.scratch
        arrays = [[(each.name, each.dtype, each.shape) for each in group] for group in groups]
        covered: list[object] = [arrays, self.constants, called.setup, called.run]
        if called.ranged:
            covered += [encode(called.ranged), self.winograd and self.winograd.algorithms]
        if other := self.winograd:
            covered += [self.record.sketch, encode(other.interface), encode(other.filters)]
        return zlib.crc32(json.dumps(covered).encode())

    def write(self, draft: Path, label: str = "") -> None:
        sealed = replace(self, call_crc32=self._call_crc32())
        text = json.dumps({"format": KERNEL_FORMAT} | encode(sealed), allow_nan=False)
        (draft / labelled(MANIFEST, label)).write_text(text + "\n", encoding="utf-8")

    def contents(self, folder: Path, label: str = "") -> dict[str, bytes]:
        """The kernel's files, by their names without the `label`.

        A library must match its checksum, because a call through another's interface would crash.
        """
        sums = {self.file: self.sha256}
        sums |= {WINOGRAD_LIBRARY: self.winograd.sha256} if self.winograd else {}
        found, remedy = {}, _remedy(folder)
        for plain, sha256 in sums.items():
            try:
                with open_current(folder, name := labelled(plain, label)) as file:
                    found[plain] = file.read()
            except OSError as error:
                raise InputError(
                    f"cannot read {folder / name}: {error.strerror}. {remedy}"
                ) from error
            if self.interface and digest(found[plain]) != sha256:
                raise InputError(
                    f"{folder / name} is damaged, or is not the one that {MANIFEST} describes. "
                    f"{remedy}"
                )
        return found

    def backend(self, folder: Path) -> Backend:
        """The backend that wrote the kernel in this folder, and so can load it."""
        try:
            backend = backend_of(self.record.target.kind)
        except InputError as error:
            raise InputError(f"cannot load the kernel in {folder}: {error}") from error
        if self.file != backend.kernel_files[0]:
            raise InputError(
                f"cannot read {folder / MANIFEST}: its file, {self.file!r:.40}, is not a kernel "
                f"for {backend.kind}. {_remedy(folder)}"
            )
        return backend

    @staticmethod
    def exists(folder: Path) -> bool:
        return has_current(folder, MANIFEST)

    @staticmethod
    def read(folder: Path, label: str = "") -> Manifest:
        if not Manifest.exists(folder):
            raise InputError(
                f"{folder} holds no tuned kernel: it has no {MANIFEST}. "
                "Give the --out folder of a finished run."
            )
        path = folder / labelled(MANIFEST, label)
        return read_versioned(Manifest, path, "kernel", KERNEL_FORMAT, _remedy(folder))


class NewerKernelError(InputError):
    """A later release wrote the kernel or network, so it is neither loaded nor overwritten."""


def read_versioned(kind: type[_T], path: Path, noun: str, newest: int, remedy: str) -> _T:
    try:
        with open_current(path.parent, path.name) as file:
            data = parse_json(read_up_to(file, MAX_MANIFEST_BYTES))
        check_format(data, noun, newest)
        (found := decode(kind, data)).check()
    except NewerFormatError as error:
        raise NewerKernelError(f"{path} {error}. Upgrade nltsp.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}. {remedy}") from error
    return found


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _remedy(folder: Path) -> str:
    return f"Tune again with --out {folder} --trials 0 to write it afresh from the records."
