"""Read an unscheduled `PrimFunc` as an algorithm."""

from __future__ import annotations

import functools
from dataclasses import replace
from itertools import filterfalse

import tvm
from tvm import tirx

from nltsp.codegen.tir_nodes import (
    Tir,
    descendants,
    dtype_of,
    is_load,
    is_number,
    operands,
    operation,
    reads_data,
)
from nltsp.codegen.tir_sizes import arrays_taken, is_dimension, shape_in, size_in
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.index import Index
from nltsp.ir.operators import COMBINERS, OPERATIONS, Trait
from nltsp.ir.program import Signature
from nltsp.ir.sizes import is_sure
from nltsp.ir.validate import algorithm_faults
from nltsp.ir.values.nodes import Apply, Buffer, Const, IndexValue, Load, Select, Value, apply, cast
from nltsp.ir.values.rewriting import substitute
from tuner.workloads.tir.statements import (
    IrregularError,
    TirScope,
    TirStatement,
    fresh_name,
    statements_of,
    with_inits,
)


def import_algorithm(func: Tir) -> tuple[Algorithm, Signature]:
    """Read a `PrimFunc` as an algorithm, or raise `IrregularError`.

    A parameter that is read before it is written is an input, and one that is written is an output.
    A sum with no initial value starts from zero, as in a zeroed output.
    """
    importer = _Importer(arrays_taken(func))
    for statement in with_inits(list(statements_of(func.body, (), {}))):
        importer.add(statement)
    params, stages = importer.params, importer.stages
    outputs = [at for at, param in enumerate(params) if param in importer.written]
    inputs = [at for at, p in enumerate(params) if p in importer.read_first or at not in outputs]
    given = tuple(importer.given[params[at]] for at in inputs)
    written = tuple(importer.written[params[at]] for at in outputs)
    signature = Signature(given, written, tuple(inputs), tuple(outputs))
    algorithm = Algorithm("direct", given, written, tuple(stages), constants(func, signature))
    if fault := next(algorithm_faults(algorithm), None):
        raise IrregularError(fault)
    return algorithm, signature


def constants(func: Tir, signature: Signature) -> frozenset[str]:
    """The names of the inputs that the function marks as weights."""
    marked = [int(at) for at in (func.attrs or {}).get("layout_free_buffers", [])]
    pairs = zip(signature.reads, signature.inputs, strict=True)
    return frozenset(buffer.name for at, buffer in pairs if at in marked)


def check_parameters(func: Tir) -> None:
    for param in filterfalse(is_dimension, func.params):
        if not tirx.is_buffer_var(param):
            raise InputError(
                f"the parameter {param.name} is not a buffer. "
                "Fix its value with PrimFunc.specialize."
            )
        _check_buffer(param)


def _check_buffer(buffer: Tir) -> None:
    for at, extent in enumerate(buffer.shape):
        if (size := size_in(extent)) is None:
            raise InputError(
                f"dimension {at} of {buffer.name} is symbolic ({extent}). "
                "Give it a fixed size, with PrimFunc.specialize for example."
            )
        if is_sure(-size):
            raise InputError(
                f"dimension {at} of {buffer.name} is empty, so there is nothing to tune."
            )
    if str(buffer.dtype) not in KERNEL_TYPES:
        raise InputError(f"{buffer.name} is {buffer.dtype}. Use one of {', '.join(KERNEL_TYPES)}.")
    if len(buffer.strides):
        raise InputError(f"{buffer.name} has strides of its own. Declare it without them.")


class _Importer:
    def __init__(self, params: list[Tir]) -> None:
        self.params, self._taken = params, set[str]()
        self.given = {param: self._buffer(param) for param in params}
        self.written: dict[Tir, Buffer] = {}
        self.read_first: set[Tir] = set()
        self.stages: list[Stage] = []

    def add(self, statement: TirStatement) -> None:
        store, scope = statement.store, TirScope(statement)
        target, value = store.buffer, store.value
        _check_buffer(target)
        if (spatial := scope.spatial()) is None:
            raise IrregularError(f"{target.name} is not written once at every index")
        reduce = tuple(axis for axis in scope.axes if axis not in spatial)
        own = [node for node in descendants(value) if is_load(node) and node.source.same_as(target)]
        if any(scope.indices(load.indices) != scope.indices(store.indices) for load in own):
            raise IrregularError(f"one element of {target.name} depends on another")
        if statement.init is None and all(axis.extent == 1 for axis in reduce):
            self._emit(target, spatial, _at_zero(self._value(value, scope), reduce))
            return
        terms = [term for term in operands(value) if not (own and term.same_as(own[0]))]
        if operation(value) not in COMBINERS or len(own) != 1 or len(terms) != 1:
            raise IrregularError(f"{target.name} is reduced by something other than +, max or min")
        combine, dtype = operation(value), DType(str(target.dtype))
        term = (
            _widened(self._value(terms[0], scope))
            if combine == "add"
            else self._value(terms[0], scope)
        )
        if statement.init is not None:
            start = self._value(statement.init, scope)
        elif target in self.written or combine != "add":
            start = replace(self._load(own[0], scope), index=tuple(a.var for a in spatial))
        else:
            start = Const(0, dtype)
        reduce = reduce or (
            Axis(fresh_name("k", {axis.name for axis in (*scope.axes, *spatial)}), 1),
        )
        if combine == "add" and start == Const(0, dtype) and term.dtype == dtype:
            self._emit(target, spatial, term, reduce)
            return
        total = replace(
            Stage.of(fresh_name(f"{target.name}_{combine}", self._taken), spatial, term, reduce),
            combine=combine,
        )
        self.stages.append(total)
        neutral = combine == "add" and start == Const(0, dtype)
        result = total.write if neutral else apply(combine, total.write, cast(start, term.dtype))
        self._emit(target, spatial, cast(result, dtype))

    def _emit(
        self, target: Tir, spatial: tuple[Axis, ...], value: Value, reduce: tuple[Axis, ...] = ()
    ) -> None:
        """Add a stage.

        It writes a new buffer, so an input that is updated in place stays intact.
        """
        unused = (
            target in self.given and target not in self.read_first and target not in self.written
        )
        name = self.given[target].name if unused else fresh_name(target.name, self._taken)
        self.stages.append(Stage.of(name, spatial, value, reduce))
        self.written[target] = self.stages[-1].buffer

    def _buffer(self, buffer: Tir) -> Buffer:
        return Buffer.of(
            fresh_name(buffer.name, self._taken), DType(str(buffer.dtype)), *shape_in(buffer)
        )

    def _load(self, node: Tir, scope: TirScope) -> Load:
        if node.source not in self.written:
            if node.source not in self.given:
                raise IrregularError(f"{node.source.name} is read before it is written")
            self.read_first.add(node.source)
        buffer = self.written.get(node.source) or self.given[node.source]
        return Load(buffer, scope.indices(node.indices))

    def _value(self, node: Tir, scope: TirScope) -> Value:
        if (dtype := dtype_of(node)) is None:
            raise IrregularError(f"it computes in {node.ty}")
        if is_number(node):
            return Const(node.value, dtype)
        if is_load(node):
            return self._load(node, scope)
        if isinstance(node, tvm.ir.Var):
            return IndexValue(scope.index(node), dtype)
        op, args = operation(node), operands(node)
        if op == "select" and not reads_data(args[0]):
            then, otherwise = (self._value(arg, scope) for arg in args[1:])
            return functools.reduce(
                lambda rest, guards: Select(guards, then, rest), scope.cases(args[0]), otherwise
            )
        if op == "isnan":
            x = self._value(args[0], scope)
            return apply("not", apply("eq", x, x))
        if op not in OPERATIONS or Trait.LEFT_TO_TVM in OPERATIONS[op].traits:
            raise IrregularError(f"it computes with {node}")
        return Apply(op, tuple(self._value(arg, scope) for arg in args), dtype)


def _at_zero(value: Value, unit_axes: tuple[Axis, ...]) -> Value:
    return substitute(value, {axis.name: Index() for axis in unit_axes})


def _widened(term: Value) -> Value:
    """A term of a sum, in the type that the sum is kept in."""
    wide = term.dtype.accumulator
    if isinstance(term, Apply) and term.op == "mul" and wide != term.dtype:
        return apply("mul", *(cast(factor, wide) for factor in term.args))
    return cast(term, wide)
