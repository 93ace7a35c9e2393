"""What is known of a group of stages before it has a kernel: its buffers, and roughly its time."""

from __future__ import annotations

from functools import cached_property
from math import prod

from nltsp.cost.priors.kinds import prior_of
from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import size_of, varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Buffer, Load
from nltsp.ir.values.queries import loads
from nltsp.runtime.ranges import Ranges
from nltsp.schedule.patterns import chooses, is_padded, operations
from tuner.graph.graph import Opaque, written
from tuner.graph.memory.flow import LayerUse
from tuner.graph.passes.bands import Span, spans_of
from tuner.graph.passes.fusion import Group, is_heavy
from tuner.graph.views import in_place, is_affine, shape_of

# The time of a call itself: to wake the threads, and to wait for the last.
CALL_US = 4.0
# The slowdown of a stage that divides its indices, or whose vectors run along a sliding window.
_AWKWARD = 2


def nodes_of(group: Group | Opaque) -> tuple[Stage | Opaque, ...]:
    return (group,) if isinstance(group, Opaque) else group


class Unit:
    """A group of stages as the memory search sees it: its buffers and its estimated time.

    `work_us` is proportional to the rows computed, and `weights_us` is paid by each call. Sizes and
    times are those at the top of any `ranges`.
    """

    def __init__(
        self, group: Group | Opaque, constants: frozenset[str], target: Target, ranges: Ranges
    ) -> None:
        self.group, self._constants, self._cores = group, constants, target.cores
        self._ranges = ranges
        self.sizes = {b.name: self._bytes(b) for b in written(nodes_of(group)[-1])}
        stages = () if isinstance(group, Opaque) else group
        seen = group.inputs if isinstance(group, Opaque) else ()
        seen += tuple(load.buffer for stage in stages for load in loads(stage.value))
        read = {b.name: self._bytes(b) for b in seen}
        for stage in stages:
            read.pop(stage.name, None)
        for stage in stages:
            # Of a table, only the rows that are looked up are read.
            read = dict.fromkeys(stage.tables, self._bytes(stage.buffer)) | read
        self._reads = frozenset(read.keys() - constants)
        flops_a_us, self.bytes_a_us = prior_of(target.kind).ceilings(
            target, DType.FLOAT32.item_bytes
        )
        moved = sum(self.sizes.values()) + sum(read[name] for name in self._reads)
        flops = sum(ranges.largest(operations(s)) * _AWKWARD ** _is_awkward(s) for s in stages)
        self.work_us = flops / flops_a_us + moved / self.bytes_a_us
        self.weights_us = sum(read[name] for name in read.keys() & constants) / self.bytes_a_us
        self.time_us = self.work_us + self.weights_us + CALL_US

    def _bytes(self, buffer: Buffer) -> int:
        return self._ranges.largest(size_of(buffer.size_bytes))

    @cached_property
    def call(self) -> LayerUse:
        if isinstance(self.group, Opaque):
            return LayerUse(self._reads, tuple(self.sizes))
        return LayerUse(
            self._reads, tuple(self.sizes), self._scratch(self.group), self._spare(self.group)
        )

    @cached_property
    def cuts(self) -> list[dict[str, Span]]:
        """The unit's spans, for each dimension along which it can be computed in bands."""
        if isinstance(group := self.group, Opaque):
            return []
        shape = shape_of(group[-1].buffer)
        long = [at for at, extent in enumerate(shape) if not varies(extent) and extent > 1]
        return [*filter(None, (spans_of(group, at, self._constants, self._ranges) for at in long))]

    def _scratch(self, group: Group) -> int:
        """The estimated bytes of a group's intermediate results.

        Padding can be inlined, and a sum stays in registers. Of other stages, each core needs a
        row.
        """
        inner = [s for s in group[:-1] if not is_heavy(s) and not is_padded(s.value)]
        size_bytes = sum(self._bytes(stage.buffer) for stage in inner)
        if varies(*(shape := shape_of(group[-1].buffer))):
            rows = self._ranges.largest(prod(shape[:-1])) or 1
        elif size_bytes and self.cuts and (own := self.cuts[0][group[-1].name]).slabs == 1:
            rows = own.extent
        else:
            return size_bytes
        return size_bytes * min(self._cores, rows) // rows

    def _spare(self, group: Group) -> frozenset[str]:
        """The inputs that the result may overwrite, because they are read only elementwise."""
        *before, last = group
        if last.reduce or chooses(last):
            return frozenset()
        others = {
            load.buffer.name
            for load in loads(last.value)
            if not in_place(load, last) or load.dtype.item_bytes != last.buffer.dtype.item_bytes
        }
        others.update(last.tables, *(stage.reads for stage in before))
        return (last.reads & self._reads) - others


def _is_awkward(stage: Stage) -> bool:
    long = [axis.name for axis in stage.axes if axis.extent != 1]
    if not (long and is_heavy(stage)):
        return not is_affine(stage.value)
    reducing = {axis.name for axis in stage.reduce}

    def slides(load: Load) -> bool:
        return any(long[-1] in index.names and index.names & reducing for index in load.index)

    return not is_affine(stage.value) or any(map(slides, loads(stage.value)))
