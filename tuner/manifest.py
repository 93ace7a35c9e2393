"""`kernel.json`: what an exported kernel is, and how to call it."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from measure.arrays import Tensor
from measure.cpu.interface import Interface
from nltsp.codec import decode, encode
from nltsp.errors import InputError
from nltsp.files import replacing
from nltsp.record import Record

KERNEL_FORMAT = 1
_NAME = "kernel.json"
_MAX_BYTES = 64 << 20

_T = TypeVar("_T")


@dataclass(frozen=True)
class Manifest:
    """`record` is the winner's, with its final time. `constants` names the inputs to prepare.

    `file` lies beside the manifest. A library has an `interface`; source code has none.
    """

    record: Record
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: tuple[str, ...]
    file: str
    sha256: str
    interface: Interface | None = None

    def write(self, folder: Path, content: bytes) -> None:
        text = json.dumps({"format": KERNEL_FORMAT} | encode(self), allow_nan=False)
        with replacing(folder / _NAME) as manifest, replacing(folder / self.file) as kernel:
            kernel.write_bytes(content)
            manifest.write_text(text + "\n", encoding="utf-8")

    def content(self, folder: Path) -> bytes:
        """The kernel's file. A library called through another's interface would corrupt memory."""
        path = folder / self.file
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. {_remedy(folder)}") from error
        if self.interface and digest(content) != self.sha256:
            raise InputError(
                f"{path} is damaged, or is not the one that {_NAME} describes. {_remedy(folder)}"
            )
        return content

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / _NAME).is_file()

    @staticmethod
    def read(folder: Path) -> Manifest:
        path = folder / _NAME
        if not path.is_file():
            raise InputError(
                f"{folder} holds no tuned kernel: it has no {_NAME}. "
                "Give the --out folder of a finished run."
            )
        return read_versioned(Manifest, path, "kernel", KERNEL_FORMAT, _remedy(folder))


class NewerKernelError(InputError):
    """A later release wrote the kernel or network, so it is neither loaded nor overwritten."""


def read_versioned(kind: type[_T], path: Path, noun: str, newest: int, remedy: str) -> _T:
    try:
        with path.open("rb") as file:
            data = json.loads(file.read(_MAX_BYTES))
        version = decode(int, data.get("format") if isinstance(data, dict) else None, "format")
        if version <= newest:
            return decode(kind, data)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}. {remedy}") from error
    raise NewerKernelError(
        f"{path} is in {noun} format {version}; this nltsp reads up to {newest}. Upgrade nltsp."
    )


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _remedy(folder: Path) -> str:
    return f"Tune again with --out {folder} --trials 0 to write it afresh from the records."
