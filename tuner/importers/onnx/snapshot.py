"""A private copy of an ONNX file, whose large weights lie in a file of their own and are mapped.

The user's file may change during a run. This module walks protobuf's wire format itself, because
onnx would copy each weight three times, and takes most of a second to import.
"""

import io
import mmap
import pickle
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nltsp.cache.keys import digest_of
from nltsp.errors import InputError
from nltsp.runtime.arrays import Array
from nltsp.scratch import naming_a_full_disk, scratch_folder
from tuner.graph.spilling import FilePages, pages_of

WEIGHTS = "snapshot.bin"
# The numbers of fields in onnx.proto: one of a model, one of a graph, and those of a tensor.
_GRAPH, _INITIALIZER, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 7, 5, 9, 13, 14
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# ONNX Runtime infers shapes only from constants that lie in the model itself.
LEAST_BYTES = 1024
_LINE_BYTES = 64
_LFS_POINTER = b"version https://git-lfs"


class Snapshot:
    """`model` is the file's message, with its graph's large weights as references to `WEIGHTS`.

    That file is in the `folder`, which lasts as long as this object. `digest` covers both.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, (stack := ExitStack()).enter_context(scratch_folder())
        weakref.finalize(self, stack.close)
        with naming_a_full_disk(), (self.folder / WEIGHTS).open("w+b") as file:
            try:
                self.model = b"".join(_Copier(path, file).model(_mapped(path)))
            except InputError:
                raise
            except (IndexError, KeyError, ValueError):
                raise not_a_model(path) from None
            file.write(bytes(1))  # An empty file cannot be mapped.
            file.flush()
            self.pages = FilePages(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.digest = digest_of([self.model, self.pages])
        self.pages.madvise(mmap.MADV_DONTNEED)

    def holds(self, array: Array) -> bool:
        return pages_of(array) is self.pages

    def pickled(self, value: object) -> bytes:
        """The value, with references in the place of the arrays that lie in the snapshot."""
        start = np.frombuffer(self.pages, np.uint8).ctypes.data

        def reference(x: object) -> object:
            if isinstance(x, np.ndarray) and self.holds(x):
                return x.shape, x.dtype, x.ctypes.data - start, x.strides
            return None

        pickler: Any = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = reference
        pickler.dump(value)
        return stream.getvalue()

    def unpickled(self, content: bytes) -> Any:
        """What was `pickled` by any snapshot with this digest."""
        unpickler: Any = pickle.Unpickler(io.BytesIO(content))
        unpickler.persistent_load = lambda own: np.ndarray(own[0], own[1], self.pages, *own[2:])
        return unpickler.load()


def not_a_model(path: Path) -> InputError:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return InputError(f"{path} is only a Git LFS pointer. Run git lfs pull.")
    return InputError(f"{path} is truncated, or is not an ONNX model. Export or download it again.")


def external_data(model: Path, place: dict[str, str]) -> memoryview:
    """A tensor's external data. ONNX's reader refuses symlinks, which model caches use."""
    try:
        file = (model.parent / (location := place.get("location", ""))).resolve()
        if not any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
            raise ValueError(f"{location} lies outside the model's folder.")
        start, length = (int(place.get(key) or 0) for key in ("offset", "length"))
        if not file.is_file() or min(start, length) < 0 or start + length > file.stat().st_size:
            raise ValueError(f"{location} is missing, or is cut short.")
        return _mapped(file)[start:][: length or None]
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read the external data of {model}: {error!s:.400} "
            "Put the whole data file beside the model, under the name that it was exported with."
        ) from error


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        is_empty = not path.stat().st_size
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class _Copier:
    """Gives the fields of a model anew, and writes the large weights to the `file` meanwhile."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file

    def model(self, message: memoryview) -> Iterator[bytes | memoryview]:
        for number, whole, content in _fields(message):
            yield _field(number, b"".join(self._graph(content))) if number == _GRAPH else whole

    def _graph(self, message: memoryview) -> Iterator[bytes | memoryview]:
        for number, whole, content in _fields(message):
            is_weight = number == _INITIALIZER
            yield _field(number, b"".join(self._tensor(content))) if is_weight else whole

    def _tensor(self, message: memoryview) -> Iterator[bytes | memoryview]:
        data, place, is_external = None, dict[str, str](), False
        for number, whole, content in _fields(message):
            if number == _RAW_DATA:
                data = content
            elif number == _EXTERNAL_DATA:
                pair = {at: str(text, "utf-8") for at, _, text in _fields(content)}
                place[pair[1]] = pair.get(2, "")
            elif number == _DATA_LOCATION:
                is_external = any(content)
            else:
                yield whole
        data = external_data(self._path, place) if is_external else data
        if data is not None and len(data) >= LEAST_BYTES:
            own = {"location": WEIGHTS, "offset": self._file.tell(), "length": len(data)}
            self._file.writelines([data, bytes(-len(data) % _LINE_BYTES)])
            for key, value in own.items():
                entry = _field(1, key.encode()) + _field(2, str(value).encode())
                yield _field(_EXTERNAL_DATA, entry)
            yield bytes([_DATA_LOCATION << 3 | _VARINT, 1])
        elif data is not None:
            yield _field(_RAW_DATA, bytes(data))


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field of a message: its number, all its bytes, and those of its value."""
    end = 0
    while (start := end) < len(message):
        tag, first = _varint(message, start)
        if tag & 7 == _VARINT:
            end = _varint(message, first)[1]
        elif tag & 7 == _SIZED:
            length, first = _varint(message, first)
            end = first + length
        else:
            end = first + _FIXED_BYTES[tag & 7]
        if end > len(message) or not tag >> 3:
            raise ValueError
        yield tag >> 3, message[start:end], message[first:end]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    number = 0
    for at in range(10):
        number |= ((byte := message[start + at]) & 127) << 7 * at
        if byte < 128:
            return number, start + at + 1
    raise ValueError


def _field(number: int, content: bytes) -> bytes:
    head, length = [number << 3 | _SIZED], len(content)
    while length >= 128:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + content
