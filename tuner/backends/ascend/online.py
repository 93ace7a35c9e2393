"""The sketches of attention for Ascend: one kernel with an online softmax."""

from collections.abc import Iterator
from dataclasses import replace

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.ascend import FRACTAL
from nltsp.ir.nest import Nest
from nltsp.ir.sizes import planned
from nltsp.ir.target import Target
from nltsp.schedule.draft import Draft, even_sizes
from nltsp.schedule.sketch import NestSketch
from tuner.backends.ascend.buffers import attention_limit, compiler_options, cube_limits
from tuner.backends.blocks.attention import STAGE, BlockAttention

_MAX_ROWS, _MAX_KEYS = 256, 2048


def online_sketches(direct: Algorithm, target: Target, on_device: bool) -> Iterator[NestSketch]:
    """The sketches, or none if the algorithm is no attention or its heads are too large."""
    if (found := BlockAttention.of(direct)) is None:
        return
    for peels in (False, True) if found.can_peel else (False,):
        for rows, keys in ((64, 256), (64, 128), (32, 64), (FRACTAL, FRACTAL)):
            sketch = _sketch(
                replace(direct, name="online"), found, target, on_device, peels, rows, keys
            )
            if not sketch.default.excess():
                yield sketch
                break


def _sketch(
    algorithm: Algorithm,
    found: BlockAttention,
    target: Target,
    on_device: bool,
    peels: bool,
    *defaults: int,
) -> NestSketch:
    draft, attention = Draft(algorithm, ()), found.attention
    rows = draft.hole(STAGE, "rows", _sides(found.rows, _MAX_ROWS), defaults[0])
    keys = draft.hole(STAGE, "keys", _sides(attention.key.extent, _MAX_KEYS), defaults[1])
    options = compiler_options(draft, on_cube=True) if on_device else {}
    body = found.kernel(rows, keys, _in_fractals, peels)
    nest = Nest(algorithm.inputs, algorithm.outputs, (), body, tuple(options.items()))
    mixed = rows * _in_fractals(attention.widths[0].extent)
    limits = *cube_limits(nest, target), attention_limit(nest, target, mixed, peels)
    name = draft.name("peeled" if peels else "masked")
    return NestSketch(name, draft.holes, algorithm, nest, limits)


def _in_fractals(extent: int) -> int:
    return -(-extent // FRACTAL) * FRACTAL


def _sides(extent: int, most: int) -> list[int]:
    return [FRACTAL * n for n in even_sizes(-(-planned(extent) // FRACTAL), most // FRACTAL)]
