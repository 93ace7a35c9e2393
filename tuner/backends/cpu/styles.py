"""List the styles in which the CPU's rules can sketch an algorithm, and say which are likely."""

from collections.abc import Iterator
from itertools import product as combinations
from itertools import starmap

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.target import Target
from nltsp.ir.values.queries import loads
from nltsp.schedule.patterns import (
    divides_indices,
    factors,
    fuse,
    is_movable,
    is_padded,
    long_axes,
)
from tuner.backends.cpu.rules import CpuRules, Style, by_instructions, packable, reduction_blocks
from tuner.backends.sketches import Recipe


def recipes(algorithm: Algorithm, target: Target) -> Iterator[Recipe]:
    """The algorithm's sketches. The first is the plainest, and tuning has to beat its defaults."""
    constant = algorithm.constant_buffers
    *before, last = (f for f in fuse(algorithm, False)[1] if f.stage.name not in constant)
    reductions = [by_instructions(f.stage, algorithm) for f in (*before, last) if f.stage.reduce]
    producers = ["root"]
    # With divided indices a tile reads no rectangle and meets many edges, so producers stay apart.
    if before and not any(map(divides_indices, reductions)):
        # Padding that is inlined needs a version of the tile for each edge, and so fixed sizes.
        pads = (f.stage for f in before if f.stage.name not in algorithm.kept)
        if any(is_padded(stage.value) for stage in pads) and not algorithm.dimensions:
            producers.append("inline")
        movable = all(f.stage.is_dense and is_movable(algorithm, f.result) for f in before)
        if movable and len(long_axes(last.stage.axes)) > 1:
            producers.append("fused")
    orders = ["columns", "rows"] if reductions else [""]
    blocking = [False, True] if any(reduction_blocks(s, target) for s in reductions) else [False]
    packing = [""] + [
        side
        for side in ("columns", "rows")
        if any(packable(s, algorithm, side) for s in reductions) and not algorithm.intrinsics
    ]

    def recipe(style: Style) -> Recipe:
        """Blocks of a reduction seldom win beside a window, and nor do copies of the input."""
        copies = style.packs == "rows" or (style.producers == "fused" and bool(last.stage.reduce))
        pads = style.producers == "root" and "inline" in producers and style.outer == "rows"
        blocks = style.blocks_reduction and (bool(before) or style.outer == "rows")
        return Recipe(
            "/".join([algorithm.name, *style.words]),
            lambda: CpuRules(algorithm, target, style).sketch(),
            is_likely=not (copies or pads or blocks),
        )

    for style in starmap(Style, combinations(producers, orders, blocking, packing)):
        # Fused into another stage's block, a reduction has just that block's rows to tile.
        guest = style.producers == "fused" and not last.stage.reduce
        if guest and (style.outer != orders[-1] or style.blocks_reduction):
            continue
        if style.packs != "rows" or (style.blocks_reduction and not before):
            yield recipe(style)
    is_light = all(len(loads(stage.value)) < 2 or not factors(stage) for stage in reductions)
    if algorithm.dimensions and is_light and target.cores > 1:
        yield recipe(Style("root", orders[-1], False, "", True))
