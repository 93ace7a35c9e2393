"""Check a program in the vendor's interpreter, on the very source that is exported."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from measure.ascend.sample import TileSample, sample
from measure.checks.compare import Expected, Tolerance, poison
from measure.checks.inputs import InputKind, nudged
from measure.checks.verify import Problem, Reference, error_limit, fill_inputs, harder_kinds, worst
from measure.workers.pool import Pool
from nltsp.codegen.triton.source import IMPORTS, TritonKernel, plan_with
from nltsp.outcome import Failure, Status
from nltsp.runtime.arrays import Array

_CHECKED_ROWS = 256
_HARDER_S = 20.0


class InterpreterCheck:
    """Verifies one problem's kernels in the interpreter.

    A bfloat16 kernel is run as its float32 twin, because the interpreter holds bfloat16 as integers
    and multiplies those.
    """

    def __init__(
        self, pool: Pool, problem: Problem, folder: Path, seed: int, timeout_s: float
    ) -> None:
        self._pool, self._problem, self._folder = pool, problem, folder
        self._seed, self._timeout_s = seed, timeout_s
        self._typical: list[float] = []

    def check(self, launches: list[TritonKernel], steps: int) -> float | Failure:
        """The error on random inputs, over all tiles or over as many as about `steps` steps allow.

        The harder kinds of input share another `steps` steps. A reference of a large layer takes
        long, and so no further kind is begun after `_HARDER_S`.
        """
        problem, end = self._problem, time.monotonic() + _HARDER_S
        first = InputKind.POSITIVE if problem.positive else InputKind.NOISE
        error, harder = self._run(launches, steps, first, True), harder_kinds(problem, first)
        for kind in () if isinstance(error, Failure) else harder:
            if time.monotonic() > end:
                break
            if isinstance(other := self._run(launches, steps // len(harder), kind, False), Failure):
                return other
        return error

    def _run(
        self, launches: list[TritonKernel], steps: int, kind: InputKind, is_first: bool
    ) -> float | Failure:
        problem, plan = self._problem, plan_with(launches)
        part = sample(launches, steps) if len(problem.outputs) == 1 else None
        tensors = {each.name: each for each in problem.inputs + problem.outputs + plan.scratch}
        files = {name: str(self._folder / f"array{at}.npy") for at, name in enumerate(tensors)}
        arrays = {
            name: np.lib.format.open_memmap(files[name], "w+", _twin(tensor.dtype), tensor.shape)
            for name, tensor in tensors.items()
        }
        inputs: list[Array] = [arrays[tensor.name] for tensor in problem.inputs]
        for name in arrays.keys() - {tensor.name for tensor in problem.inputs}:
            poison(arrays[name])
        fill_inputs(problem, inputs, self._seed, kind, is_first)
        runs = []
        for at, call in enumerate(plan.calls):
            arguments = [*(place.array for place in call.arguments), *call.sizes]
            programs = launches[at].tiles if part else call.blocks
            chosen = part.tiles[at] if part else [*range(programs)]
            runs.append((call.kernel, arguments, programs, chosen))
        source = twin_source(launches, "bfloat16")
        result = self._pool.call("interpret", source, runs, files, timeout_s=self._timeout_s)
        if isinstance(result, Failure):
            return result
        outputs = [np.asarray(arrays[tensor.name]) for tensor in problem.outputs]
        got, right = _compared(problem, outputs, part)
        expected = right(problem.reference, inputs)
        if is_first:
            self._typical = [each.typical for each in expected]
        formula = (None if is_first else problem.as_written) or problem.reference
        tolerance = Tolerance(
            [replace(e, least=least) for e, least in zip(expected, self._typical, strict=True)],
            [error_limit(tensor.dtype, problem.precision) for tensor in problem.outputs],
            lambda number: [each.values for each in right(formula, nudged(inputs, number))],
        )
        about = "" if is_first else kind.value
        verdict = worst(problem.outputs, tolerance.errors(got), problem.precision, about)
        return Failure(Status.WRONG, verdict) if isinstance(verdict, str) else verdict


def _compared(
    problem: Problem, outputs: list[Array], part: TileSample | None
) -> tuple[list[Array], Callable[[Reference, list[Array]], list[Expected]]]:
    """The output elements that were written, and a function that gives their expected values."""
    if part is None:
        return outputs, lambda reference, inputs: reference(inputs)
    (output,), written = outputs, part.written
    index = list(np.unravel_index(written, output.shape or (1,)))
    shape, axis = list(output.shape or (1,)), problem.reference.axis
    column, _ = index.pop(axis), shape.pop(axis)
    row = np.ravel_multi_index(index, shape) if shape else np.zeros_like(column)
    rows = np.unique(row)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _CHECKED_ROWS)).astype(int)]
    checked = np.isin(row, rows)
    places = np.searchsorted(rows, row[checked]), column[checked]
    return [output.reshape(-1)[written[checked]]], lambda reference, inputs: [
        Expected(each.values[places][None]) for each in reference(inputs, rows)
    ]


def twin_source(launches: Iterable[TritonKernel], *dtypes: str) -> str:
    """The module of these kernels, with float32 in the place of `dtypes`."""
    source = "\n\n".join([IMPORTS, *(launch.text for launch in launches)])
    for dtype in dtypes:
        source = source.replace(f"tl.{dtype}", "tl.float32")
    return source


def _twin(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype
