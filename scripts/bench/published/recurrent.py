"""Recurrent layers with random weights, as PyTorch's older exporter writes them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from scripts.bench.published.models import Feeds

# Each has its cell, the sizes of its input and its state, its layers, directions, steps and batch.
_SIZES = (
    ("LSTM", 128, 128, 1, 1, 100, 1),
    ("LSTM", 256, 256, 2, 2, 200, 1),
    ("LSTM", 1024, 1024, 1, 1, 30, 1),
    ("LSTM", 512, 512, 2, 1, 50, 16),
    ("LSTM", 300, 650, 1, 1, 35, 64),
    ("GRU", 64, 64, 1, 1, 300, 1),
    ("GRU", 256, 256, 2, 2, 100, 32),
)


def _exported(
    cell: str, width: int, units: int, layers: int, ways: int, steps: int, batch: int, path: Path
) -> Feeds:
    torch.manual_seed(0)
    module = getattr(torch.nn, cell)(width, units, layers, bidirectional=ways == 2).eval()
    x = torch.randn(steps, batch, width)
    torch.onnx.export(module, (x,), path, input_names=["x"], dynamo=False)
    return {"x": x}


LAYERS: dict[str, Callable[[Path], Feeds]] = {
    "-".join(map(str, each)).lower(): partial(_exported, *each) for each in _SIZES
}
