"""`kernel.json`: what an exported kernel is, and how to call it."""

from __future__ import annotations

import hashlib
import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from measure.arrays import Tensor
from measure.cpu.interface import Interface
from nltsp.codec import NewerFormatError, check_format, decode, encode, parse_json
from nltsp.errors import InputError
from nltsp.files import read_up_to
from nltsp.record import Record
from tuner.exports import has_current, open_current

KERNEL_FORMAT = 1
MANIFEST = "kernel.json"
MAX_MANIFEST_BYTES = 64 << 20


class _Checked(Protocol):
    def check(self) -> None:
        """Raise `ValueError` if what was read does not hold together."""


_T = TypeVar("_T", bound=_Checked)


@dataclass(frozen=True)
class Manifest:
    """`record` is the winner's, with its final time. `constants` names the inputs to prepare.

    `file` lies beside the manifest. A library has an `interface`; source code has none. A call
    with other arrays than the library's would corrupt memory, so `call_crc32` covers them.
    """

    record: Record
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: tuple[str, ...]
    file: str
    sha256: str
    interface: Interface | None = None
    call_crc32: int = 0

    def check(self) -> None:
        self.record.target.check()
        if not self.file.isprintable() or "/" in self.file or len(self.file) > 100:
            raise ValueError(f"its file, {self.file!r:.40}, does not lie beside it")
        is_library = self.record.target.kind == "cpu"
        if is_library != bool(self.interface) or self.call_crc32 != self._call_crc32():
            raise ValueError("its arrays are not those that the kernel was built for")

    def _call_crc32(self) -> int:
        if not (called := self.interface):
            return 0
        groups = self.inputs, self.outputs, called.packed, called.scratch
        arrays = [[(each.name, each.dtype, each.shape) for each in group] for group in groups]
        return zlib.crc32(json.dumps([arrays, self.constants, called.setup, called.run]).encode())

    def write(self, draft: Path) -> None:
        sealed = replace(self, call_crc32=self._call_crc32())
        text = json.dumps({"format": KERNEL_FORMAT} | encode(sealed), allow_nan=False)
        (draft / MANIFEST).write_text(text + "\n", encoding="utf-8")

    def content(self, folder: Path) -> bytes:
        """The kernel's file. A library called through another's interface would corrupt memory."""
        path = folder / self.file
        try:
            with open_current(folder, self.file) as file:
                content = file.read()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. {_remedy(folder)}") from error
        if self.interface and digest(content) != self.sha256:
            raise InputError(
                f"{path} is damaged, or is not the one that {MANIFEST} describes. {_remedy(folder)}"
            )
        return content

    @staticmethod
    def exists(folder: Path) -> bool:
        return has_current(folder, MANIFEST)

    @staticmethod
    def read(folder: Path) -> Manifest:
        if not Manifest.exists(folder):
            raise InputError(
                f"{folder} holds no tuned kernel: it has no {MANIFEST}. "
                "Give the --out folder of a finished run."
            )
        return read_versioned(Manifest, folder / MANIFEST, "kernel", KERNEL_FORMAT, _remedy(folder))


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
