"""Print one top-level stage of a program as a Triton-Ascend kernel.

Its parallel loops become one loop over tiles, which the programs share out. Its vector and tensor
loops become the dimensions of blocks, and its private buffers become variables. Outside the cube,
all arithmetic is in float32.
"""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import TypeGuard

from nltsp.codegen.sharing import shared
from nltsp.codegen.triton.blocks import (
    BLOCK_KINDS,
    Block,
    cube_dtype,
    dimensions_of,
    is_hoisted,
    is_masking,
    stride,
)
from nltsp.codegen.triton.functions import (
    COMPARISONS,
    LOGIC,
    bare,
    converted,
    form_of,
    number,
    variable,
    without_logic,
)
from nltsp.codegen.triton.masks import range_mask
from nltsp.ir.algorithm import identity
from nltsp.ir.dtype import DType
from nltsp.ir.expression import (
    Apply,
    Buffer,
    Const,
    IndexValue,
    Load,
    Select,
    Value,
    loads,
    rewrite,
    uncast,
    walk,
)
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, adjacent, may_fail, stores, touched
from nltsp.ir.operators import COMBINERS

# The name of the size that a call gives, where one is not fixed.
VARYING = "m"
_RESERVED = {"tl", "triton", "torch", "range", "tile", "step", "launch", "float", "empty", VARYING}
_RESERVED |= {"len", "str", "torch_npu", "ValueError", "on_another_npu", "plain", "start"}
_RESERVED |= {"options", "params", "backend", "excess_kwargs"}  # Triton's binder has these.
# A launch takes these as keywords, beside the kernel's own arguments.
_RESERVED |= {"self", "grid", "warmup", "stream", "device", "debug", "multibuffer", "unit_flag"}

# The compiler refuses a negative offset that it can see, so this is added to one.
_HIDDEN_ZERO = "tl.program_id(0) // tl.num_programs(0)"


def identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    is_taken = keyword.iskeyword(name) or name in _RESERVED or re.search(r"_kernel(_\d+)?$", name)
    return f"{name}_" if is_taken else name


@dataclass(frozen=True)
class _Held:
    """A private buffer's variable, or the constant that it was set to and has no variable for."""

    text: str
    dtype: DType
    constant: bool = False


class Printer:
    """A kernel that touches one of the program's varying buffers takes their size last.

    It takes the buffers in `numbers`, which have one element, by value.
    """

    def __init__(
        self, region: tuple[Node, ...], program: Nest, numbers: Container[str] = ()
    ) -> None:
        self._region, self._numbers, used = region, numbers, touched(region)
        self._extents = {f.var: f.extent for path, _ in stores(region) for f in path}
        self.arguments = tuple(buffer for buffer in used.values() if buffer.scope == "global")
        self._program = program
        self._varying = {name for name in program.varying if name in used}
        self._taken = {identifier(name) for name in used}
        self._lines: list[str] = []
        self._depth = 1
        self._names = {VARYING: Index.of(VARYING)}
        self._held: dict[str, _Held] = {}
        self._known: dict[str, str] = {}
        self._hoisted: dict[str, str] = {}
        # The variables of the present statement's shared nodes, and their types.
        self._computed: dict[Value, tuple[str, DType]] = {}

    @property
    def is_varying(self) -> bool:
        return bool(self._varying)

    def text(self, function: str, decorator: str = "@triton.jit") -> str:
        for path, _ in stores(self._region):
            for loop in (loop for loop in path if loop.kind in BLOCK_KINDS):
                stem = loop.name.partition(".")[0]
                lanes = self._bind(stem, f"tl.arange(0, {loop.extent})", stem)
                self._names[loop.var] = Index.of(lanes)
        parallel, body = adjacent(self._region, LoopKind.PARALLEL)
        before_loops = len(self._lines)
        # Around a single tile there must be no loop: the compiler would never finish.
        if parallel:
            parallel = [
                replace(loop, extent=tiles_along(loop, self._region, self._varying))
                for loop in parallel
            ]
            tiles = product(loop.extent for loop in parallel)
            self._add(f"for tile in range(tl.program_id(0), {tiles}, tl.num_programs(0)):")
            self._depth += 1
            self._decode("tile", parallel)
        self._nodes(body)
        self._lines[before_loops:before_loops] = [
            f"    {n} = {t}" for t, n in self._hoisted.items()
        ]
        names = [identifier(b.name) for b in self.arguments] + [VARYING] * self.is_varying
        return "\n".join([decorator, f"def {function}({', '.join(names)}):", *self._lines])

    def _add(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def _fresh(self, stem: str) -> str:
        name, count = identifier(stem), 1
        while name in self._taken:
            name = f"{identifier(stem)}{(count := count + 1)}"
        self._taken.add(name)
        return name

    def _bind(self, stem: str, text: str, role: str = "") -> str:
        """A variable that holds the expression. Stages that need the same one share it."""
        if text + role not in self._known:
            self._known[text + role] = name = self._fresh(stem)
            self._add(f"{name} = {text}")
        return self._known[text + role]

    def _decode(self, counter: str, loops: list[For]) -> None:
        for position, loop in enumerate(loops):
            value = Index.of(counter) // product(inner.extent for inner in loops[position + 1 :])
            text = bare(str(value % loop.extent if position else value))
            self._names[loop.var] = Index.of(self._bind(loop.name, text, loop.var))

    def _nodes(self, body: tuple[Node, ...]) -> None:
        for node in body:
            serial, inside = adjacent((node,), LoopKind.SERIAL)
            if not serial:
                block, (store,) = adjacent((node,), *BLOCK_KINDS)
                assert isinstance(store, Store)
                self._statement(block, store)
                continue
            begun = {store.write.buffer for _, store in stores(inside) if not store.combine}
            for path, store in stores(inside):
                if store.write.buffer not in begun:
                    self._carry(store.write, [loop for loop in path if loop.kind in BLOCK_KINDS])
            # One flat loop, so that the compiler's double buffering runs through all the steps.
            self._add(f"for step in range({product(loop.extent for loop in serial)}):")
            self._depth, outside = self._depth + 1, dict(self._known)
            self._decode("step", serial)
            self._nodes(inside)
            self._depth, self._known = self._depth - 1, outside

    def _carry(self, total: Load, block: Block) -> None:
        """A sum that a loop adds to needs its variable before the loop."""
        start, shape = self._held[total.buffer.name].text, _shape(dimensions_of(total, block))
        self._hold(total.buffer, f"tl.full({shape}, {start}, tl.float32)" if shape else start)

    def _hold(self, buffer: Buffer, text: str, dtype: DType = DType.FLOAT32) -> None:
        self._add(f"{identifier(buffer.name)} = {bare(text)}")
        self._held[buffer.name] = _Held(identifier(buffer.name), dtype)

    def _statement(self, block: Block, store: Store) -> None:
        write, value, self._computed = store.write, store.value, {}
        if not store.combine:
            self._share(value, block, store.guards)
        if store.combine and block and block[0].kind is LoopKind.TENSOR:
            self._dot(block, store)
        elif store.combine:
            self._reduce(block, store)
        elif write.buffer.scope == "global":
            self._store(block, store)
        elif isinstance(value, Const):
            self._held[write.buffer.name] = _Held(
                number(value.number), DType.FLOAT32, constant=True
            )
        else:
            text, dtype = self._exact(value, block, store.guards)
            if text.isidentifier():
                self._held[write.buffer.name] = _Held(text, dtype)
            else:
                self._hold(write.buffer, text, dtype)

    def _dot(self, block: Block, store: Store) -> None:
        operands = sorted(loads(store.value), key=lambda x: block[0].var not in x.address.names)
        held = [self._held[load.buffer.name] for load in operands]
        dtype = cube_dtype(store, self._region, self._program)
        texts = [converted(each.text, each.dtype, dtype) for each in held]
        total = self._held[store.write.buffer.name]
        arguments = texts if total.constant else [*texts, total.text]
        self._hold(store.write.buffer, f"tl.dot({', '.join(arguments)})")

    def _reduce(self, block: Block, store: Store) -> None:
        assert store.combine
        value, neutral = store.value, identity(store.combine, DType.FLOAT32).number
        kept = dimensions_of(store.write, block)
        factors = value.args if isinstance(value, Apply) and value.op == "mul" else (value,)
        direct = [x for x in map(uncast, factors) if _is_global(x)]
        # Which elements must count for nothing: tails of the reduction, and skipped padding.
        skipped = tuple(g for g in store.guards if not self._is_idle(g, kept, direct))
        # A masked factor is zero, and so is its product with any element of the same sum.
        masked = all(
            any(is_masking(guard, x, block) for x in direct)
            and all(guard.names & x.address.names for x in direct)
            for guard in skipped
        )
        by_loads = masked and len(direct) == len(factors) and (len(direct) == 1 or not neutral)
        value = self._fenced(value, skipped, block)
        self._share(value, block, store.guards)
        text = self._wide(value, block, store.guards, neutral if by_loads else 0.0)
        if skipped and not by_loads:
            text = self._where(skipped, block, text, number(neutral))
        for position in reversed(range(len(block))):
            if block[position] not in kept:
                text = COMBINERS[store.combine].triton.format(bare(text), position)
        total = self._held[store.write.buffer.name]
        if not total.constant:
            text = form_of(store.combine).format(total.text, text)
        self._hold(store.write.buffer, text)

    def _is_idle(self, guard: Index, kept: Block, factors: list[Load]) -> bool:
        """Whether a sum may run on where the guard fails: it is zero there, or is not stored.

        A guard of the tile alone may say that its share of a sum is empty.
        """
        lanes = {loop.var for loop in kept}
        tiles = {loop.var for loop in adjacent(self._region, LoopKind.PARALLEL)[0]}
        if not (guard.names <= lanes | tiles and guard.names & lanes):
            return False
        *_, (path, last) = stores(self._region)
        is_tail = guard in last.guards or not guard.names <= {loop.var for loop in path}
        return is_tail or any(is_masking(guard, factor, kept) for factor in factors)

    def _store(self, block: Block, store: Store) -> None:
        text, dtype = self._exact(store.value, block, store.guards)
        if _is_constant(store.value):
            text = f"tl.full({_shape(block)}, {text}, tl.float32)"
        value = bare(converted(text, dtype, store.write.dtype))
        value = value if value.isidentifier() else self._bind("result", value)
        mask = self._mask(store.guards + self._bound(store.write), block)
        arguments = f"{self._pointer(store.write, block)}, {value}"
        if mask and not block:  # The interpreter ignores the mask of a single element.
            self._add(f"if {mask}:")
            self._add(f"    tl.store({arguments})")
        else:
            self._add(f"tl.store({arguments}{f', {mask}' * bool(mask)})")

    def _wide(self, value: Value, block: Block, guards: tuple[Index, ...], other: float = 0) -> str:
        """The value in float32, with a dimension for each loop of the block."""
        text, dtype = self._exact(value, block, guards, other)
        if dtype == DType.FLOAT32 or not (found := variable(text)):
            return converted(text, dtype, DType.FLOAT32)
        return self._bind(f"{found[0]}_f32", converted(found[0], dtype, DType.FLOAT32)) + found[1]

    def _exact(
        self, value: Value, block: Block, guards: tuple[Index, ...], other: float = 0
    ) -> tuple[str, DType]:
        """The value and its type. Only a plain element, or a cast, has a narrow type.

        No load strays where a guard fails. A plain element that the guard masks is `other` there.
        """
        match value:
            case _ if value in self._computed:
                return self._computed[value]
            case Const():
                return number(value.number), DType.FLOAT32
            case Select():
                return self._choice(value, block, guards)
            case IndexValue(index=index):
                return f"(({self._offsets(index, block)}) * 1.0)", DType.FLOAT32
            case Load() if value.buffer.scope != "global":
                held = self._held[value.buffer.name]
                return _aligned(held.text, dimensions_of(value, block), block), held.dtype
            case Load() if value.buffer.name in self._numbers:
                return identifier(value.buffer.name), DType.FLOAT32
            case Load():
                return self._load(value, block, guards, other), value.dtype
            case Apply() if value.op in LOGIC or (value.op, value.dtype) == ("cast", DType.BOOL):
                return self._exact(without_logic(value), block, guards)
            case Apply(op="cast", args=(source,)):
                text, dtype = self._exact(source, block, guards, other)
                if value.dtype == DType.FLOAT32 or _is_constant(source):
                    return text, dtype
                return converted(text, dtype, value.dtype), value.dtype
            case Apply(op=op, args=args):
                form, texts = form_of(op), [self._wide(arg, block, guards) for arg in args]
                if "{0}" in form:  # It uses its operand several times.
                    texts = [t if variable(t) else self._bind("operand", bare(t)) for t in texts]
                return form.format(*map(bare, texts) if "({})" in form else texts), DType.FLOAT32
        raise ValueError(f"a {type(value).__name__} has no form in Triton")

    def _choice(self, choice: Select, block: Block, guards: tuple[Index, ...]) -> tuple[str, DType]:
        """Padding is a masked load where it can be, and a selection elsewhere."""
        load, otherwise, inside = uncast(choice.then), choice.otherwise, guards + choice.guards
        if (
            _is_global(load)
            and isinstance(otherwise, Const)
            and (load.dtype == choice.dtype or otherwise.number in (0, math.inf, -math.inf))
            and all(is_masking(guard, load, block) for guard in choice.guards)
        ):
            return self._exact(choice.then, block, inside, otherwise.number)
        then = self._side(self._fenced(choice.then, choice.guards, block), block, inside)
        rest = self._side(otherwise, block, guards)
        return self._where(choice.guards, block, then, rest), DType.FLOAT32

    def _side(self, value: Value, block: Block, guards: tuple[Index, ...]) -> str:
        """One side of a selection. Its loads have their own masks, so it keeps its variables."""
        outside = dict(self._computed)
        self._share(value, block, guards)
        text, self._computed = self._wide(value, block, guards), outside
        return text

    def _share(self, value: Value, block: Block, guards: tuple[Index, ...]) -> None:
        """Put in variables what the value repeats. A loaded block has a variable anyway."""
        waiting = shared(value, self._computed)[::-1]
        while waiting:
            node = waiting.pop()
            if isinstance(node, Apply) and node.op in (*COMPARISONS, "not"):
                waiting += node.args  # Each selection that uses it compares them itself.
            elif uncast(node).operands and node not in self._computed and not _is_constant(node):
                text, dtype = self._exact(node, block, guards)
                if not variable(text):
                    self._add(f"{(name := self._fresh('kept'))} = {bare(text)}")
                    text = name
                self._computed[node] = text, dtype

    def _fenced(self, value: Value, guards: tuple[Index, ...], block: Block) -> Value:
        """The value, with each load kept inside its array where a guard cannot mask the load."""

        def change(node: Value) -> Value:
            if not _is_global(node):
                return node
            loose = {name for g in guards if not is_masking(g, node, block) for name in g.names}
            ranges = zip(node.index, node.buffer.shape, strict=True)
            edges = [edge for at, n in ranges if at.names & loose for edge in (at, n - 1 - at)]
            needed = may_fail(tuple(edges), self._extents)
            return Select(needed, node, Const(0, node.dtype)) if needed else node

        return rewrite(value, change)

    def _where(self, guards: tuple[Index, ...], block: Block, then: str, otherwise: str) -> str:
        """Lanes are compared as floats, because the vector unit cannot compare integers."""
        return f"tl.where({self._mask(guards, block, '.to(tl.float32)')}, {then}, {otherwise})"

    def _load(self, load: Load, block: Block, guards: tuple[Index, ...], other: float) -> str:
        own = self._order(load, block)
        needed = tuple(guard for guard in guards if is_masking(guard, load, block))
        mask = self._mask(needed + self._bound(load), own)
        pointer, buffer = self._pointer(load, own), identifier(load.buffer.name)
        text = f"tl.load({pointer}{f', {mask}, {number(other)}' * bool(mask)})"
        if mask and not own:
            inside = f"tl.load({buffer} + tl.where({mask}, {self._offsets(load.address, own)}, 0))"
            text = f"tl.where({mask}, {inside}, {number(other)}).to(tl.{load.dtype})"
        stem = f"{load.buffer.name}_block"
        if load.buffer.name in self._varying or not is_hoisted(load, needed, block):
            return _aligned(self._bind(stem, text), own, block)
        if text not in self._hoisted:
            self._hoisted[text] = self._fresh(stem)
        return _aligned(self._hoisted[text], own, block)

    def _order(self, load: Load, block: Block) -> Block:
        """A block is copied in the order in which it lies in memory."""
        return sorted(
            (loop for loop in block if stride(load, loop)), key=lambda f: -stride(load, f)
        )

    def _bound(self, access: Load) -> tuple[Index, ...]:
        if access.buffer.name not in self._varying:
            return ()
        return (Index.of(VARYING) - 1 - access.index[0],)

    def _lanes(self, loop: For, block: Block) -> str:
        return _aligned(str(self._names[loop.var]), [loop], block)

    def _pointer(self, load: Load, block: Block) -> str:
        offsets = self._offsets(load.address, block)
        return identifier(load.buffer.name) + f" + {offsets}" * (offsets != "0")

    def _offsets(self, index: Index, block: Block) -> str:
        rest, terms = index, []
        for loop in (loop for loop in block if loop.var in index.names):
            rest -= rest.part({loop.var})
            step = index.step(loop.var)
            terms.append(self._lanes(loop, block) + (f" * {step}" if step != 1 else ""))
        start = str(rest.substitute(self._names))
        if not rest.names and rest.offset < 0:
            start = f"{_HIDDEN_ZERO} - {-rest.offset}"
        scalar = [start if start.isidentifier() else f"({start})"] if rest.terms else []
        return " + ".join([*scalar, *terms]) or "0"

    def _mask(self, guards: tuple[Index, ...], block: Block, conversion: str = "") -> str:
        lanes = {f.var: (self._lanes(f, block) + conversion, int(f.extent)) for f in block}
        firsts = [guard.substitute(dict.fromkeys(lanes, 0)) for guard in guards]
        least = [first.bounds(self._extents)[0] for first in firsts]
        may_be_empty = any(not each.names and each.offset < 0 for each in least)
        return range_mask(guards, lanes, self._names, self._bind, may_be_empty)


def tiles_along(loop: For, region: tuple[Node, ...], varying: Container[str]) -> Index:
    """A parallel loop's extent. One over the rows of a varying buffer ends with them."""
    for _, store in stores(region):
        for load in (store.write, *loads(store.value)):
            if load.buffer.name in varying and loop.var in load.index[0].names:
                rows = load.index[0].part({loop.var}).substitute({loop.var: 1})
                return Index.of(VARYING).ceil_div(rows)
    return loop.extent


def _is_global(value: Value) -> TypeGuard[Load]:
    return isinstance(value, Load) and value.buffer.scope == "global"


def _is_constant(value: Value) -> bool:
    """Whether it prints as a number of Python's, which has no type to convert."""
    return all(isinstance(node, Const | Apply) for node in walk(value))


def _shape(block: Block) -> tuple[int, ...]:
    return tuple(int(loop.extent) for loop in block)


def _aligned(text: str, dimensions: Block, block: Block) -> str:
    """A tensor along `dimensions`, as one that broadcasts over the block."""
    if dimensions != [loop for loop in block if loop in dimensions]:
        text = f"tl.trans({text})"
    if not dimensions or len(dimensions) == len(block):
        return text
    return f"{text}[{', '.join(':' if loop in dimensions else 'None' for loop in block)}]"
