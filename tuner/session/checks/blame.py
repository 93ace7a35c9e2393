"""Run a network one layer at a time, to find the first that differs from the original.

Where the original has a layer's result too, the two are compared, and later layers read the
original's. So a layer is blamed only for its own error, and not for one that it inherits.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, permutations
from typing import Protocol

import numpy as np

from measure.checks.compare import Expected, Tolerance, max_error
from measure.checks.inputs import is_float, nudged
from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.runtime.arrays import Array, Tensor, as_bytes
from tuner.graph.evaluate import evaluate
from tuner.graph.layers import Layer, is_move
from tuner.graph.quantized.dequantized import SIGNS
from tuner.graph.reference import AlgorithmReference
from tuner.session.checks.flow import ValueFlow, jumps
from tuner.session.checks.unrounded import Unrounded
from tuner.session.network.linking import Layout
from tuner.session.network.part import Subgraph

_MAX_ORDERS, _SAMPLE = 720, 4096
# A mean of a few bytes is often a tie, so up to this share of them may differ by one.
_FLIPPED = 0.3


class CheckedNetwork(Protocol):
    """A network of one size as a check runs it, on numpy's arrays."""

    @property
    def layout(self) -> Layout: ...

    def __call__(self, *inputs: Array) -> Sequence[Array]: ...

    def blocks(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """By name, the arrays of one run on these inputs, with a new arena and new outputs."""

    def run_layer(self, position: int, blocks: Mapping[str, Array]) -> None: ...


@dataclass(frozen=True)
class Difference:
    """A layer that differs from the original. `is_kernel` blames its kernel, not its import."""

    position: int
    layer: Layer
    error: float
    is_kernel: bool


class Walk:
    """Runs a network layer by layer beside the original's values.

    `known` has those values by the name of a buffer. `limit` is the error allowed in a float.
    """

    def __init__(
        self,
        part: Subgraph,
        network: CheckedNetwork,
        known: Mapping[str, Array],
        limit: float,
    ) -> None:
        turned = {c.present: np.moveaxis(known[c.present], c.axis, 0) for c in part.caches}
        self._part, self._known, self._limit = part, {**known, **turned}, limit
        self._network, self._layout = network, network.layout
        self._last = {name: at for at, k in enumerate(part.layers) for name in _written(k)}

    def first_difference(self, inputs: Sequence[Array], asks_kernels: bool) -> Difference | None:
        """The first layer that differs on these inputs, or None.

        With `asks_kernels`, a layer whose result the original lacks is checked against its own
        definition.
        """
        part, network = self._part, self._network
        blocks = network.blocks([np.array(array, order="C") for array in inputs])
        outputs = [blocks[tensor.name] for tensor in part.outputs.values()]
        exact, unrounded = set(part.inputs), Unrounded()
        for at, layer in enumerate(part.layers):
            network.run_layer(at, blocks)
            problem = layer.task.problem
            given = [self._array(layer, tensor, blocks) for tensor in problem.inputs]
            results = [self._array(layer, tensor, blocks) for tensor in problem.outputs]
            reads = {layer.buffers[t.name] for t in problem.inputs if t.name in layer.buffers}
            judge = _Judge(layer, given, results, self._limit, reads <= exact)
            if (full := unrounded.result(layer, given, results[0])) is not None:
                if error := judge.kernels_error():
                    return Difference(at, layer, error, True)
                results[0][...] = full
            for position, name in enumerate(_written(layer)):
                whole = dict(zip(part.outputs, outputs, strict=True)).get(name, results[position])
                is_whole = name in part.outputs or not layer.offsets
                rights = self._like(name, whole) if is_whole and self._last[name] == at else []
                error = judge.kernels_error() if asks_kernels and full is None and not rights else 0
                for right in rights:
                    if not (error := judge.error(position, whole, right)):
                        whole[...] = right
                        exact.add(name)
                        break
                if error:
                    return Difference(at, layer, error, full is None and judge.blames_kernel())
        return None

    def _array(self, layer: Layer, tensor: Tensor, blocks: Mapping[str, Array]) -> Array:
        if tensor.name in layer.weights:
            return layer.weights[tensor.name].reshape(tensor.shape)
        place = self._layout.place(layer.buffers[tensor.name], layer.offsets.get(tensor.name, 0))
        raw = as_bytes(blocks[place.array])
        return np.ndarray(tensor.shape, tensor.dtype.numpy, raw, place.offset)

    def _like(self, name: str, ours: Array) -> list[Array]:
        """The original's values of a buffer, in each order that may be ours, likeliest first."""
        stem, *words = (word.rstrip("_") for word in name.split("."))
        theirs = self._known.get(stem) if {*words} <= {"laid", *SIGNS.values()} else None
        if theirs is None or theirs.size != ours.size or is_float(theirs) != is_float(ours):
            return []
        if {*words} & {*SIGNS.values()}:
            theirs = (theirs.view(np.uint8) ^ 128).view(ours.dtype)
        is_laid = "laid" in words and ours.size
        return _reordered(theirs, ours, self._limit) if is_laid else [theirs.reshape(ours.shape)]


def _reordered(theirs: Array, ours: Array, limit: float) -> list[Array]:
    """The original's values, transposed to agree with ours.

    Either of the two may have merged axes that the other moves apart. If no order agrees, rounding
    may have passed the limit, as in a difference from a large mean, so the nearest is tried. The
    last resort is to pair the values by rank, which hands our rounding on to later layers.
    """
    views = [np.squeeze(theirs).transpose(order) for order in _orders(theirs)]
    shape = np.squeeze(ours).shape
    for order in _orders(ours):
        views.append(theirs.reshape([shape[at] for at in order]).transpose(np.argsort(order)))
    some = np.random.default_rng(0).integers(ours.size, size=_SAMPLE)
    sample = ours.flat[some]
    # Values with a large offset agree within the limit in any order, so the nearest comes first.
    views.sort(key=lambda each: _distance(sample, each.flat[some]))
    for view in views:
        if _agree(ours, view.reshape(ours.shape), limit):
            return [view.reshape(ours.shape)]
    to, source = (np.argsort(array.astype(np.float64), axis=None) for array in (ours, theirs))
    paired = np.empty(ours.size, theirs.dtype)
    paired[to] = theirs.reshape(-1)[source]
    return [views[0].reshape(ours.shape), paired.reshape(ours.shape)]


def _orders(array: Array) -> Iterator[tuple[int, ...]]:
    return islice(permutations(range(np.squeeze(array).ndim)), _MAX_ORDERS)


def _agree(ours: Array, theirs: Array, limit: float) -> bool:
    """Whether the arrays are in one order. Bytes may have been rounded the other way."""
    if ours.dtype.kind in "iu" and ours.itemsize == 1:
        gaps = np.abs(ours.astype(np.int16) - theirs)
        return bool(gaps.mean() < _FLIPPED and gaps.mean() <= _FLIPPED * theirs.std())
    return max_error(ours, Expected(theirs)) <= limit


def _distance(ours: Array, theirs: Array) -> float:
    with np.errstate(all="ignore"):
        gaps = np.abs(ours.astype(np.float64) - theirs.astype(np.float64))
    return float(gaps.sum(where=np.isfinite(gaps)))


def _close(ours: Array, right: Array, limit: float) -> Array:
    a, b = ours.astype(np.float64), right.astype(np.float64)
    return np.isclose(a, b, limit, limit * Expected(b).typical, equal_nan=True)


def share_that_differs(results: Sequence[Array], right: Sequence[Array], limit: float) -> float:
    """The largest share of any output's elements that differ, forgiving one element."""
    return max(
        (np.count_nonzero(~_close(a, b, limit) if is_float(a) else a != b) - 1) / max(a.size, 1)
        for a, b in zip(results, right, strict=True)
    )


def _written(layer: Layer) -> list[str]:
    return [layer.buffers[tensor.name] for tensor in layer.task.problem.outputs]


class _Judge:
    """Judges one run of a layer. An error that is within the limit counts as 0.

    If the inputs `are_exact`, they equal the original's bit for bit, so ties must fall the same
    way.
    """

    def __init__(
        self,
        layer: Layer,
        given: Sequence[Array],
        results: Sequence[Array],
        limit: float,
        are_exact: bool,
    ) -> None:
        self._layer, self._given, self._results = layer, given, results
        self._limit, self._are_exact = limit, are_exact

    def error(self, position: int, ours: Array, right: Array) -> float:
        """A result's error against the original, with slack for the layer's own rounding."""
        expected = Expected(right)
        if max_error(ours, expected) <= self._limit:
            return 0
        if ours.size == self._results[position].size:
            tolerance = self._tolerance()
            while tolerance.expected[position].slack is not None or tolerance.widen():
                expected = replace(expected, slack=tolerance.expected[position].slack)
                if max_error(ours, expected) <= self._limit:
                    return 0
                if not tolerance.widen():
                    break
        return max_error(ours, expected)

    def kernels_error(self) -> float:
        if is_move(self._layer.task):
            return 0
        error = max(self._tolerance().errors(self._results))
        return error if error > self._limit else 0

    def blames_kernel(self) -> bool:
        """Whether the kernel is wrong, beyond what its formula loses in numpy in the same types."""
        algorithm = self._layer.task.algorithm
        if not self.kernels_error():
            return False
        if not isinstance(algorithm, Algorithm):
            return True
        written = [each.values for each in AlgorithmReference(algorithm, wide=False)(self._given)]
        return max(self._tolerance().errors(written)) <= self._limit

    def _jumps_on_exact_values(self) -> bool:
        """Whether the layer compares or rounds values that, on these inputs, are still exact."""
        flow, algorithm = ValueFlow([self._layer]), self._layer.task.algorithm
        if not (flow.has_near_ties and isinstance(algorithm, Algorithm)):
            return flow.has_jumps and not flow.has_near_ties
        if len(algorithm.stages) > 1 or (stage := algorithm.stages[0]).reduce:
            return False
        arrays = {b.name: array for b, array in zip(algorithm.inputs, self._given, strict=True)}
        edges = [Stage.of("edge", stage.axes, operand) for operand in jumps(stage.value)]
        return all(np.array_equal(evaluate(e, arrays), evaluate(e, arrays, True)) for e in edges)

    def _tolerance(self) -> Tolerance:
        reference = self._layer.task.problem.reference
        keeps_ties = self._are_exact and self._jumps_on_exact_values()

        def moved(number: int) -> list[Array] | None:
            inputs = None if keeps_ties else nudged(self._given, number)
            return inputs and [each.values for each in reference(inputs)]

        return Tolerance(reference(self._given), [self._limit] * len(self._results), moved)
