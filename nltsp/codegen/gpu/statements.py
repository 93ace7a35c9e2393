"""One statement of a kernel in C, with its own loops: plain, by vectors, or as one instruction."""

from dataclasses import replace
from itertools import product as combinations
from math import prod

from nltsp.codegen.gpu.indices import byte_sharers, is_uniform, is_vector
from nltsp.codegen.gpu.values import ARRAY_TYPES, Scope, c_name, counter, size_text
from nltsp.ir.chips.gpu import VECTOR_BYTES
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Store
from nltsp.ir.sizes import is_sure, size_of
from nltsp.ir.values.nodes import Apply, Buffer, Const, Load, Select, Value, apply
from nltsp.ir.values.queries import loads
from nltsp.ir.values.rewriting import rewrite

Lines = list[str]
_WORD_BYTES = 4
# By the bytes of a packed element: its name in the header, and the name for a word of them.
_PACKED = {1: ("byte", "quad"), 2: ("half", "pair")}


def block(head: str, lines: Lines) -> Lines:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def when(condition: str, lines: Lines) -> Lines:
    return block(f"if ({condition})", lines) if condition else lines


def repeated(loop: For, lines: Lines, unrolling: str = "UNROLL") -> Lines:
    name, hint = counter(loop), "" if loop.kind is LoopKind.SERIAL else f"{unrolling} "
    return block(f"{hint}for (int {name} = 0; {name} < {size_text(loop.extent)}; ++{name})", lines)


def offset(load: Load) -> Index:
    """An element's offset.

    A local buffer's first index is left out, because it names the thread.
    """
    return load.index[1] if load.buffer.scope == "local" else load.address


class Statements:
    """Prints the statements of one kernel, and collects the local arrays that they need.

    `instruction` is the macro that multiplies matrices, unless a statement names its own. `lanes`
    is the size of a warp.
    A thread's sum of more than `plain_terms` floats is compensated for its rounding.
    """

    def __init__(self, instruction: str, lanes: int, plain_terms: int) -> None:
        self._instruction, self._lanes, self._plain_terms = instruction, lanes, plain_terms
        self._compensated: list[Buffer] = []
        # The local buffers so far, and whether each holds several elements in a word.
        self._packed: dict[Buffer, bool] = {}
        self.exchanges = False

    def declarations(self) -> Lines:
        lost = [f"f32 {c_name(b.name)}_lost[{b.shape[1]}] = {{0}};" for b in self._compensated]
        return [self._declared(buffer, packed) for buffer, packed in self._packed.items()] + lost

    def of(self, scope: Scope, loops: list[For], store: Store, copies: bool = False) -> Lines:
        """The lines of a statement and its loops.

        With `copies`, they start an asynchronous copy, which needs `can_copy` to hold.
        """
        if loops and loops[0].kind is LoopKind.TENSOR:
            multiplies = isinstance(store.value, Apply)
            return (self._multiply if multiplies else self._combine)(scope, loops, store)
        if store.write.buffer not in self._compensated and self._is_long_sum(loops, store):
            self._compensated.append(store.write.buffer)
        own = {loop.var for loop in loops}
        if ready := tuple(guard for guard in store.guards if guard.names.isdisjoint(own)):
            rest = replace(store, guards=tuple(g for g in store.guards if g not in ready))
            return when(scope.condition(ready), self.of(scope, loops, rest, copies))
        if not loops:
            return self._copy(scope, store, 1) if copies else self._assignment(scope, store)
        loop, *inner = loops
        if loop.kind is not LoopKind.VECTOR:
            return repeated(loop, self.of(scope.inside(loop), inner, store, copies))
        if (width := _width(scope, loop, store)) == 1:
            return self.of(scope, [replace(loop, kind=LoopKind.UNROLL)], store)
        if width < int(loop.extent):
            return self.of(scope, *_in_pieces(loop, store, width))
        first = store.substitute({loop.var: Index()})
        lines = self._copy(scope, first, width) if copies else self._vector(scope, loop, store)
        return when(scope.condition(first.guards), lines)

    def can_copy(self, scope: Scope, loops: list[For], store: Store) -> bool:
        for loop in loops:
            scope = scope.inside(loop)
        if not (source := _plain_copy(store.value)):
            return False
        if not loops or (lane := loops[-1]).kind is not LoopKind.VECTOR:
            return source[1].dtype.item_bytes == _WORD_BYTES
        return _width(scope, lane, store) == int(lane.extent) and _is_whole(scope, lane, *source)

    def _is_long_sum(self, loops: list[For], store: Store) -> bool:
        terms = prod(size_of(e.extent) for e in loops if e.var not in offset(store.write).names)
        is_float_sum = store.combine == "add" and store.write.dtype == DType.FLOAT32
        return is_float_sum and not is_sure(self._plain_terms - terms)

    def _copy(self, scope: Scope, store: Store, width: int) -> Lines:
        guards, load = _plain_copy(store.value) or ((), store.write)
        wanted, at = scope.condition(guards), scope.index(load.address)
        source = f"{c_name(load.buffer.name)} + " + (
            f"(wanted ? {at} : 0)" if wanted else f"({at})"
        )
        size = width * load.dtype.item_bytes
        copy = f"COPY({size}, {self._pointer(scope, store.write)}, {source}, wanted);"
        return block("", [f"const bool wanted = {wanted or 'true'};", copy])

    def _vector(self, scope: Scope, lane: For, store: Store) -> Lines:
        inside, width, start = scope.inside(lane), int(lane.extent), {lane.var: Index()}
        write, source = store.write, None if store.combine else _plain_copy(store.value)
        is_local, first = write.buffer.scope == "local", store.substitute(start)
        if is_local:
            # Packed elements are set in their order, so what a reduction updates is not packed.
            is_start = isinstance(store.value, Const)
            self._packed.setdefault(write.buffer, _is_narrow(write.dtype) and not is_start)
        if source and all(
            is_vector(offset(x), lane.var, inside.extents) and self._is_in_words(x)
            for x in (write, source[1])
        ):
            guards, load = _plain_copy(first.value) or source
            if is_local and load.buffer.scope != "local" and _is_whole(inside, lane, *source):
                return self._load(scope, self._pointer(scope, first.write), guards, load, width)
            if not is_local and load.buffer.scope == "local" and not guards:
                return self._move(scope, "STORE", self._pointer(scope, load), first.write, width)
        lines, held = Lines(), dict[tuple[tuple[Index, ...], Load], Load]()

        def temporary(name: str, dtype: DType, sharers: int = 1) -> Load:
            shape = Index.of(1), lane.extent // sharers
            buffer = Buffer(f"vector.{name}", dtype, shape, "local")
            lines.append(self._declared(buffer, _is_narrow(dtype)))
            return buffer.at(0, Index.of(lane.var) // sharers)

        def loaded(value: Value, guards: tuple[Index, ...]) -> Value:
            """The value, with its vector loads moved ahead of the loop over lanes."""
            return rewrite(value, lambda node: at_once(node, guards), stop=_is_selection)

        def at_once(node: Value, guards: tuple[Index, ...]) -> Value:
            if isinstance(node, Select):
                return replace(node, then=loaded(node.then, guards + node.guards))
            if not isinstance(node, Load) or node.buffer.scope == "local":
                return node
            if (guards, node) not in held and (sharers := _sharers(inside, lane, guards, node)):
                to = held[guards, node] = temporary(str(len(held)), node.dtype, sharers)
                origin, name = Store(node, node, guards).substitute(start), c_name(to.buffer.name)
                lines.extend(self._load(scope, name, origin.guards, origin.write, width // sharers))
            return held.get((guards, node), node)

        value = loaded(store.value, ())
        place = write if is_local else temporary("out", write.dtype)
        lines += repeated(lane, self._assignment(inside, Store(place, value, (), store.combine)))
        if not is_local:
            lines += self._move(scope, "STORE", c_name(place.buffer.name), first.write, width)
        return block("", lines)

    def _load(
        self, scope: Scope, to: str, guards: tuple[Index, ...], load: Load, width: int
    ) -> Lines:
        wanted, words = scope.condition(guards), width * load.dtype.item_bytes // _WORD_BYTES
        moves = when(wanted, self._move(scope, "LOAD", to, load, width))
        return [f"CLEAR({words}, {to});", *moves] if wanted else moves

    def _move(self, scope: Scope, macro: str, registers: str, memory: Load, width: int) -> Lines:
        item, lines = memory.dtype.item_bytes, []
        word = "u32" if _is_narrow(memory.dtype) else ARRAY_TYPES[memory.dtype]
        for at in range(0, width * item, VECTOR_BYTES):
            ends = registers, self._pointer(scope, memory)
            ends = (f"{ends[0]} + {at // _WORD_BYTES}", f"{ends[1]} + {at // item}") if at else ends
            to, source = ends if macro == "LOAD" else ends[::-1]
            words, space = min(width * item, VECTOR_BYTES) // _WORD_BYTES, memory.buffer.scope
            lines.append(f"{macro}{words}({word}, {space.upper()}, {to}, {source});")
        return lines

    def _multiply(self, scope: Scope, loops: list[For], store: Store) -> Lines:
        """One matrix instruction. Its registers are listed in the order of its loops."""

        def places(load: Load) -> list[str]:
            own = [loop for loop in loops if loop.var in offset(load).names]
            steps = combinations(
                *([(loop.var, n) for n in range(int(loop.extent))] for loop in own)
            )
            return [scope.index(offset(load).substitute(dict(step))) for step in steps]

        arguments = [f"{c_name(store.write.buffer.name)}[{at}]" for at in places(store.write)]
        for load in loads(store.value):
            name, own, item = c_name(load.buffer.name), places(load), load.dtype.item_bytes
            words = zip(*[iter(own)] * (_WORD_BYTES // item), strict=True)
            arguments += [f"{_PACKED[item][1]}({name}, {', '.join(each)})" for each in words]
        signs = [ARRAY_TYPES[load.dtype] for load in loads(store.value) if load.dtype.is_byte]
        arguments = signs + arguments
        return [
            f"{store.intrinsic or self._instruction}(",
            *(f"  {each}," for each in arguments[:-1]),
            f"  {arguments[-1]});",
        ]

    def _combine(self, scope: Scope, loops: list[For], store: Store) -> Lines:
        """A reduction over a team of threads, each of which gets the result.

        The threads are neighbours, or lie evenly apart within a warp.
        """
        team, total = int(loops[0].extent), self._element(scope, store.write)
        (theirs,), dtype = loads(store.value), store.write.dtype
        other, step = Buffer.of("other", dtype).at(), theirs.index[0].step(loops[0].var)
        texts, kind = {store.write: total, other: "other"}, ARRAY_TYPES[dtype]
        _, (both,) = scope.values(apply(store.combine or "", store.write, other), texts.__getitem__)
        # Threads pass only floats to each other, so an integer goes as its bits.
        sent = total if dtype.is_float else f"float_of({total})"

        def received(text: str) -> str:
            return text if dtype.is_float else f"bits_of({text})"

        def merged(text: str) -> Lines:
            return [f"const {kind} other = {received(text)};", f"{total} = {both};"]

        lines, end = [f"{total} = {self._element(scope, theirs)};"], min(team * step, self._lanes)
        head = f"UNROLL for (int apart = {step}; apart < {end}; apart *= 2)"
        lines += block(head, merged(f"SHUFFLE({sent}, apart)"))
        if (warps := team // self._lanes) > 1:
            self.exchanges, first = True, f"THREAD / {team} * {warps}"
            lines += [
                f"if (THREAD % {self._lanes} == 0) exchange[THREAD / {self._lanes}] = {sent};"
            ]
            lines += ["BARRIER();", f"{total} = {received(f'exchange[{first}]')};"]
            head = f"UNROLL for (int warp = 1; warp < {warps}; ++warp)"
            lines += [*block(head, merged(f"exchange[{first} + warp]")), "BARRIER();"]
        return lines

    def _assignment(self, scope: Scope, store: Store) -> Lines:
        for write in store.writes:
            if write.buffer.scope == "local" and not write.buffer.name.startswith("vector."):
                self._packed.setdefault(write.buffer, False)
        compensates = store.combine and store.write.buffer in self._compensated
        whole = store.value if compensates else store.stored
        lines, values = scope.values(whole, lambda load: self._element(scope, load))
        for write, value in zip(store.writes, values, strict=True):
            name, at = c_name(write.buffer.name), scope.index(offset(write))
            if compensates:
                lines.append(f"add_term(&{name}[{at}], &{name}_lost[{at}], {value});")
            elif self._is_packed(write.buffer):
                lines.append(f"set_{_PACKED[write.dtype.item_bytes][0]}({name}, {at}, {value});")
            else:
                lines.append(f"{self._element(scope, write)} = {value};")
        return block("", lines) if len(lines) > 1 else lines

    def _element(self, scope: Scope, load: Load) -> str:
        name, at = c_name(load.buffer.name), scope.index(offset(load))
        if not self._is_packed(load.buffer):
            return f"{name}[{at}]"
        bits = f"{_PACKED[load.dtype.item_bytes][0]}_at({name}, {at})"
        return f"({ARRAY_TYPES[load.dtype]}){bits}" if load.dtype.is_integer else bits

    def _pointer(self, scope: Scope, load: Load) -> str:
        at = (
            offset(load) // _in_a_word(load.dtype) if self._is_packed(load.buffer) else offset(load)
        )
        return f"{c_name(load.buffer.name)} + ({scope.index(at)})"

    def _is_packed(self, buffer: Buffer) -> bool:
        return buffer.scope == "local" and self._packed.get(buffer, _is_narrow(buffer.dtype))

    def _is_in_words(self, load: Load) -> bool:
        """Whether a vector that starts at this element can be moved word by word."""
        is_plain = load.buffer.scope != "local" or not _is_narrow(load.dtype)
        return is_plain or self._is_packed(load.buffer)

    def _declared(self, buffer: Buffer, packed: bool) -> str:
        kind = "u32" if packed else ARRAY_TYPES[buffer.dtype]
        length = buffer.shape[1].ceil_div(_in_a_word(buffer.dtype)) if packed else buffer.shape[1]
        return f"{kind} {c_name(buffer.name)}[{int(length)}];"


def _is_narrow(dtype: DType) -> bool:
    return dtype.item_bytes < _WORD_BYTES


def _in_a_word(dtype: DType) -> int:
    return _WORD_BYTES // dtype.item_bytes


def _makes_words(dtype: DType, width: int) -> bool:
    """Whether so many elements are whole words of registers. Wider elements move one by one."""
    return dtype.item_bytes <= _WORD_BYTES <= width * dtype.item_bytes


def _is_selection(node: Value) -> bool:
    return isinstance(node, Select) or (isinstance(node, Apply) and node.op == "select")


def _plain_copy(value: Value) -> tuple[tuple[Index, ...], Load] | None:
    """The guards and the load of a value that is only a load, perhaps padded with zeros."""
    if isinstance(value, Select) and value.otherwise == Const(0, value.dtype):
        return (value.guards, value.then) if isinstance(value.then, Load) else None
    return ((), value) if isinstance(value, Load) else None


def _is_whole(scope: Scope, lane: For, guards: tuple[Index, ...], load: Load) -> bool:
    uniform = all(is_uniform(guard, lane.var, scope.extents) for guard in guards)
    is_whole = uniform and _makes_words(load.dtype, int(lane.extent))
    return is_whole and is_vector(load.address, lane.var, scope.extents)


def _sharers(scope: Scope, lane: For, guards: tuple[Index, ...], load: Load) -> int:
    """How many lanes read each element of a vector that is loaded at once, or 0 if none is."""
    if not load.dtype.is_byte:
        return int(_is_whole(scope, lane, guards, load))
    count = byte_sharers(load.address, lane.var, scope.extents)
    uniform = all(is_uniform(guard, lane.var, scope.extents) for guard in guards)
    return count if count and uniform and _makes_words(load.dtype, int(lane.extent) // count) else 0


def _in_pieces(lane: For, store: Store, width: int) -> tuple[list[For], Store]:
    piece, part = (
        For(f"{lane.var}.0", lane.extent // width, LoopKind.UNROLL),
        replace(lane, extent=Index.of(width)),
    )
    return [piece, part], store.substitute(
        {lane.var: Index.of(piece.var) * width + Index.of(lane.var)}
    )


def _width(scope: Scope, lane: For, store: Store) -> int:
    """The most lanes that are always written together."""
    width, write = 1 if store.more_writes else int(lane.extent), store.write
    while width > 1:
        loops, part = _in_pieces(lane, store, width)
        extents = scope.extents | {loop.var: loop.extent for loop in loops}
        first = {loops[0].var: Index()} if width == int(lane.extent) else {}
        part = part.substitute(first)
        if all(is_uniform(guard, lane.var, extents) for guard in part.guards) and (
            write.buffer.scope == "local"
            or (
                width * write.dtype.item_bytes <= VECTOR_BYTES
                and _makes_words(write.dtype, width)
                and is_vector(part.write.address, lane.var, extents)
            )
        ):
            break
        width //= 2
    return width
