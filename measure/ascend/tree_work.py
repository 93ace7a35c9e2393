"""Estimate the time of a user's Triton kernel on an Ascend, from its loop tree of blocks.

The counts are those of `work.py`, as far as a tree shows them, and the rates are the same.
"""

from __future__ import annotations

from math import ceil, gcd, log2, prod

from measure.ascend.estimate import RATES, KernelWork, kernel_us
from measure.ascend.work import LINE_BYTES, Copy, Pipe, TileWork
from nltsp.errors import byte_size
from nltsp.ir.chips.ascend import CHIPS, L0C, UB, VECTOR_CORES_PER_CUBE
from nltsp.ir.dtype import KERNEL_TYPES
from nltsp.ir.nest import LoopKind
from nltsp.schedule.tree import Access, Statement, Tree

_BLOCK_KINDS = (LoopKind.VECTOR, LoopKind.TENSOR)
# Triton's launcher refuses a larger grid, unless the user has told it to fold the grid.
_MOST_PROGRAMS, _DOUBT = 65535, 8
# The vector cycles of a division and of a function such as `exp`, for each of an addition's.
_DIVIDE_CYCLES, _FUNCTION_CYCLES = 4, 3


def tree_time_us(tree: Tree, chip: str) -> float:
    counter = _TreeCounter(tree)
    programs = prod(loop.extent for loop in tree.loops if loop.kind is LoopKind.THREAD)
    cores = CHIPS[chip].cube_cores * (1 if counter.on_cube else VECTOR_CORES_PER_CUBE)
    rounds, options = ceil(programs / cores), {each.name: each.value for each in tree.options}
    # Steps overlap only within a program, and only with two of each buffer.
    steps = counter.steps if options.get("multibuffer", 1) else 1
    read, written = (sum(each.values()) for each in counter.array_bytes(programs))
    kernel = KernelWork(
        counter.work, min(programs, cores), programs, steps / rounds, read, written, options
    )
    time_us = kernel_us(kernel, CHIPS[chip]) + (rounds - 1) * RATES.launch_us
    return time_us * (_DOUBT if programs > _MOST_PROGRAMS else 1)


def sure_overflow(tree: Tree) -> str | None:
    """The reason that a kernel cannot fit, if a single block is too large for its buffer."""
    on_cube = any(_is_product(each) for each in tree.statements)
    for statement in tree.statements:
        block = statement.accesses[0]
        if _is_product(statement) and 4 * block.size > L0C.size_bytes:
            return f"cc overflow: needs {byte_size(4 * block.size)} of {byte_size(L0C.size_bytes)}"
        is_loaded = any(each.scope == "global" for each in statement.accesses[1:])
        size = _item_bytes(block) * block.size // max(statement.accesses[-1].count, 1)
        if is_loaded and block.scope == "local" and not on_cube and size > UB.size_bytes:
            return f"ub overflow: needs {byte_size(size)} of {byte_size(UB.size_bytes)}"
    return None


def _is_product(statement: Statement) -> bool:
    return len(statement.accesses) == 4


def _item_bytes(access: Access) -> int:
    return KERNEL_TYPES[access.dtype].item_bytes


class _TreeCounter:
    def __init__(self, tree: Tree) -> None:
        self._tree, self.work, self.steps = tree, TileWork(), 1
        running = [each for each in tree.statements if not each.skipped]
        self.on_cube = any(map(_is_product, running))
        self._sharing = VECTOR_CORES_PER_CUBE if self.on_cube else 1
        self._moved: list[tuple[Access, bool, int]] = []
        works = [
            s for s in running if not _is_product(s) and sum(s.arithmetic) > s.arithmetic.simple
        ]
        self._vector_depth = max(map(self._times, works), default=0)
        for statement in running:
            self._statement(statement)

    def array_bytes(self, programs: int) -> tuple[dict[str, int], dict[str, int]]:
        """The bytes that the kernel reads from each array, and those that it writes."""
        found: tuple[dict[str, int], dict[str, int]] = {}, {}
        for access, is_written, size in self._moved:
            total = found[is_written].get(access.buffer, 0) + programs * size
            found[is_written][access.buffer] = min(total, access.size * _item_bytes(access))
        return found

    def _times(self, statement: Statement) -> int:
        loops = (self._tree.loops[at] for at in statement.path)
        return prod(loop.extent for loop in loops if loop.kind is LoopKind.SERIAL)

    def _block(self, statement: Statement, access: Access) -> list[tuple[int, int]]:
        """The stride and the extent of each of a block's dimensions."""
        pairs = zip(access.strides, (self._tree.loops[at] for at in statement.path), strict=True)
        return [(abs(stride), loop.extent) for stride, loop in pairs if loop.kind in _BLOCK_KINDS]

    def _statement(self, statement: Statement) -> None:
        (write, *reads), times = statement.accesses, self._times(statement)
        self.steps = max(self.steps, times)
        if _is_product(statement):
            self._product(statement, times)
        elif write.scope == "global":
            is_direct = self.on_cube and not self._vector_depth
            self._copy(Pipe.CUBE_STORE if is_direct else Pipe.VECTOR_STORE, statement, write, times)
        elif reads and reads[0].scope == "global":
            pipe = Pipe.CUBE_LOAD if write.scope == "shared" and self.on_cube else Pipe.VECTOR_LOAD
            self._copy(pipe, statement, reads[0], times)
        elif self._vector_depth or not self.on_cube:
            adds, multiplies, divides, simple, functions = statement.arithmetic
            extents = [1, *(extent for _, extent in self._block(statement, write))]
            count = sum(statement.arithmetic)
            cycles = (
                adds + multiplies + simple + _DIVIDE_CYCLES * divides + _FUNCTION_CYCLES * functions
            )
            if reads:  # A reduction adds halves.
                count, cycles = adds * (ceil(log2(extents[-1] / 64 + 1)) + 2), 2 * adds
            self.work.add_instructions(times, count, cycles, extents, self._sharing)

    def _product(self, statement: Statement, times: int) -> None:
        total, _, left, right = statement.accesses
        depth = prod(extent for stride, extent in self._block(statement, total) if not stride)
        columns = prod(extent for stride, extent in self._block(statement, left) if not stride)
        times *= statement.arithmetic.adds
        self.work.add_product(times, total.size // columns, depth, columns, _item_bytes(left))
        for operand in (each for each in (left, right) if each.scope == "local"):
            size = operand.size * _item_bytes(operand)
            self.work.hand_over(times, Pipe.VECTOR_STORE, Pipe.CUBE_LOAD, size, self._sharing)
        if self._vector_depth:
            turns = min(times, self._vector_depth)
            self.work.hand_over(
                turns, Pipe.CUBE_STORE, Pipe.VECTOR_LOAD, 4 * total.size, self._sharing
            )

    def _copy(self, pipe: Pipe, statement: Statement, access: Access, times: int) -> None:
        row, rows, item = 1, 1, _item_bytes(access)
        dimensions = sorted(each for each in self._block(statement, access) if each[0])
        ends = [*(stride for stride, _ in dimensions[1:]), access.size]
        for (stride, extent), end in zip(dimensions, ends, strict=False):
            extent = min(extent, ceil(end / stride)) if statement.guarded else extent
            row, rows = (row * extent, 1) if rows == 1 and stride == row else (row, rows * extent)
        alignment = gcd(LINE_BYTES, *(s * item for s in access.strides if abs(s) >= row))
        self._moved.append(
            (access, access is statement.accesses[0], times * access.count * rows * row * item)
        )
        cores = pipe.cores(self._sharing)
        rows, row = (ceil(rows / cores), row) if rows > 1 else (1, ceil(row / cores))
        self.work.copies.append(Copy(pipe, times * access.count, rows, row * item, alignment))
