"""The check of a kernel's outputs against an independent reference, on each kind of input.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from measure.checks.compare import Expected, Tolerance, rows_of
from measure.checks.inputs import FLOAT_KINDS, InputKind, Span, fill, is_float, nudged, whole_span
from nltsp.runtime.arrays import Array, Tensor

ERROR_LIMITS = {"float64": 1e-12, "float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
KINDS = (*FLOAT_KINDS, InputKind.WIDE)
# Noise has shown that each element gets its own terms, so the other kinds need fewer rows.
_HARD_FLOPS, _HARD_ELEMENTS, _HARD_ROWS = 2 * 10**8, 1 << 18, 8
_LEAST_NUMBERS = 0.25  # as a share of an output


class Reference(Protocol):
    """Computes the right outputs. It is sent to a worker, so its class must be importable."""

    @property
    def axis(self) -> int:
        """The dimension of an output along which a row runs."""

    def __call__(self, inputs: Sequence[Array], rows: Array | None = None) -> list[Expected]:
        """The outputs in float64, or exact if integers. `rows` asks for no more than those."""


@dataclass(frozen=True)
class Problem:
    """What a device must know of a workload. `flops` counts the plain algorithm's operations.

    `constants` names the inputs that are weights. Any that are in `weights` have those values.
    `examples` take the place of noise, which is `positive` if zeros would be divided by.
    `precision` is the narrowest float type that results pass through, if not the outputs' own.
    With `cold`, each timed call finds its weights outside the caches, where a device can see to it.

    The workload is defined on the `kinds` of input, and on integers up to any `integer_bound`.
    If the formula is a user's, `as_written` computes it in its own types: a kernel is not to blame
    for what the formula loses on hard inputs. A program that takes any sizes is run at the `point`.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    flops: int
    reference: Reference
    constants: tuple[str, ...] = ()
    examples: tuple[Array, ...] = ()
    positive: bool = False
    precision: str = "float64"
    cold: bool = False
    kinds: tuple[InputKind, ...] = KINDS
    integer_bound: int | None = None
    as_written: Reference | None = None
    point: tuple[tuple[str, int], ...] = ()
    weights: tuple[tuple[str, Array], ...] = ()

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.inputs + self.outputs)

    @property
    def has_bfloat16(self) -> bool:
        return "bfloat16" in [self.precision, *(t.dtype for t in self.inputs + self.outputs)]


def error_limit(dtype: str, precision: str) -> float:
    return max(ERROR_LIMITS[dtype], ERROR_LIMITS[precision]) if dtype in ERROR_LIMITS else 0


def complaint(output: Tensor, error: float, precision: str) -> str | None:
    """Why an output with this error is wrong, or None if it is within its type's limit."""
    if error <= (limit := error_limit(output.dtype, precision)):
        return None
    if np.isinf(error):
        return f"{output.name} has elements that are unwritten, not finite or not exact"
    return f"{output.name} is off by {error:.2g} of its size, and the limit is {limit:g}"


def worst(
    outputs: Sequence[Tensor], errors: Sequence[float], precision: str, about: str = ""
) -> float | str:
    """The greatest error, or why one is too great. `about` names the input, unless it is noise."""
    for output, error in zip(outputs, errors, strict=True):
        if reason := complaint(output, error, precision):
            return f"on {about}, {reason}" if about else reason
    return max(errors)


class Case:
    """One test input of a problem, written into `inputs`, and the outputs that it should give.

    The first case of a problem is noise, or the examples. A harder one comes `after` it.
    """

    def __init__(
        self,
        problem: Problem,
        inputs: Sequence[Array],
        seed: int,
        kind: InputKind,
        after: Case | None = None,
    ) -> None:
        self.problem, self.inputs, self.kind = problem, inputs, kind
        self._seed, self._is_first = seed, after is None
        self.about = kind.value if after else ""
        self.fill()
        with np.errstate(all="ignore"):
            expected = problem.reference(inputs, _few_rows(problem) if after else None)
        self.rows = expected[0].rows
        if after:
            # A result that saturates is no more exact for being small.
            pairs = zip(expected, after.tolerance.expected, strict=True)
            expected = [replace(own, rows=None, axis=-1, least=e.typical) for own, e in pairs]
        limits = [error_limit(tensor.dtype, problem.precision) for tensor in problem.outputs]
        self.tolerance: Tolerance = Tolerance(expected, limits, self._moved)

    @staticmethod
    def first(problem: Problem, inputs: Sequence[Array], seed: int, alone: bool = True) -> Case:
        """The first case: noise, unless another kind gives fewer NaNs, which prove nothing.

        Mostly NaN results are an error only if this check stands `alone`. A layer's does not,
        because its network is checked too.
        """
        cases: list[tuple[float, Case]] = []
        kinds = [InputKind.POSITIVE] if problem.positive else [InputKind.NOISE, InputKind.POSITIVE]
        # A user can give examples for a formula of their own, but not for a network's layer.
        if problem.as_written is None:
            kinds.append(InputKind.OFFSET)
        for kind in kinds:
            case = Case(problem, inputs, seed, kind)
            values = [each.values for each in case.tolerance.expected]
            if all(np.isfinite(each).all() for each in values):
                return case
            cases.append((min(float(np.mean(each == each)) for each in values), case))
        numbers, case = max(cases, key=lambda pair: pair[0])
        case.fill()
        if numbers < _LEAST_NUMBERS and alone:
            raise ValueError(
                "the workload's results are mostly NaN or infinite, so no kernel can be checked. "
                "Pass inputs= with examples on which they are finite."
            )
        return case

    def harder(self, inputs: Sequence[Array]) -> Iterator[Case]:
        """A case for each of the other kinds of input, written into `inputs` in turn."""
        for kind in harder_kinds(self.problem, self.kind):
            yield Case(self.problem, inputs, self._seed, kind, self)

    def harder_fault(self, inputs: Sequence[Array], run: Callable[[], Sequence[Array]]) -> str:
        """Why a kernel is wrong on a harder case, or "". `run` runs the kernel on `inputs`."""
        verdicts = (case.verdict(run()) for case in self.harder(inputs))
        return next((verdict for verdict in verdicts if isinstance(verdict, str)), "")

    def fill(self) -> None:
        fill_inputs(self.problem, self.inputs, self._seed, self.kind, self._is_first)

    def verdict(self, outputs: Sequence[Array]) -> float | str:
        """The error of these outputs, or why they are wrong. `inputs` must still hold this case."""
        if not self._is_first:
            outputs = [rows_of(each, self.rows, self.problem.reference.axis) for each in outputs]
        errors = self.tolerance.errors(outputs)
        return worst(self.problem.outputs, errors, self.problem.precision, self.about)

    def _moved(self, number: int) -> list[Array]:
        problem = self.problem
        reference = (None if self._is_first else problem.as_written) or problem.reference
        with np.errstate(all="ignore"):
            return [each.values for each in reference(nudged(self.inputs, number), self.rows)]


def harder_kinds(problem: Problem, first: InputKind) -> list[InputKind]:
    """The kinds of input that would test something that the `first` kind did not."""
    floats = any(tensor.dtype.is_float for tensor in problem.inputs)
    integers = any(tensor.dtype.is_integer for tensor in problem.inputs)
    idle = (
        {InputKind.OFFSET, InputKind.SMOOTH, InputKind.TIES, InputKind.SPECIAL}
        if not floats
        else set()
    )
    idle |= set() if integers else {InputKind.WIDE}
    idle |= set() if problem.examples else {first}
    return [kind for kind in problem.kinds if kind not in idle and problem.inputs]


def fill_inputs(
    problem: Problem, arrays: Sequence[Array], seed: int, kind: InputKind, is_first: bool
) -> None:
    """Fill a problem's inputs with one kind of input.

    Weights keep their first values. So do later operands, if two large ones would overflow.
    """
    data = [tensor.name for tensor in problem.inputs if tensor.name not in problem.constants]
    floats = [t.name for t in problem.inputs if t.name in data and t.dtype.is_float]
    chosen = floats[:1] if kind in (InputKind.OFFSET, InputKind.SMOOTH, InputKind.SPECIAL) else data
    if kind in (InputKind.WIDE, InputKind.POSITIVE):
        chosen = [
            t.name for t in problem.inputs if kind is InputKind.POSITIVE or t.dtype.is_integer
        ]
    for at, (tensor, array) in enumerate(zip(problem.inputs, arrays, strict=True)):
        own = kind if tensor.name in chosen else InputKind.NOISE
        if (fixed := dict(problem.weights).get(tensor.name)) is not None:
            array[...] = fixed.reshape(array.shape)
        elif problem.examples and (is_first or tensor.name not in chosen):
            array[...] = problem.examples[at]
        else:
            fill(array, own, np.random.default_rng([seed, at]), _span(problem, array))


def _span(problem: Problem, array: Array) -> Span | None:
    if is_float(array):
        return None
    low, high = whole_span(array.dtype)
    bound = problem.integer_bound or high + 1
    return 1 if problem.positive else max(low, -bound), min(high, bound)


def _few_rows(problem: Problem) -> Array | None:
    """The rows to check on a harder case: the first, the last and some between. None means all."""
    output = problem.outputs[0]
    if len(problem.outputs) > 1 or not output.shape or not output.size:
        return None
    total = output.size // output.shape[problem.reference.axis]
    share = min(_HARD_FLOPS / problem.flops, _HARD_ELEMENTS / output.size)
    if (count := max(int(total * share), _HARD_ROWS)) >= total:
        return None
    return np.unique([0, total - 1, *np.random.default_rng(0).integers(total, size=count)])
