"""Write a program as TIR.

The nest is written directly, because replaying its steps on `s_tir.Schedule` would need
TVM's whole lowering pipeline afterwards, and could not peel a tile's edges.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap

import tvm
from tvm import tirx

from nltsp.codegen.cpu import operations
from nltsp.codegen.cpu.guards import Cases, InOrder, Repeat, Resolved, resolve
from nltsp.codegen.cpu.narrow import dots
from nltsp.codegen.cpu.prefetch import lines_ahead
from nltsp.codegen.cpu.tails import MaskedCopy
from nltsp.codegen.sharing import shared, sides
from nltsp.codegen.tir_nodes import BINDING_ANNOTATION, TENSOR_ANNOTATION, Tir
from nltsp.codegen.tir_sizes import (
    INDEX_CALLS,
    concealed,
    expression,
    polynomial,
    taking_sizes,
    variable,
)
from nltsp.ir.dtype import DType
from nltsp.ir.index import SIZE_MARK, Factor, Index, IndexCall, product
from nltsp.ir.nest import (
    For,
    LoopKind,
    Nest,
    Node,
    Store,
    Until,
    adjacent,
    indices_in,
    regions,
    touched,
)
from nltsp.ir.sizes import dimensions_of
from nltsp.ir.values.nodes import (
    Apply,
    Buffer,
    Const,
    Gather,
    IndexValue,
    Load,
    Scatter,
    Select,
    Several,
    Value,
    apart,
    uncast,
)
from nltsp.ir.values.queries import accesses, spelt_out

_INDEX = "int64"
# The declared length of a buffer whose size varies. Nothing reads it.
_ANY = 1 << 46
# The stack that a stage keeps for private buffers whose sizes vary. Larger ones go on the heap.
_ROOM_BYTES = 1 << 20
# LLVM may keep a private buffer of up to this size in registers. Larger ones start at a cache line.
_REGISTERS_BYTES = 2048
_FOR_KINDS = {
    LoopKind.PARALLEL: tirx.ForKind.PARALLEL,
    LoopKind.UNROLL: tirx.ForKind.UNROLLED,
    LoopKind.VECTOR: tirx.ForKind.VECTORIZED,
}
SCHEDULED = {"global_symbol": "main", "tirx.noalias": True, "tirx.is_scheduled": True}


def module(program: Nest, shapes: Sequence[Sequence[int]], expands: bool = False) -> Tir:
    """An `IRModule` for TVM's own pipelines, whose `main` takes inputs and outputs of `shapes`.

    After those it takes any dimension that is not by itself an extent of one.
    """
    arguments = program.inputs + program.outputs
    arrays = {b.name: _declare(b, shape) for b, shape in zip(arguments, shapes, strict=True)}
    func = taking_sizes([*arrays.values()], body_on(program.setup + program.body, arrays, expands))
    extents = {extent for array in arrays.values() for extent in array.shape}
    params = [param for param in func.params if param not in extents]
    return tvm.IRModule({"main": tirx.PrimFunc(params, func.body).with_attr(SCHEDULED)})


def body_on(nodes: tuple[Node, ...], arrays: Mapping[str, Tir], expands: bool) -> Tir:
    """The nodes as a statement for TVM's own pipelines, given a parameter for each argument."""
    sizes = {SIZE_MARK + name: variable(name) for name in dimensions_of(indices_in(nodes))}
    return _body(nodes, {name: each.data for name, each in arrays.items()}, expands, sizes, True)


def c_function(
    name: str, nodes: tuple[Node, ...], arguments: Sequence[Buffer], for_tvm: bool = False
) -> Tir:
    """A `PrimFunc` for `int name(T *, ..., int64_t, ...)`.

    It takes a pointer for each of `arguments`, and then each size that the nodes depend on.
    One that is `for_tvm` goes through TVM's own pipeline, for a CPU that may lack our intrinsics.
    """
    params = {buffer.name: pointer(buffer.name, buffer.dtype) for buffer in arguments}
    used = dimensions_of(indices_in(nodes))
    sizes = {SIZE_MARK + each: tirx.Var(f"size{at}", _INDEX) for at, each in enumerate(used)}
    body = _body(nodes, params, True, sizes, for_tvm)
    body = body if for_tvm else dots.declaring(dots.intrinsics_in(nodes), body)
    return with_c_linkage(name, [*params.values(), *sizes.values()], [body])


def pointer(name: str, dtype: str) -> Tir:
    return tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype)))


def with_c_linkage(name: str, params: list[Tir], statements: list[Tir]) -> Tir:
    body = _sequence([*statements, tirx.Return(tirx.IntImm("int32", 0))])
    func = tirx.PrimFunc(params, body, ret_type=tvm.ir.PrimType("int32"))
    return func.with_attr({"global_symbol": name, "tirx.noalias": True})


def _body(
    nodes: tuple[Node, ...],
    given: Mapping[str, Tir],
    expands: bool,
    sizes: dict[str, Tir],
    for_tvm: bool,
) -> Tir:
    def flat(buffer: Buffer) -> Tir:
        if not buffer.size.names:
            return _declare(buffer, [int(buffer.size)])
        if not for_tvm or buffer.name in given:
            return _declare(buffer, [_ANY])
        # TVM takes a global buffer from a pool that each thread has.
        length = expression(buffer.size, lambda name: sizes[SIZE_MARK + name])
        return tirx.decl_buffer([length], buffer.dtype, buffer.name, layout=None)

    nodes = dots.legalise(nodes) if expands else nodes
    used = touched(nodes)
    writer = _TirWriter({name: flat(b) for name, b in used.items()}, expands, sizes, for_tvm)
    statements = [
        tirx.DeclBuffer(each, data=given[name]) if name in given else tirx.AllocBuffer(each)
        for name, each in writer.buffers.items()
        if used[name].scope == "global"
    ]
    return _sequence(statements + [writer.region(region) for region in regions(nodes)])


def _declare(buffer: Buffer, shape: Sequence[int]) -> Tir:
    # Callers' arrays are aligned to their element only, so nothing more may be assumed of them.
    alignment = buffer.dtype.item_bytes if buffer.scope == "global" else 64
    extents = [*map(expression, shape)]
    return tirx.decl_buffer(
        extents,
        buffer.dtype,
        buffer.name,
        scope=buffer.scope,
        data_alignment=alignment,
        layout=None,
    )


def _integer(number: int) -> Tir:
    return tirx.IntImm(_INDEX, number)


def _quotients(indices: Iterable[Index]) -> dict[IndexCall, None]:
    """The divisions that involve a size, each after those inside it."""
    found = dict[IndexCall, None]()
    for index in dict.fromkeys(indices):
        for call in (f for monomial, _ in index.terms for f in monomial if not isinstance(f, str)):
            found |= _quotients((call.left, call.right))
            if dimensions_of((call.left, call.right)):
                found[call] = None
    return found


def _sequence(statements: list[Tir]) -> Tir:
    flat = [part for s in statements for part in (s.seq if isinstance(s, tirx.SeqStmt) else [s])]
    return flat[0] if len(flat) == 1 else tirx.SeqStmt(flat)


class _TirWriter:
    """Writes the statements of a program as TIR.

    With `expands`, operations are `exact`, and common subexpressions are computed once. Otherwise a
    value is one expression, as TVM's readers expect, unless that would be very long.
    """

    def __init__(
        self, buffers: dict[str, Tir], expands: bool, sizes: dict[str, Tir], for_tvm: bool
    ) -> None:
        self.buffers, self.expands = buffers, expands
        self._is_for_tvm, self._has_sizes_for_tvm = for_tvm, for_tvm and bool(sizes)
        # The loops around the statement, the sizes, and the quotients that have been computed.
        self.variables = dict[Factor, Tir](sizes.items())
        self._quotients = list[IndexCall]()
        self._temporaries: list[Tir] = []
        self._lane, self._lanes = _integer(0), 1

    def region(self, nodes: tuple[Node, ...]) -> Tir:
        """A top-level stage, with its parallel loops fused and its private buffers inside them."""
        if isinstance(first := nodes[0], Until) and adjacent(first.body, LoopKind.PARALLEL)[0]:
            return tirx.IfThenElse(self._stop(first) > 0, self.region(first.body), None)
        parallel, inner = adjacent(nodes, LoopKind.PARALLEL)
        body = resolve(inner, {loop.var: loop.extent for loop in parallel})
        outside, self._quotients = dict(self.variables), [*_quotients(indices_in(nodes))]
        # TVM cannot allocate outside a private function's parallel loop, so each task divides anew.
        before = [] if self._has_sizes_for_tvm else self._divisions()
        count = self._index(product(loop.extent for loop in parallel))
        again, statements = self._divisions(), list[Tir]()
        task, tasks = tirx.Var("task", _INDEX), Index.of(1)
        for loop in reversed(parallel):
            value = task // self._divisor(tasks) % self._divisor(loop.extent)
            statements[:0] = self._bound(self._variable(loop.var, loop.name), value)
            tasks *= loop.extent
        statements += self._divisions()
        taken, freed = self._private([b for b in touched(nodes).values() if b.scope != "global"])
        self._temporaries, work = [], list[Tir]()
        work += map(self._statement, body)
        temporaries = map(tirx.AllocBuffer, self._temporaries)
        inside = _sequence([*again, *statements, *taken, *temporaries, *work, *freed])
        if parallel:
            inside = tirx.For(task, _integer(0), count, tirx.ForKind.PARALLEL, inside)
        self.variables = outside
        self.buffers = {n: flat for n, flat in self.buffers.items() if not n.startswith(":")}
        return _sequence([*before, inside])

    def _private(self, buffers: list[Buffer]) -> tuple[list[Tir], list[Tir]]:
        """The statements that allocate a thread's own buffers, and those that free them."""
        taken, freed, count = [], [], sum(bool(buffer.size.names) for buffer in buffers)
        for buffer in buffers:
            is_fixed, size = not buffer.size.names, buffer.size_bytes.ceil_div(64) * 64
            if self._is_for_tvm or (is_fixed and int(size) <= _REGISTERS_BYTES):
                taken.append(tirx.AllocBuffer(self.buffers[buffer.name]))
                continue
            room_bytes = int(size) if is_fixed else _ROOM_BYTES // count // 64 * 64
            room = _declare(Buffer("room", DType.UINT8, (), "local"), [room_bytes + 64])
            fits, start = self._index(size) <= room_bytes, tirx.Var("start", "uint64")
            place = tirx.reinterpret("uint64", tirx.address_of(tirx.BufferLoad(room, [0])))
            line = tirx.const(64, "uint64")  # TVM aligns the stack to only 16 bytes.
            place = tirx.truncdiv(place, line) * line + line
            if not is_fixed:
                on_heap = tirx.call_extern(
                    "uint64", "aligned_alloc", _integer(64), self._index(size)
                )
                place = tirx.if_then_else(fits, place, on_heap)
                free = tirx.Evaluate(tirx.call_extern("int32", "free", start))
                freed.append(tirx.IfThenElse(tirx.Not(fits), free, None))
            self.buffers[buffer.name] = flat = _declare(replace(buffer, scope="global"), [_ANY])
            data = pointer(buffer.name, buffer.dtype)
            taken += [
                tirx.AllocBuffer(room),
                tirx.Bind(start, place),
                tirx.Bind(data, tirx.reinterpret(data.ty, start)),
                tirx.DeclBuffer(flat, data=data),
            ]
        return taken, freed

    def _divisions(self) -> list[Tir]:
        """Compute each quotient that now can be, because LLVM moves few divisions out of loops."""
        statements = []
        for call in self._quotients:
            names = call.left.names | call.right.names
            if call not in self.variables and names <= self.variables.keys():
                value = self._factor(call)
                statements += self._bound(self._variable(call, "quotient"), value)
        return statements

    def _bound(self, var: Tir, value: Tir) -> list[Tir]:
        return concealed(var, value) if self._has_sizes_for_tvm else [tirx.Bind(var, value)]

    def _divisor(self, index: Index) -> Tir:
        """A divisor that is safe even where a loop has no iterations, and nothing is divided."""
        return tirx.Max(self._index(index), _integer(1)) if index.names else self._index(index)

    def _variable(self, var: Factor, name: str) -> Tir:
        self.variables[var] = tirx.Var(re.sub(r"\W", "_", name), _INDEX)
        return self.variables[var]

    def _flat(self, buffer: Buffer) -> Tir:
        """A buffer's declaration. That of a temporary for a partial vector is made on first use."""
        if buffer.name not in self.buffers:
            self._temporaries.append(flat := _declare(buffer, [int(buffer.size)]))
            self.buffers[buffer.name] = flat
        return self.buffers[buffer.name]

    def _masked(self, copy: MaskedCopy) -> Tir:
        (target, to), (source, at) = (
            (self._flat(load.buffer), tirx.Ramp(self._index(load.address), _integer(1), copy.lanes))
            for load in (copy.write, copy.read)
        )
        last = tirx.Broadcast(self._index(copy.last).astype("int32"), copy.lanes)
        mask = tirx.LE(tirx.Ramp(tirx.const(0), tirx.const(1), copy.lanes), last)
        if copy.is_load:
            value = tirx.op.masked_load(f"{copy.read.dtype}x{copy.lanes}", source, at, mask)
            return tirx.BufferStore(target, value, [to])
        return tirx.Evaluate(tirx.op.masked_store(target, tirx.BufferLoad(source, [at]), to, mask))

    def _instruction(self, lanes: For, store: Store) -> Tir:
        def vector(load: Load, count: int) -> Tir:
            start = self._index(load.address.substitute({lanes.var: 0}))
            return tirx.BufferLoad(self._flat(load.buffer), [tirx.Ramp(start, _integer(1), count)])

        sums, value = dots.new_sums(store, lanes, vector, self._is_for_tvm)
        return tirx.BufferStore(self._flat(store.write.buffer), value, sums.indices)

    def _prefetch(self, buffer: str, address: Index) -> Tir:
        """A prefetch for reading, into every cache level. It is harmless past the buffer's end."""
        place = tirx.address_of(tirx.BufferLoad(self.buffers[buffer], [self._index(address)]))
        return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", place, 0, 3, 1))

    def _statement(self, node: Resolved, prefetched: bool = False) -> Tir:
        if not prefetched and (lines := lines_ahead(node)):
            return _sequence([*starmap(self._prefetch, lines), self._statement(node, True)])
        if isinstance(node, Store):
            return self._store(node)
        if isinstance(node, MaskedCopy):
            return self._masked(node)
        if isinstance(node, InOrder):
            return _sequence([self._statement(child, prefetched) for child in node.nodes])
        if isinstance(node, Cases):
            chain = None
            for guards, branch in reversed(node.branches):
                chain = tirx.IfThenElse(
                    self._condition(guards), self._statement(branch, prefetched), chain
                )
            return chain
        match node:
            case Repeat(lanes, (Store() as store,)) if store.intrinsic and self.expands:
                return self._instruction(lanes, store)
        loop, outside = node.loop, dict(self.variables)
        stop = self._stop(loop) if isinstance(loop, Until) else None
        extent, var = self._index(loop.extent), self._variable(loop.var, loop.name)
        first = self._divisions() if loop.kind is LoopKind.SERIAL else []
        outer = self._lane, self._lanes
        self._lane, self._lanes = (var, int(loop.extent)) if loop.kind is LoopKind.VECTOR else outer
        body = _sequence([*first, *(self._statement(child, prefetched) for child in node.body)])
        (self._lane, self._lanes), self.variables = outer, outside
        if stop is not None and self.expands and not self._is_for_tvm:
            extent = tirx.Min(extent, stop)
        elif stop is not None:  # TVM's readers and passes expect plain extents.
            body = tirx.IfThenElse(var < stop, body, None)
        kind = _FOR_KINDS.get(loop.kind, tirx.ForKind.SERIAL)
        notes: dict[str, object] = {TENSOR_ANNOTATION: 1} if loop.kind is LoopKind.TENSOR else {}
        notes |= {BINDING_ANNOTATION: loop.binding} if loop.binding else {}
        return tirx.For(var, _integer(0), extent, kind, body, annotations=notes)

    def _stop(self, loop: Until) -> Tir:
        def written(value: Value) -> Tir:
            if isinstance(value, Apply):
                return operations.plain(value.op, value.dtype, [*map(written, value.args)])
            return self._values(value, {}, [])[0]

        return written(loop.stop)

    def _condition(self, guards: tuple[Index, ...]) -> Tir:
        return functools.reduce(tirx.And, [tirx.GE(self._index(g), _integer(0)) for g in guards])

    def _index(self, index: Index) -> Tir:
        return polynomial(index, self._factor)

    def _factor(self, factor: Factor) -> Tir:
        if isinstance(factor, str) or factor in self.variables:
            return self.variables[factor]
        right = self._index(factor.right) if factor.op == "min" else self._divisor(factor.right)
        return INDEX_CALLS[factor.op](self._index(factor.left), right)

    def _store(self, store: Store) -> Tir:
        assert not (store.intrinsic and self.expands), "an instruction has lost its vector loop"
        if isinstance(store.value, Scatter):
            return self._scatter(store.write, store.value)
        statements = list[Tir]()
        values = self._values(store.stored, {}, statements)
        if store.more_writes and accesses(store.value):
            values = [self._computed_now(value, statements) for value in values]
        for write, value in zip(store.writes, values, strict=True):
            place = [self._index(write.address)]
            statements.append(tirx.BufferStore(self._flat(write.buffer), value, place))
        return _sequence(statements)

    def _computed_now(self, value: Tir, statements: list[Tir]) -> Tir:
        """An expression that still gives this value after later stores."""
        if self.expands:
            keep, kept = self._temporary(value)
            statements.append(keep(value))
        else:
            statements.append(tirx.Bind(kept := tirx.Var("result", value.ty.dtype), value))
        return kept

    def _gather(self, gather: Gather, row: Tir) -> Tir:
        row, count = self._from_the_start(row, gather.place.buffer, gather.dimension)
        inside = tirx.Max(tirx.Min(row, count - 1), _integer(0))
        address = self._in_row(gather.place, gather.dimension, inside)
        return tirx.BufferLoad(self.buffers[gather.place.buffer.name], [address])

    def _scatter(self, write: Load, scatter: Scatter) -> Tir:
        statements = list[Tir]()
        row, value = self._values(Several(scatter.operands), {}, statements)
        row, count = self._from_the_start(row, write.buffer, scatter.dimension)
        address = self._in_row(write, scatter.dimension, row)
        store = tirx.BufferStore(self.buffers[write.buffer.name], value, [address])
        inside = tirx.And(row >= 0, row < count)
        return _sequence([*statements, tirx.IfThenElse(inside, store, None)])

    def _in_row(self, place: Load, dimension: int, row: Tir) -> Tir:
        return row * self._index(place.buffer.step(dimension)) + self._index(place.address)

    def _from_the_start(self, row: Tir, buffer: Buffer, dimension: int) -> tuple[Tir, Tir]:
        """A row as counted from the start, even if it was negative, and the number of rows."""
        row, count = row.astype(_INDEX), self._index(buffer.shape[dimension])
        return tirx.Select(row < 0, row + count, row), count

    def _temporary(self, value: Tir) -> tuple[Callable[[Tir], Tir], Tir]:
        """A temporary for values of this type: a function that stores to it, and a load of it.

        It is a buffer, which LLVM keeps in a register. TVM would repeat the value of a `Let` at
        each use, which takes exponential time.
        """
        is_bool = (dtype := DType(str(value.ty.dtype))) is DType.BOOL
        own = Buffer(f"t{len(self._temporaries)}", DType.UINT8 if is_bool else dtype, (), "local")
        self._temporaries.append(buffer := _declare(own, [self._lanes]))
        load = tirx.BufferLoad(buffer, [self._lane])

        def keep(new: Tir) -> Tir:
            return tirx.BufferStore(buffer, new.astype("uint8") if is_bool else new, [self._lane])

        return keep, tirx.NE(load, tirx.const(0, "uint8")) if is_bool else load

    def _values(self, whole: Value, outside: dict[Value, Tir], statements: list[Tir]) -> list[Tir]:
        """An expression for each of the values that are together in `whole`.

        What must run first goes into `statements`. The nodes `outside` are computed already.
        """
        known = dict(outside)

        def let(value: Tir) -> Tir:
            keep, kept = self._temporary(value)
            statements.append(keep(value))
            return kept

        def written(value: Value) -> Tir:
            match value:
                case _ if known and value in known:
                    return known[value]
                case Const():
                    return tirx.const(value.number, value.dtype)
                case Load():
                    address = self._index(value.address)
                    return tirx.BufferLoad(self._flat(value.buffer), [address])
                case IndexValue():
                    return tirx.Cast(value.dtype, self._index(value.index))
                case Gather():
                    # A temporary differs by lane, so a row read through one could not be loaded as
                    # a vector.
                    is_plain = not (self.expands and uncast(value.row).operands)
                    row = written(value.row)
                    return self._gather(value, row if is_plain else let(row))
                case Select():
                    return branch(self._condition(value.guards), value.then, value.otherwise)
                case Apply() if either := sides(value):
                    return branch(written(value.args[0]), *either)
                case Apply() if not self.expands:
                    return operations.plain(value.op, value.dtype, [*map(written, value.args)])
                case Apply() if x := operations.saturated_operand(value):
                    return operations.saturated(written(x), let)
                case Apply("cast", (Apply("nearbyint" | "round", (x,)),), DType.INT32) if (
                    x.dtype is DType.FLOAT32
                ):
                    return operations.nearest_integer(written(x))
                case Apply():
                    operands = [*map(written, value.args)]
                    if operations.may_cancel(value):
                        operands = [*map(operations.rounded, operands)]
                    return operations.exact(value.op, value.dtype, operands, let)

        def branch(condition: Tir, then: Value, otherwise: Value) -> Tir:
            first, second = list[Tir](), list[Tir]()
            (a,), (b,) = self._values(then, known, first), self._values(otherwise, known, second)
            if not (first or second):
                return tirx.call_intrin(then.dtype, "prim.if_then_else", condition, a, b)
            keep, kept = self._temporary(a)
            both = _sequence([*first, keep(a)]), _sequence([*second, keep(b)])
            statements.append(tirx.IfThenElse(condition, *both))
            return kept

        if whole.operands and (self.expands or not spelt_out(whole)):
            for node in shared(whole, known):
                known[node] = let(written(node))
        return [*map(written, apart(whole))]
