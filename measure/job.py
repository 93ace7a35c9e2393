"""A problem as files, for a worker that has none of the tuner: inputs, and what they should give.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from measure.arrays import Array, Tensor
from measure.compare import Expected, max_error
from measure.inputs import PERIOD
from measure.verify import Case, Problem, complaint
from nltsp.codec import decode, encode


@dataclass(frozen=True)
class _Description:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    varying: tuple[str, ...]
    precision: str
    axis: int


def write_job(problem: Problem, folder: Path, seed: int) -> None:
    """Random inputs repeat, so one period of each is enough. numpy cannot save bfloat16."""
    inputs = [tensor.empty() for tensor in problem.inputs]
    expected, arrays = Case.first(problem, inputs, seed).tolerance.expected, {}
    for at, array in enumerate(inputs):
        flat = array.reshape(-1)[: None if problem.examples else PERIOD]
        arrays[f"input{at}"] = flat.astype("f4") if array.dtype.name == "bfloat16" else flat
    for at, (each, tensor) in enumerate(zip(expected, problem.outputs, strict=True)):
        narrow = each.values.dtype.kind == "f" and tensor.item_bytes <= 4
        arrays[f"values{at}"] = each.values.astype("f4") if narrow else each.values
        arrays[f"rows{at}"] = np.arange(len(each.values)) if each.rows is None else each.rows
    described = _Description(
        problem.inputs, problem.outputs, problem.varying, problem.precision, problem.reference.axis
    )
    folder.mkdir(parents=True)
    (folder / "job.json").write_text(json.dumps(encode(described)))
    np.savez(folder / "arrays.npz", allow_pickle=False, **arrays)


class Job:
    """`sizes` are the numbers of rows to check a varying input with, the largest last."""

    def __init__(self, folder: Path) -> None:
        self._about = about = decode(_Description, json.loads((folder / "job.json").read_text()))
        with np.load(folder / "arrays.npz", allow_pickle=False) as file:
            self._arrays = dict(file)
        self.inputs, self.varying = about.inputs, about.varying
        bounds = [tensor.shape[0] for tensor in about.inputs if tensor.name in about.varying]
        self.sizes: list[int | None] = [max(bounds[0] - 5, 1), bounds[0]] if bounds else [None]

    def values(self, position: int) -> Array:
        return np.resize(self._arrays[f"input{position}"], self.inputs[position].shape)

    def judge(self, outputs: list[Array], size: int | None) -> float | str:
        """The error of these outputs, or why they are wrong."""
        errors = []
        for at, (output, tensor) in enumerate(zip(outputs, self._about.outputs, strict=True)):
            values, rows = self._arrays[f"values{at}"], self._arrays[f"rows{at}"]
            kept = rows < size if size else slice(None)
            errors.append(max_error(output, Expected(values[kept], rows[kept], self._about.axis)))
            if reason := complaint(tensor, errors[-1], self._about.precision):
                return reason
        return max(errors)
