"""Read Relax as a graph. TVM turns each operator into loops, and those are read as stages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend import DispatchSortScan

from measure.arrays import Array, Tensor
from nltsp.algorithm import Algorithm, Stage
from nltsp.errors import InputError
from nltsp.program import Signature
from nltsp.tir_nodes import Tir, is_number
from nltsp.value import ITEM_BYTES, Apply, Buffer, Const, Load, cast
from tuner.graph import opaque
from tuner.graph.builder import UnsupportedError
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Graph, Node, Opaque, written
from tuner.graph.views import change_loads, copy_of, dense_axes, named, position, renamed, shape_of
from tuner.workloads.tir_import import check_static, import_algorithm
from tuner.workloads.tir_statements import IrregularError
from tuner.workloads.workload import Irregular

_RESHAPES = {f"relax.{name}" for name in ("reshape", "squeeze", "expand_dims", "flatten")}
_SCANS = ("relax.cumsum", "relax.cumprod")
# What a Relax variable stands for: a buffer, a tuple of such, or an expression that is no tensor.
Meaning = Any


def bindings_of(function: Tir) -> list[Tir]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def tensor_of(name: str, expression: Tir) -> Buffer:
    kind = expression.ty
    if not isinstance(kind, relax.TensorType):
        raise UnsupportedError(f"a value of the type {kind} is no tensor")
    sizes = getattr(kind.shape, "values", None)
    if sizes is None or not all(map(is_number, sizes)):
        raise UnsupportedError(f"a shape is not fixed ({kind.shape})")
    if (dtype := str(getattr(kind.dtype, "dtype", kind.dtype))) not in ITEM_BYTES:
        raise UnsupportedError(f"the type {dtype} is none of {', '.join(ITEM_BYTES)}")
    return Buffer.of(name, dtype, *map(int, sizes))


def graph_of(module: Tir, labels: Mapping[str, str]) -> Graph:
    """Of `main`. By a variable's name, `labels` has the user's for the layer that ends there."""
    function, lowering = relax.analysis.remove_all_unused(module["main"]), Lowering(module)
    label, every = "an output", {}
    for binding in reversed(bindings_of(module["main"])):
        label = every[binding.var.name] = labels.get(binding.var.name, label)
    try:
        label = "an input"
        lowering.inputs(function.params)
        for binding in bindings_of(function):
            lowering.bind(binding, label := every[binding.var.name])
        label = "an output"
        return lowering.finish([function.body.body])
    except UnsupportedError as reason:
        raise InputError(
            f"{label!r:.200} is not supported: {reason}. Export the network without it, or use "
            "torch.compile(backend='nltsp'), which leaves such parts to PyTorch."
        ) from None


class Lowering:
    """Builds one graph. What follows from constants alone is computed on the way."""

    def __init__(self, module: Tir) -> None:
        self._module, self._numbers, self._label = module, count(), ""
        self._inputs, self._nodes = list[Buffer](), list[Node]()
        self._constants = dict[str, Array]()
        self._labels = dict[str, str]()
        self._checks = dict[str, str]()
        self._legalised: dict[int, Tir] = {}
        self._imported: dict[Tir, tuple[Algorithm | Irregular, Signature]] = {}
        self.meanings: dict[Tir, Meaning] = {}

    def inputs(self, variables: Iterable[Tir]) -> None:
        for variable in variables:
            self.meanings[variable] = tensor_of(self._name(), variable)
            self._inputs.append(self.meanings[variable])

    def bind(self, binding: Tir, label: str) -> None:
        self._label = label
        self.meanings[binding.var] = self._meaning(binding.value, self._module, self.meanings)

    def finish(self, results: Sequence[Tir]) -> Graph:
        self._label, outputs = "output", []
        for buffer in flattened([self._meaning(e, self._module, self.meanings) for e in results]):
            self._nodes.append(copy := copy_of(buffer, self._name(), shape_of(buffer)))
            self._labels[copy.name] = self._labels[buffer.name] or self._label
            outputs.append(copy.buffer)
        parts = self._constants, self._labels, self._checks
        return Graph(tuple(self._inputs), tuple(outputs), (), *parts).having(self._nodes)

    def _name(self) -> str:
        self._labels[name := f"t{next(self._numbers)}"] = self._label
        return name

    def _constant(self, array: Array) -> Buffer:
        self._constants[name := self._name()] = np.require(array, requirements="C")
        return Buffer.of(name, array.dtype.name, *array.shape)

    def _add(self, node: Node) -> tuple[Buffer, ...]:
        if any(name not in self._constants for name in node.reads):
            self._nodes.append(node)
        elif isinstance(node, Stage):
            self._constants[node.name] = evaluate(node, self._constants)
        else:
            self._constants |= opaque.run(node, self._constants)
        return written(node)

    def _meaning(self, value: Tir, module: Tir, known: dict[Tir, Meaning]) -> Meaning:
        if isinstance(value, tvm.ir.Var):
            if value not in known:
                raise UnsupportedError(
                    f"it reads {value.name}, which is no tensor of a fixed shape"
                )
            return known[value]
        if isinstance(value, relax.Tuple):
            return tuple(self._meaning(field, module, known) for field in value.fields)
        if isinstance(value, relax.TupleGetItem):
            return self._meaning(value.tuple_value, module, known)[value.index]
        if isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType):
            if value not in known:
                tensor_of("", value)
                known[value] = self._constant(_array_of(value.value))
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
            result = tensor_of(self._name(), call)
            if (source := self._constants.get(arguments[0].name)) is not None:
                return self._constant(source.reshape(shape_of(result)))
            return self._add(copy_of(arguments[0], result.name, shape_of(result)))[0]
        if name == "relax.shape_of":
            return relax.ShapeExpr(shape_of(arguments[0]))
        if name == "relax.shape_to_tensor" and all(map(is_number, arguments[0].values)):
            return self._constant(np.array([*map(int, arguments[0].values)], np.int64))
        if name == "relax.take" and call.attrs.mode == "fast":
            if taken := self._take(call, *arguments):
                return taken
            call = relax.op.take(*call.args, call.attrs.axis, "clip")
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
            array = self._constants.get(meaning.name)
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
            if (key := tvm_ffi.structural_hash(module)) not in self._legalised:
                module = relax.transform.DecomposeOpsForInference()(module)
                with tvm.target.Target("llvm"):
                    module = DispatchSortScan()(module) if call.op.name in _SCANS else module
                module = relax.transform.LegalizeOps()(module)
                self._legalised[key] = module
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise UnsupportedError(f"TVM cannot lower {call.op.name} ({error!s:.200})") from error
        return self._legalised[key], list(params.values())

    def _take(self, call: Tir, data: Buffer, indices: Meaning) -> Buffer | None:
        """The result, if the indices are known. If not, a check that they are within the data."""
        if not isinstance(indices, Buffer) or call.attrs.axis is None:
            return None
        axis, result = int(call.attrs.axis) % len(data.shape), tensor_of(self._name(), call)
        extent, chosen = int(data.shape[axis]), self._constants.get(indices.name)
        if chosen is None:
            index = cast(indices.at(*position(axes := dense_axes(shape_of(indices)))), "int64")
            past = Apply("ge", (index, Const(extent, "int64")), "bool")
            outside = Apply("or", (past, Apply("lt", (index, Const(0, "int64")), "bool")), "bool")
            check = replace(Stage.of(self._name(), (), cast(outside, "int32"), axes), combine="max")
            self._checks[check.name] = (
                f"{self._label!r:.200} got an index outside 0 to {extent - 1}"
            )
            self._add(renamed(check))
        elif data.name in self._constants and (-extent <= chosen).all() and (chosen < extent).all():
            return self._constant(np.asarray(self._constants[data.name].take(chosen, axis)))
        elif chosen.size == 1 and -extent <= chosen.item() < extent:
            axes = dense_axes([1 if at == axis else n for at, n in enumerate(shape_of(data))])
            at = position(axes)
            at[axis] += chosen.item() % extent
            self._add(Stage.of(result.name, axes, data.at(*at)))
            return result
        return None

    def _loops(self, func: Tir, given: list[Buffer]) -> tuple[Buffer, ...]:
        if func not in self._imported:
            self._imported[func] = _definition(func)
        definition, signature = self._imported[func]
        if len(given) + len(signature.writes) != len(func.params) or signature.writes[0] < len(
            given
        ):
            raise UnsupportedError("its function writes an input, or leaves an output unwritten")
        inputs = [
            given[at] if at < len(given) else self._constant(np.zeros_like(Tensor.of(own).empty()))
            for at, own in zip(signature.reads, signature.inputs, strict=True)
        ]
        if isinstance(definition, Irregular):
            outputs = tuple(replace(buffer, name=self._name()) for buffer in signature.outputs)
            return self._add(Opaque(definition, tuple(inputs), outputs))
        names = {own.name: b.name for own, b in zip(definition.inputs, inputs, strict=True)}
        names |= {stage.name: self._name() for stage in definition.stages}

        def ours(load: Load) -> Load:
            return named(load, names[load.buffer.name])

        for stage in definition.stages:
            self._add(
                replace(stage, write=ours(stage.write), value=change_loads(stage.value, ours))
            )
        return tuple(replace(buffer, name=names[buffer.name]) for buffer in definition.outputs)


def _definition(func: Tir) -> tuple[Algorithm | Irregular, Signature]:
    try:
        check_static(func)
        try:
            algorithm, signature = import_algorithm(func)
            return replace(algorithm, stages=tuple(map(renamed, algorithm.stages))), signature
        except IrregularError as reason:
            function = opaque.function_of(func, str(reason))
            return function, function.signature
    except InputError as error:
        raise UnsupportedError(str(error).partition(". ")[0].rstrip(".")) from error


def _array_of(tensor: Tir) -> Array:
    return np.asarray(tensor.numpy() if "float16" in str(tensor.dtype) else np.from_dlpack(tensor))


def flattened(meaning: Meaning) -> list[Buffer]:
    if isinstance(meaning, tuple | list):
        return [buffer for part in meaning for buffer in flattened(part)]
    if not isinstance(meaning, Buffer) or not int(meaning.size):
        raise UnsupportedError("a value is no tensor, or an empty one")
    return [meaning]
