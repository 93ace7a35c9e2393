"""Print one stage of a program as a Triton kernel for NVIDIA's GPUs.

Each program has one tile. A GPU gathers a block from any addresses, so indices and guards may
divide, as those of an implicit GEMM do.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from nltsp.codegen.gpu.indices import simplified
from nltsp.codegen.triton.blocks import Block, is_masking
from nltsp.codegen.triton.functions import bare
from nltsp.codegen.triton.nvidia.descriptors import DescribedBlock
from nltsp.codegen.triton.printer import Printer
from nltsp.codegen.triton.values import BlockPrinter, identifier, size_text
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind, Nest, Node, adjacent, stores
from nltsp.ir.values.nodes import Load
from nltsp.ir.values.queries import loads

# The constexpr argument of a kernel that may use TF32.
PRECISION = "precision_of_products"


class NvidiaBlocks(BlockPrinter):
    """Prints blocks for a GPU. The arrays in `described` are loaded by TMA where they can be."""

    described: Container[str] = ()

    def load(self, load: Load, block: Block, guards: tuple[Index, ...], other: float) -> str:
        if load.buffer.name in self.described and not other:
            needed = [guard for guard in guards if is_masking(guard, load, block)]
            if box := DescribedBlock.of(load, block, needed):
                return self._by_descriptor(load, box, block)
        return super().load(load, block, guards, other)

    def _by_descriptor(self, load: Load, box: DescribedBlock, block: Block) -> str:
        name = load.buffer.name
        shape, strides = (", ".join(map(size_text, each)) for each in (box.shape, box.strides))
        made = f"tl.make_tensor_descriptor({identifier(name)}, [{shape}], [{strides}], {box.sides})"
        if made not in self.hoisted:
            self.hoisted[made] = self._fresh(f"{name}_descriptor")
        corner = ", ".join(self._spelt(each, []) for each in box.corner)
        text = f"{self.hoisted[made]}.load([{corner}])"
        if len(box.sides) > 2:
            text += f".reshape({box.sides[1]}, {box.sides[2]})"
        loaded = self.bind(f"{name}_block", text)
        if block.index(box.rows) > block.index(box.columns):
            loaded = f"tl.trans({loaded})"
        if len(block) == 2:
            return loaded
        axes = (":" if loop in (box.rows, box.columns) else "None" for loop in block)
        return f"{loaded}[{', '.join(axes)}]"

    def _order(self, load: Load, block: Block) -> Block:
        """The compiler finds the order in memory by itself."""
        return [loop for loop in block if loop.var in load.address.names]

    def _offsets(self, index: Index, block: Block) -> str:
        text = self._spelt(index.recombined(), block)
        return text if text.isalnum() else f"({text})"

    def where(self, guards: tuple[Index, ...], block: Block, then: str, otherwise: str) -> str:
        return f"tl.where({self.mask(guards, block)}, {then}, {otherwise})"

    def mask(self, guards: tuple[Index, ...], block: Block, conversion: str = "") -> str:
        tests = [self._holds(guard, block) for guard in dict.fromkeys(guards)]
        return tests[0] if len(tests) == 1 else " & ".join(f"({test})" for test in tests)

    def _holds(self, guard: Index, block: Block) -> str:
        """A guard as `<` or `>=` a bound. Triton sees only then that it holds for whole vectors."""
        moving = guard.part(guard.loops)
        if not moving.terms:
            return f"tl.program_id(0) * 0 >= {size_text(-guard)}"
        if all(weight < 0 for _, weight in moving.terms):
            return f"{self._spelt(-moving, block)} < {size_text(guard - moving + 1)}"
        return f"{self._spelt(moving, block)} >= {size_text(moving - guard)}"

    def _spelt(self, index: Index, block: Block) -> str:
        """An index over a block. No dividend is negative, because Triton rounds toward zero."""
        lanes = {loop.var: Index.of(self._lanes(loop, block)) for loop in block}
        return bare(str(simplified(index, self._extents).substitute(self.names | lanes)))


class NvidiaPrinter(Printer):
    """Prints a kernel by the program's options `group`, `descriptors` and `tf32`."""

    blocks = NvidiaBlocks

    def __init__(self, region: tuple[Node, ...], program: Nest) -> None:
        super().__init__(region, program)
        self._options = {name: int(value) for name, value in program.options}
        assert isinstance(self._out, NvidiaBlocks)
        if self._options.get("descriptors"):
            self._out.described = {load.buffer.name for load in operands_of(region)}

    def over_tiles(self, count: str) -> None:
        """Programs go down a group of rows before they go across, so that they share the L2."""
        self._out.add("tile = tl.program_id(0)")
        loops = adjacent(self._region, LoopKind.PARALLEL)[0]
        if (group := self._options.get("group", 1)) == 1 or len(loops) < 2:
            return
        rows, columns = (f"({size_text(loop.extent)})" for loop in loops[-2:])
        rows, columns = (bare(n) if bare(n).isdigit() else n for n in (rows, columns))
        place = self._out.bind("place", f"tile % ({rows} * {columns})")
        top = self._out.bind("top", f"{place} // ({group} * {columns}) * {group}")
        height = self._out.bind("height", f"tl.minimum({rows} - {top}, {group})")
        own = self._out.bind("in_group", f"{place} - {top} * {columns}")
        moved = f"({top} + {own} % {height}) * {columns} + {own} // {height}"
        self._out.add(f"tile += {moved} - {place}")

    def product(self, operands: Sequence[str], total: str | None, dtype: DType) -> str:
        text = super().product(operands, total, dtype)
        if dtype != DType.FLOAT32:
            return text
        # Unless it is told, Triton multiplies float32 as TF32.
        precision = PRECISION if self._options.get("tf32") else '"ieee"'
        return f"{text[:-1]}, input_precision={precision})"

    def combined(self, op: str, text: str, axis: int) -> str:
        """This Triton's maximum skips a NaN. Only softmaxes take one, and their sums keep it."""
        return f"tl.max({text}, {axis})" if op == "max" else super().combined(op, text, axis)


def operands_of(nodes: tuple[Node, ...]) -> list[Load]:
    """The loads from memory that fill the operands of products."""
    fills = (store for _, store in stores(nodes) if store.write.buffer.scope == "shared")
    return [x for store in fills for x in loads(store.value) if x.buffer.scope == "global"]
