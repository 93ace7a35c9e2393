"""Read Relax as a graph. TVM turns each operator into loops, and those are read as stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.backend import DispatchSortScan

from nltsp.codegen.tir_nodes import Tir, find, is_symbol
from nltsp.codegen.tir_sizes import expression, size_in, specialised, substituted, variable
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.index import VariesError
from nltsp.ir.program import Signature
from nltsp.ir.sizes import dimension, size_of, varies
from nltsp.ir.values.nodes import Buffer, Load
from nltsp.runtime.arrays import Array
from tuner.graph import opaque
from tuner.graph.builder import GraphBuilder, UnsupportedError, checked_dtype
from tuner.graph.graph import Graph, Opaque
from tuner.graph.ops.lookups import take
from tuner.graph.ops.shapes import reshape
from tuner.graph.ops.term import Term, full, of_sizes
from tuner.graph.views import change_loads, named, renamed, shape_of
from tuner.importers.relax.symbols import SymbolRanges, extents_of
from tuner.workloads.tir.reader import check_parameters, import_algorithm
from tuner.workloads.tir.statements import IrregularError, fresh_name
from tuner.workloads.workload import Irregular

_RESHAPES = {f"relax.{name}" for name in ("reshape", "squeeze", "expand_dims", "flatten")}
_SCANS = ("relax.cumsum", "relax.cumprod")
# What a Relax variable stands for: a buffer, a tuple of such, or an expression that is no tensor.
# In that, each symbol has become a dimension's variable.
Meaning = Any
# A function, its signature, and whether that ends in a flag for an index out of range.
_Definition = tuple[Algorithm | Irregular, Signature, bool]


def bindings_of(function: Tir) -> list[Tir]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def tensor_types(kind: Tir) -> list[Tir]:
    """The type itself, or all those inside a tuple's."""
    if isinstance(kind, relax.TupleType):
        return [each for field in kind.fields for each in tensor_types(field)]
    return [kind]


class Lowering:
    """Builds one graph, binding by binding.

    `inputs` are the tensors that the bindings read from before, and `symbols` has the function's
    symbol for each of the graph's dimensions.
    """

    def __init__(self, module: Tir, ranges: SymbolRanges) -> None:
        self._module, self._ranges, self.builder = module, ranges, GraphBuilder()
        self.inputs, self.symbols = list[Tir](), dict[str, Tir]()
        self._legalised = defaultdict[int, list[tuple[Tir, Tir]]](list)
        self._imported: dict[object, _Definition] = {}
        self.meanings: dict[Tir, Meaning] = {}

    def bind(self, binding: Tir) -> None:
        if not isinstance(binding, relax.VarBinding):
            raise UnsupportedError("it matches a shape as it runs")
        free = relax.analysis.free_vars(binding.value)
        self._take_inputs([v for v in free if v not in self.meanings and not is_symbol(v)])
        self.builder.label = binding.var.name
        try:
            meaning = self._meaning(binding.value, self._module, self.meanings)
        except VariesError as error:
            raise UnsupportedError(str(error)) from error
        if not all(each.size.terms for each in self._tensors(binding.var.ty, self.meanings)):
            raise UnsupportedError("its result is empty")
        self.meanings[binding.var] = meaning

    def finish(self, results: Sequence[Tir]) -> tuple[Graph, list[Tir]]:
        """The graph, and a variable for each of its inputs.

        A call's sizes are read off its inputs. So after the `inputs` comes one that nothing reads
        for each dimension that is none of their extents.
        """
        extents = {extent for each in self.inputs for extent in shape_of(self.meanings[each])}
        unseen = {
            name: each for name, each in self.symbols.items() if dimension(name) not in extents
        }
        for name in unseen:
            self.builder.input(DType.UINT8, [dimension(name)])
        added = [relax.Var("size", relax.TensorType([each], "uint8")) for each in unseen.values()]
        meanings = [self._meaning(each, self._module, self.meanings) for each in results]
        return self.builder.finish(flattened(meanings)), self.inputs + added

    def _take_inputs(self, variables: Sequence[Tir]) -> None:
        for each, kind in [(v, self._tensor(v.ty, self.meanings)) for v in variables]:
            self.meanings[each] = self.builder.input(kind.dtype, shape_of(kind))
            self.inputs.append(each)

    def _tensor(self, kind: Tir, known: dict[Tir, Meaning]) -> Buffer:
        """A buffer with no name, of a tensor's type."""
        if not isinstance(kind, relax.TensorType):
            raise UnsupportedError(f"a value of the type {kind} is not a tensor")
        extents = extents_of(kind)
        sizes = [size_in(self._in_dimensions(extent, known)) for extent in extents or ()]
        if extents is None or None in sizes:
            raise UnsupportedError(f"a shape is not known ({kind.shape})")
        dtype = checked_dtype(str(getattr(kind.dtype, "dtype", kind.dtype)))
        return Buffer.of("", dtype, *(size or 0 for size in sizes))

    def _tensors(self, kind: Tir, known: dict[Tir, Meaning]) -> list[Buffer]:
        return [self._tensor(each, known) for each in tensor_types(kind)]

    def _in_dimensions(self, value: Tir, known: dict[Tir, Meaning]) -> Tir:
        """An expression with its symbols replaced. A new one of the function's is a dimension."""
        symbols = [*filter(is_symbol, find(value, tvm.ir.Var))]
        for symbol in (each for each in symbols if each not in known):
            if known is not self.meanings:
                raise UnsupportedError(f"no argument gives the size of {symbol.name}")
            own, ranges = self._ranges.of(symbol), self.builder.ranges
            own = replace(own, name=fresh_name(own.name, {*self.symbols}))
            self.builder.ranges = replace(ranges, each=(*ranges.each, own))
            self.symbols[own.name], known[symbol] = symbol, variable(own.name)
        return substituted(value, {symbol: known[symbol] for symbol in symbols})

    def _meaning(self, value: Tir, module: Tir, known: dict[Tir, Meaning]) -> Meaning:
        if isinstance(value, relax.ShapeExpr) or isinstance(
            getattr(value, "ty", None), tvm.ir.PrimType
        ):
            return self._in_dimensions(value, known)
        if isinstance(value, tvm.ir.Var):
            if value not in known:
                raise UnsupportedError(f"it reads {value.name}, which is not a tensor")
            return known[value]
        if isinstance(value, relax.Tuple):
            return tuple(self._meaning(field, module, known) for field in value.fields)
        if isinstance(value, relax.TupleGetItem):
            return self._meaning(value.tuple_value, module, known)[value.index]
        if isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType):
            if value not in known:
                self._tensor(value.ty, known)
                known[value] = self.builder.constant(array_of(value.value))
            return known[value]
        if isinstance(value, relax.If | relax.Function):
            raise UnsupportedError("it is control flow")
        if not isinstance(value, tvm.ir.Call):
            return value
        arguments = [self._meaning(each, module, known) for each in value.args]
        if isinstance(value.op, tvm.ir.GlobalVar) and isinstance(module[value.op], relax.Function):
            return self._inline(module, module[value.op], arguments)
        return self._call(value, module, arguments, known)

    def _inline(self, module: Tir, function: Tir, arguments: Sequence[Meaning]) -> Meaning:
        known = dict(zip(function.params, arguments, strict=True))
        known |= _symbols_bound(function.params, arguments)
        for binding in bindings_of(function):
            known[binding.var] = self._meaning(binding.value, module, known)
        return self._meaning(function.body.body, module, known)

    def _call(
        self, call: Tir, module: Tir, arguments: list[Meaning], known: dict[Tir, Meaning]
    ) -> Meaning:
        name = call.op.name if isinstance(call.op, tvm.ir.Op) else "a call of outside code"
        if name == "relax.call_tir":
            results = self._loops(module[call.args[0]], arguments[1], self._tensors(call.ty, known))
            return results if isinstance(call.ty, relax.TupleType) else results[0]
        if name in _RESHAPES:
            result = replace(self._tensor(call.ty, known), name=arguments[0].name)
            self.builder.same(size_of(result.size), size_of(arguments[0].size))
            return result
        if name == "relax.shape_of":
            return relax.ShapeExpr([*map(expression, arguments[0].shape)])
        if name == "relax.shape_to_tensor":
            return of_sizes(self.builder, [*map(_size, arguments[0].values)]).buffer
        if name == "relax.take" and call.attrs.mode == "fast":
            return self._take(arguments[0], arguments[1], call.attrs.axis)
        if name == "relax.concat":
            arguments = [tuple(buffer for buffer in arguments[0] if buffer.size.terms)]
        if module is not self._module or not name.startswith("relax.") or "call_" in name:
            raise UnsupportedError(f"TVM has no plain loops for {name}")
        legal, given = self._legalise(call, arguments)
        return self._inline(legal, legal["main"], given)

    def _legalise(self, call: Tir, arguments: list[Meaning]) -> tuple[Tir, list[Meaning]]:
        """A module that makes the one call by loops, and what its `main` takes."""
        params: dict[Tir, Meaning] = {each: each for each in map(variable, self.symbols)}

        def argument(meaning: Meaning) -> Tir:
            if isinstance(meaning, tuple):
                return relax.Tuple([*map(argument, meaning)])
            if not isinstance(meaning, Buffer):
                return meaning
            array = self.builder.constants.get(meaning.name)
            if (
                array is not None
                and array.size <= 8
                and (array.dtype.kind in "iu" or not array.ndim)
            ):
                return relax.const(array, meaning.dtype)
            kind = relax.TensorType([*map(expression, meaning.shape)], meaning.dtype)
            params[param := relax.Var("x", kind)] = meaning
            return param

        alone = tvm.ir.Call(call.op, [*map(argument, arguments)], call.attrs, call.ty_args)
        builder = relax.BlockBuilder()
        try:
            with builder.function("main", list(params)):
                builder.emit_func_output(builder.emit(alone))
            module = builder.get()
            # Modules that differ only in a constant's elements have the same hash.
            alike = self._legalised[tvm_ffi.structural_hash(module)]
            legal = next((m for own, m in alike if tvm_ffi.structural_equal(own, module)), None)
            if legal is None:
                alike.append((module, legal := _legalised(module, call)))
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise UnsupportedError(f"TVM cannot lower {call.op.name} ({error!s:.200})") from error
        return legal, list(params.values())

    def _take(self, data: Buffer, indices: Meaning, axis: int | None) -> Buffer:
        """Our own `take`, because TVM's can read out of bounds. A fixed index may be negative."""
        x = Term.of(self.builder, data)
        if isinstance(indices, Buffer):
            rows = Term.of(self.builder, indices)
        else:
            rows = reshape(of_sizes(self.builder, [_size(indices)]), ())
        x = reshape(x, [x.size]) if axis is None else x
        return take(x, int(axis or 0), rows, wraps=rows.array is not None).buffer

    def _loops(
        self, func: Tir, arguments: Sequence[Meaning], results: list[Buffer]
    ) -> tuple[Buffer, ...]:
        if len(func.params) != len(every := [*arguments, *results]):
            raise UnsupportedError("its function takes other arguments")
        values, pairs = (
            _symbols_bound(func.params, every),
            zip(func.params, arguments, strict=False),
        )
        given = flattened([each for param, each in pairs if not is_symbol(param)])
        if (key := (func, *map(str, values.values()))) not in self._imported:
            self._imported[key] = _definition(specialised(func, values))
        definition, signature, has_flag = self._imported[key]
        if len(signature.writes) - has_flag != len(results) or signature.writes[0] < len(given):
            raise UnsupportedError("its function writes an input, or leaves an output unwritten")
        for at, own in zip(
            signature.reads + signature.writes, signature.inputs + signature.outputs, strict=True
        ):
            for other in (given + results)[at : at + 1]:
                for extents in zip(shape_of(own), shape_of(other), strict=False):
                    if varies(*extents):
                        self.builder.same(*extents)
        inputs = [
            given[at] if at < len(given) else full(self.builder, shape_of(own), 0, own.dtype).buffer
            for at, own in zip(signature.reads, signature.inputs, strict=True)
        ]
        if isinstance(definition, Irregular):
            outputs = tuple(
                replace(buffer, name=self.builder.name()) for buffer in signature.outputs
            )
            self.builder.add(Opaque(definition, tuple(inputs), outputs))
            if has_flag:
                self.builder.check(outputs[-1], "an index outside its array")
            return outputs[: len(outputs) - has_flag]
        names = {own.name: b.name for own, b in zip(definition.inputs, inputs, strict=True)}
        names |= {stage.name: self.builder.name() for stage in definition.stages}

        def ours(load: Load) -> Load:
            return named(load, names[load.buffer.name])

        for stage in definition.stages:
            self.builder.add(
                replace(stage, write=ours(stage.write), value=change_loads(stage.value, ours))
            )
        return tuple(replace(buffer, name=names[buffer.name]) for buffer in definition.outputs)


def _symbols_bound(params: Sequence[Tir], arguments: Sequence[Meaning]) -> dict[Tir, Tir]:
    """The value that a call gives each symbol which is a parameter, or an extent of one."""
    found = dict[Tir, Tir]()
    for param, given in zip(params, arguments, strict=True):
        if is_symbol(param):
            found[param] = given
        elif extents := param.shape if tirx.is_buffer_var(param) else extents_of(param.ty):
            sizes = map(expression, given.shape) if isinstance(given, Buffer) else given.values
            found = {
                n: size for n, size in zip(extents, sizes, strict=False) if is_symbol(n)
            } | found
    return found


def _size(value: Tir) -> int:
    if (size := size_in(value)) is None:
        raise UnsupportedError(f"{value} is not a tensor, and does not follow from sizes")
    return size


def _legalised(module: Tir, call: Tir) -> Tir:
    """The module with its operators lowered to loops. A training batch norm is not decomposed."""
    if not (call.op.name == "relax.nn.batch_norm" and call.attrs.training):
        module = relax.transform.DecomposeOpsForInference()(module)
    with tvm.target.Target("llvm"):
        module = DispatchSortScan()(module) if call.op.name in _SCANS else module
    return relax.transform.LegalizeOps()(module)


def _definition(func: Tir) -> _Definition:
    try:
        check_parameters(func)
        try:
            algorithm, signature = import_algorithm(func)
            return (
                replace(algorithm, stages=tuple(map(renamed, algorithm.stages))),
                signature,
                False,
            )
        except IrregularError as reason:
            function, has_flag = opaque.function_of(func, str(reason))
            return function, function.signature, has_flag
    except InputError as error:
        raise UnsupportedError(str(error).partition(". ")[0].rstrip(".")) from error


def array_of(tensor: Tir) -> Array:
    return np.asarray(tensor.numpy() if "float16" in str(tensor.dtype) else np.from_dlpack(tensor))


def flattened(meaning: Meaning) -> list[Buffer]:
    if isinstance(meaning, tuple | list):
        return [buffer for part in meaning for buffer in flattened(part)]
    if not isinstance(meaning, Buffer) or not meaning.size.terms:
        raise UnsupportedError("a value is not a tensor, or is empty")
    return [meaning]
