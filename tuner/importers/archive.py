"""Open what `torch.export.save` wrote. PyTorch's loader only logs why it cannot."""

import contextlib
import importlib
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import SERIALIZED_TYPE_TO_PYTHON_TYPE

from nltsp.errors import InputError

_CONTAINER = re.compile(rb'\\"type\\": \\"([^"\\]+)\\"')


def load(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            texts = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
        if not texts:
            raise zipfile.BadZipFile("it holds no program")
    except Exception as error:  # A damaged archive can raise anything.
        raise InputError(
            f"{path} is truncated, or is not what torch.export.save writes ({error!s:.200}). "
            "Export it again."
        ) from error
    if any(b"quantized_decomposed" in text for text in texts):
        importlib.import_module("torch.ao.quantization.fx._decomposed")  # It registers those.
    containers = {name.decode() for text in texts for name in _CONTAINER.findall(text)}
    with (
        _as_tuples(containers),
        _logged("torch.export") as records,
        _logged("torch._export"),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            with path.open("rb") as file:
                return torch.export.load(file)
        except Exception as error:  # The same.
            cause = next((each.exc_info[1] for each in records if each.exc_info), error) or error
    while cause.__cause__:
        cause = cause.__cause__
    raise InputError(
        f"PyTorch {torch.__version__} cannot load {path}: {cause!s:.400}\nWrite it with "
        "torch.export.save of this version, with tensors for inputs and no custom operators."
    ) from cause


@contextlib.contextmanager
def _as_tuples(containers: set[str]) -> Iterator[None]:
    """Read unknown classes of outputs as tuples, because only their tensors matter.

    A library's class is unknown until that library is imported.
    """
    unknown = containers - SERIALIZED_TYPE_TO_PYTHON_TYPE.keys()
    SERIALIZED_TYPE_TO_PYTHON_TYPE.update(dict.fromkeys(unknown, tuple))
    try:
        yield
    finally:
        for name in unknown:
            del SERIALIZED_TYPE_TO_PYTHON_TYPE[name]


@contextlib.contextmanager
def _logged(name: str) -> Iterator[list[logging.LogRecord]]:
    logger, kept = logging.getLogger(name), BufferingHandler(capacity=1000)
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [kept], False
    try:
        yield kept.buffer
    finally:
        logger.handlers, logger.propagate = before
