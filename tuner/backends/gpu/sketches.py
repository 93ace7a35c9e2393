"""Choose a kind of kernel for each stage, and put the kernels together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray

from nltsp.codegen.gpu.values import ARRAY_TYPES, obstacle
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.gpu import GpuChip, figures_of
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import Nest, Node
from nltsp.ir.sizes import Point
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Buffer, together
from nltsp.runtime.gpu.launches import MAX_ELEMENTS
from nltsp.schedule.batch import Ints, TreeBatch
from nltsp.schedule.draft import Draft
from nltsp.schedule.epilogue import FusedStage
from nltsp.schedule.patterns import fuse
from nltsp.schedule.sketch import Candidate, NestSketch, Sketch
from tuner.algorithms.attention.definition import Attention
from tuner.algorithms.attention.finding import attention_of
from tuner.algorithms.narrow.blocks import weights_in_blocks
from tuner.algorithms.split_reduction import in_parts
from tuner.backends.gpu import points, rows
from tuner.backends.gpu.attention.kernel import OnlineAttention
from tuner.backends.gpu.attention.parts import most_key_parts
from tuner.backends.gpu.banks import Conflicts
from tuner.backends.gpu.matrices import Matrices
from tuner.backends.gpu.product import Pipeline, Product, most_parts
from tuner.backends.gpu.work import GpuStage

# A product with a side under `_NARROW` may do better untiled. A matrix-vector product is tiled only
# from a depth of `_SHALLOW`.
_NARROW, _SHALLOW = 16, 64
_DRAWN = 4000


@dataclass(frozen=True, eq=False)
class GpuSketch(NestSketch):
    """A sketch for a GPU, whose candidates must also avoid bank conflicts.

    A read of shared memory may have none, and a write no more than are `tolerated`.
    """

    tolerated: int
    chip: GpuChip

    @property
    def generation(self) -> int:
        return 1600

    def legal(self, population: Ints) -> NDArray[np.bool_]:
        mask = super().legal(population)
        reads, writes = self.conflicts(population[mask])
        mask[mask] = (reads == 0) & (writes <= self.tolerated)
        return mask

    def trees(self, population: Ints) -> TreeBatch:
        return self._with_conflicts(super().trees(population), population)

    def trees_over(self, candidate: Candidate, points: Sequence[Point]) -> TreeBatch:
        population = candidate.population.repeat(len(points), 0)
        return self._with_conflicts(super().trees_over(candidate, points), population)

    def _with_conflicts(self, batch: TreeBatch, population: Ints) -> TreeBatch:
        counts = np.maximum(*self.conflicts(population))
        return (
            replace(batch, options=batch.options | {"bank_conflicts": counts})
            if batch.options
            else batch
        )

    def excess(self, candidate: Candidate) -> str | None:
        if (reason := super().excess(candidate)) or self.legal(candidate.population)[0]:
            return reason
        return f"bank conflicts: has {np.maximum(*self.conflicts(candidate.population))[0]} at once"

    def conflicts(self, population: Ints) -> tuple[Ints, Ints]:
        return self._conflicts.of(self._values(population), len(population))

    @cached_property
    def _conflicts(self) -> Conflicts:
        return Conflicts(self.nest, self.chip.kind == "rocm")


def sketches(direct: Algorithm, target: Target, on_device: bool) -> Iterator[Sketch]:
    """The algorithm's sketches for a GPU.

    Filling a tile may have a bank conflict only `on_device`, where a measurement shows its cost.
    """
    chip, tolerated = figures_of(target.chip), int(on_device)
    _check_arrays([*direct.inputs, *direct.outputs], target)
    _check_formulas(direct, target)
    if (attention := attention_of(direct)) and (
        online := [*_online_sketches(direct, attention, chip, tolerated)]
    ):
        yield from online
        return
    stages = fuse(direct, True)[1]
    _check_arrays([write.buffer for stage in direct.stages for write in stage.writes], target)
    products = [(GpuStage.of(each), found) for each in stages if (found := _matrices(each))]
    styles = ["tiled"] if products else []
    if any(most_parts(*each, chip) > 1 for each in products):
        styles.append("split")
    # A decoder's packed weights meet one row at a time, whatever range the rows have.
    is_packed = any(map(weights_in_blocks, direct.stages))
    is_narrow = any(o.extent < _NARROW for _, each in products for o in each.operands)
    tiled: list[GpuSketch] = [_sketch(direct, chip, style, tolerated) for style in styles]
    if is_packed or any(each.dtype.is_byte for _, each in products):
        # Bytes that are loaded one by one may take more registers than any tile leaves.
        tiled = [*filter(None, map(_with_a_legal_default, tiled))]
    yield from tiled
    if not tiled or is_narrow or (is_packed and direct.dimensions):
        # Partial results have their stage's type, and a narrow one would round them.
        rounds = any(
            stage.reduce and stage.value.dtype == DType.BFLOAT16 for stage in direct.stages
        )
        for algorithm in filter(None, [None if rounds else in_parts(direct, chip.cores), direct]):
            if any(rows.group([each]) for each in fuse(algorithm, True)[1]):
                yield _sketch(algorithm, chip, "rows", tolerated)
            yield _sketch(algorithm, chip, "points", tolerated)


def _online_sketches(
    direct: Algorithm, attention: Attention, chip: GpuChip, tolerated: int
) -> Iterator[GpuSketch]:
    """Attention's sketches, or none if no tile can hold its heads."""
    most = most_key_parts(attention, chip)
    for style, parts in [("tiled", 1), *[("split", most)] * (most > 1)]:
        draft = Draft(replace(direct, name="online"), ())
        rules = OnlineAttention(draft, attention, chip, pipeline := Pipeline.of(draft, chip, 3))
        body, options = rules.kernels(parts), pipeline.options | {"resident": rules.tiles.resident}
        if sketch := _with_a_legal_default(_finished(draft, style, body, options, chip, tolerated)):
            yield sketch


def _with_a_legal_default(sketch: GpuSketch) -> GpuSketch | None:
    """The sketch with the nearest legal default among some drawn, or None if none is legal."""
    if sketch.default.excess() is None:
        return sketch
    rng, holes = np.random.default_rng(0), sketch.holes
    rows = np.stack([rng.choice(hole.choices, _DRAWN) for hole in holes], axis=1)
    if not len(rows := rows[sketch.legal(rows)]):
        return None
    nearest = rows[np.abs(np.log(rows / sketch.default.values)).sum(axis=1).argmin()].tolist()
    pairs = zip(holes, nearest, strict=True)
    return replace(sketch, holes=tuple(replace(hole, default=value) for hole, value in pairs))


def _check_arrays(buffers: Sequence[Buffer], target: Target) -> None:
    for buffer in buffers:
        if buffer.dtype not in ARRAY_TYPES:
            raise InputError(
                f"dtype={buffer.dtype} cannot be tuned for {target.kind}. "
                "Use dtype=float32|float16|bfloat16, or --target cpu."
            )
        if not buffer.size.names and int(buffer.size) > MAX_ELEMENTS:
            raise InputError(
                f"{buffer.name} has {buffer.size} elements, and GPU kernels address up to 2^30. "
                "Tune a smaller size."
            )


def _check_formulas(algorithm: Algorithm, target: Target) -> None:
    for stage in algorithm.stages:
        formula = stage.value if stage.operation else together([stage.value, stage.reducer.step])
        in_place = "is updated in place" if algorithm.is_update(stage) else None
        if reason := in_place or obstacle(formula, target.kind):
            raise InputError(
                f"{stage.name} {reason}, which {target.kind} kernels do not support yet. "
                "Use --target cpu."
            )


def _matrices(fused: FusedStage) -> Matrices | None:
    found = Matrices.of(fused.stage) or Matrices.of_quantized(
        fused.stage, fused.result.buffer.dtype
    )
    of_a_vector = found and min(operand.extent for operand in found.operands) == 1
    return None if found and of_a_vector and found.length < _SHALLOW else found


def _sketch(algorithm: Algorithm, chip: GpuChip, style: str, tolerated: int) -> GpuSketch:
    draft, left = Draft(algorithm, ()), fuse(algorithm, True)[1]
    pipeline = Pipeline.of(draft, chip) if style in ("tiled", "split") else None
    body, resident, sharers = list[Node](), list[Index](), list[Index]()
    while left:
        work, count = GpuStage.of(left[0]), 1
        if pipeline and (matrices := _matrices(left[0])):
            tiled = Product(draft, work, matrices, chip, pipeline)
            body += tiled.kernels(splits=style == "split")
            resident.append(tiled.resident)
            sharers += filter(None, [tiled.order.sharers])
        elif style != "points" and (members := rows.group(left)):
            count = len(members)
            wanted = {b.name for b in algorithm.outputs}.union(*(f.reads for f in left[count:]))
            body += rows.kernel(draft, members, wanted)
        else:
            body += points.kernel(draft, work)
        left = left[count:]
    options: dict[str, Index] = {}
    if pipeline:
        options = pipeline.options | {"resident": reduce(Index.min, resident)}
    if sharers:
        options["sharers"] = reduce(Index.min, sharers)
    return _finished(draft, style, body, options, chip, tolerated)


def _finished(
    draft: Draft,
    style: str,
    body: Sequence[Node],
    options: dict[str, Index],
    chip: GpuChip,
    tolerated: int,
) -> GpuSketch:
    algorithm = draft.algorithm
    nest = Nest(algorithm.inputs, algorithm.outputs, (), tuple(body), tuple(options.items()))
    name, limits = draft.name(style), tuple(draft.limits)
    return GpuSketch(name, draft.holes, algorithm, nest, limits, tolerated, chip)
