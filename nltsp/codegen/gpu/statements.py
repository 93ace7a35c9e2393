"""One statement of a kernel in C, with its own loops: plain, by vectors, or as one instruction."""

from dataclasses import replace
from itertools import product as combinations
from math import prod

from nltsp.codegen.gpu.indices import is_uniform, is_vector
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

    `instruction` is the macro that multiplies float16 matrices, and `lanes` is the size of a warp.
    A thread's sum of more than `plain_terms` floats is compensated for its rounding.
    """

    def __init__(self, instruction: str, lanes: int, plain_terms: int) -> None:
        self._instruction, self._lanes, self._plain_terms = instruction, lanes, plain_terms
        self._compensated: list[Buffer] = []
        # The local buffers so far, and whether each holds halves in pairs.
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
            return source[1].dtype.item_bytes >= _WORD_BYTES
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
            self._packed.setdefault(write.buffer, write.dtype == DType.FLOAT16)
        if source and all(
            is_vector(offset(x), lane.var, inside.extents) for x in (write, source[1])
        ):
            guards, load = _plain_copy(first.value) or source
            if is_local and load.buffer.scope != "local" and _is_whole(inside, lane, *source):
                return self._load(scope, self._pointer(scope, first.write), guards, load, width)
            if not is_local and load.buffer.scope == "local" and not guards:
                return self._move(scope, "STORE", self._pointer(scope, load), first.write, width)
        lines, held = Lines(), dict[tuple[tuple[Index, ...], Load], Load]()

        def temporary(name: str, dtype: DType) -> Load:
            buffer = Buffer(f"vector.{name}", dtype, (Index.of(1), lane.extent), "local")
            lines.append(self._declared(buffer, dtype == DType.FLOAT16))
            return buffer.at(0, Index.of(lane.var))

        def loaded(value: Value, guards: tuple[Index, ...]) -> Value:
            """The value, with its vector loads moved ahead of the loop over lanes."""
            return rewrite(value, lambda node: at_once(node, guards), stop=_is_selection)

        def at_once(node: Value, guards: tuple[Index, ...]) -> Value:
            if isinstance(node, Select):
                return replace(node, then=loaded(node.then, guards + node.guards))
            if not isinstance(node, Load) or node.buffer.scope == "local":
                return node
            if (guards, node) not in held and _is_whole(inside, lane, guards, node):
                to = held[guards, node] = temporary(str(len(held)), node.dtype)
                origin = Store(node, node, guards).substitute(start)
                lines.extend(
                    self._load(scope, c_name(to.buffer.name), origin.guards, origin.write, width)
                )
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
        word = "u32" if item < _WORD_BYTES else ARRAY_TYPES[memory.dtype]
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
            name, halves = c_name(load.buffer.name), places(load)
            arguments += [
                f"pair({name}, {a}, {b})" for a, b in zip(halves[::2], halves[1::2], strict=True)
            ]
        return [
            f"{self._instruction}(",
            *(f"  {each}," for each in arguments[:-1]),
            f"  {arguments[-1]});",
        ]

    def _combine(self, scope: Scope, loops: list[For], store: Store) -> Lines:
        """A reduction over a team of neighbouring threads, each of which gets the result."""
        team, total = int(loops[0].extent), self._element(scope, store.write)
        other = Buffer.of("other", DType.FLOAT32).at()
        texts = {store.write: total, other: "other"}
        _, (both,) = scope.values(apply(store.combine or "", store.write, other), texts.__getitem__)
        lines = [f"{total} = {self._element(scope, loads(store.value)[0])};"]
        head = f"UNROLL for (int apart = 1; apart < {min(team, self._lanes)}; apart *= 2)"
        lines += block(head, [f"const f32 other = SHUFFLE({total}, apart);", f"{total} = {both};"])
        if (warps := team // self._lanes) > 1:
            self.exchanges, first = True, f"THREAD / {team} * {warps}"
            lines += [
                f"if (THREAD % {self._lanes} == 0) exchange[THREAD / {self._lanes}] = {total};"
            ]
            lines += ["BARRIER();", f"{total} = exchange[{first}];"]
            head = f"UNROLL for (int warp = 1; warp < {warps}; ++warp)"
            lines += block(
                head, [f"const f32 other = exchange[{first} + warp];", f"{total} = {both};"]
            )
            lines += ["BARRIER();"]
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
                lines.append(f"set_half({name}, {at}, {value});")
            else:
                lines.append(f"{self._element(scope, write)} = {value};")
        return block("", lines) if len(lines) > 1 else lines

    def _element(self, scope: Scope, load: Load) -> str:
        name, at = c_name(load.buffer.name), scope.index(offset(load))
        return f"half_at({name}, {at})" if self._is_packed(load.buffer) else f"{name}[{at}]"

    def _pointer(self, scope: Scope, load: Load) -> str:
        at = offset(load) // 2 if self._is_packed(load.buffer) else offset(load)
        return f"{c_name(load.buffer.name)} + ({scope.index(at)})"

    def _is_packed(self, buffer: Buffer) -> bool:
        return buffer.scope == "local" and self._packed.get(buffer, buffer.dtype == DType.FLOAT16)

    def _declared(self, buffer: Buffer, packed: bool) -> str:
        kind = "u32" if packed else ARRAY_TYPES[buffer.dtype]
        length = buffer.shape[1].ceil_div(2) if packed else buffer.shape[1]
        return f"{kind} {c_name(buffer.name)}[{int(length)}];"


def _is_selection(node: Value) -> bool:
    return isinstance(node, Select) or (isinstance(node, Apply) and node.op == "select")


def _plain_copy(value: Value) -> tuple[tuple[Index, ...], Load] | None:
    """The guards and the load of a value that is only a load, perhaps padded with zeros."""
    if isinstance(value, Select) and value.otherwise == Const(0, value.dtype):
        return (value.guards, value.then) if isinstance(value.then, Load) else None
    return ((), value) if isinstance(value, Load) else None


def _is_whole(scope: Scope, lane: For, guards: tuple[Index, ...], load: Load) -> bool:
    uniform = all(is_uniform(guard, lane.var, scope.extents) for guard in guards)
    return uniform and is_vector(load.address, lane.var, scope.extents)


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
                and is_vector(part.write.address, lane.var, extents)
            )
        ):
            break
        width //= 2
    return width
