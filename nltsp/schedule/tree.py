"""The loop tree: what the cost model sees of a program, in one format for every target.

The canonical form, which `Tree.of` and the two readers keep to:

- A loop of extent 1 is left out.
- A fused loop appears as the loops that were fused, each with the fused loop's kind.
- Initialisation is left out: storing a constant where another statement also writes.
- A tail is a whole tile. Extents are rounded up, and the statement is marked `guarded`.
- A prefetch is no statement. It marks the statement that follows it.
- Of a choice that depends on indices alone (`if`, select), only the first branch is kept.
- A stride is a loop's first step through memory, with every other loop at zero. That defines
  it for indices with division or remainder too.
- A statement has one access for its write, then one for each buffer that it reads, with the
  strides of the first such load. An index that is data counts as zero.
- Results that are stored together are one statement, in which each distinct load and operation
  counts once. Its writes after the first count as further loads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import prod
from typing import NamedTuple

from nltsp.ir.nest import LoopKind
from nltsp.ir.operators import OPERATIONS

SCOPES = ("global", "shared", "local")
# Limits on a tree read from a file. Beyond them its features would fill memory or overflow float32.
_MAX_STATEMENTS, _MAX_ACCESSES, MAX_LOOPS = 1024, 256, 256
_MAX_SIZE, _MAX_COUNT = 1 << 48, 1 << 24


KIND_CODES = {kind: code for code, kind in enumerate(LoopKind)}


@dataclass(frozen=True)
class Loop:
    """One loop of a tree.

    `binding` is a GPU thread axis, and `unroll` the limit of automatic unrolling that is set here.
    """

    name: str = field(compare=False)
    extent: int
    kind: LoopKind = LoopKind.SERIAL
    binding: str = ""
    unroll: int = 0


@dataclass(frozen=True)
class Access:
    """A statement's reads or its write of one buffer.

    `size` and `strides` are in elements, with a stride for each loop of the statement. In a tree of
    blocks, one instruction moves at most `vector` elements; 0 leaves that to the strides.

    A `cold` buffer has left the caches before each call, as a network's weights have. That is no
    part of the program, so two trees that differ only in it are equal.
    """

    buffer: str
    dtype: str
    scope: str
    size: int
    strides: tuple[int, ...]
    count: int = 1
    vector: int = 0
    cold: bool = field(default=False, compare=False)


class Arithmetic(NamedTuple):
    """Operations on data in one execution of a statement. Index arithmetic does not count."""

    adds: int = 0
    multiplies: int = 0
    divides: int = 0
    simple: int = 0  # comparisons, casts, minima
    functions: int = 0  # exp, sqrt, tanh

    @staticmethod
    def of(ops: Iterable[str]) -> Arithmetic:
        """Count operations by their cost. An unknown one, from another tuner, is a function."""
        costs = (OPERATIONS[op].cost if op in OPERATIONS else "functions" for op in ops)
        return Arithmetic(**Counter(costs))


@dataclass(frozen=True)
class Statement:
    """One assignment of a tree.

    `path` lists the loops around it, outermost first, as positions in the tree's loops. A
    statement that is `skipped` is compiled, and takes registers and memory, but never runs.
    """

    path: tuple[int, ...]
    accesses: tuple[Access, ...]
    arithmetic: Arithmetic
    guarded: bool = False
    prefetches: bool = False
    skipped: bool = False


@dataclass(frozen=True)
class Setting:
    """An option of the device's own compiler, or a fact of a kernel that its loops do not show."""

    name: str
    value: int


@dataclass(frozen=True)
class Tree:
    """A program's loops and its statements, in program order.

    Statements whose paths begin alike share those loops.
    """

    loops: tuple[Loop, ...]
    statements: tuple[Statement, ...]
    options: tuple[Setting, ...] = ()

    @staticmethod
    def of(
        loops: Sequence[Loop], statements: Iterable[Statement], options: Iterable[Setting] = ()
    ) -> Tree:
        """The canonical tree: unit and unused loops dropped, the rest numbered in order."""
        numbers: dict[int, int] = {}
        canonical = []
        for statement in statements:
            kept = [depth for depth, at in enumerate(statement.path) if loops[at].extent > 1]
            path = tuple(numbers.setdefault(statement.path[d], len(numbers)) for d in kept)
            accesses = tuple(
                replace(access, strides=tuple(access.strides[d] for d in kept))
                for access in statement.accesses
            )
            canonical.append(replace(statement, path=path, accesses=accesses))
        return Tree(tuple(loops[at] for at in numbers), tuple(canonical), tuple(options))

    def canonical(self) -> Tree:
        if all(loop.extent > 1 for loop in self.loops):
            return self
        return Tree.of(self.loops, self.statements, self.options)

    def check(self) -> None:
        """Raise `ValueError` if a tree that was read from a file does not hold together."""
        if fault := next(self._faults(), None):
            raise ValueError(f"its loop tree is inconsistent: {fault}")

    def _faults(self) -> Iterator[str]:
        if not 0 < len(self.statements) <= _MAX_STATEMENTS:
            yield f"it has no statement, or more than {_MAX_STATEMENTS:,}"
        if not all(0 < loop.extent < _MAX_SIZE and loop.unroll >= 0 for loop in self.loops):
            yield "an extent is under 1 or 2^48 or more, or an unroll is under 0"
        if not all(0 <= option.value < _MAX_COUNT for option in self.options):
            yield "an option is under 0, or 2^24 or more"
        for statement in self.statements:
            path, counts = statement.path, statement.arithmetic
            if not 0 < len(statement.accesses) <= _MAX_ACCESSES:
                yield f"a statement has no access, or more than {_MAX_ACCESSES}"
            if min(counts) < 0 or max(counts) >= _MAX_COUNT:
                yield "a statement's arithmetic is under 0, or 2^24 or more"
            if len(path) > MAX_LOOPS:
                yield f"a statement lies in more than {MAX_LOOPS} loops"
            if not all(0 <= at < len(self.loops) for at in path):
                yield "a path names a loop that is not there"
            if prod(self.loops[at].extent for at in path) >= 1 << 80:
                yield "a statement runs 2^80 times or more"
            for access in statement.accesses:
                if len(access.strides) != len(path):
                    yield f"{access.buffer!r:.40} needs a stride for each loop of its path"
                if access.scope not in SCOPES or min(access.size, access.count) < 1:
                    yield f"{access.buffer!r:.40} needs a size, a count and a scope of {SCOPES}"
                if not 0 <= access.vector < _MAX_COUNT:
                    yield f"{access.buffer!r:.40} has a vector under 0, or of 2^24 or more"
                reach = max([access.size, *map(abs, access.strides)])
                if reach >= _MAX_SIZE or access.count >= _MAX_COUNT:
                    yield f"{access.buffer!r:.40} reaches 2^48 elements, or is read 2^24 times"
            if len({*path}) < len(path):
                yield "a path names one loop twice"

    def __str__(self) -> str:
        options = [f"with {option.name} = {option.value}" for option in self.options]
        return "\n".join(options + self._lines(list(self.statements), 0, 0))

    def _lines(self, statements: list[Statement], depth: int, indent: int) -> list[str]:
        lines = []
        for first, group in groupby(statements, lambda s: s.path[depth : depth + 1]):
            inside = list(group)
            if not first:
                lines += ["  " * indent + self._assignment(statement) for statement in inside]
                continue
            run = [self.loops[first[0]]]
            while len(nexts := {s.path[depth + len(run) :][:1] for s in inside}) == 1:
                following = [self.loops[at] for at in nexts.pop()]
                if [(f.kind, f.binding) for f in following] != [(run[0].kind, run[0].binding)]:
                    break
                run += following
            lines.append("  " * indent + _header(run))
            lines += self._lines(inside, depth + len(run), indent + 1)
        return lines

    def _assignment(self, statement: Statement) -> str:
        def show(access: Access) -> str:
            steps = zip(statement.path, access.strides, strict=True)
            moving = sorted((step for step in steps if step[1]), key=lambda step: -abs(step[1]))
            axes = dict.fromkeys(self.loops[at].name.partition(".")[0] for at, _ in moving)
            return f"{access.buffer}[{', '.join(axes)}]" if axes else access.buffer

        write, *reads = statement.accesses
        others = [show(read) for read in reads if read.buffer != write.buffer]
        counts = statement.arithmetic
        if len(others) == 2 < len(reads) and (counts.adds, counts.multiplies) == (1, 1):
            text = f"{show(write)} += {others[0]} * {others[1]}"
        elif len(reads) == 1 and not any(counts):
            text = f"{show(write)} = {show(reads[0])}"
        else:
            text = f"{show(write)} = f({', '.join(map(show, reads))})"
        marks = statement.guarded, statement.prefetches, statement.skipped
        words = zip(("guarded", "prefetching", "skipped"), marks, strict=True)
        return text + "".join(f"  ({word})" for word, holds in words if holds)


def _header(run: list[Loop]) -> str:
    word = run[0].binding or run[0].kind.value
    if run[0].kind in (LoopKind.PARALLEL, LoopKind.THREAD):
        return f"{word} {'·'.join(loop.name for loop in run)} {prod(loop.extent for loop in run)}"
    return f"{word} " + ", ".join(f"{loop.name} {loop.extent}" for loop in run)
