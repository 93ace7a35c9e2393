"""Sketches for Ascend.

Each stage is a kernel whose programs share out tiles. A matrix product runs on the cube cores, in
blocks of rows by depth by columns, and any other stage on the vector cores, in blocks of rows by
columns. Where all stages keep to their own rows, as in a norm or in attention, they can also be
one kernel.

The cube's operands are padded by a pass of their own, because it takes a block's size from a load's
mask and so needs the data to start at the block's first row.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import starmap
from math import prod

from measure.ascend.work import LINE_BYTES
from nltsp.codegen.triton.forms import can_print
from nltsp.codegen.triton.source import MAX_ELEMENTS
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.chips.ascend import FRACTAL
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, IndexCall
from nltsp.ir.nest import LoopKind
from nltsp.ir.sizes import is_sure, nominal, planned, varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Apply, Const, Gather, Scatter
from nltsp.ir.values.queries import (
    accesses,
    load_occurrences,
    loads,
    names,
    non_address_indices,
    walk,
)
from nltsp.schedule.draft import Draft, divisors, even_sizes, ladder
from nltsp.schedule.epilogue import FusedStage, matching_point
from nltsp.schedule.patterns import chooses, factors, fuse, stride
from nltsp.schedule.sketch import Limit, NestSketch, Sketch
from nltsp.schedule.steps import CacheWrite, CompilerOption, ComputeAt, FuseConsumer, Pack
from tuner.algorithms.align import aligned
from tuner.algorithms.channels_last import channels_last
from tuner.algorithms.narrow.signed import signed
from tuner.algorithms.split_depth import split_depths
from tuner.algorithms.unfold import unfoldings
from tuner.backends.ascend.axes import MergedAxis, Shape, without_scalars
from tuner.backends.ascend.buffers import buffer_limits, compiler_options, cube_limits, fitted
from tuner.backends.ascend.templates import online_sketches, packed_sketches

DTYPES = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)
_WHOLE = (DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64)
# Each row of a copy has a fixed cost, so no long axis is cut into shorter rows than this.
_MIN_ROW_ELEMENTS = 64
_MAX_CUBE_SIDE = 1024
_MIN_TALL_ROWS = 32
_ACCUMULATORS, _WIDE_SIDE = 128 * 256, 256
_MAX_VECTOR_ROWS, _MAX_VECTOR_COLUMNS = 256, 1 << 15
# The default block has this many elements, which fit the vector cores for most formulas.
_VECTOR_BLOCK = 4096
# Integers of 64 bits take the scalar unit's time for each element, so their blocks are short.
_SCALAR_BLOCK = 256
# Operands past this may not stay in the L2 that all cores share, so the order of tiles matters.
_L2_SHARE_BYTES = 32 << 20


def sketches(direct: Algorithm, target: Target, on_device: bool = False) -> Iterator[Sketch]:
    """The algorithm's sketches for Ascend.

    The compiler's options are decisions only `on_device`, because only a device shows their effect.
    """
    _check(direct)
    yield from (online := [*online_sketches(direct, target, on_device)])
    direct = without_scalars(direct)
    direct = signed(direct) or direct
    packed = [
        *packed_sketches(
            direct, target, on_device, lambda each: _AscendRules(each, target, on_device).separate()
        )
    ]
    if packed:
        yield from packed
        return
    if online:
        # Where the scores are few, whole rows of them need no loop over the keys.
        if _is_row_wise(direct) and not direct.dimensions:
            yield _AscendRules(direct, target, on_device).fused()
        return
    # A call has only its arguments, so what reads only weights is computed in each call too.
    plain = [replace(each, constants=frozenset()) for each in (direct, *unfoldings(direct))]
    turned = [replace(each, constants=frozenset()) for each in _with_channels_last(direct)]
    direct = plain[0]
    # Where some form of a product fits the cube, those that do not are of no use.
    on_cube = [algorithm for algorithm in plain if _uses_cube(algorithm)]
    split = [each for algorithm in on_cube[:2] for each in split_depths(algorithm, target.cores)]
    padded = filter(None, [aligned(each, LINE_BYTES) for each in on_cube if each is direct])
    if _is_row_wise(direct):
        yield _AscendRules(direct, target, on_device).fused()
    for algorithm in [*on_cube, *filter(_uses_cube, [*split, *padded])] or [direct]:
        yield _AscendRules(algorithm, target, on_device).separate()
    if not on_cube and (rules := _AscendRules(direct, target, on_device)).has_tall_sums:
        yield rules.separate(tall=True)
    for algorithm in [*filter(_uses_cube, turned)] or turned[:1]:
        yield _AscendRules(algorithm, target, on_device).separate()


def product_sketch(algorithm: Algorithm, target: Target) -> NestSketch | None:
    """The sketch of a product and its one consumer as one kernel, if they suit the cube."""
    product, consumer, *others = algorithm.stages
    if others or matching_point(product.writes, consumer) is None:
        return None
    shape = Shape.of(FusedStage(product, (consumer,)), algorithm, merging=False)
    if not (axes := shape.cube_axes()):
        return None
    draft = Draft(algorithm, [FuseConsumer(product.name, consumer.name)])
    # The default block fills the accumulators. Its tiles form no groups, so any height is legal.
    rows = _ACCUMULATORS // min(axes[-1].extent, _WIDE_SIDE)
    _cube(draft, product, shape, axes, rows, _WIDE_SIDE, default_group=1)
    sketch = draft.finish("cube")
    return sketch.limited(*cube_limits(sketch.nest, target))


def _with_channels_last(direct: Algorithm) -> Iterator[Algorithm]:
    if turned := channels_last(direct):
        yield turned
        yield from (replace(a, name=f"{turned.name}_{a.name}") for a in unfoldings(turned))


def _check(algorithm: Algorithm) -> None:
    buffers = (*algorithm.inputs, *(stage.buffer for stage in algorithm.stages))
    for buffer in buffers:
        if buffer.dtype not in DTYPES + _WHOLE:
            raise InputError(
                f"dtype={buffer.dtype} cannot be tuned for Ascend. "
                f"Use dtype={'|'.join(DTYPES)}|int8|int32, or --target cpu."
            )
        if not buffer.size.names and int(buffer.size) > MAX_ELEMENTS:
            raise InputError(
                f"{buffer.name} has {buffer.size} elements, and Ascend kernels address up to 2^31. "
                "Tune a smaller size."
            )
    for stage in algorithm.stages:
        if algorithm.is_update(stage):
            raise _refusal(stage, "update an input in place")
        if reason := _obstacle(stage):
            raise _refusal(stage, reason)


def _refusal(stage: Stage, action: str) -> InputError:
    return InputError(f"{stage.name}: Ascend kernels cannot {action} yet. Use --target cpu.")


def _obstacle(stage: Stage) -> str | None:
    """What the stage does that Ascend kernels cannot, or None."""
    if stage.reduce and not stage.operation:
        return "compute several values in one reduction"
    for node in walk(stage.value):
        if isinstance(node, Apply) and not can_print(node):
            return f"compute `{node.op}`"
        if isinstance(node, Scatter):
            return "store at a place that comes from data"
        if node.dtype not in DTYPES + _WHOLE:
            return f"compute in {node.dtype}"
    read = accesses(stage.value)
    if not stage.is_dense or not all(load.address.is_affine for load in read):
        return "index by a quotient or a remainder"
    if any(nominal(stride(x, a)) < 0 for x in read for a in stage.axes + stage.reduce):
        return "read an axis backwards"
    extents = {axis.name: Index.of(axis.extent) for axis in stage.axes + stage.reduce}
    if any(_divides_negatives(guard, extents) for guard in non_address_indices(stage.value)):
        return "select by a quotient or a remainder of a negative number"
    return None


def _divides_negatives(index: Index, extents: dict[str, Index]) -> bool:
    """Whether the index may divide a negative number, which Triton rounds toward zero, not down."""
    calls = [each for factors, _ in index.terms for each in factors if isinstance(each, IndexCall)]
    return any(
        (call.op != "min" and not is_sure(call.left.bounds(extents)[0]))
        or any(_divides_negatives(side, extents) for side in (call.left, call.right))
        for call in calls
    )


def _uses_cube(algorithm: Algorithm) -> bool:
    return any(
        Shape.of(fused, algorithm).cube_axes()
        for fused in fuse(algorithm, False, in_blocks=True)[1]
    )


def _is_row_wise(algorithm: Algorithm) -> bool:
    """Whether there are several stages, and each row of the result needs only their same row."""
    *before, last = stages = fuse(algorithm, False, in_blocks=True)[1]
    rows = [axis.extent for axis in last.stage.axes[:-1]]
    own = {fused.result.name for fused in before}
    if not (before and rows) or own & {buffer.name for buffer in algorithm.outputs}:
        return False
    for stage in (each for fused in stages for each in (fused.stage, *fused.epilogue)):
        lead, rest = stage.axes[: len(rows)], stage.axes[len(rows) :]
        free = {axis.var for axis in rest + stage.reduce if axis.extent != 1}
        reads = [load for load in loads(stage.value) if load.buffer.name in own]
        if (
            [axis.extent for axis in lead] != rows
            or max(len(rest), len(stage.reduce)) > 1
            or len(free) < len(rest + stage.reduce)
            or varies(*(axis.extent for axis in rest + stage.reduce))
            or chooses(stage)
            or (rest and stage.reduce and all(lead[-1].name in names(x) for x in factors(stage)))
            or any(axis.name not in names(stage.value) for axis in stage.reduce)
            or any(x.index[: len(rows)] != tuple(axis.var for axis in lead) for x in reads)
            or any(not free >= set(x.index[len(rows) :]) for x in reads)
        ):
            return False
    return True


class _AscendRules:
    """The rules that make one sketch of an algorithm."""

    def __init__(self, algorithm: Algorithm, target: Target, on_device: bool) -> None:
        first, self.stages = fuse(algorithm, not _uses_cube(algorithm), in_blocks=True)
        self.draft = Draft(algorithm, first)
        self.algorithm, self.target, self.on_device = algorithm, target, on_device

    @property
    def has_tall_sums(self) -> bool:
        return any(_tall_sum(Shape.of(fused, self.algorithm)) for fused in self.stages)

    def separate(self, tall: bool = False) -> NestSketch:
        """The sketch with one kernel for each stage.

        With `tall`, a block spans many steps of a long reduction down the columns.
        """
        for fused in self.stages:
            shape = Shape.of(fused, self.algorithm)
            self.draft.steps += shape.merges
            if axes := shape.cube_axes():
                _cube(self.draft, fused.stage, shape, axes)
            else:
                is_tall = tall or _uses_cube(self.algorithm)
                self._vector(fused.stage, shape, _tall_sum(shape) if is_tall else None)
        return self._finish("cube" if _uses_cube(self.algorithm) else "tall" if tall else "vector")

    def fused(self) -> Sketch:
        """The sketch with one kernel, whose tile of whole rows stays on the chip throughout."""
        draft, last = self.draft, self.stages[-1].stage
        *outer, row, column = last.axes
        widest = max(
            planned(a.extent)
            for f in self.stages
            for a in (*f.stage.axes[-1:], *f.stage.reduce)
            if a.name != row.name
        )
        if _uses_cube(self.algorithm):
            height = _side(draft, last, "rows", planned(row.extent), 64)
        else:
            sizes = even_sizes(planned(row.extent), _MAX_VECTOR_ROWS)
            height = draft.hole(last.name, "rows", sizes, _VECTOR_BLOCK // widest)
        tiles, inner = draft.split(last.name, row.name, height)
        self._whole_rows(
            self.stages[-1], [*(axis.name for axis in outer), tiles], [inner], column.name
        )
        for fused in reversed(self.stages[:-1]):
            own = [axis.name for axis in fused.stage.axes]
            draft.steps.append(ComputeAt(fused.stage.name, last.name, tiles))
            self._whole_rows(fused, [], own[: len(outer) + 1], *own[len(outer) + 1 :])
        return self._finish("fused")

    def _whole_rows(
        self, fused: FusedStage, tiles: list[str], rows: list[str], *columns: str
    ) -> None:
        stage, draft = fused.stage, self.draft
        on_cube = bool(Shape.of(fused, self.algorithm, merging=False).cube_axes())
        parts = [draft.split(stage.name, axis.name, axis.extent) for axis in stage.reduce]
        once, depth = ([part[level] for part in parts] for level in (0, 1))
        block = [*rows, *depth, *columns] if on_cube else [*rows, *columns, *depth]
        kind = LoopKind.TENSOR if on_cube else LoopKind.VECTOR
        draft.arrange(
            stage.name, (LoopKind.PARALLEL, tiles), (LoopKind.SERIAL, once), (kind, block)
        )
        draft.steps += [CacheWrite(stage.name, loop) for loop in once]
        draft.steps += [Pack(stage.name, at, once[0], "shared") for at in (0, 1) if on_cube]

    def _finish(self, word: str) -> NestSketch:
        draft = self.draft
        options = compiler_options(draft, word == "cube") if self.on_device else {}
        draft.steps += starmap(CompilerOption, options.items())
        sketch = draft.finish(word)
        sketch = sketch.limited(*buffer_limits(sketch.nest, self.target))
        return fitted(sketch) if len(self.stages) == 1 else sketch

    def _vector(self, stage: Stage, shape: Shape, down: MergedAxis | None) -> None:
        draft, name = self.draft, stage.name
        *others, column = shape.spatial
        along = [run for run in shape.reduce[-1:] if run.extent > 1 and not run.guards]
        pairs = zip(along[0].strides, column.strides, strict=True) if along else ()
        if down:
            row = down
        elif any(own == 1 and (other != 1 or column.extent == 1) for own, other in pairs):
            # The reduction itself runs along memory, so it takes the place of the columns.
            row, column = column, along[0]
        else:
            free = [r for r in others if r.is_ranged and r.guards.isdisjoint(column.guards)]
            row = max(reversed(free), key=lambda run: run.extent, default=column)
        if not (row.is_ranged and column.is_ranged):
            raise _refusal(stage, "mask a block by a quotient or a remainder")
        sizes = column_sizes(column.extent)
        # A block that is transposed lies along memory on both of its sides.
        turns = any(a == 1 < b for a, b in zip(row.strides, column.strides, strict=True))
        least = min(row.extent, _MIN_ROW_ELEMENTS) if turns else 1
        elements = _block_elements(stage)
        start = max(size for size in sizes if size <= max(elements // least, sizes[0]))
        parts = {column: draft.split(name, column.name, draft.hole(name, "columns", sizes, start))}
        if row != column:
            heights = {*ladder(_MAX_VECTOR_ROWS), *divisors(row.extent, _MAX_VECTOR_ROWS)}
            heights = {-(-row.extent // -(-row.extent // height)) for height in heights}
            if 1 in row.strides:  # It is read along memory, and then transposed.
                heights |= {size for size in column_sizes(row.extent) if size <= _MAX_VECTOR_ROWS}
            tiles = prod(run.extent for run in shape.spatial) // row.extent // start
            share = row.extent if down else row.extent * max(tiles, 1) // self.target.cores
            default = min(elements // start, share)
            height = draft.hole(name, "rows", heights, max(default, least))
            parts = {row: draft.split(name, row.name, height), **parts}
        outer, steps = (
            [parts[run][0] if run in parts else run.name for run in runs]
            for runs in (shape.spatial, shape.reduce)
        )
        block = [inner for _, inner in parts.values()]
        draft.arrange(
            name, (LoopKind.PARALLEL, outer), (LoopKind.SERIAL, steps), (LoopKind.VECTOR, block)
        )
        draft.steps += [CacheWrite(name, loop) for loop in steps[:1]]


def _block_elements(stage: Stage) -> int:
    """The size of a vector stage's default block."""
    nodes = [node for node in walk(stage.value) if not isinstance(node, Gather | Const)]
    last = {axis.name for axis in (stage.reduce or stage.axes)[-1:]}
    is_scalar = any(node.dtype is DType.INT64 and last & names(node) for node in nodes)
    return _SCALAR_BLOCK if is_scalar else _VECTOR_BLOCK


def _side(draft: Draft, stage: Stage, hole: str, extent: int, default: int) -> Index:
    """A hole for one side of a block: whole fractals, and no short rows of a long axis."""
    fractals, least = -(-extent // FRACTAL), FRACTAL if hole == "rows" else _MIN_ROW_ELEMENTS
    sizes = [FRACTAL * size for size in even_sizes(fractals, _MAX_CUBE_SIDE // FRACTAL)]
    return draft.hole(stage.name, hole, (n for n in sizes if n >= min(least, sizes[-1])), default)


def _cube(
    draft: Draft,
    stage: Stage,
    shape: Shape,
    axes: tuple[MergedAxis, MergedAxis, MergedAxis],
    default_rows: int = 128,
    default_side: int = 128,
    default_group: int = 4,
) -> None:
    """Tile a product for the cube, given its `cube_axes`."""
    name, (row, depth, column) = stage.name, axes
    height = _side(draft, stage, "rows", row.extent, default_rows)
    width = _side(draft, stage, "columns", column.extent, default_side)
    length = _side(draft, stage, "depth", depth.extent, default_side)
    group = _group(draft, stage, row, height, default_group)
    *rows, block_rows = draft.split(name, row.name, *group, height)
    columns, block_columns = draft.split(name, column.name, width)
    chunks, block_depth = draft.split(name, depth.name, length)
    others = [run.name for run in shape.spatial if run not in (row, column)]
    steps = [*(run.name for run in shape.reduce if run != depth), chunks]
    draft.arrange(
        name,
        (LoopKind.PARALLEL, [*others, rows[0], columns, *rows[1:]]),
        (LoopKind.SERIAL, steps),
        (LoopKind.TENSOR, [block_rows, block_depth, block_columns]),
    )
    draft.steps.append(CacheWrite(name, steps[0]))
    draft.steps += [Pack(name, operand, chunks, "shared") for operand in (0, 1)]


def _group(draft: Draft, stage: Stage, row: MergedAxis, height: Index, default: int) -> list[Index]:
    """The factor that groups rows of tiles, so that concurrent tiles share their operands.

    There is none if the operands stay in the L2 anyway.
    """
    operands = sum(nominal(load.buffer.size_bytes) for load in load_occurrences(stage.value))
    if operands <= _L2_SHARE_BYTES or row.extent <= _MAX_CUBE_SIDE or row.is_open:
        return []
    group = draft.hole(stage.name, "group", (1, 2, 4, 8), default)
    left_over = Index.of(row.extent).ceil_div(height) % group
    draft.limits.append(Limit("tiles past the last group", left_over, 0, False))
    return [group]


def _tall_sum(shape: Shape) -> MergedAxis | None:
    """The axis of a long reduction across memory, as in global pooling, or None.

    Taken row by row, such a reduction would make tiny copies.
    """
    if not shape.reduce or any(run.guards for run in shape.spatial + shape.reduce):
        return None
    down, column = shape.reduce[-1], shape.spatial[-1]
    pairs = zip(down.strides, column.strides, strict=True)
    is_across = column.extent > 1 and any(own > 1 and other == 1 for own, other in pairs)
    return down if is_across and down.extent >= _MIN_TALL_ROWS else None


def column_sizes(extent: int) -> list[int]:
    """The sizes of a block's columns: the whole axis, and even shares of it in whole rows."""
    units = -(-extent // _MIN_ROW_ELEMENTS)
    shares = {-(-units // -(-units // size)) for size in ladder(units)}
    sizes = {min(size * _MIN_ROW_ELEMENTS, extent) for size in shares}
    return sorted(size for size in sizes if size <= _MAX_VECTOR_COLUMNS)
