"""A user's network, as every importer gives it, and the inputs that it is checked on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import is_
from typing import Any

import numpy as np

from measure.checks.inputs import InputKind, fill, is_float
from nltsp.cache.keys import digest_of
from nltsp.errors import InputError, NltspError
from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import Point, value_at
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Array, Tensor, as_bytes
from nltsp.runtime.cpu.operands import given_examples
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Graph


class UnreadError(InputError):
    """A model cannot be tuned as a whole. `is_invalid` means that the model itself seems wrong."""

    def __init__(self, message: str, is_invalid: bool = False) -> None:
        super().__init__(message)
        self.is_invalid = is_invalid

    def with_remedy(self, remedy: str) -> InputError:
        return InputError(f"{self}\n{remedy}")


@dataclass(frozen=True)
class Reading:
    """A model as it was read. `held` has the main graph's non-constant results, by name."""

    graph: Graph
    held: Mapping[str, Buffer]
    table_sizes: frozenset[int]


@dataclass(frozen=True)
class Original:
    """A user's network: its graph, and ways to run it in its own framework for comparison.

    `run` takes arrays and gives the right outputs. `peer` names what it runs on.

    The check calls `run` on many inputs besides the `examples`. It must not change them, and may
    raise any exception on those that it does not take. Inputs named in `weights` always keep their
    examples' values.

    `inner` takes the same arrays, and gives the results of the original's operators. Each is under
    the name of the graph's buffer that holds the same elements in the same row-major order, and has
    the original's shape. Any may be missing. The check runs each layer on the original's values,
    and so finds the first that differs.

    `wide` is `run` in wider floats, as float32 for half precision: it takes the same arrays, and
    its results may be wider. It is None if there is nothing to widen, or no way to.

    `table_sizes` are the extents of the dimensions that integers from the data index.

    `exact_at_extremes` says that `run` is known to be right on NaN, infinities and integers that
    overflow. Only then is the network checked on those.

    `timed` is the original as users run it, if `run` has its optimisations turned off.
    `optimised` is that too, but never saturates a sum of bytes, as `timed` may.

    `rest` frees what a large original needs to run, until it is run again.

    If the graph has ranges, the examples are of the sizes at `point`.

    `source` is equal only for originals that compute alike, with the same weights. It is empty
    where that cannot be told.
    """

    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    examples: tuple[Array, ...]
    run: Callable[..., Sequence[Array]]
    peer: str = ""
    inner: Callable[..., Mapping[str, Array]] | None = None
    wide: Callable[..., Sequence[Array]] | None = None
    table_sizes: frozenset[int] = frozenset()
    weights: frozenset[str] = frozenset()
    exact_at_extremes: bool = False
    timed: Callable[..., object] | None = None
    optimised: Callable[..., Sequence[Array]] | None = None
    point: Point = field(default_factory=dict)
    rest: Callable[[], None] = lambda: None
    source: str = ""

    def at(self, point: Point) -> "Original":
        """The same network with examples of other sizes, which are these cut short or repeated."""
        sizes = frozenset(value_at(size, point) for size in self.table_sizes)
        if point == self.point:
            return replace(self, table_sizes=sizes)
        shapes = [Tensor.of(buffer).at(point).shape for buffer in self.graph.inputs]
        examples = _Drawn(map(resized, self.examples, shapes))
        return replace(self, examples=examples, table_sizes=sizes, point=point)

    def knowing(self, results: Sequence[Array] | None) -> "Original":
        """The same original, which need not run for its examples if these are their results."""
        if results is None:
            return self
        run, examples, digest = self.run, self.examples, digest_of(map(as_bytes, self.examples))

        def recalling(*inputs: Array) -> Sequence[Array]:
            if all(map(is_, inputs, examples)) and digest_of(map(as_bytes, inputs)) == digest:
                return results
            return run(*inputs)

        return replace(self, run=recalling)

    def examples_and_results(self) -> tuple[Sequence[Array], Sequence[Array]]:
        """The examples and the original's results.

        Examples that we drew are redrawn if it fails.
        """
        are_ours = isinstance(self.examples, _Drawn)
        for examples in chain([self.examples], redrawn(self.examples)) if are_ours else ():
            if not _fails_a_check(self.graph, examples, self.point):
                with suppress(Exception):  # It raises whatever its framework does.
                    return examples, self.run(*examples)
        try:
            return self.examples, self.run(*self.examples)
        except NltspError:
            raise
        except Exception as error:  # It raises whatever its framework does.
            raise InputError(
                f"the original fails on {'our' if are_ours else 'the given'} examples: "
                f"{error!s:.300}\nGive --inputs, or inputs=, with examples that it takes."
            ) from error


class _Drawn(tuple[Array, ...]):
    """Examples that we drew at random, because the user gave none."""


def _fails_a_check(graph: Graph, examples: Sequence[Array], point: Point) -> bool:
    """Whether the examples fail one of the graph's checks, such as for a divisor of zero.

    Not every original raises on those itself. Checks that need floats are skipped.
    """
    nodes = replace(graph, outputs=()).having(graph.nodes).nodes
    if not all(isinstance(node, Stage) and not node.buffer.dtype.is_float for node in nodes):
        return False
    arrays = {**graph.constants, **{b.name: x for b, x in zip(graph.inputs, examples, strict=True)}}
    for node in nodes:
        assert isinstance(node, Stage)
        if not node.reads <= arrays.keys():  # The layers have taken over the graph's constants.
            return False
        arrays[node.name] = evaluate(node.at(point), arrays)
    return any(arrays[name].any() for name in graph.checks)


def resized(example: Array, shape: tuple[int, ...]) -> Array:
    if example.shape == shape:
        return example
    if not example.size:
        return examples_for([Tensor("", DType(example.dtype.name), shape)], None, 0)[0]
    rows = (np.arange(new) % old for new, old in zip(shape, example.shape, strict=True))
    return np.ascontiguousarray(example[np.ix_(*rows)])


def redrawn(examples: Sequence[Array]) -> Iterator[list[Array]]:
    """Other examples to try: floats between 0 and 1, and integers all 1, distinct, or all 0."""
    rng = np.random.default_rng(0)
    for first, step in ((1, 0), (2, 1), (0, 0)):
        arrays = [np.full_like(array, first + step * at) for at, array in enumerate(examples)]
        for array in filter(is_float, arrays):
            fill(array, InputKind.POSITIVE, rng)
        yield arrays


def examples_for(
    tensors: Sequence[Tensor], given: Sequence[Any] | None, seed: int
) -> tuple[Array, ...]:
    """The `given` examples, or else noise for floats and 1 for integers, which most uses accept."""
    if given is not None:
        return given_examples(tensors, given)
    arrays, rng = _Drawn(tensor.empty() for tensor in tensors), np.random.default_rng(seed)
    for array in arrays:
        if array.dtype.kind in "iub":
            array.fill(1)
        else:
            fill(array, InputKind.NOISE, rng)
    return arrays
