"""A sketch: an algorithm and its steps, with holes for the search to fill."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

import numpy as np
from numpy.typing import NDArray

from nltsp.errors import byte_size
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.fingerprint import of_nest
from nltsp.ir.index import SIZE_MARK, Factor, Index, Number
from nltsp.ir.nest import Nest, touched
from nltsp.ir.program import Program
from nltsp.ir.sizes import Point, marked
from nltsp.schedule.batch import Ints, TreeBatch, TreeFormula, Trees
from nltsp.schedule.tree import Tree


@dataclass(frozen=True)
class Hole:
    """A positive integer to choose. `choices` ascend, so that neighbours behave alike.

    `default` is what a person would write without measuring.
    """

    name: str
    choices: tuple[int, ...]
    default: int


@dataclass(frozen=True)
class Limit:
    """A resource that a candidate must not need more of than the target has."""

    resource: str
    needed: Index
    available: int
    in_bytes: bool = True


@dataclass(frozen=True, eq=False)
class Sketch(ABC):
    """A family of programs for one algorithm, with holes for the search to fill.

    A population is an `int[n, holes]` array of the holes' values. A sketch's name starts with its
    algorithm's name, up to a slash.
    """

    name: str
    holes: tuple[Hole, ...]

    @property
    def family(self) -> str:
        """The name of the sketch's algorithm."""
        return self.name.partition("/")[0]

    @property
    def generation(self) -> int:
        """How many candidates are worth scoring in one generation of the search."""
        return 480

    @property
    def sweep(self) -> int:
        """How many candidates are worth scoring in a sweep for untried ones."""
        return 20_000

    @property
    def size(self) -> int:
        """How many ways there are to fill the holes, legal or not."""
        return prod(len(hole.choices) for hole in self.holes)

    @property
    def default(self) -> Candidate:
        return Candidate(self, tuple(hole.default for hole in self.holes))

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes whenever the same decisions would give another program."""
        return self._fingerprint()

    @abstractmethod
    def _fingerprint(self) -> str: ...

    @abstractmethod
    def legal(self, population: Ints) -> NDArray[np.bool_]: ...

    @abstractmethod
    def trees(self, population: Ints) -> Trees: ...

    @abstractmethod
    def program(self, candidate: Candidate) -> Program: ...

    @abstractmethod
    def excess(self, candidate: Candidate) -> str | None:
        """The limit that the candidate exceeds, with any sizes, or None if it is legal."""


@dataclass(frozen=True, eq=False)
class NestSketch(Sketch):
    """A sketch made by our own rules. Its trees follow from decisions by arithmetic.

    If the algorithm has dimensions, its programs take any sizes. Trees and limits are then for the
    sizes of the `point`.
    """

    algorithm: Algorithm
    nest: Nest
    limits: tuple[Limit, ...]
    point: Point = field(default_factory=dict, kw_only=True)

    def _fingerprint(self) -> str:
        return of_nest(self.nest)

    @property
    def whole(self) -> Nest:
        """The nest of all that the programs run, which may be more than the model is shown."""
        return self.nest

    def limited(self, *limits: Limit) -> NestSketch:
        """The same sketch with more limits, which may be worked out from its nest."""
        return replace(self, limits=self.limits + limits)

    def at(self, point: Point) -> NestSketch:
        """The same programs, judged at other sizes."""
        return self.sharing_with(replace(self, point=point))

    def sharing_with(self, other: NestSketch) -> NestSketch:
        """Another sketch of the same nest, which need not work out its trees' formula anew."""
        vars(other).update(_formula=self._formula)
        return other

    def trees(self, population: Ints) -> TreeBatch:
        return self._formula.evaluate(self._values(population), len(population))

    def trees_over(self, candidate: Candidate, points: Sequence[Point]) -> TreeBatch:
        """One candidate's tree at each of these sizes."""
        values = dict[Factor, Number](candidate.decisions.items())
        for name in points[0]:
            values[SIZE_MARK + name] = np.array([point[name] for point in points], np.int64)
        return self._formula.evaluate(values, len(points))

    def legal(self, population: Ints) -> NDArray[np.bool_]:
        values = self._values(population)
        mask = np.ones(len(population), bool)
        with np.errstate(divide="ignore"):  # A limit may rely on those before it.
            for limit in self.limits:
                mask &= limit.needed.evaluate(values) <= limit.available
        return mask

    def program(self, candidate: Candidate) -> Nest:
        return self.nest.fill(candidate.decisions)

    def excess(self, candidate: Candidate) -> str | None:
        for limit in self.limits:
            needed = int(limit.needed.substitute({**candidate.decisions, **marked(self.point)}))
            if needed > limit.available:
                show = byte_size if limit.in_bytes else str
                return f"{limit.resource}: needs {show(needed)}, has {show(limit.available)}"
        return None

    @cached_property
    def _formula(self) -> TreeFormula:
        weights = self.algorithm.constants.union(touched(self.nest.setup))
        return TreeFormula(self.nest, weights if self.algorithm.cold else frozenset())

    def _values(self, population: Ints) -> dict[Factor, Number]:
        columns = np.ascontiguousarray(population.T)
        sizes: dict[Factor, Number] = {n: int(v) for n, v in marked(self.point).items()}
        return sizes | {hole.name: column for hole, column in zip(self.holes, columns, strict=True)}


@dataclass(frozen=True)
class Candidate:
    """A sketch with its holes filled. `score` is the model's, if it was the model's pick."""

    sketch: Sketch
    values: tuple[int, ...]
    score: float | None = field(default=None, compare=False)

    @property
    def decisions(self) -> dict[str, int]:
        return {h.name: value for h, value in zip(self.sketch.holes, self.values, strict=True)}

    @property
    def population(self) -> Ints:
        return np.array([self.values], np.int64)

    @cached_property
    def program(self) -> Program:
        return self.sketch.program(self)

    @cached_property
    def tree(self) -> Tree:
        return self._batch[0]

    @cached_property
    def key(self) -> int:
        """A hash that is equal for candidates that are the same program."""
        return int(self._batch.keys()[0])

    def excess(self) -> str | None:
        return self.sketch.excess(self)

    def forget_program(self) -> None:
        """Free the cached program. It is made again when it is asked for."""
        for name in ("program", "_batch"):
            vars(self).pop(name, None)

    @cached_property
    def _batch(self) -> Trees:
        return self.sketch.trees(self.population)


def evaluate_together(candidates: Iterable[Candidate], with_trees: bool = True) -> None:
    """Work out legal candidates' trees and keys as a batch, which costs little more than one."""
    by_sketch = defaultdict[Sketch, list[Candidate]](list)
    for candidate in candidates:
        by_sketch[candidate.sketch].append(candidate)
    for sketch, members in by_sketch.items():
        trees = sketch.trees(np.array([each.values for each in members], np.int64))
        for row, (candidate, key) in enumerate(zip(members, trees.keys().tolist(), strict=True)):
            vars(candidate).update({"key": key, "tree": trees[row]} if with_trees else {"key": key})
