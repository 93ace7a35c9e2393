"""A fused kernel: an algorithm that is one loop nest, on some of a step's buffers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from nltsp.ir import fingerprint
from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.target import Target
from nltsp.ir.validate import algorithm_faults
from nltsp.ir.values.nodes import Buffer, Load, cast, together
from nltsp.schedule.sketch import NestSketch
from tuner.algorithms.split_k import split
from tuner.backends.ascend.fused.group import PROGRAM, StageGroup, share_of, strides
from tuner.backends.ascend.fused.sketches import fused_sketches
from tuner.training.kernels.values import NewAxes, StageBuilder
from tuner.training.ops import View

# So many elements of half precision fill a line of the L2.
_SHORT_RUN = 256
_MAX_ELEMENTS = 2**31


@dataclass(frozen=True)
class FusedKernel:
    """A kernel's algorithm, and in `buffers` the step's number for each input and then each output.

    The algorithm names each after its place there, so like kernels have equal algorithms. Its
    buffers are flat, and only as long as it needs. `is_product` says that it has a matmul.
    """

    algorithm: Algorithm
    buffers: tuple[int, ...]
    is_product: bool = False

    @staticmethod
    def of(group: StageGroup, axes: NewAxes, programs: int) -> FusedKernel:
        """The kernel of a group over `element`s, on new axes. `programs` take its partial sums."""
        extents = {n: Index.of(e) for n, e in (group.extents | {PROGRAM: programs}).items()}
        sizes, read = dict[Buffer, int](), {load.buffer for load in group.loads}
        for access in group.accesses:
            end = int(access.address.bounds(extents)[1]) + 1
            sizes[access.buffer] = max(end, sizes.get(access.buffer, 0))
        own = {
            buffer: Buffer.of(f"{'x' if buffer in read else 'y'}{at}", buffer.dtype, size)
            for at, (buffer, size) in enumerate(sizes.items())
        }
        builder = StageBuilder(axes.extents)
        group = builder.group(builder.take(group, axes, own.__getitem__))
        results = [replace(s, value=cast(s.value, s.buffer.dtype)) for s in group.results]
        results = [_as_one([*run]) for _, run in groupby(results, lambda s: (s.axes, s.reduce))]
        if group.summed:
            axis = _shared_axis(group, programs)
            results = [_in_shares(s, axis, programs) if s.reduce else s for s in results]
        arrays, stages = tuple(own.values()), (*group.reductions, *results)
        algorithm = Algorithm("fused", arrays[: len(read)], arrays[len(read) :], stages)
        assert not (faults := [*algorithm_faults(algorithm)]), faults
        return FusedKernel(algorithm, tuple(map(number_of, own)), group.on_cube)

    @cached_property
    def group(self) -> StageGroup:
        group = StageGroup.of(self.algorithm, self.is_product)
        assert group, "the stages of a fused kernel are one loop nest"
        return group

    @cached_property
    def arrays(self) -> dict[int, Buffer]:
        """The algorithm's buffer for each of the step's."""
        return dict(zip(self.buffers, self.algorithm.inputs + self.algorithm.outputs, strict=True))

    @cached_property
    def reads(self) -> set[int]:
        return {*self.buffers[: len(self.algorithm.inputs)]}

    @cached_property
    def made(self) -> set[int]:
        return {*self.buffers[len(self.algorithm.inputs) :]}

    def accesses(self, buffer: int) -> list[Load]:
        """The elements of one of the step's buffers that the kernel reads or writes."""
        return [each for each in self.group.accesses if each.buffer == self.arrays.get(buffer)]

    @cached_property
    def plain(self) -> FusedKernel:
        """The kernel with each buffer numbered by its place. Like kernels are then equal."""
        return replace(self, buffers=tuple(range(len(self.buffers))))

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint.of_stages(self.algorithm.inputs, self.algorithm.stages)

    def sketches(self, target: Target, most_bytes: int | None = None) -> list[NestSketch]:
        """The kernel's sketches, the likeliest first. See `fused_sketches`."""
        return fused_sketches(self.algorithm, target, self.is_product, most_bytes)


def element(view: View, address: Index) -> Load:
    """An element of one of the step's buffers, which is flat here. A truth is stored as a byte."""
    dtype = DType.INT8 if view.dtype == DType.BOOL else DType(view.dtype)
    return Buffer.of(f"t{view.buffer}", dtype, _MAX_ELEMENTS).at(address)


def number_of(buffer: Buffer) -> int:
    """The step's number for the buffer of an `element`."""
    return int(buffer.name[1:])


def _as_one(stages: list[Stage]) -> Stage:
    """One stage with the results of these, which have the same axes."""
    value, more = together([stage.value for stage in stages]), (s.write for s in stages[1:])
    return replace(stages[0], value=value, more_writes=tuple(more))


def _shared_axis(group: StageGroup, programs: int) -> Axis:
    """The axis that the programs share out: the longest, unless that cuts runs too short."""
    runs = {name for x in group.loads for name, step in strides(x.address) if step == 1}

    def merit(axis: Axis) -> tuple[bool, int]:
        return axis.extent >= programs * (_SHORT_RUN if axis.name in runs else 0.5), axis.extent

    return max((Axis(n, group.extents[n]) for n in sorted(group.summed - group.inner)), key=merit)


def _in_shares(stage: Stage, axis: Axis, programs: int) -> Stage:
    """The partial sums of a stage whose addresses depend on `PROGRAM`. A later kernel adds them."""
    program, step = Axis(PROGRAM, programs), Axis(axis.name, share_of(axis.extent, programs))
    partial, _ = split(stage, axis, (program, step), stage.name, (program, *stage.axes))
    return replace(partial, write=stage.write, more_writes=stage.more_writes)
