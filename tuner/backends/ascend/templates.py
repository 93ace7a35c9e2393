"""Choose the blocks of the kernels whose nests are written out: attention, and packed weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.ascend import FRACTAL
from nltsp.ir.nest import Nest, Node
from nltsp.ir.sizes import planned, varies
from nltsp.ir.target import Target
from nltsp.schedule.draft import Draft, even_sizes, ladder
from nltsp.schedule.sketch import NestSketch
from tuner.backends.ascend.buffers import (
    attention_limit,
    compiler_options,
    cube_limits,
    fitted,
    unpacking_limit,
)
from tuner.backends.blocks.attention import BlockAttention
from tuner.backends.blocks.packed import PackedProduct
from tuner.backends.blocks.writing import STAGE

_MAX_ROWS, _MAX_KEYS, _MAX_COLUMNS = 256, 2048, 512
# The bytes of a column that one step unpacks.
_LEAST_BYTES, _USUAL_BYTES, _MOST_BYTES = 32, 256, 1024


def online_sketches(direct: Algorithm, target: Target, on_device: bool) -> Iterator[NestSketch]:
    """The sketches, or none if the algorithm is no attention or its heads are too large."""
    if (found := BlockAttention.of(direct)) is None:
        return
    algorithm, attention = replace(direct, name="online"), found.attention
    for peels in (False, True) if found.can_peel else (False,):
        draft = Draft(algorithm, ())
        rows = draft.hole(STAGE, "rows", _sides(found.rows, _MAX_ROWS), 64)
        keys = draft.hole(STAGE, "keys", _sides(attention.key.extent, _MAX_KEYS), 512)
        nest = _nest(draft, found.kernel(rows, keys, _in_fractals, peels), on_device)
        mixed = rows * _in_fractals(attention.widths[0].extent)
        limits = *cube_limits(nest, target), attention_limit(nest, target, mixed, peels)
        name = draft.name("peeled" if peels else "masked")
        sketch = fitted(NestSketch(name, draft.holes, algorithm, nest, limits), ("keys", "rows"))
        if not sketch.default.excess():
            yield sketch


def packed_sketches(
    direct: Algorithm,
    target: Target,
    on_device: bool,
    schedule: Callable[[Algorithm], NestSketch],
) -> Iterator[NestSketch]:
    """The sketches of a product with packed weights. `schedule` makes the pass over its rows."""
    if (found := PackedProduct.of(direct)) is None:
        return
    algorithm, product, size = replace(direct, name="packed"), found.product, found.block_bytes
    counts = [n for n in ladder(_MOST_BYTES) if n * size % _LEAST_BYTES == 0]
    counts = [n for n in counts if n * size <= _MOST_BYTES and n < 2 * product.blocks] or counts[:1]
    # Sorting costs a copy for every few elements, and so suits only a few rows.
    orders = ["turned"] if product.rows != 1 else []
    if varies(product.rows) or product.rows <= FRACTAL or found.fields == 1:
        orders.append("sorted")
    for order in orders:
        rows, draft = found.rows(order == "turned"), Draft(algorithm, ())
        first = schedule(replace(direct, outputs=(rows.buffer,), stages=(rows,)))
        height = draft.hole(STAGE, "rows", _sides(product.rows, _MAX_ROWS), _MAX_ROWS)
        width = draft.hole(STAGE, "columns", _sides(product.columns, _MAX_COLUMNS), 64)
        blocks = draft.hole(STAGE, "blocks", counts, _USUAL_BYTES // size)
        nest = _nest(draft, found.kernel(rows, height, width, blocks), on_device)
        limits = *cube_limits(nest, target), unpacking_limit(nest, target)
        own = NestSketch(draft.name(order), draft.holes, algorithm, nest, limits)
        own = fitted(own, ("columns", "blocks", "rows")).limited(*first.limits)
        holes = tuple(dict.fromkeys(first.holes + own.holes))
        yield replace(own, holes=holes, nest=replace(nest, body=first.nest.body + nest.body))


def _nest(draft: Draft, body: tuple[Node, ...], on_device: bool) -> Nest:
    options = compiler_options(draft, on_cube=True) if on_device else {}
    return Nest(draft.algorithm.inputs, draft.algorithm.outputs, (), body, tuple(options.items()))


def _in_fractals(extent: int) -> int:
    return -(-extent // FRACTAL) * FRACTAL


def _sides(extent: int, most: int) -> list[int]:
    return [FRACTAL * n for n in even_sizes(-(-planned(extent) // FRACTAL), most // FRACTAL)]
