"""The inputs that a network is checked on, with what the original gives for each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from measure.checks.inputs import (
    FLOAT_KINDS,
    ZERO_KINDS,
    InputKind,
    Span,
    fill,
    is_float,
    whole_span,
)
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm
from nltsp.runtime.arrays import Array
from tuner.algorithms.attention.finding import attention_of
from tuner.algorithms.attention.masks import may_hide_keys
from tuner.session.checks.flow import Uses, ValueFlow
from tuner.session.network.part import Subgraph

Run = Callable[..., Sequence[Array]]
_Result = TypeVar("_Result")

EXAMPLES = "the example input"
_SAFE_SPANS = ((0, 7), (1, 7), (0, 1), (1, 1))
# An integer that becomes a float is a count or a position, and a float must hold its products.
_AS_FLOAT, _AS_HALF = 1023, 255
# The largest integer for arithmetic in an original that is not `exact_at_extremes`.
_WITH_ARITHMETIC = 2**15 - 1
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "mod", "floordiv", "floormod", "max", "min"})
_GROWTH = frozenset({"power", "pow", "lshift", "rshift", "opaque"})
_FEW_ELEMENTS, _MORE_DRAWS = 256, 6


@dataclass(frozen=True)
class CheckInput:
    """One input for the check, with the original's outputs in `right`, or None if it refuses.

    `about` names the input in a message.
    """

    about: str
    kind: InputKind | None
    inputs: Sequence[Array]
    right: Sequence[Array] | None


def attempt(run: Callable[..., _Result], inputs: Sequence[Array]) -> _Result | None:
    """The original's results, or None if it does not take these inputs, which are ours."""
    try:
        with np.errstate(all="ignore"):
            return run(*inputs)
    except Exception:  # It raises whatever its framework does.
        return None


class CheckInputs:
    """Draws the inputs that a network is checked on.

    `ours` raises for what the tuned network refuses. An index is tried on that first, because it
    always checks bounds.
    """

    def __init__(self, part: Subgraph, flow: ValueFlow, ours: Run, seed: int) -> None:
        self._part, self._flow, self._ours, self._seed = part, flow, ours, seed
        pairs = zip(part.inputs, part.original.input_names, strict=True)
        free = {
            at: own for at, (own, name) in enumerate(pairs) if name not in part.original.weights
        }
        self._floats = [at for at in free if is_float(part.examples[at])]
        # An empty array, such as one that only carries a size, has no integers to draw.
        whole = (at for at in free if at not in self._floats and part.examples[at].size)
        self._uses = {at: flow.uses_of(free[at]) for at in whole}
        self._spans = {at: self._valid_span(at, uses) for at, uses in self._uses.items()}

    def __iter__(self) -> Iterator[CheckInput]:
        part = self._part
        yield CheckInput(EXAMPLES, None, part.examples, part.expected)
        has_nans = _nans(part.expected) > 0
        for number, kind in enumerate(self._kinds()):
            inputs = self._drawn(kind, number)
            if (right := self._right(inputs)) is not None:
                has_nans |= kind is InputKind.NOISE and _nans(right) > 0
                yield CheckInput(kind.value, kind, inputs, right)
        # A logarithm or a root may be defined on one side of zero only.
        for sign, about in ((1, "positive input"), (-1, "negative input")) if has_nans else ():
            inputs = self._drawn(InputKind.POSITIVE, 0)
            for at in self._floats:
                inputs[at] *= inputs[at].dtype.type(sign)
            if (right := self._right(inputs)) is not None:
                yield CheckInput(about, InputKind.POSITIVE, inputs, right)
        yield from self._outside()

    def _kinds(self) -> list[InputKind]:
        kinds = [*FLOAT_KINDS]
        if self._part.original.exact_at_extremes and not _skips_keys(self._part):
            kinds.append(InputKind.SPECIAL)
        if not self._floats:
            of_integers = [InputKind.WIDE, InputKind.TIES, InputKind.SPARSE, InputKind.MASK]
            kinds = of_integers if self._spans else []
        else:
            kinds = [kind for kind in kinds if kind not in self._flow.kinds_to_avoid]
        # An index or a truth value says little, so there are more draws.
        is_terse = any(not is_float(y) and y.size < _FEW_ELEMENTS for y in self._part.expected)
        return kinds + kinds[:1] * _MORE_DRAWS * is_terse

    def _drawn(self, kind: InputKind, number: int) -> list[Array]:
        inputs, rng = [*self._part.examples], np.random.default_rng([self._seed, number, 1])
        for at in self._floats:
            inputs[at] = np.empty(inputs[at].shape, inputs[at].dtype)
            fill(inputs[at], kind, rng)
        has_ties = kind in ZERO_KINDS
        for at, span in self._spans.items():
            if span:
                inputs[at] = np.empty(inputs[at].shape, inputs[at].dtype)
                # Two values have no sizes to spread over, and most of a mask is set.
                usual = InputKind.MASK if span == (0, 1) else InputKind.WIDE
                fill(inputs[at], kind if has_ties else usual, rng, span)
        return inputs

    def _right(self, inputs: Sequence[Array]) -> Sequence[Array] | None:
        is_outside = self._part.checks and self._refuses(inputs)
        return None if is_outside else attempt(self._part.original.run, inputs)

    def _refuses(self, inputs: Sequence[Array]) -> bool:
        try:
            self._ours(*inputs)
        except InputError:
            return True
        return False

    def _is_index(self, uses: Uses) -> bool:
        return not uses.reaches.isdisjoint(self._part.checks)

    def _valid_span(self, at: int, uses: Uses) -> Span | None:
        """The widest range of an integer input that works, or None to keep its example."""
        part, rng = self._part, np.random.default_rng(self._seed)

        def works(span: Span) -> bool:
            inputs = [*part.examples]
            inputs[at] = np.empty(inputs[at].shape, inputs[at].dtype)
            fill(inputs[at], InputKind.WIDE, rng, span)
            # Both ends must work wherever they stand, even in an array of one element.
            tries = [np.full_like(inputs[at], end) for end in span if inputs[at].size < 4]
            for array in [inputs[at], *tries]:
                right = self._right([*inputs[:at], array, *inputs[at + 1 :]])
                if right is None or (uses.becomes_float and _nans(right) > _nans(part.expected)):
                    return False
            return True

        low, high = self._bounds(at, uses)
        sizes = sorted(part.original.table_sizes or (1 << 15, 1 << 9), reverse=True)
        tables = [(0, size - 1) for size in [*sizes, *(size // 2 for size in sizes)]]
        spans = [(low, high), (0, high), *tables * self._is_index(uses), *_SAFE_SPANS]
        inside = [(max(first, low), min(last, high)) for first, last in spans]
        found = next((s for s in dict.fromkeys(inside) if s[0] <= s[1] and works(s)), None)
        if found in tables and found and low < -found[1]:
            # An index may count from the end too.
            return both if works(both := (-found[1] - 1, found[1])) else found
        return found

    def _bounds(self, at: int, uses: Uses) -> Span:
        """The range of an integer input that is safe to try, and has one right result."""
        original, example = self._part.original, self._part.examples[at]
        low, high = whole_span(example.dtype)
        if "mask" in original.input_names[at].lower() and np.isin(example, (0, 1)).all():
            low, high = 0, 1
        most = [high + 1]
        if uses.becomes_float and self._part.is_half:
            most.append(_AS_HALF)
        elif uses.becomes_float and example.itemsize > 2:
            most.append(_AS_FLOAT)
        if self._is_index(uses) and "opaque" in uses.operations and original.table_sizes:
            if not original.exact_at_extremes:
                most.append(2**31 - 1)
        elif "opaque" in uses.operations and original.table_sizes and not self._part.checks:
            low, high = 0, min(high, min(original.table_sizes) - 1)
        elif not original.exact_at_extremes:
            if uses.operations & _ARITHMETIC:
                most.append(_WITH_ARITHMETIC)
            if uses.operations & _GROWTH:
                low, high = 0, 1
        if "divisor" in uses.operations:
            low = 1
        elif self._flow.divides_integers and low:
            low += 1  # Dividing the least integer by -1 would stop the process.
        return max(low, -min(most)), min(high, *most)

    def _outside(self) -> Iterator[CheckInput]:
        """Inputs that the tuned network wrongly accepts, although an index is out of range.

        They have indices past a table's end, or in range only in their low 32 bits.
        """
        part = self._part
        for at, span in self._spans.items():
            if not span or not self._is_index(self._uses[at]):
                continue
            example, arrays = part.examples[at], []
            if span[1] + 1 in part.original.table_sizes and span[1] < whole_span(example.dtype)[1]:
                arrays.append(np.full_like(example, span[1] + 1))
            if example.itemsize == 8 and "divisor" not in self._uses[at].operations:
                arrays.append(np.asarray(example + 2**32))
            for array in arrays:
                inputs = [*part.examples[:at], array, *part.examples[at + 1 :]]
                if not self._refuses(inputs) and attempt(part.original.run, inputs) is None:
                    yield CheckInput(f"the index {array.flat[0]}", None, inputs, None)


def _skips_keys(part: Subgraph) -> bool:
    algorithms = {layer.task.spec: layer.task.algorithm for layer in part.layers}.values()
    found = (attention_of(each) for each in algorithms if isinstance(each, Algorithm))
    return any(attention and may_hide_keys(attention.score) for attention in found)


def _nans(results: Sequence[Array]) -> int:
    return sum(int(np.count_nonzero(array != array)) for array in results)
