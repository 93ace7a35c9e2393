"""The loop trees of a whole population, computed from its decisions with numpy."""

from __future__ import annotations

import hashlib
import zlib
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nltsp.ir.index import Factor, Index, Number
from nltsp.ir.nest import For, Nest, Store, stores
from nltsp.ir.values.nodes import Apply, Const, Gather, Load, Select, apart
from nltsp.ir.values.queries import occurrences
from nltsp.schedule.tree import KIND_CODES, Access, Arithmetic, Loop, Setting, Statement, Tree

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class StatementBatch:
    """One statement in every candidate. `template` holds what they have in common."""

    template: Statement
    strides: Ints  # [accesses, depth, n]
    sizes: Ints  # [accesses, n]
    guarded: NDArray[np.bool_]  # [n]
    prefetches: NDArray[np.bool_]  # [n]


@dataclass(frozen=True)
class TreeBatch:
    """The loop trees of one sketch's candidates, as arrays.

    Every loop has a fixed slot, and is masked where its extent is 1.
    """

    loops: tuple[Loop, ...]
    extents: Ints  # [slots, n]
    statements: tuple[StatementBatch, ...]
    options: dict[str, Ints]  # [n] each

    def __len__(self) -> int:
        return int(self.extents.shape[1])

    def __getitem__(self, row: int) -> Tree:
        extents = self.extents[:, row].tolist()
        loops = [replace(loop, extent=e) for loop, e in zip(self.loops, extents, strict=True)]
        statements = []
        for batch in self.statements:
            numbers = batch.sizes[:, row].tolist(), batch.strides[:, :, row].tolist()
            accesses = tuple(
                replace(access, size=size, strides=tuple(strides))
                for access, size, strides in zip(batch.template.accesses, *numbers, strict=True)
            )
            marks = bool(batch.guarded[row]), bool(batch.prefetches[row])
            statements.append(
                Statement(batch.template.path, accesses, batch.template.arithmetic, *marks)
            )
        options = [Setting(name, int(values[row])) for name, values in self.options.items()]
        return Tree.of(loops, statements, options)

    def take(self, rows: Ints) -> TreeBatch:
        statements = tuple(
            StatementBatch(
                s.template,
                s.strides[..., rows],
                s.sizes[:, rows],
                s.guarded[rows],
                s.prefetches[rows],
            )
            for s in self.statements
        )
        options = {name: values[rows] for name, values in self.options.items()}
        return TreeBatch(self.loops, self.extents[:, rows], statements, options)

    def keys(self) -> Ints:
        """A hash for each candidate, equal where the trees are, even across sketches."""
        multiplier = np.int64(0x5851F42D4C957F2D)
        key = np.zeros(len(self), np.int64)
        for values in self.options.values():
            key = key * multiplier + values + 1
        for batch in self.statements:
            names = " ".join(a.buffer + a.dtype + a.scope for a in batch.template.accesses)
            key = (
                key * multiplier + zlib.crc32(names.encode()) + batch.guarded + 2 * batch.prefetches
            )
            digests = self.extents[list(batch.template.path)] * multiplier
            for strides in batch.strides:
                digests = (digests + strides) * multiplier
            for depth, slot in enumerate(batch.template.path):
                mixed = key * multiplier + digests[depth] + KIND_CODES[self.loops[slot].kind]
                key = np.where(self.extents[slot] > 1, mixed ^ (mixed >> 29), key)
        return key


@dataclass(frozen=True)
class TreeList:
    """Loop trees of any shapes, which were read one by one."""

    trees: tuple[Tree, ...]

    def __len__(self) -> int:
        return len(self.trees)

    def __getitem__(self, row: int) -> Tree:
        return self.trees[row]

    def take(self, rows: Ints) -> TreeList:
        return TreeList(tuple(self.trees[row] for row in rows))

    def keys(self) -> Ints:
        # Python's own hash of a string changes from run to run, and the search is seeded.
        digests = (hashlib.sha256(repr(tree).encode()).digest()[:8] for tree in self.trees)
        return np.frombuffer(b"".join(digests), np.int64)


Trees = TreeBatch | TreeList


class TreeFormula:
    """The trees of a sketch, with every number as an expression over its holes.

    `cold` names the buffers that are outside the caches when a call begins.
    """

    def __init__(self, nest: Nest, cold: frozenset[str] = frozenset()) -> None:
        self._cold, found = cold, list(stores(nest.body))
        writers = Counter(write.buffer.name for _, store in found for write in store.writes)
        self._slots: dict[int, tuple[int, For]] = {}
        self._rows: dict[Index, int] = {}  # Many numbers are the same, and are computed once.
        self._statements = [
            self._statement(path, store)
            for path, store in found
            if writers[store.write.buffer.name] == 1
            or not all(isinstance(value, Const) for value in apart(store.value))
        ]
        self._options = {name: self._place([value])[0] for name, value in nest.options}
        self._loops = tuple(Loop(f.name, 0, f.kind, f.binding) for _, f in self._slots.values())
        self._extents = self._place([f.extent for _, f in self._slots.values()])

    def evaluate(self, holes: dict[Factor, Number], count: int) -> TreeBatch:
        table = np.empty((len(self._rows), count), np.int64)
        for index, row in self._rows.items():
            table[row] = index.evaluate(holes)
        statements = tuple(
            StatementBatch(
                template,
                table[strides.reshape(len(sizes), len(template.path))],
                table[sizes],
                np.asarray((table[margins] < 0).any(axis=0)),
                table[ahead[0]] > 0,
            )
            for template, strides, sizes, margins, ahead in self._statements
        )
        options = {name: table[row] for name, row in self._options.items()}
        return TreeBatch(self._loops, table[self._extents], statements, options)

    def _place(self, indices: list[Index]) -> Ints:
        """The rows that these indices have in the table of numbers. New ones are added."""
        rows = [self._rows.setdefault(index, len(self._rows)) for index in indices]
        return np.array(rows, np.int64)

    def _statement(
        self, path: tuple[For, ...], store: Store
    ) -> tuple[Statement, Ints, Ints, Ints, Ints]:
        """A template, its accesses' strides and sizes, each guard's least value, any prefetch."""
        nodes = occurrences(store.stored, first_branches=True)
        reads: dict[str, list[Load]] = {}
        for node in nodes:
            if isinstance(load := node.place if isinstance(node, Gather) else node, Load):
                reads.setdefault(load.buffer.name, []).append(load)
        for write in store.more_writes:
            reads.setdefault(write.buffer.name, []).append(write)
        groups = [[store.write], *reads.values()]
        template = Statement(
            tuple(self._slots.setdefault(id(f), (len(self._slots), f))[0] for f in path),
            tuple(
                Access(b.name, b.dtype, b.scope, 0, (), count, cold=b.name in self._cold)
                for b, count in ((group[0].buffer, len(group)) for group in groups)
            ),
            Arithmetic.of(node.op for node in nodes if isinstance(node, Apply)),
        )
        strides = [stride for group in groups for stride in _strides(group[0].address, path)]
        guards = [*store.guards, *(g for n in nodes if isinstance(n, Select) for g in n.guards)]
        extents = {loop.var: loop.extent for loop in path}
        margins = [guard.bounds(extents)[0] for guard in guards]
        ahead = store.prefetch.ahead_bytes if store.prefetch else Index()
        sizes, place = [group[0].buffer.size for group in groups], self._place
        return template, place(strides), place(sizes), place(margins), place([ahead])


def _strides(address: Index, path: tuple[For, ...]) -> list[Index]:
    start = {loop.var: 0 for loop in path}

    def stride(var: str) -> Index:
        if var not in address.names:
            return Index()
        part = address.part({var})
        return part.substitute(start | {var: 1}) - part.substitute(start)

    return [stride(loop.var) for loop in path]
