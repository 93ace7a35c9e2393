"""Check a tuned network against the original, and say where it is wrong."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from measure.checks.compare import Expected, Tolerance, max_error
from measure.checks.inputs import InputKind, is_float, nudged
from nltsp.errors import InputError
from nltsp.runtime.arrays import Array
from tuner.graph.spilling import LARGE_BYTES
from tuner.session.checks.blame import CheckedNetwork, Difference, Walk, share_that_differs
from tuner.session.checks.flow import ValueFlow
from tuner.session.checks.probes import EXAMPLES, CheckInput, CheckInputs, attempt
from tuner.session.checks.quantized import is_as_near
from tuner.session.network.assembly import Assembly, LinkedNetwork
from tuner.session.network.part import OF_A_LAYERS_LIMIT, Subgraph

# The share of an output that near-ties may flip. Winograd's noise on exact zeros flips far more.
_FEW, _FEW_WITH_WINOGRAD = 0.05, 0.001
_SAMPLE, _FEW_VALUES = 4096, 16
_REMEDY = "This is a fault in nltsp: please report it, and run the original meanwhile."


@dataclass(frozen=True)
class Mismatch:
    """A failed check. `kernel` is the SPEC of the task whose kernel is to blame, if one is.

    `part` is the position of the part that failed, among those that were checked together.
    """

    message: str
    kernel: str | None = None
    part: int = 0


def judge(
    parts: Sequence[Subgraph], assembly: Assembly, seed: int | None, winograd: bool
) -> float | Mismatch:
    """Check a network, and give its greatest error on the examples, or its first fault.

    `winograd` says that some of its layers may use Winograd's algorithm. With no `seed` to draw
    other inputs from, only the examples are tried.
    """
    worst = 0.0
    linked = zip(parts, assembly.networks, assembly.layouts, strict=True)
    for at, (part, bound, layout) in enumerate(linked):
        check = _Check(part, network := LinkedNetwork(bound, layout), winograd)
        if seed is None:
            verdict = check.run([CheckInput(EXAMPLES, None, part.examples, part.expected)], False)
        else:
            verdict = check.run(CheckInputs(part, check.flow, network.up_to_its_checks, seed))
        if isinstance(verdict, Mismatch):
            return replace(verdict, part=at)
        worst = max(worst, verdict)
    return worst


def judge_on(
    part: Subgraph, network: CheckedNetwork, probes: Iterable[CheckInput], are_all: bool = True
) -> float | Mismatch:
    """As `judge`, for any network and on these inputs.

    Unless they `are_all` that a check draws, nothing is made of an output that tells little.
    """
    return _Check(part, network, False).run(probes, are_all)


class _Check:
    def __init__(self, part: Subgraph, network: CheckedNetwork, winograd: bool) -> None:
        self._part, self._ours, self._winograd = part, network, winograd
        self.flow, self._original = ValueFlow(part.layers), part.original
        self._names = [tensor.name for tensor in part.outputs.values()]
        self._least = [0.0] * len(part.outputs)
        # A quantized or lowered network's error is reported as it is, with no slack for rounding.
        self._is_faithful = not (part.is_quantized or part.precision)
        # A nudge flips an exact tie too, so these inputs get a closer look.
        self._nudged_ties: list[CheckInput] = []

    def run(self, probes: Iterable[CheckInput], are_all: bool = True) -> float | Mismatch:
        reported, inner = None, list[CheckInput]()
        if self._part.is_quantized and self._part.weights_bytes > LARGE_BYTES:
            # Drawing and comparing use two engines of the original, and one is open at a time.
            probes = [*probes]
        has_numbers, varies = (np.zeros(len(self._names), bool) for _ in range(2))
        for probe in probes:
            if probe.right is None:
                return Mismatch(
                    f"the tuned network takes {probe.about}, which the original refuses. {_REMEDY}"
                )
            if isinstance(verdict := self._compare(probe, probe.right), Mismatch):
                return verdict
            reported = verdict if reported is None else reported
            for at, (right, first) in enumerate(zip(probe.right, self._part.expected, strict=True)):
                has_numbers[at] |= not right.size or bool((right == right).any())
                varies[at] |= not varies[at] and right.tobytes() != first.tobytes()
            if probe.kind in (InputKind.NOISE, InputKind.WIDE, InputKind.TIES) and len(inner) < 2:
                inner.append(probe)
        noisy = (inner[0].right if inner else None) or self._part.expected
        if are_all and not has_numbers.all():
            return Mismatch(
                f"the original's {self._names[has_numbers.argmin()]!r:.200} is all NaN on every "
                "input that was tried, so nothing can be checked. Pass an input on which it is a "
                "number, with --inputs, or inputs=."
            )
        # A result that is rounded, compared or constant hides what the layers before it did.
        is_hidden = (are_all and not varies.all()) or (
            self.flow.has_jumps and any(map(_is_terse, noisy))
        )
        for probe in inner if is_hidden else self._nudged_ties:
            if probe.right and (values := self._inner(probe)):
                walk = self._walk(probe.right, values, self._part.error_limit)
                if found := walk.first_difference(probe.inputs, asks_kernels=False):
                    return self._fault(f"the tuned network is wrong on {probe.about}", found)
        return reported or 0.0

    def _compare(self, probe: CheckInput, right: Sequence[Array]) -> float | Mismatch:
        try:
            results = self._ours(*probe.inputs)
        except InputError as refusal:
            return Mismatch(f"the tuned network refuses {probe.about} ({refusal}) {_REMEDY}")
        limit, tolerance = self._part.error_limit, self._tolerance(probe, right)
        plain = max(map(max_error, results, tolerance.expected))
        may_flip = self._part.is_quantized and plain > limit
        if may_flip and is_as_near(results, right, self._original, probe.inputs):
            return plain if np.isfinite(plain) else 0.0
        if probe.kind is InputKind.NOISE:
            # A result that saturates is no more exact for being small.
            self._least = [each.typical for each in tolerance.expected]
        if max(errors := tolerance.errors(results)) <= limit:
            if probe.kind is InputKind.TIES and tolerance.nudges and self.flow.has_jumps:
                self._nudged_ties.append(probe)
            return max(errors) if self._is_faithful or np.isinf(plain) else plain
        inner = self._inner(probe)
        if probe.kind is InputKind.SPECIAL and not inner:
            return 0.0
        walk = self._walk(right, inner, limit / OF_A_LAYERS_LIMIT)
        found = walk.first_difference(probe.inputs, asks_kernels=not inner)
        share = share_that_differs(results, right, limit)
        if probe.kind is InputKind.SPECIAL:
            # Libraries differ in how far a NaN spreads through a sum.
            is_excused = not (found and ValueFlow([found.layer]).chooses_floats)
        elif self._winograd and share > _FEW_WITH_WINOGRAD:
            is_excused = False
        elif inner:
            # Every layer is right by itself, so the network has only magnified their rounding.
            is_excused = found is None
        else:
            is_ours = found and found.is_kernel
            is_excused = self.flow.has_near_ties and share <= _FEW and not is_ours
        if is_excused:
            return min(max(errors), limit) if self._is_faithful or np.isinf(plain) else plain
        error, name = max(zip(errors, self._names, strict=True))
        how = f"is off by {error:.2g} of its size, and the limit is {limit:g}"
        how = how if np.isfinite(error) else "differs in an integer, a NaN or an infinity"
        what = f"on {probe.about}, the tuned network's {name!r:.200} {how}"
        return self._fault(what, found, inner)

    def _walk(self, right: Sequence[Array], inner: dict[str, Array], limit: float) -> Walk:
        known = dict(zip(self._part.outputs, right, strict=True)) | inner
        return Walk(self._part, self._ours, known, limit)

    def _tolerance(self, probe: CheckInput, right: Sequence[Array]) -> Tolerance:
        """The tolerance, with slack for the original's half-precision error and its sensitivity."""
        original, flow = self._original, self.flow
        expected = [Expected(y, least=least) for y, least in zip(right, self._least, strict=True)]
        has_ties = probe.kind in (InputKind.TIES, InputKind.MASK)
        keeps_ties = has_ties and flow.has_jumps and not flow.has_near_ties
        has_floats = any(map(is_float, probe.inputs))

        def moved(number: int) -> Sequence[Array] | None:
            if number < 2:
                wide = attempt(original.wide, probe.inputs) if original.wide else None
                return [*map(_as_far, expected, wide)] if wide and number else wide or right
            if keeps_ties or not has_floats:
                return None
            return attempt(original.run, nudged(probe.inputs, number)) or right

        return Tolerance(expected, [self._part.error_limit] * len(right), moved)

    def _inner(self, probe: CheckInput) -> dict[str, Array]:
        """The original's intermediate results, or {} if it cannot give them."""
        inner = self._original.inner
        return dict(attempt(inner, probe.inputs) or {}) if inner else {}

    def _fault(
        self, what: str, found: Difference | None, inner: Mapping[str, Array] | None = None
    ) -> Mismatch:
        if found is None:
            return Mismatch(f"{what}, though each layer is right by itself. {_REMEDY}")
        layer, count = found.layer, len(self._part.layers)
        where = f"{layer.label!r:.200} ({layer.task.label}, layer {found.position + 1} of {count})"
        if found.is_kernel:
            cause = f"The first layer that differs is {where}: its kernel is wrong"
            return Mismatch(f"{what}. {cause}. {_REMEDY}", layer.task.unsized.spec)
        cause = f"The first layer that differs is {where}: the operator was imported wrongly"
        if inner is not None and not inner and found.position:
            cause = f"The kernels are right, so {where} or a layer before it was imported wrongly"
        return Mismatch(f"{what}. {cause}. {_REMEDY}")


def _is_terse(output: Array) -> bool:
    """Whether an output reveals little, because it has whole numbers or few distinct values."""
    some = output.reshape(-1)[:_SAMPLE].astype(np.float64)
    return bool((some == np.rint(some)).all()) or len(np.unique(some)) <= _FEW_VALUES


def _as_far(expected: Expected, wide: Array) -> Array:
    """The expected values, each moved by the 99th percentile of their half-precision error."""
    if not is_float(expected.values) or not wide.size:
        return expected.values
    right = expected.values.astype(np.float64)
    with np.errstate(all="ignore"):
        sizes = np.maximum(np.abs(right), expected.typical)
        errors = np.nan_to_num(np.abs(wide - right) / sizes, posinf=0)
        return np.where(np.isfinite(right), right + np.quantile(errors, 0.99) * sizes, right)
