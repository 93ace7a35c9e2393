"""Where a tile's prefetches go: once, ahead of the tile, and one for each cache line."""

import numpy as np

from nltsp.codegen.cpu.guards import Cases, Repeat, Resolved
from nltsp.ir.index import Factor, Index, Number
from nltsp.ir.nest import LoopKind, Store
from nltsp.ir.values.queries import loads

_CACHE_LINE = 64


def lines_ahead(node: Resolved) -> list[tuple[str, Index]]:
    """The buffer and address of each cache line to prefetch, if the node is a tile that does so."""
    tile: dict[str, Index] = {}
    while not isinstance(node, Store):
        if isinstance(node, Cases) and tile:
            node = node.branches[0][1]
        elif isinstance(node, Repeat) and node.loop.kind in (LoopKind.UNROLL, LoopKind.VECTOR):
            tile[node.loop.var], node = node.loop.extent, node.body[0]
        else:
            return []
    if node.prefetch is None:
        return []
    load = next(load for load in loads(node.value) if load.buffer.name == node.prefetch.buffer)
    first = load.address.substitute(dict.fromkeys(tile, 0))
    if not (inner := load.address - first).names <= tile.keys():
        return []
    grid: dict[Factor, Number] = dict(
        zip(tile, np.indices([*map(int, tile.values())]), strict=True)
    )
    start = first + int(node.prefetch.ahead_bytes) // load.dtype.item_bytes
    line = _CACHE_LINE // load.dtype.item_bytes
    lines = np.unique(inner.evaluate(grid) // line)
    return [(load.buffer.name, start + each * line) for each in lines.tolist()]
