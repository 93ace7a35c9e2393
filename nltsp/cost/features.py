"""What a model reads: a row for each loop of each path, and a row for each statement.

A model's file lists its features by name. A new feature may be added under a new name, but the
meaning of a name is fixed once it is released. No feature is a task's absolute size, because a
model would use that to tell its training tasks apart.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nltsp.cost.paths import OPTIONS, Floats, Level, Mask, Paths, paths_of_trees
from nltsp.cost.priors.kernel_time import kernel_columns
from nltsp.cost.priors.kinds import kind_columns, prior_of
from nltsp.cost.priors.llvm import is_ragged
from nltsp.cost.priors.prior import Roofline
from nltsp.ir.nest import LoopKind
from nltsp.ir.target import Memory, Target
from nltsp.schedule.batch import Ints
from nltsp.schedule.tree import Access, Arithmetic, Statement, Tree

# The write and two reads get features of their own. The rest count in the totals.
_ACCESSES = ("write", "first", "second")
_OF_THE_TREE = ("prior.share", "footprint.staged", "overhang.next", "kernel.whole")
_LOG_SCALE = np.float32(0.125)

Columns = dict[str, Any]


@dataclass(frozen=True)
class Features:
    """The features of a batch of `trees` trees. A path's loops are consecutive, outermost first."""

    trees: int
    loops: Floats  # [loops of all paths, features]
    depth: Ints  # [paths]
    statements: Floats  # [paths, features]
    prior_us: Floats  # [paths]
    owner: Ints  # [paths]

    def take(self, chosen: Ints) -> Features:
        """The features of some of the trees, numbered as they come in `chosen`."""
        by_tree, first_path, first_loop = self._places
        counts = first_path[chosen + 1] - first_path[chosen]
        paths = by_tree[_ranges(first_path[chosen], counts)]
        loops = self.loops[_ranges(first_loop[paths], self.depth[paths])]
        rows = self.depth[paths], self.statements[paths], self.prior_us[paths]
        return Features(len(chosen), loops, *rows, np.repeat(np.arange(len(chosen)), counts))

    def sum_by_tree(self, rows: Floats) -> Floats:
        """The sum of each tree's rows, given a row for each path."""
        by_tree, first_path, _ = self._places
        counts, sums = np.diff(first_path), np.zeros((self.trees, *rows.shape[1:]), rows.dtype)
        for at in range(counts.max()):
            trees = np.flatnonzero(counts > at) if at >= counts.min() else slice(self.trees)
            sums[trees] += rows.take(by_tree[first_path[trees] + at], 0)
        return sums

    @functools.cached_property
    def _places(self) -> tuple[Ints, Ints, Ints]:
        by_tree = np.argsort(self.owner, kind="stable")
        first_path = np.searchsorted(self.owner[by_tree], np.arange(self.trees + 1))
        return by_tree, first_path, np.cumsum(self.depth) - self.depth

    @staticmethod
    def joined(parts: Sequence[Features]) -> Features:
        starts = np.cumsum([0, *(part.trees for part in parts)])
        names = "loops", "depth", "statements", "prior_us"
        arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        owner = np.concatenate([part.owner + at for part, at in zip(parts, starts, strict=False)])
        return Features(int(starts[-1]), owner=owner, **arrays)


def _ranges(starts: Ints, counts: Ints) -> Ints:
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


def extract(groups: Sequence[Paths], trees: int, target: Target) -> Features:
    loops, statements, prior_us, staged = [], [], [], []
    groups = [*map(prior_of(target.kind).as_issued, groups)]
    if kernels := prior_of(target.kind).whole_kernels(groups, target):
        groups, numbers = _one_row_for_blocks(groups, kernels.numbers)
    for paths in groups:
        bound = prior_of(target.kind).roofline(paths, target)
        loops.append(rows_of(_loop_columns(paths, target), paths.extent > 1))
        columns = _statement_columns(paths, bound, target)
        statements.append(_table(columns, paths.owner.shape))
        prior_us.append(bound.latency_us)
        staged.append(_written_bytes(paths) * paths.scope("shared")[0])
    owner = np.concatenate([paths.owner for paths in groups])
    table = np.zeros((len(feature_names()[1]), len(owner)), np.float32)
    np.concatenate(statements, axis=1, out=table[: len(statements[0])])
    table = table.T
    times_us, place = np.concatenate(prior_us), feature_names()[1].index
    if kernels:
        # A kernel's statements keep their shares of its time.
        rows, kernel = np.flatnonzero(numbers >= 0), numbers[numbers >= 0]
        times_us[rows] *= (kernels.latency_us / np.bincount(kernel, times_us[rows]))[kernel]
        table[rows, place("kernel.whole")] = 1
        table[rows, -len(kernels.columns) :] = np.array([*kernels.columns.values()]).T[kernel]

    def in_tree(values: Floats) -> Floats:
        return np.asarray(np.bincount(owner, values, trees)[owner])

    table[:, place("prior.share")] = times_us / in_tree(times_us)
    table[:, place("footprint.staged")] = _log(1 + in_tree(np.concatenate(staged)) / 1024)
    # A tile's tails show best where its results are stored, in the statement after it.
    order = np.argsort(owner, kind="stable")
    overhang = table[order[1:], place("overhang.write")]
    table[order[:-1], place("overhang.next")] = overhang * (np.diff(owner[order]) == 0)
    depth = np.concatenate([(paths.extent > 1).sum(axis=0) for paths in groups])
    return Features(trees, np.concatenate(loops), depth, table, times_us, owner)


def _one_row_for_blocks(groups: Sequence[Paths], numbers: list[Ints]) -> tuple[list[Paths], Ints]:
    """Keep one statement of each tree of blocks, which is seen only as a whole kernel."""
    kernel = np.concatenate(numbers)
    kept = np.concatenate([np.broadcast_to(p.option("warps") == 0, p.owner.shape) for p in groups])
    kept[np.unique(kernel, return_index=True)[1]] = True
    masks = np.split(kept, np.cumsum([*map(len, numbers)])[:-1])
    pairs = zip(groups, masks, strict=True)
    return [p if mask.all() else p.take(mask) for p, mask in pairs if mask.any()], kernel[kept]


def rows_of(columns: Columns, live: Mask) -> Floats:
    """A row for each live loop, path by path, from columns that are [depth, paths]."""
    path, level = np.nonzero(live.T)
    table = _table(columns, live.shape).reshape(len(columns), live.size)
    return np.asarray(np.take(table.T, level * live.shape[1] + path, 0))


@functools.cache
def feature_names() -> tuple[list[str], list[str]]:
    """The names of the loops' columns, and the names of the statements' columns."""
    statement = Statement((), (Access("", "float32", "global", 1, ()),), Arithmetic())
    (paths,) = paths_of_trees([Tree((), (statement,))])
    target = Target("cpu", "", "", 1, 1, 1, 1, (Memory("", 1, 1),) * 2)
    bound = prior_of(target.kind).roofline(paths, target)
    of_statements = _statement_columns(paths, bound, target)
    return [*_loop_columns(paths, target)], [*of_statements, *_OF_THE_TREE, *kernel_columns()]


def _table(columns: Columns, shape: tuple[int, ...]) -> Floats:
    table = np.empty((len(columns), *shape), np.float32)
    for row, column in zip(table, columns.values(), strict=True):
        row[...] = column
    return table


def _log(values: Any) -> Floats:
    return np.asarray(np.log2(values) * _LOG_SCALE)


def _by_access(paths: Paths, tables: Mapping[str, Floats]) -> Columns:
    """A column for each table and access. An access that a statement lacks has zeros."""
    return {
        f"{name}.{access}": table[at] * (paths.count[at] > 0) if at < len(table) else 0
        for name, table in tables.items()
        for at, access in enumerate(_ACCESSES)
    }


def _written_bytes(paths: Paths) -> Floats:
    """The bytes that a statement writes within one iteration of the loops that it shares."""
    own = np.where(paths.common > 0, 0, paths.footprint[0, :-1]).max(axis=0, initial=1)
    return np.asarray(own * paths.item_bytes[0])


def _loop_columns(paths: Paths, target: Target) -> Columns:
    footprint, shown = _log(paths.footprint_bytes[:-1]), len(_ACCESSES)
    return {
        "loop.extent": 2 * _log(paths.extent),
        "loop.unroll": _log(1 + paths.unroll),
        "loop.reduces": paths.stride[0] == 0,
        "loop.common": paths.common,
        "loop.unrolled": paths.unrolled,
        **{
            f"loop.{kind}": paths.kind(kind)
            for kind in LoopKind
            if kind not in (LoopKind.SERIAL, LoopKind.THREAD)
        },
        **{f"loop.{level.name.lower()}": paths.level == level for level in Level if level},
        "footprint.all": footprint,
        **{
            f"cache.{at}": np.clip(4 * (footprint - _log(np.float32(memory.size_bytes))), -1, 1)
            for at, memory in enumerate(target.memories[:2], 1)
        },
        **_by_access(
            paths,
            {
                "stride": _log(1 + paths.stride[:shown]),
                "footprint": _log(paths.footprint[:shown, :-1]),
            },
        ),
    }


def _statement_columns(paths: Paths, bound: Roofline, target: Target) -> Columns:
    in_lanes, across = paths.kind(LoopKind.VECTOR, LoopKind.TENSOR), paths.level == Level.THREAD
    lanes, threads, moves = paths.span(in_lanes), paths.span(across), paths.stride[0] > 0
    spread = paths.kind(LoopKind.PARALLEL) | (paths.level == Level.BLOCK)
    unrolled, own = paths.unrolled, paths.common == 0
    limit = np.where(paths.extent > 1, paths.unroll, 0).max(axis=0, initial=0)
    strides = paths.stride[: len(_ACCESSES)]
    # How far the loops run past each array's end, and how many values of it a register tile holds.
    sweeps = np.where(strides > 0, paths.extent, 1)
    overhang = np.clip(2 * np.log2(sweeps.prod(axis=1) / paths.size[: len(strides)]), 0, 1)
    tiles = np.where(unrolled & moves, sweeps, 1).prod(axis=1)
    held = tiles[0] + np.where(paths.count[: len(tiles)] > 0, tiles, np.inf).min(axis=0)
    sums = paths.span(paths.in_reduction & moves)
    counts = zip(Arithmetic._fields, paths.arithmetic, strict=True)
    return {
        **{f"arithmetic.{name}": 2 * _log(1 + count) for name, count in counts},
        "arithmetic.accumulates": paths.accumulates,
        "arithmetic.accesses": 2 * _log(1 + paths.count.sum(axis=0)),
        "statement.guarded": paths.guarded,
        "statement.prefetches": paths.prefetches,
        **{f"option.{name}": np.log2(1 + paths.option(name)) for name in OPTIONS},
        "statement.of_blocks": paths.option("warps") > 0,
        "statement.own_runs": _log(paths.span(own)),
        "statement.depth": _log(paths.span(own & ~moves)),
        "statement.lanes": 2 * _log(lanes * paths.item_bytes[0] / target.vector_bytes),
        "statement.ragged": is_ragged(paths),
        "statement.sums": 2 * _log(sums * paths.item_bytes[0] / target.vector_bytes),
        "statement.rolled": 2 * _log(paths.span(paths.in_reduction & ~unrolled & ~in_lanes)),
        "statement.registers": np.minimum(tiles[0] / target.registers, 2),
        "statement.crowding": np.clip((held + 1 - target.registers) / 3, -1, 1),
        "statement.unrolled": _log(paths.span(unrolled)),
        "statement.unrolled_depth": 2 * _log(paths.span(unrolled & ~moves)),
        "statement.unroll_limit": _log(1 + limit),
        "statement.tasks": _log(paths.span(spread) / target.cores),
        "statement.threads": _log(threads),
        "statement.idle_lanes": -threads % (target.vector_bytes / 4) / threads * (threads > 1) / 4,
        "statement.own_steps": _log(paths.span(~spread & ~across)) / 2,
        "statement.own_outputs": _log(paths.span(~spread & ~across & moves)),
        "footprint.written": _log(_written_bytes(paths)) - 1,
        "prior.issue": 2 * _log(1 + bound.compute_cycles / paths.outer[-1] * lanes),
        "prior.memory": 2 * _log(1 + bound.memory_cycles / bound.compute_cycles),
        "prior.imbalance": 4 * _log(bound.imbalance),
        "prior.cold": 2 * _log(1 + 8 * bound.cold.cycles / bound.compute_cycles),
        "prior.cold_waiting": 2 * _log(1 + 8 * bound.cold.waiting_cycles / bound.compute_cycles),
        "cold.passes": _log(1 + bound.cold.passes),
        "cold.readers": bound.cold.readers / target.cores,
        "target.cores": np.log2(target.cores) / 4,
        "target.vector": np.log2(target.vector_bytes) / 8,
        **kind_columns(target.kind),
        **_by_access(
            paths,
            {
                "stride.lanes": _log(1 + paths.innermost(in_lanes, strides)),
                "stride.threads": _log(1 + paths.innermost(across, strides)),
                "overhang": overhang * paths.scope("global")[: len(strides)],
                "tile": np.minimum(tiles / 8, 2),
                "dtype": paths.item_bytes / 8,
                "scope": paths.scope_code / 2,
                "cold": paths.cold,
            },
        ),
    }
