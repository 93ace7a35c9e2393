"""The lines of a Triton kernel, and the blocks of values, pointers and masks that they compute."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import TypeGuard

from nltsp.codegen.sharing import shared
from nltsp.codegen.triton.blocks import (
    Block,
    dimensions_of,
    is_hoisted,
    is_masking,
    shape_of,
    stride,
)
from nltsp.codegen.triton.forms import operand_types, row_of, simpler
from nltsp.codegen.triton.functions import (
    COMPARISONS,
    bare,
    converted,
    form_of,
    number,
    type_name,
    variable,
    working,
)
from nltsp.codegen.triton.masks import range_mask
from nltsp.ir.dtype import DType
from nltsp.ir.index import SIZE_MARK, Index
from nltsp.ir.nest import For, Node, indices_in, may_fail, stores, touched
from nltsp.ir.sizes import dimensions_of as dimensions_in
from nltsp.ir.sizes import is_sure, size_name
from nltsp.ir.values.nodes import Apply, Const, Gather, IndexValue, Load, Select, Value, uncast
from nltsp.ir.values.queries import names, walk
from nltsp.ir.values.rewriting import rewrite

_RESERVED = {"tl", "triton", "torch", "range", "tile", "step", "launch", "float", "empty", "min"}
_RESERVED |= {"len", "str", "torch_npu", "ValueError", "on_another_npu", "plain", "start"}
_RESERVED |= {"options", "params", "backend", "excess_kwargs"}  # Triton's binder has these.
# A launch takes these as keywords, beside the kernel's own arguments.
_RESERVED |= {"self", "grid", "warmup", "stream", "device", "debug", "multibuffer", "unit_flag"}

_MAY_OVERFLOW = ("add", "sub", "mul", "div", "lshift")
# The stem of the variable for the rows that a lookup reads. The check of the compiler looks for it.
_LOOKED_UP = "looked_up"
# The compiler refuses a negative offset that it can see, so this is added to one.
_HIDDEN_ZERO = "tl.program_id(0) // tl.num_programs(0)"


def identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    is_taken = (
        keyword.iskeyword(name) or name in _RESERVED or re.search(r"_(kernel(_\d+)?|size)$", name)
    )
    return f"{name}_" if is_taken else name


def size_text(size: Index | int) -> str:
    """A size as Python, in terms of those variables."""
    return str(Index.of(size).substitute(_size_names([Index.of(size)])))


def _size_names(indices: Iterable[Index]) -> dict[str, Index]:
    return {SIZE_MARK + name: Index.of(size_name(name)) for name in dimensions_in(indices)}


@dataclass(frozen=True)
class HeldBlock:
    """A private buffer's variable, or the constant that it was set to and has no variable for."""

    text: str
    dtype: DType
    constant: bool = False


class BlockPrinter:
    """Prints blocks of values, and keeps the kernel's `lines` and the variables bound so far.

    `names` has the variables of loops, `held` those of private buffers, and `known` those of
    expressions. The `hoisted` loads go ahead of the loops.
    """

    def __init__(self, region: tuple[Node, ...], numbers: Container[str]) -> None:
        self._numbers = numbers
        self._extents = {f.var: f.extent for path, _ in stores(region) for f in path}
        self._taken = {identifier(name) for name in touched(region)}
        self.lines: list[str] = []
        self.depth = 1
        self.names = _size_names(indices_in(region))
        self.held: dict[str, HeldBlock] = {}
        # The shapes of the `held` blocks that another statement may see with other dimensions.
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.known: dict[str, str] = {}
        self.hoisted: dict[str, str] = {}
        # The variables of the present statement's shared nodes, and their types.
        self.computed: dict[Value, tuple[str, DType]] = {}

    def add(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def _fresh(self, stem: str) -> str:
        name, count = identifier(stem), 1
        while name in self._taken:
            name = f"{identifier(stem)}{(count := count + 1)}"
        self._taken.add(name)
        return name

    def bind(self, stem: str, text: str, role: str = "") -> str:
        """A variable that holds the expression. Stages that need the same one share it."""
        if text + role not in self.known:
            self.known[text + role] = name = self._fresh(stem)
            self.add(f"{name} = {text}")
        return self.known[text + role]

    def wide(
        self,
        value: Value,
        block: Block,
        guards: tuple[Index, ...],
        other: float = 0,
        wanted: DType = DType.FLOAT32,
    ) -> str:
        """The value in a `working` type, with a dimension for each loop of the block."""
        if isinstance(value, Const):
            return number(value.number, wanted)
        text, dtype = self.exact(value, block, guards, other)
        if dtype == wanted or not (found := variable(text)):
            return converted(text, dtype, wanted)
        stem = f"{found[0]}_{wanted[0]}{wanted.bits}"
        return self.bind(stem, converted(found[0], dtype, wanted)) + found[1]

    def exact(
        self, value: Value, block: Block, guards: tuple[Index, ...], other: float = 0
    ) -> tuple[str, DType]:
        """The value and its type. Only an element, a cast or an integer has a narrow type.

        Where a guard fails, no load leaves its array, and a masked plain element is `other`.
        """
        match value:
            case _ if value in self.computed:
                return self.computed[value]
            case Const():
                return number(value.number, value.dtype), working(value.dtype)
            case Select():
                return self._select(value, block, guards)
            case IndexValue(index=index) if value.dtype.is_integer:
                text = f"({self._position(index, block)})"
                return converted(text, DType.INT32, value.dtype), value.dtype
            case IndexValue(index=index):
                return f"(({self._position(index, block)}) * 1.0)", DType.FLOAT32
            case Gather():
                return self._lookup(value, block, guards), value.dtype
            case Load() if value.buffer.scope != "global":
                held, own = self.held[value.buffer.name], dimensions_of(value, block)
                text, shape = held.text, shape_of(own)
                if self.shapes.get(value.buffer.name, shape) != shape:
                    text = f"tl.reshape({text}, {shape})"
                return _aligned(text, own, block), held.dtype
            case Load() if value.buffer.name in self._numbers:
                return identifier(value.buffer.name), DType.FLOAT32
            case Load():
                return self.load(value, block, guards, other), value.dtype
            case Apply() if (plain := simpler(value)) is not None:
                if plain.operands and len(walk(plain)) > len(walk(value)) + 2:
                    self.share(plain, block, guards)
                return self.exact(plain, block, guards)
            case Apply(op="cast", args=(source,)):
                text, dtype = self.exact(source, block, guards, other)
                if (value.dtype is DType.FLOAT32 and dtype.is_float) or is_constant(source):
                    return text, dtype
                return converted(text, dtype, value.dtype), value.dtype
            case Apply():
                return self._operation(value, block, guards)
        raise ValueError(f"a {type(value).__name__} has no form in Triton")

    def _operation(self, node: Apply, block: Block, guards: tuple[Index, ...]) -> tuple[str, DType]:
        form, dtype = form_of(node.op, node.dtype), working(node.dtype)
        pairs = zip(node.args, operand_types(node), strict=True)
        texts = [self.wide(arg, block, guards, wanted=wanted) for arg, wanted in pairs]
        if "{0}" in form:  # It uses its operand several times.
            texts = [t if variable(t) else self.bind("operand", bare(t)) for t in texts]
        text = form.format(*map(bare, texts) if "({})" in form else texts)
        if not dtype.is_integer:
            return text, dtype
        # Triton gives a choice between two numbers a type of its own, and a narrow result wraps.
        wanted = node.dtype if node.op in _MAY_OVERFLOW else dtype
        is_typed = wanted is dtype and not all(map(is_constant, node.args[-2:]))
        return text if is_typed else f"{text}.to({type_name(wanted)})", wanted

    def _position(self, index: Index, block: Block) -> str:
        if index.part({loop.var for loop in block}).is_affine:
            return self._offsets(index, block)
        lanes = {loop.var: Index.of(self._lanes(loop, block)) for loop in block}
        return str(index.substitute(self.names | lanes))

    def _lookup(self, gather: Gather, block: Block, guards: tuple[Index, ...]) -> str:
        """A block whose rows are named by data. The compiler makes a copy for each row."""
        place, own = gather.place, [loop for loop in block if loop.var in names(gather)]
        outside, self.computed = self.computed, {}
        self.share(row := row_of(gather), own, guards)
        rows = self.bind(_LOOKED_UP, bare(self.wide(row, own, guards, wanted=DType.INT32)))
        self.computed = outside
        step = place.buffer.step(gather.dimension).substitute(self.names)
        offsets = f"{Index.of(rows) * step} + {self._offsets(place.address, own)}"
        mask = self.mask(tuple(g for g in guards if is_masking(g, place, own)), own)
        text = _loading(place, offsets.removesuffix(" + 0"), mask, bool(own), 0)
        return _aligned(self.bind(f"{place.buffer.name}_rows", text), own, block)

    def _select(self, select: Select, block: Block, guards: tuple[Index, ...]) -> tuple[str, DType]:
        """A `Select` as a masked load if it is simple padding, and otherwise as `tl.where`."""
        load, otherwise, inside = uncast(select.then), select.otherwise, guards + select.guards
        if (
            is_global(load)
            and isinstance(otherwise, Const)
            and (select.then == load or _survives_casts(otherwise.number, select.then))
            and all(is_masking(guard, load, block) for guard in select.guards)
        ):
            return self.exact(select.then, block, inside, otherwise.number)
        dtype, lanes = working(select.dtype), {loop.var for loop in block}
        ranges = tuple(guard for guard in select.guards if _is_a_range(guard, lanes))
        then = self.fenced(select.then, select.guards, block)
        first = self._side(then, block, guards + ranges, dtype)
        # Any one of the guards may be the one that fails, so none can mask the other side.
        otherwise = self._inside_arrays(otherwise, lambda _: select.guards)
        second = self._side(otherwise, block, guards, dtype)
        if dtype is DType.INT64:  # As in `forms`, a selection in 64 bits is arithmetic.
            holds = f"{self.where(select.guards, block, '1.0', '0.0')}.to(tl.int64)"
            return f"({second} + {holds} * ({first} - {second}))", dtype
        text = self.where(select.guards, block, first, second)
        is_typed = dtype.is_float or not all(map(is_constant, select.operands))
        return text if is_typed else f"{text}.to({type_name(dtype)})", dtype

    def _side(self, value: Value, block: Block, guards: tuple[Index, ...], dtype: DType) -> str:
        """One side of a `Select`.

        Its variables are private, because its loads have their own masks.
        """
        outside = dict(self.computed)
        self.share(value, block, guards)
        text, self.computed = self.wide(value, block, guards, wanted=dtype), outside
        return text

    def share(self, value: Value, block: Block, guards: tuple[Index, ...]) -> None:
        """Bind the value's common subexpressions to variables. Loads have variables already."""
        waiting = shared(value, self.computed)[::-1]
        while waiting:
            node = waiting.pop()
            if isinstance(node, Apply) and node.op in (*COMPARISONS, "not"):
                waiting += node.args  # Each selection that uses it compares them itself.
            elif uncast(node).operands and node not in self.computed and not is_constant(node):
                text, dtype = self.exact(node, block, guards)
                if not variable(text):
                    self.add(f"{(name := self._fresh('kept'))} = {bare(text)}")
                    text = name
                self.computed[node] = text, dtype

    def fenced(self, value: Value, guards: tuple[Index, ...], block: Block) -> Value:
        """The value, with each load kept inside its array where a guard cannot mask the load."""
        return self._inside_arrays(
            value, lambda load: [guard for guard in guards if not is_masking(guard, load, block)]
        )

    def _inside_arrays(self, value: Value, loose: Callable[[Load], Iterable[Index]]) -> Value:
        """The value, with bounds on each load along the loops of the guards that are `loose`."""

        def change(node: Value) -> Value:
            if not is_global(load := node.place if isinstance(node, Gather) else node):
                return node
            loops = {name for guard in loose(load) for name in guard.loops}
            ranges = zip(load.index, load.buffer.shape, strict=True)
            edges = [edge for at, n in ranges if at.names & loops for edge in (at, n - 1 - at)]
            needed = may_fail(tuple(edges), self._extents)
            return Select(needed, node, Const(0, node.dtype)) if needed else node

        return rewrite(value, change)

    def where(self, guards: tuple[Index, ...], block: Block, then: str, otherwise: str) -> str:
        """A `tl.where` on guards.

        It compares floats, because the vector unit cannot compare integers.
        """
        lanes = {loop.var for loop in block}
        ranges = tuple(guard for guard in guards if _is_a_range(guard, lanes))
        tests = [self._test(guard, block) for guard in guards if guard not in ranges]
        tests += [self.mask(ranges, block, ".to(tl.float32)")] if ranges else []
        test = " & ".join(f"({each})" for each in tests) if tests[1:] else tests[0]
        return f"tl.where({test}, {then}, {otherwise})"

    def _test(self, guard: Index, block: Block) -> str:
        """A guard that mixes lanes, as a diagonal does. The last lane's part stands on one side.

        That part is small, so the rounding of a large other side changes nothing.
        """
        last = guard.part({block[-1].var})
        sides = (-last, guard - last) if last.is_affine else (Index(), guard)
        return " <= ".join(f"({self._position(side, block)}) * 1.0" for side in sides)

    def load(self, load: Load, block: Block, guards: tuple[Index, ...], other: float) -> str:
        """A block from memory, which is `other` where a guard fails."""
        own = self._order(load, block)
        needed = tuple(guard for guard in guards if is_masking(guard, load, block))
        mask = self.mask(needed, own)
        text = _loading(load, self._offsets(load.address, own), mask, bool(own), other)
        stem = f"{load.buffer.name}_block"
        if not is_hoisted(load, needed, block):
            return _aligned(self.bind(stem, text), own, block)
        if text not in self.hoisted:
            self.hoisted[text] = self._fresh(stem)
        return _aligned(self.hoisted[text], own, block)

    def _order(self, load: Load, block: Block) -> Block:
        """The loops of the block that the load moves along, in memory order, as it is copied."""
        return sorted(
            (loop for loop in block if stride(load, loop)), key=lambda f: -stride(load, f)
        )

    def _lanes(self, loop: For, block: Block) -> str:
        return _aligned(str(self.names[loop.var]), [loop], block)

    def pointer(self, load: Load, block: Block) -> str:
        offsets = self._offsets(load.address, block)
        base = identifier(load.buffer.name)
        return base if offsets == "0" else f"{base} + {offsets}"

    def _offsets(self, index: Index, block: Block) -> str:
        rest, terms = index, []
        for loop in (loop for loop in block if loop.var in index.names):
            rest -= rest.part({loop.var})
            step = index.part({loop.var}).substitute({**self.names, loop.var: 1})
            scale = "" if step == Index.of(1) else f" * {step if step.is_atom else f'({step})'}"
            terms.append(self._lanes(loop, block) + scale)
        start = str(rest.substitute(self.names))
        if not rest.names and rest.offset < 0:
            start = f"{_HIDDEN_ZERO} - {-rest.offset}"
        scalar = [start if start.isidentifier() else f"({start})"] if rest.terms else []
        return " + ".join([*scalar, *terms]) or "0"

    def mask(self, guards: tuple[Index, ...], block: Block, conversion: str = "") -> str:
        lanes = {f.var: (self._lanes(f, block) + conversion, int(f.extent)) for f in block}
        firsts = [guard.substitute(dict.fromkeys(lanes, 0)) for guard in guards]
        least = [first.bounds(self._extents)[0] for first in firsts]
        may_be_empty = any(each.is_invariant and not is_sure(each) for each in least)
        return range_mask(guards, lanes, self.names, self.bind, may_be_empty)


def _loading(load: Load, offsets: str, mask: str, is_block: bool, other: float) -> str:
    base, fill = identifier(load.buffer.name), number(other, load.dtype)
    if mask and not is_block:
        inside = f"tl.load({base} + tl.where({mask}, {offsets}, 0))"
        return f"tl.where({mask}, {inside}, {fill}).to({type_name(load.dtype)})"
    pointer = base if offsets == "0" else f"{base} + {offsets}"
    return f"tl.load({pointer}, {mask}, {fill})" if mask else f"tl.load({pointer})"


def _survives_casts(fill: float, value: Value) -> bool:
    """Whether a load that gives this number makes the value, which is casts of it, the same."""
    return fill == 0 or (math.isinf(fill) and all(node.dtype.is_float for node in walk(value)))


def _is_a_range(guard: Index, lanes: set[str]) -> bool:
    """Whether the guard holds on one run of one lane, or on the whole block or none of it."""
    return len(guard.names & lanes) <= 1 and guard.part(lanes).is_affine


def is_global(value: Value) -> TypeGuard[Load]:
    return isinstance(value, Load) and value.buffer.scope == "global"


def is_constant(value: Value) -> bool:
    """Whether the value prints as a Python number, which has no type to convert."""
    return all(isinstance(node, Const | Apply) for node in walk(value))


def _aligned(text: str, dimensions: Block, block: Block) -> str:
    """A tensor along `dimensions`, as one that broadcasts over the block."""
    if dimensions != [loop for loop in block if loop in dimensions]:
        text = f"tl.trans({text})"
    if not dimensions or len(dimensions) == len(block):
        return text
    return f"{text}[{', '.join(':' if loop in dimensions else 'None' for loop in block)}]"
