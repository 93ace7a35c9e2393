"""Choose the blocks of a kernel that computes all of an algorithm's stages.

A block has the axis that runs along memory as its columns, and another as its rows. Reductions see
whole rows where those fit, and otherwise each takes a pass of its own over the row. A product and
its epilogue are scheduled by the cube's rule in `rules`.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.target import Target
from nltsp.schedule.sketch import Candidate, NestSketch
from tuner.backends.ascend.buffers import fitted, fused_limit
from tuner.backends.ascend.fused.group import PROGRAM, StageGroup, strides
from tuner.backends.ascend.fused.writer import NestWriter
from tuner.backends.ascend.rules import product_sketch

_NEARLY = 1.5
_LEAST_RUN_BYTES, _LARGE_BYTES = 128, 1 << 20


def fused_sketches(
    algorithm: Algorithm, target: Target, on_cube: bool = False, most_bytes: int | None = None
) -> list[NestSketch]:
    """The algorithm's sketches as one kernel, the likeliest first.

    There are none unless its stages form a `StageGroup`. `on_cube` sends its one sum of products
    to the cube, and there are none if the operands do not suit the cube.

    `most_bytes` limits `unified_bytes`. By default that is the buffer's size. But the count is
    cautious, so the compiler is left to judge a least tiling that nearly fits.
    """
    if (group := StageGroup.of(algorithm, on_cube)) is None or _cuts_runs_short(group):
        return []
    size_bytes, found = most_bytes or target.memory("UB").size_bytes, list[NestSketch]()
    if not on_cube:
        for block in _vector_blocks(group):
            write, own = partial(NestWriter, algorithm, group, target, block), []
            if group.inner <= set(block):
                own.append(_fitted(write(in_passes=False).sketch(), target, size_bytes))
            if group.inner and not group.summed and all(each.default.excess() for each in own):
                own.append(_fitted(write(in_passes=True).sketch(), target, size_bytes))
            found += own
    elif sketch := product_sketch(algorithm, target):
        found.append(_fitted(sketch, target, size_bytes))
    least = min((unified_bytes(sketch.default) for sketch in found), default=0)
    if not most_bytes and size_bytes < least <= _NEARLY * size_bytes:
        return fused_sketches(algorithm, target, on_cube, least)
    return sorted(found, key=lambda sketch: bool(sketch.default.excess()))


def unified_bytes(candidate: Candidate) -> int:
    """What a candidate of these sketches needs of the unified buffer, by our own count."""
    assert isinstance(candidate.sketch, NestSketch)
    return int(candidate.sketch.limits[-1].needed.substitute(candidate.decisions))


def _fitted(sketch: NestSketch, target: Target, most_bytes: int) -> NestSketch:
    """The sketch with the unified buffer's limit, and with defaults that fit."""
    return fitted(sketch.limited(replace(fused_limit(sketch.nest, target), available=most_bytes)))


def _cuts_runs_short(group: StageGroup) -> bool:
    """Whether the programs' shares would cut a large operand's runs in memory to a few bytes."""
    return (shares := group.shares) is not None and any(
        (shares.axis, 1) in strides(access.address)
        and access.dtype.size_bytes(shares.size) < _LEAST_RUN_BYTES
        and group.size_bytes(access) >= _LARGE_BYTES
        for access in group.accesses
    )


def _along_memory(group: StageGroup) -> Counter[str]:
    """For each axis, the bytes of the accesses in which it has the least stride."""
    found = Counter[str]()
    for access in group.accesses:
        steps = {name: step for name, step in strides(access.address) if name != PROGRAM}
        if steps:
            found[min(steps, key=steps.__getitem__)] += group.size_bytes(access)
    return found


def _vector_blocks(group: StageGroup) -> list[tuple[str, ...]]:
    """The choices of a vector block's axes, each rows and columns, or only columns."""
    if not group.axes:
        return [()]
    weights = _along_memory(group)
    column = max(reversed(group.axes), key=weights.__getitem__)
    if group.shares and group.inner:
        return [(group.shares.axis, *group.inner)]
    if group.shares and column != group.shares.axis:
        return [(group.shares.axis, column)]
    others = sorted((n for n in group.axes if n != column), key=lambda n: -group.extents[n])
    inner = [name for name in others if name in group.inner]
    crossing = [name for name in others if weights[name] * 8 > weights[column]]
    return [(row, column) for row in (inner[:1] or crossing[:1] or others[:2])] or [(column,)]
