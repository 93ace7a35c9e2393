"""Root-to-statement paths as arrays: the form in which the prior and the features read trees.

The last axis of every array runs over paths, and the loop axis goes from the outermost loop in.
Loops of extent 1 may stand anywhere, and change nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.nest import LoopKind
from nltsp.schedule.batch import Ints, TreeBatch, Trees
from nltsp.schedule.tree import KIND_CODES, SCOPES, Loop, Statement, Tree

Floats = NDArray[np.floating[Any]]  # float32, which numpy's annotations cannot follow
Mask = NDArray[np.bool_]

# The options of a tree that a model can see, with the value that each has when it is not set.
OPTIONS = {"multibuffer": 1, "l0c_multibuffer": 0, "unit_flag": 0}
OPTIONS |= {"stages": 0, "copies": 0, "resident": 0, "bank_conflicts": 0}
# Those of a tree of blocks, which the model sees only through what they make of a kernel.
BLOCK_OPTIONS = dict.fromkeys(
    ("warps", "held_bytes", "staged_bytes", "sharers", "most_registers", "descriptors"), 0
)
_ALL_OPTIONS = OPTIONS | BLOCK_OPTIONS
_OPTION_ROWS = {name: row for row, name in enumerate(_ALL_OPTIONS)}
# Up to this many trees, numpy's calls cost more than the padding of all statements to one size.
_FEW = 640
_PADDED_WITH_ONES = ("extent", "size")
_OF_A_STATEMENT = ("accumulates", "skipped", "kernel")
_SCOPE_CODES = {scope: code for code, scope in enumerate(SCOPES)}


class Level(IntEnum):
    """What a loop is bound to, on a GPU."""

    NONE, BLOCK, VIRTUAL, THREAD = range(4)


_LEVELS = {"": Level.NONE, "b": Level.BLOCK, "v": Level.VIRTUAL}


@dataclass(frozen=True)
class Paths:
    """A batch of paths, each from a tree's root to one statement, as arrays.

    An array that is the same for all paths has a last axis of length 1. Access 0 is the write. A
    read of the buffer being written is not listed: it shows as `accumulates`.
    """

    owner: Ints  # [paths], the tree that each belongs to
    extent: Floats  # [depth, paths]
    kind_code: Floats  # [depth, paths]
    level: Floats  # [depth, paths]
    unroll: Floats  # [depth, paths]
    common: Floats  # [depth, paths], whether the loop holds other statements too
    stride: Floats  # [accesses, depth, paths], as absolute values
    size: Floats  # [accesses, paths]
    item_bytes: Floats  # [accesses, paths]
    count: Floats  # [accesses, paths]
    scope_code: Floats  # [accesses, paths]
    vector: Floats  # [accesses, paths]
    cold: Floats  # [accesses, paths]
    arithmetic: Floats  # [5, paths]
    accumulates: Floats  # [paths]
    skipped: Floats  # [paths]
    kernel: Floats  # [paths], the position of the outermost loop if it is over blocks, or else -1
    guarded: Mask  # [paths]
    prefetches: Mask  # [paths]
    options: Floats  # [options, paths]

    def kind(self, *kinds: LoopKind) -> Mask:
        masks: list[Mask] = [self.kind_code == KIND_CODES[kind] for kind in kinds]
        return reduce(np.logical_or, masks)

    def scope(self, name: str) -> Mask:
        return np.asarray(self.scope_code == _SCOPE_CODES[name])

    def option(self, name: str) -> Floats:
        return np.asarray(self.options[_OPTION_ROWS[name]])

    def take(self, chosen: Mask) -> Paths:
        """Some of the paths."""
        arrays = {each.name: getattr(self, each.name) for each in fields(self)}
        return Paths(
            **{n: a[..., chosen] if a.shape[-1] == len(chosen) else a for n, a in arrays.items()}
        )

    def span(self, loops: Mask) -> Floats:
        """[paths]: the product of the extents of the chosen loops."""
        return np.asarray(np.where(loops, self.extent, 1).prod(axis=0))

    def innermost(self, loops: Mask, values: Floats) -> Floats:
        """[..., paths]: the value at the innermost of the chosen loops, or 0 if there is none."""
        found = np.zeros(values.shape[:-2] + values.shape[-1:], np.float32)
        for depth, chosen in enumerate(loops & (self.extent > 1)):
            if chosen.any():
                found = np.where(chosen, values[..., depth, :], found)
        return found

    @cached_property
    def outer(self) -> Floats:
        """[depth + 1, paths]: how many times each loop is entered, and then the statement."""
        entries = np.ones((len(self.extent) + 1, len(self.owner)), np.float32)
        for depth, extent in enumerate(self.extent):
            np.multiply(entries[depth], extent, out=entries[depth + 1])
        return entries

    @cached_property
    def unrolled(self) -> Mask:
        """[depth, paths]: the loops marked as unrolled, or within an outer loop's unroll limit."""
        marked = self.kind(LoopKind.UNROLL)
        if not self.unroll.any():
            return marked
        limit = np.maximum.accumulate(np.where(self.extent > 1, self.unroll, 0))
        steps = np.where(self.kind(LoopKind.VECTOR), 1, self.extent)[::-1].cumprod(axis=0)[::-1]
        return np.asarray(
            marked | (self.kind(LoopKind.SERIAL) & (steps <= limit) & (self.common == 0))
        )

    @cached_property
    def in_reduction(self) -> Mask:
        """[depth, paths]: the loops inside the innermost loop of a reduction that stays a loop."""
        rolled = (self.stride[0] == 0) & (self.extent > 1) & ~self.unrolled & (self.accumulates > 0)
        return np.asarray((rolled[::-1].cumsum(axis=0)[::-1] == 0) & rolled.any(axis=0))

    @cached_property
    def footprint(self) -> Floats:
        """[accesses, depth + 1, paths]: about how many elements one run of each loop touches.

        Each loop multiplies the footprint by its extent, less its overlap with the inner loop
        that it overlaps most, as a filter's taps overlap the pixels.
        """
        accesses, depth, paths = self.stride.shape
        touched = np.ones((accesses, depth + 1, paths), np.float32)
        for access in range(accesses):
            inner: list[tuple[Floats, Floats, Floats]] = []
            for level in reversed(range(depth)):
                stride, below = self.stride[access, level], touched[access, level + 1]
                if not stride.any():
                    touched[access, level] = below
                    continue
                growth = extent = np.where(stride > 0, self.extent[level], np.float32(1))
                stride = np.maximum(stride, 1)
                reach = stride * (extent - 1)
                for other_stride, other_extent, other_reach in inner:
                    together = (reach + other_reach) / np.minimum(stride, other_stride) + 1
                    growth = np.minimum(growth, together / other_extent)
                inner.append((stride, extent, reach))
                np.minimum(below * growth, self.size[access], out=touched[access, level])
        return touched

    @cached_property
    def footprint_bytes(self) -> Floats:
        """[depth + 1, paths]: the `footprint` in bytes, summed over all accesses."""
        return np.asarray((self.footprint * self.item_bytes[:, None]).sum(axis=0))


def paths_of(trees: Trees) -> list[Paths]:
    return paths_of_batch(trees) if isinstance(trees, TreeBatch) else paths_of_trees(trees.trees)


def paths_of_batch(batch: TreeBatch) -> list[Paths]:
    """One `Paths` for each of the batch's statements, or one for all if the trees are few."""
    found, common = [], _common(statement.template for statement in batch.statements)
    options = [batch.options.get(name, np.full(len(batch), v)) for name, v in _ALL_OPTIONS.items()]
    for statement in batch.statements:
        template, kept = statement.template, _distinct(statement.template)
        extents = batch.extents[list(template.path)]
        live = np.flatnonzero((extents > 1).any(axis=1))
        constants = _constants(template, [template.path[at] for at in live], batch.loops, common)
        found.append(
            Paths(
                owner=np.arange(len(batch)),
                extent=extents[live].astype(np.float32),
                stride=np.abs(statement.strides[kept][:, live]).astype(np.float32),
                size=statement.sizes[kept].astype(np.float32),
                guarded=statement.guarded,
                prefetches=statement.prefetches,
                options=np.array(options, np.float32),
                **{name: np.array(constants.pop(name), np.float32) for name in _OF_A_STATEMENT},
                **{name: np.array(v, np.float32)[:, None] for name, v in constants.items()},
            )
        )
    return [_joined(found)] if len(batch) <= _FEW else found


def _joined(groups: Sequence[Paths]) -> Paths:
    """Join groups that have equally many paths, padding them to one size."""
    arrays, count = {}, len(groups[0].owner)
    for name in (field.name for field in fields(Paths)):
        parts = [getattr(group, name) for group in groups]
        sizes = [*map(max, zip(*(part.shape[:-1] for part in parts), strict=True))]
        table = np.full((*sizes, len(parts), count), name in _PADDED_WITH_ONES, parts[0].dtype)
        for at, part in enumerate(parts):
            table[..., at, :][tuple(map(slice, part.shape[:-1]))] = part
        arrays[name] = table.reshape(*sizes, len(parts) * count)
    return Paths(**arrays)


def paths_of_trees(trees: Sequence[Tree]) -> list[Paths]:
    """One `Paths` for all the statements of trees of any shape, padded to the same size."""
    rows, strides = [], []
    for tree in trees:
        options = _ALL_OPTIONS | {option.name: option.value for option in tree.options}
        common = _common(tree.statements)
        for statement in tree.statements:
            accesses = [statement.accesses[at] for at in _distinct(statement)]
            row = _constants(statement, statement.path, tree.loops, common)
            row["extent"] = _repeats(statement, tree.loops)
            row["size"] = [access.size for access in accesses]
            row["options"] = [options[name] for name in _ALL_OPTIONS]
            rows.append(row)
            strides.append([access.strides for access in accesses])
    arrays = {
        name: _padded([row[name] for row in rows], name in _PADDED_WITH_ONES) for name in rows[0]
    }
    accesses_each = len(arrays["size"])
    flat = [row for each in strides for row in (*each, *[()] * (accesses_each - len(each)))]
    stride = (
        np.abs(_padded(flat, 0))
        .reshape(len(arrays["extent"]), len(rows), accesses_each)
        .transpose(2, 0, 1)
    )
    owner = np.repeat(np.arange(len(trees)), [len(tree.statements) for tree in trees])
    marks = np.array([(s.guarded, s.prefetches) for tree in trees for s in tree.statements])
    arrays |= {name: arrays[name][0] for name in _OF_A_STATEMENT}
    arrays["stride"] = np.ascontiguousarray(stride)
    return [Paths(owner=owner, guarded=marks[:, 0], prefetches=marks[:, 1], **arrays)]


def _padded(rows: Sequence[Sequence[int]], fill: int) -> Floats:
    """The rows as a table of shape [longest row, rows], padded with `fill`."""
    width = max(map(len, rows))
    table = np.array([[*row, *[fill] * (width - len(row))] for row in rows], np.float32)
    return np.ascontiguousarray(table.T)


def _repeats(statement: Statement, loops: Sequence[Loop]) -> list[int]:
    """The extents around a statement. Threads that fill shared memory together count once."""
    write = statement.accesses[0]
    return [
        1 if write.scope == "shared" and not stride and _level(loop) > Level.BLOCK else loop.extent
        for loop, stride in zip((loops[at] for at in statement.path), write.strides, strict=True)
    ]


def _level(loop: Loop) -> Level:
    return _LEVELS.get(loop.binding[:1], Level.THREAD)


def _common(statements: Iterable[Statement]) -> set[int]:
    uses = Counter(at for statement in statements for at in statement.path)
    return {at for at, count in uses.items() if count > 1}


def _distinct(statement: Statement) -> list[int]:
    write = statement.accesses[0].buffer
    return [at for at, access in enumerate(statement.accesses) if not at or access.buffer != write]


def _constants(
    statement: Statement, path: Sequence[int], loops: Sequence[Loop], common: set[int]
) -> dict[str, Sequence[int]]:
    accesses = [statement.accesses[at] for at in _distinct(statement)]
    roots = [at for at in statement.path[:1] if _level(loops[at]) is Level.BLOCK]
    return {
        "kind_code": [KIND_CODES[loops[at].kind] for at in path],
        "level": [_level(loops[at]) for at in path],
        "unroll": [loops[at].unroll for at in path],
        "common": [at in common for at in path],
        "item_bytes": [KERNEL_TYPES.get(a.dtype, DType.UINT8).item_bytes for a in accesses],
        "count": [access.count for access in accesses],
        "scope_code": [_SCOPE_CODES[access.scope] for access in accesses],
        "vector": [access.vector for access in accesses],
        "cold": [access.cold for access in accesses],
        "skipped": [statement.skipped],
        "kernel": roots or [-1],
        "arithmetic": statement.arithmetic,
        "accumulates": [len(accesses) < len(statement.accesses)],
    }
