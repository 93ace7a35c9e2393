"""Print one stage of a program as a Triton kernel for NVIDIA's GPUs.

Each program has one tile. A GPU gathers a block from any addresses, so indices and guards may
divide, as those of an implicit GEMM do.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from nltsp.codegen.gpu.indices import simplified
from nltsp.codegen.triton.blocks import Block
from nltsp.codegen.triton.functions import bare, number
from nltsp.codegen.triton.nvidia.descriptors import DescribedBlock
from nltsp.codegen.triton.printer import Printer
from nltsp.codegen.triton.values import BlockPrinter, identifier, is_global, size_text
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import LoopKind, Nest, Node, adjacent, stores
from nltsp.ir.values.nodes import Const, Load, Select, uncast
from nltsp.ir.values.queries import loads

# The constexpr argument of a kernel that may use TF32.
PRECISION = "precision_of_products"


class NvidiaBlocks(BlockPrinter):
    """Prints blocks for a GPU. The arrays in `described` are loaded by TMA where they can be."""

    described: Container[str] = ()

    def load(self, load: Load, block: Block, guards: tuple[Index, ...], other: float) -> str:
        own = [loop for loop in block if loop.var in load.address.names]
        if not own:
            return super().load(load, block, guards, other)
        needed, name = masks_of(load, block, guards), load.buffer.name
        if name in self.described and not other and (box := DescribedBlock.of(load, block, needed)):
            loaded = self.bind(f"{name}_block", self._by_descriptor(name, box))
            loaded = loaded if own[0] == box.rows else f"tl.trans({loaded})"
        else:  # The compiler finds the order in memory by itself.
            masked = f", {self.mask(needed, own)}, {number(other, load.dtype)}" if needed else ""
            loaded = self.bind(f"{name}_block", f"tl.load({self.pointer(load, own)}{masked})")
        axes = ", ".join(":" if loop in own else "None" for loop in block)
        return loaded if own == block else f"{loaded}[{axes}]"

    def _by_descriptor(self, name: str, box: DescribedBlock) -> str:
        shape, strides = (", ".join(map(size_text, each)) for each in (box.shape, box.strides))
        made = f"tl.make_tensor_descriptor({identifier(name)}, [{shape}], [{strides}], {box.sides})"
        if made not in self.hoisted:
            self.hoisted[made] = self._fresh(f"{name}_descriptor")
        text = f"{self.hoisted[made]}.load([{', '.join(self._spelt(at, []) for at in box.corner)}])"
        return f"{text}.reshape({box.sides[1]}, {box.sides[2]})" if box.sides[2:] else text

    def _select(self, select: Select, block: Block, guards: tuple[Index, ...]) -> tuple[str, DType]:
        """Padding is a masked load even where its guards mix the lanes, as a window's do."""
        load, fill = uncast(select.then), select.otherwise
        if (
            is_global(load)
            and not load.address.names.isdisjoint(loop.var for loop in block)
            and isinstance(fill, Const)
            and (select.then == load or fill.number == 0)
            and masks_of(load, block, select.guards) == select.guards
        ):
            return self.exact(select.then, block, guards + select.guards, fill.number)
        return super()._select(select, block, guards)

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


def masks_of(load: Load, block: Block, guards: Sequence[Index]) -> tuple[Index, ...]:
    """The guards that can mask a load: those that vary only along the load's own lanes."""
    others = {loop.var for loop in block} - load.address.names
    return tuple(guard for guard in guards if guard.names.isdisjoint(others))


def operands_of(nodes: tuple[Node, ...]) -> list[Load]:
    """The loads from memory that fill the operands of products."""
    fills = (store for _, store in stores(nodes) if store.write.buffer.scope == "shared")
    return [x for store in fills for x in loads(store.value) if x.buffer.scope == "global"]
