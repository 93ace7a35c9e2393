"""Print one top-level stage of a program as a Triton-Ascend kernel.

Its parallel loops become one loop over tiles, which the programs share out. Its vector and tensor
loops become the dimensions of blocks, and its private buffers become variables. Outside the cube,
all arithmetic is in float32, or in integers of 32 or 64 bits.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from nltsp.codegen.triton.blocks import (
    BLOCK_KINDS,
    Block,
    cube_dtype,
    dimensions_of,
    is_masking,
    shape_of,
    trips_of,
)
from nltsp.codegen.triton.forms import folded
from nltsp.codegen.triton.functions import bare, converted, form_of, number, type_name, working
from nltsp.codegen.triton.values import (
    BlockPrinter,
    HeldBlock,
    identifier,
    is_constant,
    is_global,
    size_text,
)
from nltsp.ir.algorithm import identity
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, adjacent, indices_in, stores, touched
from nltsp.ir.operators import COMBINERS
from nltsp.ir.sizes import dimensions_of as dimensions_in
from nltsp.ir.sizes import size_name
from nltsp.ir.values.nodes import Apply, Buffer, Const, Load, apart, uncast
from nltsp.ir.values.queries import loads, walk


class Printer:
    """Prints one region of a program as a Triton kernel.

    After its arrays, a kernel takes the `sizes` of the dimensions that it depends on. The buffers
    in `numbers`, which have one element, are passed by value. A subclass for another vendor's
    Triton overrides `blocks` and the public methods.
    """

    blocks = BlockPrinter

    def __init__(
        self, region: tuple[Node, ...], program: Nest, numbers: Container[str] = ()
    ) -> None:
        self._region, self._program, used = region, program, touched(region)
        self.arguments = tuple(buffer for buffer in used.values() if buffer.scope == "global")
        self.sizes = dimensions_in(indices_in(region))
        self._out = self.blocks(region, numbers)
        self._carried = set[Buffer]()

    def text(self, function: str, decorator: str = "@triton.jit") -> str:
        for path, _ in stores(self._region):
            for loop in (loop for loop in path if loop.kind in BLOCK_KINDS):
                stem = loop.name.partition(".")[0]
                lanes = self._out.bind(stem, f"tl.arange(0, {loop.extent})", stem)
                self._out.names[loop.var] = Index.of(lanes)
        parallel, body = adjacent(self._region, LoopKind.PARALLEL)
        before_loops = len(self._out.lines)
        # Around a single tile there must be no loop: the compiler would never finish.
        if parallel:
            self.over_tiles(size_text(product(loop.extent for loop in parallel)))
            self._decode("tile", parallel)
        self._nodes(body)
        self._out.lines[before_loops:before_loops] = [
            f"    {n} = {t}" for t, n in self._out.hoisted.items()
        ]
        names = [*(identifier(b.name) for b in self.arguments), *map(size_name, self.sizes)]
        return "\n".join([decorator, f"def {function}({', '.join(names)}):", *self._out.lines])

    def over_tiles(self, count: str) -> None:
        """Give the variable `tile` each of this program's tiles."""
        self._out.add(f"for tile in range(tl.program_id(0), {count}, tl.num_programs(0)):")
        self._out.depth += 1

    def product(self, operands: Sequence[str], total: str | None, dtype: DType) -> str:
        """The product of two blocks of this type, added to any `total`."""
        return f"tl.dot({', '.join(filter(None, [*operands, total]))})"

    def combined(self, op: str, text: str, axis: int) -> str:
        """A block that is reduced along one axis."""
        return COMBINERS[op].triton.format(text, axis)

    def _decode(self, counter: str, loops: list[For]) -> None:
        for position, loop in enumerate(loops):
            value = Index.of(counter) // product(inner.extent for inner in loops[position + 1 :])
            text = bare(size_text(value % loop.extent if position else value))
            self._out.names[loop.var] = Index.of(self._out.bind(loop.name, text, loop.var))

    def _nodes(self, body: tuple[Node, ...]) -> None:
        for node in body:
            serial, inside = adjacent((node,), LoopKind.SERIAL)
            if not serial:
                block, (store,) = adjacent((node,), *BLOCK_KINDS)
                assert isinstance(store, Store)
                self._statement(block, store)
                continue
            # One flat loop, so that the compiler's double buffering runs through all the steps.
            steps = product(map(trips_of, serial)).substitute(self._out.names)
            if not steps.terms:
                continue
            self._carry(inside)
            self._out.add(f"for step in range({steps}):")
            self._out.depth, outside = self._out.depth + 1, dict(self._out.known)
            self._decode("step", serial)
            self._nodes(inside)
            self._out.depth, self._out.known = self._out.depth - 1, outside

    def _carry(self, body: tuple[Node, ...]) -> None:
        """Give a variable, before the loop, to each block that one step leaves for the next."""
        begun, read = set[Buffer](), set[Buffer]()
        for path, store in stores(body):
            read |= {load.buffer for load in loads(store.stored)} - begun
            begun.add(buffer := store.write.buffer)
            if buffer not in read or buffer in self._carried:
                continue
            self._carried.add(buffer)
            block = [loop for loop in path if loop.kind in BLOCK_KINDS]
            start, dtype = self._out.held[buffer.name].text, working(buffer.dtype)
            if (shape := shape_of(dimensions_of(store.write, block))) or dtype.is_integer:
                start = f"tl.full({shape}, {start}, {type_name(dtype)})"
            self._hold(buffer, start, dtype)

    def _hold(self, buffer: Buffer, text: str, dtype: DType = DType.FLOAT32) -> None:
        self._out.add(f"{identifier(buffer.name)} = {bare(text)}")
        self._out.held[buffer.name] = HeldBlock(identifier(buffer.name), dtype)

    def _statement(self, block: Block, store: Store) -> None:
        store = replace(store, value=folded(store.value))
        write, value, self._out.computed = store.write, store.value, {}
        if not store.combine:
            self._out.share(value, block, store.guards)
        if store.combine and block and block[0].kind is LoopKind.TENSOR:
            self._dot(block, store)
        elif store.combine:
            self._reduce(block, store)
        elif write.buffer.scope == "global":
            # No kernel reads what it writes, so each result is stored as soon as it is computed.
            for place, own in zip(store.writes, apart(value), strict=True):
                self._store(block, Store(place, own, store.guards))
        elif isinstance(value, Const):
            dtype = working(write.dtype)
            self._out.held[write.buffer.name] = HeldBlock(number(value.number, dtype), dtype, True)
        else:
            text, dtype = self._out.exact(value, block, store.guards)
            self._out.shapes[write.buffer.name] = shape_of(dimensions_of(write, block))
            if text.isidentifier() and write.buffer not in self._carried:
                self._out.held[write.buffer.name] = HeldBlock(text, dtype)
            else:
                self._hold(write.buffer, text, dtype)

    def _dot(self, block: Block, store: Store) -> None:
        operands = sorted(loads(store.value), key=lambda x: block[0].var not in x.address.names)
        held = [self._out.held[load.buffer.name] for load in operands]
        dtype = cube_dtype(store, self._region, self._program)
        texts = [converted(each.text, each.dtype, dtype) for each in held]
        total = self._out.held[store.write.buffer.name]
        so_far = None if total.constant else total.text
        self._hold(store.write.buffer, self.product(texts, so_far, dtype), total.dtype)

    def _reduce(self, block: Block, store: Store) -> None:
        assert store.combine
        dtype = working(store.write.dtype)
        value, neutral = store.value, identity(store.combine, dtype).number
        kept = dimensions_of(store.write, block)
        factors = value.args if isinstance(value, Apply) and value.op == "mul" else (value,)
        direct = [x for x in map(uncast, factors) if is_global(x)]
        # Which elements must count for nothing: tails of the reduction, and skipped padding.
        skipped = tuple(g for g in store.guards if not self._is_idle(g, kept, direct))
        # A masked factor is zero, and so is its product with any element of the same sum.
        masked = all(
            any(is_masking(guard, x, block) for x in direct)
            and all(guard.loops & x.address.names for x in direct)
            for guard in skipped
        )
        by_loads = masked and len(direct) == len(factors) and (len(direct) == 1 or not neutral)
        by_loads &= not neutral or all(node.dtype.is_float for node in walk(value))
        value = self._out.fenced(value, store.guards, block)
        self._out.share(value, block, store.guards)
        text = self._out.wide(value, block, store.guards, neutral if by_loads else 0.0, dtype)
        if skipped and not by_loads:
            text = self._out.where(skipped, block, text, number(neutral, dtype))
        for position in reversed(range(len(block))):
            if block[position] in kept:
                continue
            if dtype.is_integer:
                text = COMBINERS[store.combine].triton_integers.format(bare(text), position)
            else:
                text = self.combined(store.combine, bare(text), position)
        total = self._out.held[store.write.buffer.name]
        if not total.constant:
            text = form_of(store.combine, dtype).format(total.text, text)
        self._hold(store.write.buffer, text, dtype)

    def _is_idle(self, guard: Index, kept: Block, factors: list[Load]) -> bool:
        """Whether a sum may ignore the guard, because where it fails the sum is zero or not stored.

        A guard on the tile alone is never ignored: it may mean that the tile has no terms to add.
        """
        lanes = {loop.var for loop in kept}
        tiles = {loop.var for loop in adjacent(self._region, LoopKind.PARALLEL)[0]}
        if not (guard.loops <= lanes | tiles and guard.names & lanes):
            return False
        *_, (path, last) = stores(self._region)
        is_tail = guard in last.guards or not guard.loops <= {loop.var for loop in path}
        return is_tail or any(is_masking(guard, factor, kept) for factor in factors)

    def _store(self, block: Block, store: Store) -> None:
        text, dtype = self._out.exact(store.value, block, store.guards)
        if is_constant(store.value):
            text = f"tl.full({shape_of(block)}, {text}, {type_name(dtype)})"
        value = bare(converted(text, dtype, store.write.dtype))
        value = value if value.isidentifier() else self._out.bind("result", value)
        mask = self._out.mask(store.guards, block)
        arguments = f"{self._out.pointer(store.write, block)}, {value}"
        if mask and not block:  # The interpreter ignores the mask of a single element.
            self._out.add(f"if {mask}:")
            self._out.add(f"    tl.store({arguments})")
        else:
            self._out.add(f"tl.store({arguments}, {mask})" if mask else f"tl.store({arguments})")
