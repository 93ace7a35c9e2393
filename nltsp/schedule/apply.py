"""Apply steps to an algorithm. The extents are symbolic, so this happens once for each sketch."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For, Nest, Node, Store
from nltsp.ir.values.nodes import Buffer, Load, Value, apart
from nltsp.ir.values.queries import loads
from nltsp.ir.values.rewriting import substitute
from nltsp.schedule import steps
from nltsp.schedule.epilogue import with_epilogue
from nltsp.schedule.intrinsics import INTRINSICS
from nltsp.schedule.stage_loops import StageLoops

# A load, the extents of the loops that run while its buffer is in place, and its guards.
_Read = tuple[Load, dict[str, Index], tuple[Index, ...]]


def schedule(algorithm: Algorithm, sequence: tuple[steps.Step, ...]) -> Nest:
    """The loop nest that the steps make of the algorithm."""
    state = _Schedule(algorithm)
    for step in sequence:
        state.apply(step)
    return state.nest()


class _Schedule:
    """An algorithm's stages while steps are applied to them."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        taken = {each.name for each in algorithm.inputs}
        taken |= {write.buffer.name for stage in algorithm.stages for write in stage.writes}
        self.plans = {stage.name: StageLoops(stage, taken) for stage in algorithm.stages}
        self.options: dict[str, Index] = {}

    def apply(self, step: steps.Step) -> None:
        if isinstance(step, steps.CompilerOption):
            self.options[step.name] = step.value
            return
        plan = self.plans[step.stage]
        if isinstance(step, steps.Inline | steps.FuseConsumer | steps.ComputeAt):
            tables = self.algorithm.tables
            if any(write.buffer.name in tables for write in plan.writes):
                raise ValueError(f"{step} would take away a buffer that is gathered from")
        match step:
            case steps.Inline():
                self._inline(plan)
            case steps.FuseConsumer():
                self._fuse_consumer(plan, self.plans[step.consumer])
            case steps.Split():
                self._split(plan, step)
            case steps.Merge():
                plan.merge(step.outer, step.inner)
            case steps.Reorder():
                if sorted(step.loops) != sorted(loop.name for loop in plan.loops):
                    raise ValueError(f"{step} does not name every loop once")
                plan.loops = [plan.loops[plan.position(name)] for name in step.loops]
            case steps.Annotate():
                for position in map(plan.position, step.loops):
                    plan.loops[position] = replace(plan.loops[position], kind=step.kind)
            case steps.ComputeAt():
                self._compute_at(plan, step)
            case steps.CacheWrite():
                plan.caches[step.above] = step.scope
            case steps.Pack():
                plan.packs.append(step)
            case steps.Tensorize():
                plan.tensorize(step.loop, INTRINSICS[step.intrinsic])

    def nest(self) -> Nest:
        constant = self.algorithm.constant_buffers
        setup: list[Node] = []
        body: list[Node] = []

        def lower(plan: StageLoops) -> tuple[Node, ...]:
            guests = [p for p in self.plans.values() if p.host and p.host[0] is plan]
            hosted = [(guest.host[1], lower(guest)) for guest in guests if guest.host]
            packed, nodes = plan.lower(hosted)
            setup.extend(packed)
            return nodes

        for name, plan in self.plans.items():
            if plan.host is None:
                nodes = lower(plan)
                (setup if name in constant else body).extend(nodes)
        algorithm, options = self.algorithm, tuple(self.options.items())
        return Nest(algorithm.inputs, algorithm.outputs, tuple(setup), tuple(body), options)

    def _inline(self, plan: StageLoops) -> None:
        del self.plans[plan.name]
        for write, value in zip(plan.writes, apart(plan.value), strict=True):
            for reader in self.plans.values():
                reader.replace_loads(write.buffer.name, partial(_computed_at, plan, value))

    def _fuse_consumer(self, plan: StageLoops, consumer: StageLoops) -> None:
        store = with_epilogue(Store.of(plan.writes, plan.result), consumer.as_stage())
        plan.writes, plan.result = store.writes, store.value
        # The fused stage runs where the consumer did, when all its other operands are ready.
        del self.plans[plan.name]
        self.plans = {
            (plan.name if p is consumer else name): (plan if p is consumer else p)
            for name, p in self.plans.items()
        }

    def _split(self, plan: StageLoops, step: steps.Split) -> None:
        position = plan.position(step.loop)
        loop = plan.loops[position]
        extents = (loop.extent.ceil_div(product(step.factors)), *step.factors)
        parts = [For(f"{loop.var}.{level}", extent) for level, extent in enumerate(extents)]
        whole = Index()
        for part in parts:
            whole = whole * part.extent + Index.of(part.var)
        plan.loops[position : position + 1] = parts
        if loop.var in plan.reducing:
            plan.reducing |= {part.var for part in parts}
        plan.substitute({loop.var: whole})
        plan.guard(loop.extent - 1 - whole)

    def _compute_at(self, plan: StageLoops, step: steps.ComputeAt) -> None:
        host = self.plans[step.host]
        plan.host = (host, step.loop)
        buffers = [write.buffer for write in plan.writes]
        anchor = host.loops[host.position(step.loop)]
        reads = list[_Read]()
        for reader in self.plans.values():
            for load in loads(reader.value) + loads(reader.result):
                if load.buffer in buffers:
                    path = reader.path()
                    inner = path[path.index(anchor) + 1 :]
                    # With fixed sizes a block is whole tiles, or is not along a tile's axis.
                    guards = reader.guards if self.algorithm.dimensions else ()
                    reads.append((load, {loop.var: loop.extent for loop in inner}, guards))
        region = [_region(buffers[0], d, reads) for d in range(len(buffers[0].shape))]
        origin, shape = (tuple(pair[side] for pair in region) for side in (0, 1))

        def shifted(load: Load) -> Load:
            part = replace(load.buffer, shape=shape, scope=step.scope)
            return part.at(*(at - start for at, start in zip(load.index, origin, strict=True)))

        for reader in self.plans.values():
            for buffer in buffers:
                reader.replace_loads(buffer.name, shifted)
        # The loops of a dense stage match its dimensions, fused consumers included.
        for position, (start, extent) in enumerate(zip(origin, shape, strict=True)):
            loop = plan.loops[position]
            plan.loops[position] = replace(loop, extent=extent)
            absolute = start + Index.of(loop.var)
            plan.substitute({loop.var: absolute})
            plan.guard(absolute)
            plan.guard(loop.extent - 1 - absolute)
        plan.writes = tuple(map(shifted, plan.writes))


def _computed_at(plan: StageLoops, value: Value, load: Load) -> Value:
    return substitute(value, plan.bind(load))


def _reach(index: Index, inner: dict[str, Index], guards: tuple[Index, ...]) -> tuple[Index, Index]:
    """An index's bounds. A tile that overhangs its block reads only as far as its guard allows."""
    low, high = index.bounds(inner)
    ends = (guard + index for guard in guards)
    return low, next((end for end in ends if not _has_loops(end - low)), high)


def _has_loops(index: Index) -> bool:
    return any(":" in name for name in index.names)


def _region(buffer: Buffer, dimension: int, reads: list[_Read]) -> tuple[Index, Index]:
    """Start and extent of what the reads cover of one dimension while their inner loops run."""
    whole = Index(), buffer.shape[dimension]
    ranges = [_reach(load.index[dimension], inner, guards) for load, inner, guards in reads]
    start, end = ranges[0]
    for low, high in ranges[1:]:
        if (low - start).names or (high - end).names:
            return whole
        start, end = start.min(low), -(-end).min(-high)
    extent = end - start + 1
    if _has_loops(extent) or not start.names:
        return whole
    return start, extent
