"""A problem as files, for a worker that has none of the tuner: inputs, and what they should give.

A job is a folder with one case. The harder cases lie in folders within it, and have only the
inputs that differ.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import copy
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from measure.checks.compare import Expected, max_error, rows_of
from measure.checks.inputs import PERIOD
from measure.checks.verify import ERROR_LIMITS, Case, Problem, worst
from nltsp.codec import decode, encode
from nltsp.outcome import Outcome, Status
from nltsp.runtime.arrays import Array, Tensor

_HARDER = "on_"
# How often a case's tolerance is widened at a time, and the most bytes of arrays for which that
# many widenings are worth their cost.
_NUDGES, _NUDGED_BYTES = 8, 16 << 20


@dataclass(frozen=True)
class _Description:
    """The contents of a case's job.json. `about` names the kind of input of a harder case."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    precision: str
    axis: int
    about: str = ""


def write_job(problem: Problem, folder: Path, seed: int) -> Case:
    """Write a problem's first case into `folder`, and return that case."""
    _write(first := Case.first(problem, [t.empty() for t in problem.inputs], seed), folder)
    return first


def add_harder(first: Case, job: Path) -> None:
    """Add the harder cases to a job, for a worker that the tuner cannot reach.

    That worker checks each candidate on every kind of input. It cannot ask for a wider tolerance,
    so each case comes with some slack, which the elements of a row share.
    """
    for case in first.harder(first.inputs):
        for _ in range(_NUDGES if first.problem.size_bytes <= _NUDGED_BYTES else 2):
            case.tolerance.widen()
        case.tolerance.expected = [*map(_pooled, case.tolerance.expected)]
        _write(case, job / f"{_HARDER}{case.kind.name.lower()}")


def _pooled(expected: Expected) -> Expected:
    assert expected.slack is not None
    finite = np.where(np.isfinite(expected.slack), expected.slack, 0)
    return replace(expected, slack=np.maximum(expected.slack, finite.max(-1, keepdims=True)))


def harder_failure(first: Case, job: Path, measure: Callable[[Path], Outcome]) -> Outcome | None:
    """Measure one candidate on each harder case in turn. Returns its first failure, or None."""
    for case in first.harder(first.inputs):
        for attempt in count():
            _write(case, folder := job / f"{case.kind.name.lower()}{attempt}")
            try:
                outcome = measure(folder)
            finally:
                shutil.rmtree(folder)
            if outcome.status is Status.OK:
                break
            is_wrong = outcome.status is Status.WRONG
            if not (is_wrong and all(case.tolerance.widen() for _ in range(_NUDGES))):
                return outcome
    return None


def _write(case: Case, folder: Path) -> None:
    """Write a case's files.

    Random inputs repeat, so one period of each is enough. bfloat16 is widened to float32, because
    numpy cannot save it.
    """
    problem, arrays = case.problem, {}
    for at, array in enumerate(case.inputs):
        flat = array.reshape(-1)[: None if problem.examples and not case.about else PERIOD]
        arrays[f"input{at}"] = flat.astype("f4") if array.dtype.name == "bfloat16" else flat
    if case.about:
        with np.load(folder.parent / "arrays.npz", allow_pickle=False) as file:
            arrays = {k: array for k, array in arrays.items() if not np.array_equal(array, file[k])}
    for at, (each, tensor) in enumerate(zip(case.tolerance.expected, problem.outputs, strict=True)):
        narrow = each.values.dtype.kind == "f" and tensor.item_bytes <= 4
        with np.errstate(over="ignore"):
            arrays[f"values{at}"] = each.values.astype("f4") if narrow else each.values
        arrays[f"rows{at}"] = np.arange(len(each.values)) if case.rows is None else case.rows
        arrays[f"least{at}"] = np.array(each.typical)
        if each.slack is not None:
            arrays[f"slack{at}"] = each.slack
    tensors, axis = (problem.inputs, problem.outputs), problem.reference.axis
    described = _Description(*tensors, problem.precision, axis, case.about)
    folder.mkdir(parents=True)
    (folder / "job.json").write_text(json.dumps(encode(described)))
    np.savez(folder / "arrays.npz", allow_pickle=False, **arrays)


def cases_of(job: str) -> list[str]:
    """The folders to check a candidate on: the job's harder cases, and then the job itself."""
    return [*map(str, sorted(Path(job).glob(f"{_HARDER}*"))), job]


class Job:
    """One case of a job, read from its folder."""

    def __init__(self, folder: Path) -> None:
        self._about = about = decode(_Description, json.loads((folder / "job.json").read_text()))
        self._arrays: dict[str, Array] = {}
        # A harder case takes the inputs that it does not change from the job's own case.
        for each in [folder.parent, folder] if about.about else [folder]:
            with np.load(each / "arrays.npz", allow_pickle=False) as file:
                self._arrays |= {k: file[k] for k in file if each == folder or "input" in k}
        self.inputs, self.outputs, self.precision = about.inputs, about.outputs, about.precision

    def no_more_exact_than(self, dtype: str) -> Job:
        """The same case, for a kernel that rounds its operands as this type would."""
        other = copy.copy(self)
        other.precision = max(self.precision, dtype, key=ERROR_LIMITS.__getitem__)
        return other

    def values(self, position: int) -> Array:
        return np.resize(self._arrays[f"input{position}"], self.inputs[position].shape)

    def expected(self, at: int) -> Expected:
        """The expected values of the output at this position, always with their row numbers."""
        arrays = self._arrays
        values, rows, slack = arrays[f"values{at}"], arrays[f"rows{at}"], arrays.get(f"slack{at}")
        return Expected(values, rows, self._about.axis, slack, float(arrays.get(f"least{at}", 0)))

    def judge(self, outputs: list[Array]) -> float | str:
        """The largest error of these outputs, or a message that says why they are wrong."""
        about, errors = self._about, []
        for at, (output, tensor) in enumerate(zip(outputs, about.outputs, strict=True)):
            expected = self.expected(at)
            if about.about:
                # The other rows may rightly be NaN.
                output = rows_of(output, expected.rows, about.axis)
                expected = replace(expected, rows=None, axis=-1)
            errors.append(max_error(output, expected, tensor.dtype))
        return worst(about.outputs, errors, self.precision, about.about)
