"""The product of two tiles, shared out among a block's warps and their lanes."""

from collections.abc import Sequence
from dataclasses import dataclass

from nltsp.ir.chips.gpu import MAX_REGISTERS, REGISTERS_OF_A_CORE, GpuChip
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For, LoopKind, Node, Store, wrap
from nltsp.ir.values.nodes import Buffer, Const, Load, apply, cast
from nltsp.schedule.draft import Draft
from nltsp.schedule.sketch import Limit
from tuner.backends.gpu.staging import Staged
from tuner.backends.gpu.work import Loops, fused, span

_MIN_THREADS, _MAX_THREADS = 64, 512
_SPARE_REGISTERS = 32


@dataclass(frozen=True)
class LaneResults:
    """A thread's results, one at each iteration of the `loops`.

    That one is the `load`, and lies at these `positions` among the block's rows and columns.
    """

    loops: list[For]
    positions: tuple[Index, Index]
    load: Load


class WarpTiles:
    """The statements that multiply two `sides`, and add the products to the registers `acc`."""

    def __init__(self, make: Loops, name: str, sides: Sequence[Staged], chip: GpuChip) -> None:
        self._make, self.sides, self._chip = make, sides, chip
        self._unit = unit = sides[0].instruction
        self.warps = [make.threads(f"{n}.1", s.warps) for n, s in zip("mn", sides, strict=True)]
        self.lanes = [make.threads(f"{n}.3", s) for n, s in zip("mn", unit.lanes, strict=True)]
        self.threads = self.warps + self.lanes
        results = product(side.tiles for side in sides) * unit.results[0] * unit.results[1]
        self.acc = Buffer(f"{make.stage}.{name}", unit.sums, (span(self.threads), results), "local")

    def instructions(self, depth: Index) -> Index:
        """About how many instructions multiply so much of the depth."""
        return self.acc.shape[1] * depth // (self._unit.depth * self._unit.depth_lanes)

    def clear(self) -> tuple[Node, ...]:
        each = self._make.of("acc", self.acc.shape[1])
        zero = Store(self.acc.at(fused(*self.threads), fused(each)), Const(0, self.acc.dtype))
        return wrap([*self.threads, each], zero)

    def step(self, depth: Index) -> For:
        """The loop that covers so much of the depth, in steps of what the lanes hold."""
        return self._make.of("k.2", depth // (self.sides[0].held * self._unit.depth_lanes))

    def read(self, which: int, turn: Index, step: For) -> tuple[Node, ...]:
        """The loops in which each lane loads its fragments of one side, for one step."""
        make, unit = self._make, self._unit
        lanes, place, part = self.lanes, fused(self.lanes[which]), Index()
        if unit.depth_lanes > 1:
            lanes = [
                make.threads("place", unit.side(which)),
                make.threads("part", unit.depth_lanes),
            ]
            place, part = map(fused, lanes)
            lanes = lanes if unit.name == "MMA" else lanes[::-1]
        warp = fused(self.warps[which])
        return self.sides[which].read(self.warps + lanes, turn, fused(step), warp, place, part)

    def multiply(self) -> tuple[Node, ...]:
        """The loops in which the warps multiply the fragments of one step."""
        make, unit, (rows, columns) = self._make, self._unit, self.sides
        outer = [
            make.of("k.3", rows.held // unit.depth),
            make.of("m.2", rows.tiles // unit.row_tiles),
            make.of("n.2", columns.tiles),
        ]
        sizes = unit.row_tiles, *unit.results, unit.depth_lanes, unit.depth
        names = "m.5", "m.4", "n.4", "k.4", "k.5"
        inner = [make.of(*each, LoopKind.TENSOR) for each in zip(names, sizes, strict=True)]
        tiles, thread = (fused(outer[1], inner[0]), fused(outer[2])), fused(*self.threads)
        operands = []
        for which, side in enumerate(self.sides):
            holder = thread
            if unit.depth_lanes > 1:
                lane = unit.holder(fused(self.lanes[which], inner[1 + which]), fused(inner[3]))
                holder = fused(*self.warps) * self._chip.lanes + lane
            register = side.register(tiles[which], fused(outer[0], inner[4]))
            operands.append(
                cast(side.fragments(span(self.threads)).at(holder, register), unit.sums)
            )
        acc = self.result((tiles[0], fused(inner[1])), (tiles[1], fused(inner[2])))
        store = Store(acc, apply("mul", *operands), (), "add", intrinsic=unit.macro)
        return wrap([*self.threads, *outer, *inner], store)

    def result(self, row: tuple[Index, Index], column: tuple[Index, Index]) -> Load:
        """One of a lane's accumulators. Each side gives a tile, and one of the lane's places."""
        rows, columns = self._unit.results
        tile = row[0] * self.sides[1].tiles + column[0]
        return self.acc.at(fused(*self.threads), (tile * rows + row[1]) * columns + column[1])

    def results(self, along: int = 1) -> LaneResults:
        """All of a thread's results, in vectors `along` the columns, or with 0 the rows."""
        make, across, counts = self._make, 1 - along, self._unit.results
        outer, inner = self.sides[across], self.sides[along]
        first, second = "mn"[across], "mn"[along]
        tile, place = make.of(f"{first}.2", outer.tiles), make.of(f"{first}.4", counts[across])
        groups = make.of(f"{second}.2", inner.tiles // inner.group)
        lane = make.of(f"{second}.4", inner.group * counts[along], LoopKind.VECTOR)
        warps, first_tile = [*map(fused, self.warps)], fused(groups) * inner.group
        starts = [fused(each) * count for each, count in zip(self.lanes, counts, strict=True)]
        slow = outer.position(warps[across], fused(tile), starts[across] + fused(place))
        fast = inner.position(warps[along], Index(), starts[along])
        fast += first_tile * self._unit.side(along) + fused(lane)
        own = (fused(tile), fused(place))
        other = first_tile + fused(lane) % inner.group, fused(lane) // inner.group
        load = self.result(own, other) if along else self.result(other, own)
        return LaneResults(
            [tile, place, groups, lane], (slow, fast) if along else (fast, slow), load
        )


def limit_resources(
    draft: Draft, chip: GpuChip, threads: Index, registers: Index, sides: Sequence[Staged]
) -> Index:
    """Add the limits of a block with these tiles, and return how many blocks fit in a core."""
    shared = sum((side.shared.size_bytes for side in sides), Index())
    registers += _SPARE_REGISTERS
    draft.limits += [
        *(limit for side in sides for limit in side.limits(threads)),
        Limit("shared memory", shared, chip.shared_kib << 10),
        Limit("threads", threads, _MAX_THREADS, False),
        Limit("threads short of the least", _MIN_THREADS - threads, 0, False),
        Limit("registers", registers, MAX_REGISTERS, False),
        Limit("registers of a block", registers * threads, REGISTERS_OF_A_CORE, False),
    ]
    by_memory = Index.of(chip.shared_kib << 10) // shared
    return by_memory.min(Index.of(REGISTERS_OF_A_CORE) // (registers * threads))
