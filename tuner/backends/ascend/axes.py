"""The axes of a stage as Ascend's rules see them: merged wherever memory runs straight on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import takewhile

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.chips.ascend import FRACTAL
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import is_sure, nominal, planned, varies
from nltsp.ir.values.nodes import Buffer, IndexValue, Load, Select, Value
from nltsp.ir.values.queries import accesses, load_occurrences, loads, names, walk
from nltsp.ir.values.rewriting import rewrite
from nltsp.schedule.epilogue import FusedStage
from nltsp.schedule.patterns import factors, is_padded, stride
from nltsp.schedule.steps import Merge


@dataclass(frozen=True)
class MergedAxis:
    """One loop after merging. `strides` has the last write's stride, then one for each load.

    A `Shape` has plain numbers here, with stand-ins for any that follow from a call's sizes.
    """

    name: str
    extent: int
    strides: tuple[int, ...]
    guards: frozenset[Index]
    is_open: bool = False

    @property
    def is_ranged(self) -> bool:
        """Whether each guard holds on one range of the axis, as a block's mask must."""
        return all(guard.is_affine for guard in self.guards)


@dataclass(frozen=True)
class Shape:
    """A stage's merged axes, and the steps that merge them.

    The first `factors` loads are the operands of a sum of products, if the stage is one.
    """

    spatial: list[MergedAxis]
    reduce: list[MergedAxis]
    merges: list[Merge]
    factors: int

    @staticmethod
    def of(fused: FusedStage, algorithm: Algorithm, merging: bool = True) -> Shape:
        stage, touched = fused.stage, _accesses(fused)
        choices = [node for node in walk(fused.store(stage.value).value) if type(node) is Select]
        guards = [*stage.guards, *(guard for choice in choices for guard in choice.guards)]
        merges: list[Merge] = []
        # What is loaded on either side of a choice is kept inside its array, index by index.
        fenced = {
            name
            for choice in choices
            if not is_padded(choice)
            for index in (index for load in accesses(choice) for index in load.index)
            if any(index.loops & guard.loops for guard in choice.guards)
            for name in index.loops
        }

        def shorter(run: MergedAxis) -> set[str]:
            """The outer taps of a window copy, which may stay in the guards of a merged line."""
            outer = takewhile(lambda axis: axis.name != run.name, stage.axes)
            return {
                a.name
                for a in outer
                if stage.name in algorithm.kept and is_sure(run.extent - 1 - a.extent)
            }

        def runs(axes: tuple[Axis, ...]) -> list[MergedAxis]:
            units, found = list[MergedAxis](), list[MergedAxis]()
            for axis in axes:
                strides = tuple(stride(access, axis) for access in touched)
                own = frozenset(guard for guard in guards if axis.name in guard.names)
                run = MergedAxis(axis.name, axis.extent, strides, own)
                outer = found[-1] if found and merging and axis.extent != 1 else None
                is_free = outer and fenced.isdisjoint([outer.name, axis.name])
                if outer and is_free and _runs_on(outer, run, shorter(outer)):
                    merges.append(Merge(stage.name, outer.name, run.name))
                    name, extent = f"{outer.name}_{run.name}", outer.extent * run.extent
                    found[-1] = MergedAxis(name, extent, strides, outer.guards)
                else:
                    (found if axis.extent != 1 else units).append(run)
            return [*map(_in_numbers, units + found)]

        # The cube's operands are padded by their loads' masks alone.
        own = {axis.name for axis in stage.axes + stage.reduce}
        masked = all(names(each) & own == loads(each)[0].address.loops for each in factors(stage))
        types = {loads(each)[0].dtype for each in factors(stage)}
        is_byte = types == {DType.INT8} and stage.value.dtype is DType.INT32
        suits = is_byte or all(x.dtype.is_float for x in walk(stage.value))
        operands = len(factors(stage)) if masked and suits else 0
        return Shape(runs(stage.axes), runs(stage.reduce), merges, operands)

    def cube_axes(self) -> tuple[MergedAxis, MergedAxis, MergedAxis] | None:
        """The rows, depth and columns of a product whose blocks can be copied whole, or None."""
        if not self.factors:
            return None
        sides = [
            [run for run in self.spatial if run.strides[own] and not run.strides[other]]
            for own, other in ((1, 2), (2, 1))
        ]
        depths = [run for run in self.reduce if run.strides[1] and run.strides[2]]
        if not (all(sides) and depths):
            return None
        depth = depths[-1]
        left, right = (
            side[-1] if depth.strides[own] == 1 else _along_memory(side, own)
            for own, side in enumerate(sides, 1)
        )
        if any(
            not side.is_ranged or not depth.is_ranged or side.guards & depth.guards
            for side in (left, right)
        ):
            return None
        if 1 in (left.extent, right.extent) and depth.extent < FRACTAL:
            return None  # Next to none of the cube would be used, as in a depthwise convolution.
        row, column = sorted((left, right), key=lambda run: (run.extent > 1, -run.strides[0]))
        if row.extent == 1 < column.extent and column.strides[0] != 1:
            return None
        if column.extent > 1 and self.spatial[-1] != column:
            return None
        for operand, side in ((1, left), (2, right)):
            moving = [run.strides[operand] for run in (side, depth) if run.extent > 1]
            if moving and min(moving) != 1 and len(moving) == 2:
                return None
        return row, depth, column


def _in_numbers(run: MergedAxis) -> MergedAxis:
    strides = tuple(map(nominal, run.strides))
    return MergedAxis(run.name, planned(run.extent), strides, run.guards, varies(run.extent))


def _along_memory(runs: list[MergedAxis], access: int) -> MergedAxis:
    """The last axis along which the access has the stride 1, or else the last of all."""
    return [runs[-1], *(run for run in runs if run.strides[access] == 1 < run.extent)][-1]


def _accesses(fused: FusedStage) -> list[Load]:
    """What the stage and its epilogue touch, in terms of the stage's own axes."""
    store, own = fused.store(fused.stage.value), load_occurrences(fused.stage.value)
    others = [load for load in (*accesses(store.value), *store.writes[:-1]) if load not in own]
    # An index that is used as a value must stay linear too, so it counts as an address.
    values = (node.index for node in walk(store.value) if isinstance(node, IndexValue))
    others += [Buffer.of("", DType.INT32, 1).at(index) for index in values if index.loops]
    return [store.writes[-1], *own, *others]


def _runs_on(outer: MergedAxis, inner: MergedAxis, taps: set[str]) -> bool:
    straight = all(a == b * inner.extent for a, b in zip(outer.strides, inner.strides, strict=True))
    own = [guard.substitute(dict.fromkeys(taps, 0)) for guard in outer.guards]
    plain = all(len(guard.names) == 1 and abs(guard.terms[0][1]) == 1 for guard in own)
    return straight and plain and outer.is_ranged and not inner.guards


def without_scalars(algorithm: Algorithm) -> Algorithm:
    """The algorithm with an axis of extent 1 for each scalar, because a block needs an axis."""

    def vector(buffer: Buffer) -> Buffer:
        return buffer if buffer.shape else replace(buffer, shape=(Index.of(1),))

    def changed(stage: Stage) -> Stage:
        unit = Axis("_unit", 1)

        def element(load: Load) -> Load:
            return load if load.index else vector(load.buffer).at(0 if stage.axes else unit.var)

        def change(node: Value) -> Value:
            return element(node) if isinstance(node, Load) else node

        (write, *more), value = map(element, stage.writes), rewrite(stage.value, change)
        axes = stage.axes or (unit,)
        return replace(stage, write=write, axes=axes, value=value, more_writes=tuple(more))

    inputs, outputs = (tuple(map(vector, each)) for each in (algorithm.inputs, algorithm.outputs))
    stages = tuple(map(changed, algorithm.stages))
    return replace(algorithm, inputs=inputs, outputs=outputs, stages=stages)
