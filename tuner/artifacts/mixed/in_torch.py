"""Run a stretch in PyTorch. Importing this imports torch."""

import io
from collections.abc import Sequence
from typing import Any

import torch

from nltsp.errors import InputError
from tuner.artifacts.cpu.weights import StoredWeights


def tensors_in(file: StoredWeights) -> Any:
    return torch.load(io.BytesIO(file.array.tobytes()), weights_only=True)


class TorchStretch:
    """A stretch that PyTorch runs, from the `files` of its source and its weights."""

    def __init__(self, files: Sequence[StoredWeights]) -> None:
        source, weights = files
        exec(source.array.tobytes(), scope := dict[str, Any]())
        self._forward = scope["Part"]().forward
        self._weights = tensors_in(weights)

    def __call__(self, *values: Any) -> Sequence[Any]:
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return self._forward(*self._weights, *values)  # type: ignore[no-any-return]
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            raise InputError(
                f"the part that PyTorch runs refuses these inputs: {error!s:.500}"
            ) from error
