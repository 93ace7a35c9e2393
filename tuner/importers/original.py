"""A user's network, as every importer gives it, and the inputs that it is checked on."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from measure.checks.inputs import InputKind, fill, is_float
from nltsp.errors import InputError, NltspError, unknown
from nltsp.ir.algorithm import Stage
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.operands import given_examples
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Graph

_MAX_SIZE, _MAX_LENGTH = 2**31 - 1, 10_000
# By an input's name, its shape; by a dimension's, its size. The empty name is the only input's.
Shapes = Mapping[str, tuple[int, ...]]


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

    def examples_and_results(self) -> tuple[Sequence[Array], Sequence[Array]]:
        """The examples and the original's results.

        Examples that we drew are redrawn if it fails.
        """
        are_ours = isinstance(self.examples, _Drawn)
        for examples in chain([self.examples], _redrawn(self.examples)) if are_ours else ():
            if not _fails_a_check(self.graph, examples):
                with suppress(Exception):  # It raises whatever its framework does.
                    return examples, self.run(*examples)
        try:
            return self.examples, self.run(*self.examples)
        except NltspError:
            raise
        except Exception as error:  # It raises whatever its framework does.
            raise InputError(
                f"the original fails on {'our' if are_ours else 'the given'} examples: "
                f"{error!s:.300}\nPass inputs= with examples that it takes."
            ) from error


class _Drawn(tuple[Array, ...]):
    """Examples that we drew at random, because the user gave none."""


def _fails_a_check(graph: Graph, examples: Sequence[Array]) -> bool:
    """Whether the examples fail one of the graph's checks, such as for a divisor of zero.

    Not every original raises on those itself. Checks that need floats are skipped.
    """
    nodes = replace(graph, outputs=()).having(graph.nodes).nodes
    if not all(isinstance(node, Stage) and not node.buffer.dtype.is_float for node in nodes):
        return False
    arrays = {**graph.constants, **{b.name: x for b, x in zip(graph.inputs, examples, strict=True)}}
    for node in nodes:
        assert isinstance(node, Stage)
        arrays[node.name] = evaluate(node, arrays)
    return any(arrays[name].any() for name in graph.checks)


def _redrawn(examples: Sequence[Array]) -> Iterator[list[Array]]:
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


def parse_shapes(given: str | Sequence[str] | Mapping[str, Any] | None) -> Shapes:
    """Parse `--input-shape`, or a dict of shapes.

    The forms are `x=1,3,224,224`, `x=1x3x224x224`, `batch=1,tokens=128` and `1,3,224,224`.
    """
    if isinstance(given, Mapping):
        pairs = [(str(name), str(np.ravel(sizes).tolist())) for name, sizes in given.items()]
    else:
        text = given if isinstance(given, str) else " ".join(map(str, given or ()))
        if len(text) > _MAX_LENGTH:
            raise InputError(
                f"--input-shape is over {_MAX_LENGTH:,} characters long. Fix each symbolic "
                "dimension by its name, as in batch=1."
            )
        text = "=".join(part.strip() for part in unicodedata.normalize("NFKC", text).split("="))
        first, *rest = re.split(r"(?<![^\s,;=])([^\s,;=]+)=", text)
        pairs = [("", first)] if first.strip() else []
        pairs += zip(rest[::2], rest[1::2], strict=True)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, sizes in pairs:
        words = [word for word in re.split(r"[\s,;xX×*()\[\]]+", sizes) if word]
        if not words or not all(
            re.fullmatch("[0-9]{1,10}", w) and 0 < int(w) <= _MAX_SIZE for w in words
        ):
            named = f"{name}=" if name else ""
            raise InputError(
                f"--input-shape {named}{sizes.strip():.100} is impossible. Give "
                "positive whole numbers, as in x=1,3,224,224 for an input, or batch=1 for a "
                "dimension."
            )
        if shapes.setdefault(name, shape := tuple(map(int, words))) != shape:
            raise InputError(f"--input-shape gives {name} twice, differently. Give it once.")
    return shapes


def fixed_shapes(
    declared: Mapping[str, Sequence[int | str]], given: Shapes
) -> dict[str, tuple[int, ...]]:
    """The shape of each input, with its symbolic dimensions fixed as `given`.

    A declared dimension is a size, a symbol, or an empty string if it has neither.
    """
    symbols = {size for sizes in declared.values() for size in sizes if isinstance(size, str)} - {
        ""
    }
    if "" in given and len(declared) != 1:
        raise InputError(f"--input-shape must name one of the inputs: {', '.join(declared)}.")
    given = {name or next(iter(declared)): shape for name, shape in given.items()}
    bound: dict[str, int] = {}
    for name, shape in given.items():
        if name not in declared and name not in symbols:
            raise unknown("input or dimension", name, [*declared, *sorted(symbols)])
        own = declared.get(name, [name])
        fits = len(own) == len(shape) and all(
            size == (bound.setdefault(each, size) if isinstance(each, str) else each)
            for each, size in zip(own, shape, strict=True)
            if each != ""
        )
        if not fits:
            shown = ", ".join(f"{e}={bound[e]}" if e in bound else str(e or "?") for e in own)
            raise InputError(
                f"--input-shape {name}={','.join(map(str, shape))} does not fit the network's "
                f"[{shown}]. Only symbolic dimensions can be chosen, each with one size."
            )
    shapes = {}
    for name, own in declared.items():
        sizes = given.get(name) or [bound.get(e, e) if isinstance(e, str) else e for e in own]
        for at, size in enumerate(sizes):
            if isinstance(size, str):
                example = ",".join("1" if isinstance(each, str) else str(each) for each in sizes)
                by_name = f" or {size}=1" if size else ""
                raise InputError(
                    f"dimension {at} of the input {name!r} is symbolic ({size or 'unnamed'}). "
                    f"Fix it, as with --input-shape {name}={example}{by_name}"
                )
        shapes[name] = tuple(map(int, sizes))
    return shapes
