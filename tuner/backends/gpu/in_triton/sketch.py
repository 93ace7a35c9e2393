"""What all Triton sketches share: the compiler's options as decisions, and the model's view."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nltsp.codegen.triton.blocks import BLOCK_KINDS
from nltsp.codegen.triton.nvidia.descriptors import DescribedBlock
from nltsp.codegen.triton.nvidia.printer import masks_of, operands_of
from nltsp.ir.chips.gpu import MAX_REGISTERS, REGISTERS_OF_A_CORE, GpuChip
from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind, Nest, stores
from nltsp.ir.sizes import Point
from nltsp.ir.values.nodes import Select
from nltsp.ir.values.queries import walk
from nltsp.runtime.gpu import tf32
from nltsp.schedule.batch import Ints, StatementBatch, TreeBatch
from nltsp.schedule.draft import Draft
from nltsp.schedule.sketch import Candidate, Limit, NestSketch

# A product on the matrix units has no shorter side. Four warps multiply this many rows together.
LEAST_SIDE, GROUP_ROWS = 16, 64
MAX_SIDE, SPARE_REGISTERS = 256, 40
# On the plain lanes the compiler unrolls a whole product. This many multiply-adds take it seconds.
MAX_UNROLLED = 2048
_FOR_BARRIERS = 1 << 10  # bytes of shared memory


@dataclass(frozen=True, eq=False)
class TritonSketch(NestSketch):
    """A sketch whose nest is one kernel of blocks.

    Its trees also say what the compiler will make of it. Products run `on_matrix_units` or on the
    plain lanes. `vectors` has the most elements that can be moved at once, by the array's name.
    """

    on_matrix_units: bool
    chip: GpuChip
    vectors: Mapping[str, int] = field(default_factory=dict)

    def trees(self, population: Ints) -> TreeBatch:
        return self._as_compiled(super().trees(population))

    def trees_over(self, candidate: Candidate, points: Sequence[Point]) -> TreeBatch:
        return self._as_compiled(super().trees_over(candidate, points))

    def _as_compiled(self, batch: TreeBatch) -> TreeBatch:
        # An operand that the kernel has computed, as attention's weights are, stays in registers.
        written = (each.template.accesses for each in batch.statements)
        computed = {own.buffer for own, *read in written if all(a.scope != "global" for a in read)}

        def statement(own: StatementBatch) -> StatementBatch:
            accesses = [
                replace(each, scope="local")
                if each.buffer in computed and each.scope == "shared"
                else each
                for each in own.template.accesses
            ]
            kinds = {batch.loops[at].kind for at in own.template.path}
            is_staged = [[each.scope == "shared" and LoopKind.SERIAL in kinds] for each in accesses]
            moved = tuple(replace(a, vector=self.vectors.get(a.buffer, 0)) for a in accesses)
            sizes = own.sizes * np.where(is_staged, batch.options["stages"], 1)
            return replace(own, template=replace(own.template, accesses=moved), sizes=sizes)

        loops = tuple(
            replace(loop, kind=LoopKind.VECTOR)
            if loop.kind is LoopKind.TENSOR and not self.on_matrix_units
            else loop
            for loop in batch.loops
        )
        # A loop that is peeled off another has some of that one's turns.
        extents = batch.extents.copy()
        first, *peeled = (at for at, loop in enumerate(loops) if loop.kind is LoopKind.SERIAL)
        extents[first] = np.maximum(extents[first] - extents[peeled].sum(axis=0), 1)
        batch = TreeBatch(loops, extents, tuple(map(statement, batch.statements)), batch.options)
        return replace(batch, options=batch.options | {"sharers": self._sharers(batch)})

    def _sharers(self, batch: TreeBatch) -> Ints:
        """How many of the blocks that run together read each byte of the operands, on average."""
        grid = [at for at, loop in enumerate(batch.loops) if loop.kind is LoopKind.PARALLEL]
        spans, left = dict[int, Ints](), np.full(len(batch), self.chip.cores)
        order, group = grid[::-1], np.ones(len(batch), np.int64)
        if "group" in batch.options:
            group = np.minimum(batch.options["group"], batch.extents[grid[-2]])
            left = -(-left // group)
        for at in order:
            first = group if at in grid[-2:-1] else 1
            spans[at] = np.minimum(batch.extents[at], left * first)
            left = -(-left * first // spans[at])
        read, fetched = np.zeros(len(batch)), np.zeros(len(batch))
        for each in batch.statements:
            path = each.template.path
            if each.template.accesses[0].scope == "shared":
                size = batch.extents[[at for at in path if at not in grid]].prod(axis=0)
                sharing = [np.where(each.strides[1, path.index(at)], 1, spans[at]) for at in grid]
                read, fetched = read + size, fetched + size / np.prod(sharing, axis=0)
        return np.asarray(np.rint(read / fetched), np.int64)


def most_registers(threads: Index) -> Index:
    return (Index.of(REGISTERS_OF_A_CORE) // threads).min(MAX_REGISTERS)


def with_tf32(setting: str) -> dict[str, Index]:
    """The option of a kernel that uses TF32 under this setting, if there is a setting."""
    return {"tf32": Index.of(1 + tf32.SETTINGS.index(setting))} if setting else {}


def shared_memory(needed: Index, chip: GpuChip) -> Limit:
    return Limit("shared memory", needed + _FOR_BARRIERS, chip.shared_kib << 10)


def descriptors(draft: Draft, nest: Nest, chip: GpuChip) -> Index:
    """How many arrays are loaded by TMA. That is a decision if it can load all the operands."""
    program = nest.fill({hole.name: hole.default for hole in draft.holes})
    operands = {load.buffer for load in operands_of(program.body)}
    for path, store in stores(program.body):
        block = [loop for loop in path if loop.kind in BLOCK_KINDS]
        selects = [node for node in walk(store.value) if isinstance(node, Select)]
        guards = [*store.guards, *(guard for each in selects for guard in each.guards)]
        for load in operands_of((store,)):
            if not DescribedBlock.of(load, block, masks_of(load, block, guards)):
                return Index()
    if not chip.group_products:  # TMA came with the warp groups.
        return Index()
    return (draft.hole("triton", "descriptors", (1, 2), 1) - 1) * len(operands)
