"""Stages that take their axes from one set, so that one loop nest can compute them all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod

from nltsp.ir.algorithm import Algorithm, Axis, Reducer, Stage
from nltsp.ir.index import Index
from nltsp.ir.values.nodes import Apply, Const, IndexValue, Load, Value, apart, operands_first
from nltsp.ir.values.queries import names
from nltsp.ir.values.rewriting import substitute, substitute_load
from nltsp.schedule.patterns import factors

# The number of the program that takes a partial sum.
PROGRAM = "p"


@dataclass(frozen=True)
class Shares:
    """How programs share a sum: each of `count` takes `size` steps of `axis`, or what is left."""

    axis: str
    count: int
    size: int


@dataclass(frozen=True, eq=False)
class StageGroup:
    """Reductions, and the results that use them. Equal nodes of different stages are one node.

    `totals` maps the element that each reduction writes to its stage. No other element of a total
    is read, and all reduce the same axes. With `on_cube` there is one total, a sum of products.

    Each stage here has one result. A result's value is converted as it is stored, so it has no
    outer cast. A result that reduces is a partial sum. Its axes have their whole extents, and its
    address depends on `PROGRAM`.
    """

    totals: Mapping[Load, Stage]
    results: tuple[Stage, ...]
    on_cube: bool = False
    shares: Shares | None = None

    @staticmethod
    def of(algorithm: Algorithm, on_cube: bool) -> StageGroup | None:
        """The algorithm's stages as a group, or None if they are not of that form."""
        if algorithm.dimensions or any(map(algorithm.is_update, algorithm.stages)):
            return None
        if any(isinstance(stage.combine, Reducer) for stage in algorithm.stages):
            return None
        stages = [
            replace(stage, write=write, value=value, more_writes=())
            for stage in algorithm.stages
            for write, value in zip(stage.writes, apart(stage.value), strict=True)
        ]
        results = [stage for stage in stages if algorithm.is_output(stage)]
        totals = {stage.write: stage for stage in stages if not algorithm.is_output(stage)}
        shares = {_shares_of(stage) for stage in results if stage.reduce or stage.guards}
        if None in shares or len(shares) > 1:
            return None
        share = next(iter(shares), None)
        group = StageGroup(totals, tuple(_whole(s, share) for s in results), on_cube, share)
        reads = {load.buffer for load in group.loads}
        return group if reads <= {*algorithm.inputs} and group._is_one_nest() else None

    def _is_one_nest(self) -> bool:
        every = {axis for stage in self.stages for axis in stage.axes + stage.reduce}
        reduced = {frozenset(stage.reduce) for stage in self.reductions}
        summed = {frozenset(stage.reduce) for stage in self.results if stage.reduce}
        if len({PROGRAM, *(axis.name for axis in every)}) <= len(every):
            return False
        if len(reduced) > 1 or len(summed) > 1:
            return False
        if not all(isinstance(node, Apply | Const | IndexValue | Load) for node in self.nodes):
            return False
        if not all(stage.reduce and not stage.guards for stage in self.reductions):
            return False
        if not all(i.is_affine and all(step > 0 for _, step in strides(i)) for i in self.indices):
            return False
        products = [len(stage.reduce) == 1 and bool(factors(stage)) for stage in self.reductions]
        return not self.on_cube or (products == [True] and not summed)

    @cached_property
    def nodes(self) -> list[Value]:
        """The nodes that the results need, operands first. A total follows what it reduces."""
        found = dict[Value, None]()

        def visit(value: Value) -> None:
            for node in operands_first(value, found.__contains__):
                if node not in found and (stage := self.reduction(node)):
                    visit(stage.value)
                found[node] = None

        for result in self.results:
            visit(result.value)
        return [*found]

    def reduction(self, node: Value) -> Stage | None:
        """The stage that computes the node, if the node is a total."""
        return self.totals.get(node) if isinstance(node, Load) else None

    @cached_property
    def reductions(self) -> list[Stage]:
        return [*filter(None, map(self.reduction, self.nodes))]

    @property
    def stages(self) -> list[Stage]:
        return [*self.reductions, *self.results]

    @cached_property
    def loads(self) -> list[Load]:
        """The loads of the algorithm's inputs."""
        return [n for n in self.nodes if isinstance(n, Load) and n not in self.totals]

    @cached_property
    def accesses(self) -> list[Load]:
        return [*self.loads, *(result.write for result in self.results)]

    @property
    def indices(self) -> list[Index]:
        """The addresses, and the indices that are used as data."""
        values = [node.index for node in self.nodes if isinstance(node, IndexValue)]
        return [access.address for access in self.accesses] + values

    @cached_property
    def extents(self) -> dict[str, int]:
        """The extent of every axis, and of `PROGRAM` once there are shares."""
        found = {a.name: a.extent for stage in self.stages for a in stage.axes + stage.reduce}
        return found | ({PROGRAM: self.shares.count} if self.shares else {})

    @cached_property
    def axes(self) -> list[str]:
        """The names of all axes but `depth`, sorted, which is the order of their loops."""
        return sorted(self.extents.keys() - {PROGRAM, self.depth}, key=lambda n: (len(n), n))

    @cached_property
    def depth(self) -> str:
        """The axis that the cube sums over. It is empty for a group on the vector cores."""
        return self.reductions[0].reduce[0].name if self.on_cube and self.reductions else ""

    @cached_property
    def inner(self) -> frozenset[str]:
        """The axes that the vector cores' reductions run over."""
        return frozenset(a.name for stage in self.reductions for a in stage.reduce) - {self.depth}

    @cached_property
    def summed(self) -> frozenset[str]:
        """The axes that the partial sums run over."""
        return frozenset(axis.name for result in self.results for axis in result.reduce)

    @cached_property
    def along(self) -> dict[Value, frozenset[str]]:
        """The axes that each node depends on."""
        found = dict[Value, frozenset[str]]()
        for node in self.nodes:
            own = frozenset[str]() if node.operands else names(node)
            found[node] = own.union(*(found[operand] for operand in node.operands))
        return found

    def count(self, access: Load) -> int:
        """How many elements the access touches."""
        return prod(self.extents[name] for name in access.address.names)

    def size_bytes(self, access: Load) -> int:
        return access.dtype.size_bytes(self.count(access))


def share_of(extent: int, programs: int) -> int:
    """How much of an axis each program takes, rounded up so that some tiles divide it."""
    unit = 1 << max((extent // programs // 16).bit_length() - 1, 0)
    return ceil(extent / programs / unit) * unit


def strides(index: Index) -> Iterator[tuple[str, int]]:
    """Each axis of an affine index, with its step."""
    return ((str(names[0]), weight) for names, weight in index.terms if names)


def _shares_of(stage: Stage) -> Shares | None:
    """The shares of a sum that is split with a guard, and has the programs as its first axis."""
    if len(stage.guards) != 1 or not stage.axes or stage.combine != "add":
        return None
    (guard,), program = stage.guards, stage.axes[0]
    for axis in stage.reduce:
        if guard == guard.offset - (program.var * axis.extent + axis.var):
            return Shares(axis.name, program.extent, axis.extent)
    return None


def _whole(result: Stage, shares: Shares | None) -> Stage:
    """The result in the form of `StageGroup.results`: with no outer cast, and with whole axes."""
    if isinstance(result.value, Apply) and result.value.op == "cast" and not result.reduce:
        return replace(result, value=result.value.args[0])
    if not (shares and result.reduce):
        return result
    program, whole = result.axes[0].name, Axis(shares.axis, result.guards[0].offset + 1)
    return Stage(
        substitute_load(result.write, {program: Index.of(PROGRAM)}),
        result.axes[1:],
        substitute(result.value, {program: Index()}),
        tuple(whole if axis.name == whole.name else axis for axis in result.reduce),
    )
