"""The lines of a Triton kernel, and the blocks of values, pointers and masks that they compute."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import TypeGuard

from nltsp.codegen.sharing import shared
from nltsp.codegen.triton.blocks import (
    Block,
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
from nltsp.ir.dtype import DType
from nltsp.ir.index import SIZE_MARK, Index
from nltsp.ir.nest import For, Node, indices_in, may_fail, stores, touched
from nltsp.ir.sizes import dimensions_of as dimensions_in
from nltsp.ir.sizes import is_sure, size_name
from nltsp.ir.values.nodes import Apply, Const, IndexValue, Load, Select, Value, uncast
from nltsp.ir.values.queries import walk
from nltsp.ir.values.rewriting import rewrite

_RESERVED = {"tl", "triton", "torch", "range", "tile", "step", "launch", "float", "empty", "min"}
_RESERVED |= {"len", "str", "torch_npu", "ValueError", "on_another_npu", "plain", "start"}
_RESERVED |= {"options", "params", "backend", "excess_kwargs"}  # Triton's binder has these.
# A launch takes these as keywords, beside the kernel's own arguments.
_RESERVED |= {"self", "grid", "warmup", "stream", "device", "debug", "multibuffer", "unit_flag"}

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

    def wide(self, value: Value, block: Block, guards: tuple[Index, ...], other: float = 0) -> str:
        """The value in float32, with a dimension for each loop of the block."""
        text, dtype = self.exact(value, block, guards, other)
        if dtype == DType.FLOAT32 or not (found := variable(text)):
            return converted(text, dtype, DType.FLOAT32)
        return self.bind(f"{found[0]}_f32", converted(found[0], dtype, DType.FLOAT32)) + found[1]

    def exact(
        self, value: Value, block: Block, guards: tuple[Index, ...], other: float = 0
    ) -> tuple[str, DType]:
        """The value and its type. Only a plain element, or a cast, has a narrow type.

        Where a guard fails, no load leaves its array, and a masked plain element is `other`.
        """
        match value:
            case _ if value in self.computed:
                return self.computed[value]
            case Const():
                return number(value.number), DType.FLOAT32
            case Select():
                return self._select(value, block, guards)
            case IndexValue(index=index):
                return f"(({self._offsets(index, block)}) * 1.0)", DType.FLOAT32
            case Load() if value.buffer.scope != "global":
                held = self.held[value.buffer.name]
                return _aligned(held.text, dimensions_of(value, block), block), held.dtype
            case Load() if value.buffer.name in self._numbers:
                return identifier(value.buffer.name), DType.FLOAT32
            case Load():
                return self.load(value, block, guards, other), value.dtype
            case Apply() if value.op in LOGIC or (value.op, value.dtype) == ("cast", DType.BOOL):
                return self.exact(without_logic(value), block, guards)
            case Apply(op="cast", args=(source,)):
                text, dtype = self.exact(source, block, guards, other)
                if value.dtype == DType.FLOAT32 or is_constant(source):
                    return text, dtype
                return converted(text, dtype, value.dtype), value.dtype
            case Apply(op=op, args=args):
                form, texts = form_of(op), [self.wide(arg, block, guards) for arg in args]
                if "{0}" in form:  # It uses its operand several times.
                    texts = [t if variable(t) else self.bind("operand", bare(t)) for t in texts]
                return form.format(*map(bare, texts) if "({})" in form else texts), DType.FLOAT32
        raise ValueError(f"a {type(value).__name__} has no form in Triton")

    def _select(self, select: Select, block: Block, guards: tuple[Index, ...]) -> tuple[str, DType]:
        """A `Select` as a masked load if it is simple padding, and otherwise as `tl.where`."""
        load, otherwise, inside = uncast(select.then), select.otherwise, guards + select.guards
        if (
            is_global(load)
            and isinstance(otherwise, Const)
            and (load.dtype == select.dtype or otherwise.number in (0, math.inf, -math.inf))
            and all(is_masking(guard, load, block) for guard in select.guards)
        ):
            return self.exact(select.then, block, inside, otherwise.number)
        then = self._side(self.fenced(select.then, select.guards, block), block, inside)
        rest = self._side(otherwise, block, guards)
        return self.where(select.guards, block, then, rest), DType.FLOAT32

    def _side(self, value: Value, block: Block, guards: tuple[Index, ...]) -> str:
        """One side of a `Select`.

        Its variables are private, because its loads have their own masks.
        """
        outside = dict(self.computed)
        self.share(value, block, guards)
        text, self.computed = self.wide(value, block, guards), outside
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

        def change(node: Value) -> Value:
            if not is_global(node):
                return node
            loose = {name for g in guards if not is_masking(g, node, block) for name in g.loops}
            ranges = zip(node.index, node.buffer.shape, strict=True)
            edges = [edge for at, n in ranges if at.names & loose for edge in (at, n - 1 - at)]
            needed = may_fail(tuple(edges), self._extents)
            return Select(needed, node, Const(0, node.dtype)) if needed else node

        return rewrite(value, change)

    def where(self, guards: tuple[Index, ...], block: Block, then: str, otherwise: str) -> str:
        """A `tl.where` on guards.

        It compares floats, because the vector unit cannot compare integers.
        """
        return f"tl.where({self.mask(guards, block, '.to(tl.float32)')}, {then}, {otherwise})"

    def load(self, load: Load, block: Block, guards: tuple[Index, ...], other: float) -> str:
        """A block from memory, which is `other` where a guard fails."""
        own = self._order(load, block)
        needed = tuple(guard for guard in guards if is_masking(guard, load, block))
        mask = self.mask(needed, own)
        pointer, buffer = self.pointer(load, own), identifier(load.buffer.name)
        text = f"tl.load({pointer}, {mask}, {number(other)})" if mask else f"tl.load({pointer})"
        if mask and not own:
            inside = f"tl.load({buffer} + tl.where({mask}, {self._offsets(load.address, own)}, 0))"
            text = f"tl.where({mask}, {inside}, {number(other)}).to(tl.{load.dtype})"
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
