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

from measure.ascend.masks import range_mask
from nltsp.index import Index, product
from nltsp.nest import For, Nest, Node, Store, adjacent, stores, touched
from nltsp.tree import Kind
from nltsp.value import (
    ITEM_BYTES,
    Apply,
    Buffer,
    Choice,
    Const,
    Load,
    Position,
    Value,
    loads,
    uncast,
)

BLOCK_KINDS = (Kind.VECTOR, Kind.TENSOR)
# The name of the size that a call gives, where one is not fixed.
VARYING = "m"
OPERATIONS = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "div": "({} / {})",
    # By default these skip a NaN, which takes seven instructions in place of one.
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "fabs": "tl.abs({})",
    # The vendor's interpreter has no tanh, so it could not be checked.
    "tanh": "(2 * tl.sigmoid(2 * {}) - 1)",
    **{name: f"tl.{name}({{}})" for name in ("exp", "log", "sqrt", "rsqrt", "erf", "sigmoid")},
    **{
        f"select_{name}": f"(tl.where({{}} {sign} {{}}, {{}}, {{}}))"
        for name, sign in (("lt", "<"), ("le", "<="), ("eq", "=="))
    },
}
_REDUCTIONS = {"add": ("tl.sum", 0.0), "max": ("tl.max", -math.inf), "min": ("tl.min", math.inf)}
_RESERVED = {"tl", "triton", "torch", "range", "tile", "step", "launch", "float", "empty", VARYING}
_RESERVED |= {"len", "str", "torch_npu", "ValueError", "on_their_npu"}
# A launch takes these as keywords, beside the kernel's own arguments.
_RESERVED |= {"self", "grid", "warmup", "stream", "device", "debug", "multibuffer", "unit_flag"}

Block = list[For]


def identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    is_taken = keyword.iskeyword(name) or name in _RESERVED or re.search(r"_kernel(_\d+)?$", name)
    return f"{name}_" if is_taken else name


@dataclass(frozen=True)
class _Held:
    """A private buffer's variable, or the constant that it was set to and has no variable for."""

    text: str
    dtype: str
    constant: bool = False


class Printer:
    """A kernel that touches one of the program's varying buffers takes their size last.

    It takes the buffers in `numbers`, which have one element, by value.
    """

    operations = OPERATIONS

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

    @property
    def is_varying(self) -> bool:
        return bool(self._varying)

    def text(self, function: str, decorator: str = "@triton.jit") -> str:
        for path, _ in stores(self._region):
            for loop in (loop for loop in path if loop.kind in BLOCK_KINDS):
                stem = loop.name.partition(".")[0]
                lanes = self._bind(stem, f"tl.arange(0, {loop.extent})", stem)
                self._names[loop.var] = Index.of(lanes)
        parallel, body = adjacent(self._region, Kind.PARALLEL)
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
        names = [identifier(b.name) for b in self.arguments] + [VARYING] * self.is_varying
        return "\n".join([decorator, f"def {function}({', '.join(names)}):", *self._lines])

    def _add(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def _fresh(self, stem: str) -> str:
        name, number = identifier(stem), 1
        while name in self._taken:
            name = f"{identifier(stem)}{(number := number + 1)}"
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
            text = _bare(str(value % loop.extent if position else value))
            self._names[loop.var] = Index.of(self._bind(loop.name, text, loop.var))

    def _nodes(self, body: tuple[Node, ...]) -> None:
        for node in body:
            serial, inside = adjacent((node,), Kind.SERIAL)
            if not serial:
                block, (store,) = adjacent((node,), *BLOCK_KINDS)
                assert isinstance(store, Store)
                self._statement(block, store)
                continue
            begun = {store.write.buffer for _, store in stores(inside) if not store.combine}
            for path, store in stores(inside):
                if store.write.buffer not in begun:
                    self._carry(store.write, [loop for loop in path if loop.kind in BLOCK_KINDS])
            # One flat loop: the estimator overcounts the steps of nested ones.
            self._add(f"for step in range({product(loop.extent for loop in serial)}):")
            self._depth, outside = self._depth + 1, dict(self._known)
            self._decode("step", serial)
            self._nodes(inside)
            self._depth, self._known = self._depth - 1, outside

    def _carry(self, total: Load, block: Block) -> None:
        """A sum that a loop adds to needs its variable before the loop."""
        start, shape = self._held[total.buffer.name].text, _shape(_dimensions(total, block))
        self._hold(total.buffer, f"tl.full({shape}, {start}, tl.float32)" if shape else start)

    def _hold(self, buffer: Buffer, text: str, dtype: str = "float32") -> None:
        self._add(f"{identifier(buffer.name)} = {_bare(text)}")
        self._held[buffer.name] = _Held(identifier(buffer.name), dtype)

    def _statement(self, block: Block, store: Store) -> None:
        write, value = store.write, store.value
        if store.combine and block and block[0].kind is Kind.TENSOR:
            self._dot(block, store)
        elif store.combine:
            self._reduce(block, store)
        elif write.buffer.scope == "global":
            self._store(block, store)
        elif isinstance(value, Const):
            self._held[write.buffer.name] = _Held(_number(value.number), "float32", constant=True)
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
        texts = [_converted(each.text, each.dtype, dtype) for each in held]
        total = self._held[store.write.buffer.name]
        arguments = texts if total.constant else [*texts, total.text]
        self._hold(store.write.buffer, f"tl.dot({', '.join(arguments)})")

    def _reduce(self, block: Block, store: Store) -> None:
        assert store.combine
        (function, identity), value = _REDUCTIONS[store.combine], store.value
        kept = _dimensions(store.write, block)
        # Which elements must count for nothing: tails of the reduction, and skipped padding.
        spatial = {f.var for f in kept} | {f.var for f in adjacent(self._region, Kind.PARALLEL)[0]}
        # A guard of the tile alone may say that its share of a sum is empty.
        lanes = {f.var for f in kept}
        skipped = tuple(g for g in store.guards if not g.names <= spatial or not g.names & lanes)
        factors = value.args if isinstance(value, Apply) and value.op == "mul" else (value,)
        direct = [
            x for x in map(uncast, factors) if isinstance(x, Load) and x.buffer.scope == "global"
        ]
        masked = all(any(guard.names <= x.address.names for x in direct) for guard in skipped)
        by_loads = masked and len(direct) == len(factors) and (len(direct) == 1 or not identity)
        text = self._wide(value, block, store.guards, identity if by_loads else 0.0)
        if skipped and not by_loads:
            text = f"tl.where({self._mask(skipped, block)}, {text}, {_number(identity)})"
        for position in reversed(range(len(block))):
            if block[position] not in kept:
                text = f"{function}({_bare(text)}, {position})"
        total = self._held[store.write.buffer.name]
        combined = self.operations[store.combine].format(total.text, text)
        self._hold(store.write.buffer, text if total.constant else combined)

    def _store(self, block: Block, store: Store) -> None:
        text, dtype = self._exact(store.value, block, store.guards)
        if isinstance(store.value, Const):
            text = f"tl.full({_shape(block)}, {text}, tl.float32)"
        value = _bare(_converted(text, dtype, store.write.dtype))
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
        if dtype == "float32":
            return text
        stem, bracket, spread = text.partition("[")
        wide = _converted(stem, dtype, "float32")
        return (self._bind(f"{stem}_f32", wide) if stem.isidentifier() else wide) + bracket + spread

    def _exact(
        self, value: Value, block: Block, guards: tuple[Index, ...], other: float = 0
    ) -> tuple[str, str]:
        """The value and its type. Only a plain element keeps a narrow type."""
        match uncast(value):
            case Const(number=number):
                return _number(number), "float32"
            case Choice(guards=own, then=then, otherwise=Const(number=number)):
                return self._exact(then, block, guards + own, number)
            case Load() as load if load.buffer.scope != "global":
                held = self._held[load.buffer.name]
                return _aligned(held.text, _dimensions(load, block), block), held.dtype
            case Load() as load if load.buffer.name in self._numbers:
                return identifier(load.buffer.name), "float32"
            case Position(index=index):
                return f"(({self._offsets(index, block)}) * 1.0)", "float32"
            case Load() as load:
                return self._load(load, block, guards, other), load.dtype
            case Apply(op=op, args=args):
                texts = [self._wide(arg, block, guards, other) for arg in args]
                texts = texts if len(texts) > 1 or op == "tanh" else [_bare(texts[0])]
                return self.operations[op].format(*texts), "float32"
        raise ValueError("only a load can be padded on Ascend")

    def _load(self, load: Load, block: Block, guards: tuple[Index, ...], other: float) -> str:
        own = self._order(load, block)
        needed = tuple(guard for guard in guards if guard.names <= load.address.names)
        mask = self._mask(needed + self._bound(load), own)
        pointer, buffer = self._pointer(load, own), identifier(load.buffer.name)
        text = f"tl.load({pointer}{f', {mask}, {_number(other)}' * bool(mask)})"
        if mask and not own:
            inside = f"tl.load({buffer} + tl.where({mask}, {self._offsets(load.address, own)}, 0))"
            text = f"tl.where({mask}, {inside}, {_number(other)}).to(tl.{load.dtype})"
        name = self._bind(f"{load.buffer.name}_block", text)
        return _aligned(name, own, block)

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
            step = _step(index, loop)
            terms.append(self._lanes(loop, block) + (f" * {step}" if step != 1 else ""))
        start = str(rest.substitute(self._names))
        if not rest.names and rest.offset < 0:
            # The compiler refuses a negative offset that it can see. A lone tile's program is 0.
            start = f"tl.program_id(0) - {-rest.offset}"
        scalar = [start if start.isidentifier() else f"({start})"] if rest.terms else []
        return " + ".join([*scalar, *terms]) or "0"

    def _mask(self, guards: tuple[Index, ...], block: Block) -> str:
        lanes = {loop.var: (self._lanes(loop, block), int(loop.extent)) for loop in block}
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


def cube_dtype(dot: Store, region: tuple[Node, ...], program: Nest) -> str:
    """The cube takes one type. It is the narrower one only if the other operand is the program's
    own float32 result, as attention's weights are, and the outputs are that narrow anyway.
    """
    operands = [load.buffer for load in loads(dot.value)]
    narrow, wide = sorted(operands, key=lambda buffer: ITEM_BYTES[buffer.dtype])
    origin = next(loads(s.value)[0].buffer for _, s in stores(region) if s.write.buffer == wide)
    rounds = origin not in program.inputs and all(b.dtype == narrow.dtype for b in program.outputs)
    return narrow.dtype if narrow.dtype == wide.dtype or rounds else "float32"


def stride(load: Load, loop: For) -> int:
    return _step(load.address, loop)


def _step(index: Index, loop: For) -> int:
    return index.step(loop.var)


def _dimensions(load: Load, block: Block) -> Block:
    """The loops along a private buffer's dimensions, in its own order."""
    return [loop for index in load.index for loop in block if loop.var in index.names]


def _shape(block: Block) -> tuple[int, ...]:
    return tuple(int(loop.extent) for loop in block)


def _aligned(text: str, dimensions: Block, block: Block) -> str:
    """A tensor along `dimensions`, as one that broadcasts over the block."""
    if dimensions != [loop for loop in block if loop in dimensions]:
        text = f"tl.trans({text})"
    if not dimensions or len(dimensions) == len(block):
        return text
    return f"{text}[{', '.join(':' if loop in dimensions else 'None' for loop in block)}]"


def _converted(text: str, dtype: str, wanted: str) -> str:
    return text if dtype == wanted else f"{text}.to(tl.{wanted})"


def _number(number: float) -> str:
    return str(float(number)) if math.isfinite(number) else f"float('{number}')"


def _bare(text: str) -> str:
    """Without the parentheses that enclose all of it."""
    depths = [text[: at + 1].count("(") - text[: at + 1].count(")") for at in range(len(text) - 1)]
    return text[1:-1] if text.endswith(")") and depths and min(depths) > 0 else text
