"""Read Relax as a graph. TVM turns each operator into loops, and those are read as stages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend import DispatchSortScan

from nltsp.codegen.tir_nodes import Tir, is_number
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.program import Signature
from nltsp.ir.values.nodes import Buffer, Load
from nltsp.runtime.arrays import Array, Tensor
from tuner.graph import opaque
from tuner.graph.builder import GraphBuilder, UnsupportedError, checked_dtype
from tuner.graph.graph import Graph, Opaque
from tuner.graph.ops.lookups import take
from tuner.graph.ops.shapes import reshape
from tuner.graph.ops.term import Term
from tuner.graph.views import change_loads, named, renamed, shape_of
from tuner.workloads.tir.reader import check_static, import_algorithm
from tuner.workloads.tir.statements import IrregularError
from tuner.workloads.workload import Irregular

_RESHAPES = {f"relax.{name}" for name in ("reshape", "squeeze", "expand_dims", "flatten")}
_SCANS = ("relax.cumsum", "relax.cumprod")
# What a Relax variable stands for: a buffer, a tuple of such, or a non-tensor expression.
Meaning = Any
# A function, its signature, and whether that ends in a flag for an index out of range.
_Definition = tuple[Algorithm | Irregular, Signature, bool]


def bindings_of(function: Tir) -> list[Tir]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def tensor_of(name: str, expression: Tir) -> Buffer:
    kind = expression.ty
    if not isinstance(kind, relax.TensorType):
        raise UnsupportedError(f"a value of the type {kind} is not a tensor")
    sizes = getattr(kind.shape, "values", None)
    if sizes is None or not all(map(is_number, sizes)):
        raise UnsupportedError(f"a shape is not fixed ({kind.shape})")
    dtype = checked_dtype(str(getattr(kind.dtype, "dtype", kind.dtype)))
    return Buffer.of(name, dtype, *map(int, sizes))


class Lowering:
    """Builds one graph, binding by binding."""

    def __init__(self, module: Tir) -> None:
        self._module, self.builder = module, GraphBuilder()
        self._legalised = defaultdict[int, list[tuple[Tir, Tir]]](list)
        self._imported: dict[Tir, _Definition] = {}
        self.meanings: dict[Tir, Meaning] = {}

    def inputs(self, variables: Iterable[Tir]) -> None:
        for variable in variables:
            kind = tensor_of("", variable)
            self.meanings[variable] = self.builder.input(kind.dtype, shape_of(kind))

    def bind(self, binding: Tir, label: str) -> None:
        self.builder.label = label
        self.meanings[binding.var] = self._meaning(binding.value, self._module, self.meanings)

    def finish(self, results: Sequence[Tir]) -> Graph:
        meanings = [self._meaning(each, self._module, self.meanings) for each in results]
        return self.builder.finish(flattened(meanings))

    def _meaning(self, value: Tir, module: Tir, known: dict[Tir, Meaning]) -> Meaning:
        if isinstance(value, tvm.ir.Var):
            if value not in known:
                raise UnsupportedError(
                    f"it reads {value.name}, which is not a tensor of a fixed shape"
                )
            return known[value]
        if isinstance(value, relax.Tuple):
            return tuple(self._meaning(field, module, known) for field in value.fields)
        if isinstance(value, relax.TupleGetItem):
            return self._meaning(value.tuple_value, module, known)[value.index]
        if isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType):
            if value not in known:
                tensor_of("", value)
                known[value] = self.builder.constant(array_of(value.value))
            return known[value]
        if isinstance(value, relax.If | relax.Function):
            raise UnsupportedError("it is control flow")
        if not isinstance(value, tvm.ir.Call):
            return value
        arguments = [self._meaning(each, module, known) for each in value.args]
        if isinstance(value.op, tvm.ir.GlobalVar) and isinstance(module[value.op], relax.Function):
            return self._inline(module, module[value.op], arguments)
        return self._call(value, module, arguments)

    def _inline(self, module: Tir, function: Tir, arguments: Sequence[Meaning]) -> Meaning:
        known = dict(zip(function.params, arguments, strict=True))
        for binding in bindings_of(function):
            known[binding.var] = self._meaning(binding.value, module, known)
        return self._meaning(function.body.body, module, known)

    def _call(self, call: Tir, module: Tir, arguments: list[Meaning]) -> Meaning:
        name = call.op.name if isinstance(call.op, tvm.ir.Op) else "a call of outside code"
        if name == "relax.call_tir":
            results = self._loops(module[call.args[0]], flattened(arguments[1]))
            return results if isinstance(call.ty, relax.TupleType) else results[0]
        if name in _RESHAPES:
            return tensor_of(arguments[0].name, call)
        if name == "relax.shape_of":
            return relax.ShapeExpr(shape_of(arguments[0]))
        if name == "relax.shape_to_tensor" and all(map(is_number, arguments[0].values)):
            return self.builder.constant(np.array([*map(int, arguments[0].values)], np.int64))
        if name == "relax.take" and call.attrs.mode == "fast":
            return self._take(arguments[0], arguments[1], call.attrs.axis)
        if name == "relax.concat":
            arguments = [tuple(buffer for buffer in arguments[0] if int(buffer.size))]
        if module is not self._module or not name.startswith("relax.") or "call_" in name:
            raise UnsupportedError(f"TVM has no plain loops for {name}")
        legal, given = self._legalise(call, arguments)
        return self._inline(legal, legal["main"], given)

    def _legalise(self, call: Tir, arguments: list[Meaning]) -> tuple[Tir, list[Buffer]]:
        """A module that makes the one call by loops, and the buffers that its `main` takes."""
        params: dict[Tir, Buffer] = {}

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
            params[param := relax.Var("x", relax.TensorType(shape_of(meaning), meaning.dtype))] = (
                meaning
            )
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
        if not isinstance(indices, Buffer):
            if not is_number(indices):
                raise UnsupportedError("its index is not a tensor, and is not fixed")
            indices = self.builder.constant(np.array(int(indices)))
        x, rows = Term.of(self.builder, data), Term.of(self.builder, indices)
        x = reshape(x, [x.size]) if axis is None else x
        return take(x, int(axis or 0), rows, wraps=rows.array is not None).buffer

    def _loops(self, func: Tir, given: list[Buffer]) -> tuple[Buffer, ...]:
        if func not in self._imported:
            self._imported[func] = _definition(func)
        definition, signature, has_flag = self._imported[func]
        arity = len(given) + len(signature.writes) - has_flag
        if arity != len(func.params) or signature.writes[0] < len(given):
            raise UnsupportedError("its function writes an input, or leaves an output unwritten")
        inputs = [
            given[at]
            if at < len(given)
            else self.builder.constant(np.zeros_like(Tensor.of(own).empty()))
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


def _legalised(module: Tir, call: Tir) -> Tir:
    """The module with its operators lowered to loops. A training batch norm is not decomposed."""
    if not (call.op.name == "relax.nn.batch_norm" and call.attrs.training):
        module = relax.transform.DecomposeOpsForInference()(module)
    with tvm.target.Target("llvm"):
        module = DispatchSortScan()(module) if call.op.name in _SCANS else module
    return relax.transform.LegalizeOps()(module)


def _definition(func: Tir) -> _Definition:
    try:
        check_static(func)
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
    if not isinstance(meaning, Buffer) or not int(meaning.size):
        raise UnsupportedError("a value is not a tensor, or is empty")
    return [meaning]
