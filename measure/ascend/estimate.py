"""Put a kernel to the vendor's performance model so that a search cannot cheat it.

The model reads everything between a kernel's first load and its last store as the body of its
innermost loop, and simulates program 0. So it is shown twins of the kernel that it reads rightly,
and their times are put together here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

from measure.ascend.chips import CHIPS, CUBE_FLOPS_PER_CYCLE, bytes_per_us
from measure.ascend.functions import NEAR_ZERO, OPERATIONS
from measure.ascend.printer import BLOCK_KINDS, Block, Printer, stride
from measure.ascend.source import Launch
from measure.verify import Problem
from nltsp.index import Index
from nltsp.nest import Node, Store, adjacent, stores, wrap
from nltsp.tree import Kind
from nltsp.value import ITEM_BYTES, Apply, Buffer, Const, Load, Value, loads, uncast

# The model's own time grows faster than the steps that it simulates.
_MAX_TILES, _MAX_STEPS = 6, 24
# The model knows no cost of starting a kernel. This is assumed for each one after the first: half
# of the shortest time in the vendor's own measurements.
_LAUNCH_US = 2.0
# A shorter row is assumed to take as long to copy as this.
_BURST_BYTES = 64
_FREE = ("exp2", "log", "log2", "log10", "sqrt", "rsqrt", "fabs", "floor", "ceil")


@dataclass(frozen=True)
class Twin:
    """A kernel to simulate on `programs` cores. Its time counts `weight` times."""

    text: str
    arguments: tuple[Buffer, ...]
    programs: int
    weight: float


class _TwinPrinter(Printer):
    # It takes these for free, so each is shown as a function that it has a price for.
    operations = OPERATIONS | {
        **dict.fromkeys(_FREE, "tl.exp({})"),
        "erf": "tl.exp(tl.exp(tl.exp(tl.exp({}))))",
        **dict.fromkeys(["min", "max"], "tl.maximum({}, {})"),
        # It fails on some selections, and prices the others as two operations.
        **dict.fromkeys(["select_lt", "select_le", "select_eq"], "(tl.maximum({} - {}, {}) + {})"),
        **{
            name: f"tl.maximum({{0}} * ({series}) - {{0}} * {radius}, {elsewhere})".replace(
                "tl.log", "tl.exp"
            )
            for name, (radius, series, elsewhere) in NEAR_ZERO.items()
        },
    }
    hidden_zero = "tl.program_id(0)"

    def _mask(self, guards: tuple[Index, ...], block: Block) -> str:
        """It would price a mask as arithmetic, where the device only shortens a copy."""
        return ""

    def _where(self, guards: tuple[Index, ...], block: Block, then: str, otherwise: str) -> str:
        return f"tl.maximum({then}, {otherwise})"

    def _reduce(self, block: Block, store: Store) -> None:
        super()._reduce(block, replace(store, guards=()))

    def _store(self, block: Block, store: Store) -> None:
        found = list(stores(self._region))
        has_steps = any(f.kind in (Kind.SERIAL, Kind.TENSOR) for path, _ in found for f in path)
        computes = any(
            isinstance(uncast(s.value), Apply)
            or (s.combine and any(f.var not in s.write.address.names for f in path))
            for path, s in found
        )
        reads = any(x.buffer.scope == "global" for _, s in found for x in loads(s.value))
        if reads and (has_steps or computes):
            super()._store(block, store)
            return
        # It prices a plain copy as free, and divides by zero if all folds to a constant.
        text, _ = self._exact(store.value, block, ())
        more = "0.0" if reads else "tl.program_id(0)"
        self._add(f"tl.store({self._pointer(store.write, block)}, {text} + {more})")


class _PartPrinter(_TwinPrinter):
    def _order(self, load: Load, block: Block) -> Block:
        """It would have a vector core transpose an operand, which the cube does as it loads."""
        staged = [s.value for _, s in stores(self._region) if s.write.buffer.scope == "shared"]
        own = super()._order(load, block)
        return [loop for loop in block if loop in own] if load in staged else own


class _StepPrinter(_TwinPrinter):
    def _exact(
        self, value: Value, block: Block, guards: tuple[Index, ...], other: float = 0
    ) -> tuple[str, str]:
        """What a step takes from outside its loop is a constant of the same shape."""
        if isinstance(value, Load) and value.buffer.scope == "local":
            shape = tuple(int(f.extent) if f.var in value.address.names else 1 for f in block)
            if value.buffer.name not in self._held:
                return f"tl.full({shape}, 0.37, tl.float32)", "float32"
        return super()._exact(value, block, guards, other)


def twins(launch: Launch, printer: type[Printer] = _TwinPrinter) -> list[Twin]:
    """A tile's last step with all that follows it, and then its other steps with nothing after."""
    shown = min(ceil(launch.tiles / launch.programs), _MAX_TILES)
    _, body = adjacent(launch.region, Kind.PARALLEL)
    found = [_twin(launch, shown, _with_steps(body, 1), 1, printer)]
    if launch.steps > 1:
        steps = max(min(launch.steps - 1, _MAX_STEPS), 2)
        rest = _without_epilogue(_with_steps(body, steps))
        found.append(_twin(launch, shown, rest, (launch.steps - 1) / steps, printer))
    return found


def part_twins(launch: Launch) -> list[Twin]:
    """For a part of a fused step. On the vector cores its steps may store.

    There the model leaves out the arithmetic of a sum that a loop carries, and otherwise only adds
    times up. So one step is shown, with no loop.
    """
    if launch.on_cube:
        return twins(launch, _PartPrinter)
    _, body = adjacent(launch.region, Kind.PARALLEL)
    found = [_twin(launch, 1, _with_steps(body, 1), 1)]
    for loop in (node for node in body if adjacent((node,), Kind.SERIAL)[0]):
        step = _alone(_with_steps((loop,), 1))
        found.append(_twin(launch, 1, step, launch.steps - 1, _StepPrinter))
    return found


def _twin(
    launch: Launch,
    shown: int,
    body: tuple[Node, ...],
    weight: float,
    kind: type[Printer] = _TwinPrinter,
) -> Twin:
    """With `shown` tiles for each program."""
    parallel, _ = adjacent(launch.region, Kind.PARALLEL)
    extents = [shown * launch.programs] + [1] * len(parallel)
    loops = [replace(f, extent=Index.of(e)) for f, e in zip(parallel, extents, strict=False)]
    printer = kind(wrap(loops, *body), replace(launch.program, varying=()))
    weight *= ceil(launch.tiles / launch.programs) / shown
    return Twin(printer.text("twin"), printer.arguments, launch.programs, weight)


def _alone(step: tuple[Node, ...]) -> tuple[Node, ...]:
    """What it adds to is summed up and stored."""
    own = {store.write.buffer for _, store in stores(step) if not store.combine}
    found: list[Node] = []
    for path, store in stores(step):
        if store.write.buffer in own:
            found += wrap(list(path), store)
            continue
        total = Buffer(store.write.buffer.name, "float32", (), "local").at()
        found += [
            Store(total, Const(0.0, "float32")),
            *wrap(list(path), replace(store, write=total)),
        ]
        found.append(Store(Buffer.of(f"{total.buffer.name}_out", "float32", 1).at(0), total))
    return tuple(found)


def _with_steps(body: tuple[Node, ...], steps: int) -> tuple[Node, ...]:
    changed: list[Node] = []
    for node in body:
        serial, inside = adjacent((node,), Kind.SERIAL)
        first = {loop.var: Index() for loop in serial[steps > 1 :]}
        loops = [replace(loop, extent=Index.of(steps)) for loop in serial[: steps > 1]]
        changed += wrap(loops, *(_substituted(each, first) for each in inside))
    return tuple(changed)


def _substituted(node: Node, values: dict[str, Index]) -> Node:
    if isinstance(node, Store):
        return node.substitute(values)
    return replace(node, body=tuple(_substituted(child, values) for child in node.body))


def _without_epilogue(body: tuple[Node, ...]) -> tuple[Node, ...]:
    """The sum is stored as it is, which the model takes for free after a loop."""
    total = next(store.write for _, store in stores(body) if store.combine)
    end = max(at for at, node in enumerate(body) if any(s.combine for _, s in stores((node,))))
    before, ((path, store),) = body[: end + 1], stores(body[-1:])
    write = replace(store.write, buffer=replace(store.write.buffer, dtype=total.dtype))
    return (*before, *wrap(list(path), Store(write, total)))


def roofline_us(problem: Problem, chip: str) -> float:
    """No kernel is faster than the cubes' peak, or than moving each argument once."""
    cubes_us = product_us(problem.flops, problem.inputs[0].item_bytes, chip)
    return max(cubes_us, problem.size_bytes / bytes_per_us(CHIPS[chip].memory))


def product_us(flops: int, item_bytes: int, chip: str) -> float:
    """At the cubes' peak. Their step in float32 is half as deep, and takes twice as long."""
    figures = CHIPS[chip]
    flops_per_us = figures.cube_cores * CUBE_FLOPS_PER_CYCLE * figures.clock_ghz * 1e3
    return flops * (item_bytes / 2) ** 2 / flops_per_us


def total_us(
    launches: Sequence[Launch], kernels_us: Sequence[float], problem: Problem, chip: str
) -> float:
    """The time of all of a program's kernels, given the sum of each one's twins."""
    total = _LAUNCH_US * (len(launches) - 1)
    for launch, time_us in zip(launches, kernels_us, strict=True):
        moved = sum(int(buffer.size_bytes) for buffer in launch.arguments)
        total += kernel_us(launch, time_us, moved, chip)
    return max(total, roofline_us(problem, chip))


def kernel_us(launch: Launch, twins_us: float, moved_bytes: int, chip: str) -> float:
    """The model gives each core its full bandwidth, even past the chip's."""
    return max(twins_us, moved_bytes / bytes_per_us(CHIPS[chip].memory), _copies_us(launch, chip))


def _copies_us(launch: Launch, chip: str) -> float:
    """The model prices a block by its bytes, however short the rows that it is gathered from."""
    moved = 0
    for path, store in stores(launch.region):
        steps = prod(int(loop.extent) for loop in path if loop.kind is Kind.SERIAL)
        for access in {store.write, *loads(store.value)}:
            lanes = [f for f in path if f.kind in BLOCK_KINDS and f.var in access.address.names]
            row, rows = 1, 1
            for loop in sorted(lanes, key=lambda f: stride(access, f)):
                joins = rows == 1 and stride(access, loop) == row
                row, rows = (row * int(loop.extent), 1) if joins else (row, rows * int(loop.extent))
            if access.buffer.scope == "global" and row * ITEM_BYTES[access.dtype] < _BURST_BYTES:
                moved += steps * rows * _BURST_BYTES
    figures = CHIPS[chip]
    rate = bytes_per_us(figures.to_l1 if launch.on_cube else figures.to_unified_buffer)
    return ceil(launch.tiles / launch.programs) * moved / rate
