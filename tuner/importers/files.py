"""Tell the kinds of network file apart."""

import importlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nltsp.errors import InputError
from tuner.importers.examples import read_examples
from tuner.importers.original import Original, UnreadError
from tuner.importers.shapes import parse_shapes
from tuner.importers.split import SplitModel

logger = logging.getLogger(__name__)

_READERS = {".onnx": "onnx.file", ".pt2": "exported"}
_SPLITS = {".onnx": ("onnx.mixed.split", "SplitOnnx"), ".pt2": ("aten.mixed.split", "SplitProgram")}


def check_file(path: Path) -> None:
    if path.suffix.lower() not in _READERS:
        raise InputError(
            f"{path} is not an .onnx or .pt2 file. Export the network with torch.onnx.export or "
            "torch.export.save."
        )
    try:
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_network(path: Path, input_shape: Any, inputs: Any, seed: int, threads: int) -> Original:
    shapes = parse_shapes(input_shape, lowest=0)
    original: Original = _reader(path).read(path, shapes, read_examples(inputs), seed, threads)
    for given, left, need in original.graph.ranges.narrowed():
        logger.warning("Of %s, the network takes only %s, because %s.", given, left, need.reason)
    return original


def read_split(
    path: Path, input_shape: Any, inputs: Any, seed: int, threads: int, unread: UnreadError
) -> SplitModel:
    """Read a network in stretches, after `read_network` has refused it with the error `unread`."""
    module, name = _SPLITS[path.suffix.lower()]
    kind: type[Any] = getattr(importlib.import_module(f"tuner.importers.{module}"), name)
    given = parse_shapes(input_shape, lowest=0), read_examples(inputs)
    return kind(path, *given, seed, threads, unread)  # type: ignore[no-any-return]


def as_users_run(
    path: Path, threads: int
) -> tuple[str, Callable[[Sequence[Any]], Callable[[], Any]]]:
    """The name of the file's framework, and a function that binds inputs to a call in it."""
    return _reader(path).as_users_run(path, threads)  # type: ignore[no-any-return]


def _reader(path: Path) -> Any:
    return importlib.import_module(f"tuner.importers.{_READERS[path.suffix.lower()]}")
