"""Choose the tiles to interpret where all of them would take too long, and say what they write.

With one program for each tile, any tile of the exported source can be run alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from nltsp.codegen.triton.blocks import BLOCK_KINDS
from nltsp.codegen.triton.source import TritonKernel
from nltsp.ir.index import Factor, Index, Number
from nltsp.ir.nest import For, LoopKind, adjacent, stores
from nltsp.ir.values.nodes import Load
from nltsp.ir.values.queries import gathers, loads
from nltsp.runtime.arrays import Array

_CHUNK = 1 << 22


@dataclass(frozen=True)
class TileSample:
    """The tiles to run in each launch, and the addresses in the output that must then be right."""

    tiles: list[list[int]]
    written: Array


def sample(launches: Sequence[TritonKernel], steps: int) -> TileSample | None:
    """The first and last tiles of the last kernel and those that they depend on, or None for all.

    `steps` is about how many steps on a small block there is time for.
    """
    total = sum(launch.tiles * steps_of(launch) for launch in launches)
    *earlier, last = launches
    few = min(max(last.tiles * steps // total // 6, 1), last.tiles)
    ends = sorted({*range(few), *range(last.tiles - few, last.tiles)})
    if total <= steps or len(ends) == last.tiles:
        return None
    needed: dict[str, Array] = {}
    tiles = [ends]
    for reader, writer in zip(launches[::-1], earlier[::-1], strict=False):
        _mark_reads(reader, tiles[0], earlier, needed)
        tiles.insert(0, _writers(writer, needed))
    path, result = list(stores(last.region))[-1]
    addresses, *margins = (
        _values(last, path, index, np.array(ends))
        for index in (result.write.address, *_inside(result.write))
    )
    inside = np.all([np.broadcast_to(margin, addresses.shape) >= 0 for margin in margins], axis=0)
    return TileSample(tiles, addresses[inside])


def _inside(access: Load) -> list[Index]:
    """Indices that are not negative while the access is inside its buffer.

    They are computed here because the kernel's own guards are not trusted.
    """
    return [size - 1 - at for at, size in zip(access.index, access.buffer.shape, strict=True)]


def steps_of(launch: TritonKernel) -> int:
    """The interpreter's steps for one tile. They grow with the statements and the block's size."""
    found = list(stores(launch.region))
    path = found[-1][0]
    sizes = [int(s.write.buffer.size) for _, s in found if s.write.buffer.scope != "global"]
    largest = max([*sizes, prod(int(f.extent) for f in path if f.kind in BLOCK_KINDS)])
    return launch.steps * (1 + largest // 8192) * (1 + len(found) // 6)


def _values(launch: TritonKernel, path: tuple[For, ...], index: Index, tiles: Array) -> Array:
    """The values of an index over a statement's loops, as an array of [tiles, iterations]."""
    outer = adjacent(launch.region, LoopKind.PARALLEL)[0]
    inner = path[len(outer) :]
    place = np.unravel_index(tiles, [int(loop.extent) for loop in outer]) if outer else ()
    grid = np.indices([int(loop.extent) for loop in inner]).reshape(
        len(inner), 1, -1 if inner else 1
    )
    positions = [*(at[:, None] for at in place), *grid]
    values: dict[Factor, Number] = {f.var: v for f, v in zip(path, positions, strict=True)}
    return np.broadcast_to(index.evaluate(values), (len(tiles), grid.shape[2]))


def _mark_reads(
    launch: TritonKernel, tiles: list[int], earlier: list[TritonKernel], needed: dict[str, Array]
) -> None:
    made = {list(stores(each.region))[-1][1].write.buffer.name for each in earlier}
    for path, store in stores(launch.region):
        for table in (x.place.buffer for x in gathers(store.value) if x.place.buffer.name in made):
            needed[table.name] = np.ones(int(table.size), bool)
        for load in (load for load in loads(store.value) if load.buffer.name in made):
            marks = needed.setdefault(load.buffer.name, np.zeros(int(load.buffer.size), bool))
            moving = tuple(
                f for f in path if f.kind is LoopKind.PARALLEL or f.var in load.address.names
            )
            for tile in tiles:
                addresses = _values(launch, moving, load.address, np.array([tile]))
                marks[addresses.clip(0, len(marks) - 1)] = True


def _writers(launch: TritonKernel, needed: dict[str, Array]) -> list[int]:
    """The tiles of a launch that write an element that is `needed`."""
    path, store = list(stores(launch.region))[-1]
    if (marks := needed.get(store.write.buffer.name)) is None:
        return []
    step = max(_CHUNK * launch.tiles // len(marks), 1)
    chunks = np.split(np.arange(launch.tiles), range(step, launch.tiles, step))
    found = [
        marks.take(_values(launch, path, store.write.address, chunk), mode="clip").any(axis=1)
        for chunk in chunks
    ]
    return [*map(int, np.flatnonzero(np.concatenate(found)))]
