"""A matrix product or a convolution, with its epilogue, as one Triton kernel."""

from __future__ import annotations

from dataclasses import replace

from nltsp.codegen.triton.nvidia.printer import operands_of
from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.chips.gpu import VECTOR_BYTES, GpuChip
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, wrap
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import Apply, Buffer, Const, apply, cast
from nltsp.ir.values.queries import loads, walk
from nltsp.runtime.gpu import tf32
from nltsp.schedule.draft import Draft
from nltsp.schedule.epilogue import FusedStage
from nltsp.schedule.patterns import factors
from nltsp.schedule.sketch import Limit
from nltsp.schedule.tree import Arithmetic
from tuner.backends.gpu.in_triton.sketch import (
    GROUP_ROWS,
    LEAST_SIDE,
    MAX_SIDE,
    MAX_UNROLLED,
    SPARE_REGISTERS,
    TritonSketch,
    descriptors,
    most_registers,
    shared_memory,
    with_tf32,
)
from tuner.backends.gpu.matrices import Matrices
from tuner.backends.gpu.work import GpuStage, Loops, coordinates, fused, powers, within


def setting_of(stage: Stage) -> str:
    """Which of torch's settings for TF32 holds for a product: a convolution slides a window."""
    depth, (left, right) = {axis.name for axis in stage.reduce}, factors(stage)
    for own, other in (left, right), (right, left):
        side = loads(own)[0].address.loops - loads(other)[0].address.loops - depth
        if len(depth) > 1 and any(
            at.names & depth and at.names & side for at in loads(own)[0].index
        ):
            return tf32.CONVOLUTION
    return tf32.MATMUL


class TritonProduct:
    """The rules for one product. With a `setting` of torch's, float32 is multiplied as TF32."""

    def __init__(
        self,
        algorithm: Algorithm,
        stage: FusedStage,
        matrices: Matrices,
        chip: GpuChip,
        setting: str = "",
    ) -> None:
        self._draft, self._work = draft, work = Draft(algorithm, ()), GpuStage.of(stage)
        self._matrices, self._chip, self._setting = matrices, chip, setting
        self._dtype = dtype = matrices.dtype
        self._on_matrix_units = on_units = dtype.is_half or bool(setting)
        self._by_groups = on_units and chip.group_products > 0
        rows, columns = (min(each.extent, MAX_SIDE) for each in matrices.operands)
        # With fewer rows there is no `wgmma`, and our own C does as much as Triton can.
        least = GROUP_ROWS if self._by_groups else LEAST_SIDE
        depths = powers(
            LEAST_SIDE, min(matrices.length, (256 if on_units else 128) // dtype.item_bytes)
        )
        self._rows = draft.hole(work.name, "rows", powers(least, rows), 64)
        self._columns = draft.hole(work.name, "columns", powers(LEAST_SIDE, columns), 64)
        self._depth = draft.hole(work.name, "depth", depths, 64 // dtype.item_bytes)
        self._warps = draft.hole("triton", "warps", (4, 8) if self._by_groups else (2, 4, 8), 4)
        self._stages = draft.hole("triton", "stages", range(1, 6), 1)

    def sketch(self) -> TritonSketch:
        draft, algorithm, matrices = self._draft, self._draft.algorithm, self._matrices
        nest = Nest(algorithm.inputs, algorithm.outputs, (), self._kernel())
        options = {"warps": self._warps, "stages": self._stages}
        if self._outgrows_the_l2(nest):
            options["group"] = draft.hole(self._work.name, "group", (1, 4, 8, 16), 8)
        # On the plain lanes, blocks that come by TMA spill hundreds of registers.
        by_tma = descriptors(draft, nest, self._chip) if self._on_matrix_units else Index()
        options |= {"descriptors": by_tma} | with_tf32(self._setting)
        vectors = {b.name: 1 for b in algorithm.outputs if b.shape[-1].names}
        for each in matrices.operands:
            vectors[loads(each.value)[0].buffer.name] = matrices.vector(each, self._dtype)
        return TritonSketch(
            draft.name("triton_tf32" if self._setting else "triton"),
            draft.holes,
            algorithm,
            replace(nest, options=tuple(options.items())),
            tuple(self._limits(by_tma.min(1))),
            self._on_matrix_units,
            self._chip,
            vectors,
        )

    def _outgrows_the_l2(self, nest: Nest) -> bool:
        """Whether the order of tiles matters. An operand may be cached in half of the L2."""
        operands_bytes = sum(nominal(each.buffer.size_bytes) for each in operands_of(nest.body))
        is_wide = min(each.extent for each in self._matrices.operands) > MAX_SIDE
        return is_wide and operands_bytes > self._chip.l2_mib << 18

    def _kernel(self) -> tuple[Node, ...]:
        work, matrices, make = self._work, self._matrices, Loops(self._work.name)
        left, right = matrices.operands

        def split(name: str, total: Index, size: Index, kind: LoopKind) -> tuple[For, For, Index]:
            outer = make.of(f"{name}.0", total.ceil_div(size), kind)
            inner = make.of(f"{name}.1", size, LoopKind.VECTOR)
            return outer, inner, fused(outer, inner)

        def block(name: str, dtype: DType, scope: str, *sides: For) -> Buffer:
            return Buffer(f"{work.name}.{name}", dtype, tuple(f.extent for f in sides), scope)

        batch = make.of("batch", product(matrices.batch.values()), LoopKind.PARALLEL)
        down, row, m = split("m", product(left.side.values()), self._rows, LoopKind.PARALLEL)
        across, column, n = split("n", product(right.side.values()), self._columns, down.kind)
        turn, term, k = split("k", product(matrices.depth.values()), self._depth, LoopKind.SERIAL)
        image, fills, held = coordinates(fused(batch), matrices.batch), list[Node](), []
        for name, operand, at, sides in (
            ("left", left, m, [row, term]),
            ("right", right, n, [term, column]),
        ):
            held.append(place := block(name, self._dtype, "shared", *sides).at(*map(fused, sides)))
            element = matrices.element(operand, at, k, self._dtype)
            fills += wrap(sides, Store(place, element).substitute(image))
        sums = block("sums", DType.FLOAT32, "local", row, column).at(fused(row), fused(column))
        terms = apply("mul", *(cast(each, DType.FLOAT32) for each in held))
        tensor = [replace(loop, kind=LoopKind.TENSOR) for loop in (row, term, column)]
        point = image | coordinates(m, left.side) | coordinates(n, right.side)
        store = work.finish(cast(sums, work.value.dtype)).substitute(point)
        store = replace(store, guards=(within(m, left.side), within(n, right.side), *store.guards))
        return wrap(
            [batch, down, across],
            *wrap([row, column], Store(sums, Const(0, DType.FLOAT32))),
            *wrap([turn], *fills, *wrap(tensor, Store(sums, terms, (), "add"))),
            *wrap([row, column], store),
        )

    def _limits(self, by_tma: Index) -> list[Limit]:
        """The limits on shared memory and registers. The compiler has the last word on both."""
        rows, columns, depth, item = self._rows, self._columns, self._depth, self._dtype.item_bytes
        threads = self._warps * self._chip.lanes
        sums = rows * columns // threads
        registers = sums + SPARE_REGISTERS
        for side, operand in zip((rows, columns), self._matrices.operands, strict=True):
            vector, elements = self._matrices.vector(operand, self._dtype), side * depth // threads
            registers += (1 - by_tma) * 3 * elements // vector
            if vector * item < VECTOR_BYTES:
                registers += elements
        buffers = self._stages if self._by_groups else self._stages - (self._stages - 1).min(1)
        limits = [
            shared_memory(buffers * (rows + columns) * depth * item, self._chip),
            Limit("registers", registers - most_registers(threads), 0, False),
            Limit("threads without results", 4 - sums, 0, False),
        ]
        epilogue = walk(self._work.finish(self._work.value).value)
        if Arithmetic.of(node.op for node in epilogue if isinstance(node, Apply)).functions:
            # The compiler works a function out for all the sums at once.
            needed = 2 * sums + SPARE_REGISTERS - most_registers(threads)
            limits.append(Limit("registers of the epilogue", needed, 0, False))
        if not self._on_matrix_units:
            limits.append(Limit("unrolled instructions", sums * depth, MAX_UNROLLED, False))
        if not (length := product(self._matrices.depth.values())).names:
            turns = length.ceil_div(depth)
            limits.append(Limit("stages past the last chunk", self._stages - turns, 0, False))
        return limits
