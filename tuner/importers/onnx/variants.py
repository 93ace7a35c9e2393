"""Copies of an ONNX model for the check of a network. None changes an operator or its opset."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from nltsp.ir.dtype import DType
from tuner.importers.onnx.definitions import opset_of

_PEAKS, _FIRST_WITH_IS_NAN = ("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"), 9
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision")


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    (copy := onnx.ModelProto()).CopyFrom(model)
    return copy


def giving(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy of the model, with these values as its outputs."""
    (copy := _copy(model)).graph.ClearField("output")
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the model, with float32 in place of half precision."""
    _widen_graph((copy := _copy(model)).graph)
    for function in copy.functions:
        function.ClearField("value_info")
        _widen_nodes(function.node)
    return copy


def _widen_graph(graph: onnx.GraphProto) -> None:
    """Widen a graph in place. A weight stays as it is stored, and a new node casts it."""
    _widen_nodes(graph.node)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in graph.initializer:
        if tensor.data_type in _HALVES:
            name, tensor.name = tensor.name, f"{tensor.name} as stored"
            graph.node.insert(
                0, helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT)
            )


def _widen_nodes(nodes: Iterable[onnx.NodeProto]) -> None:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type in _HALVES:
            array = numpy_helper.to_array(attribute.t).astype(np.float32)
            attribute.t.CopyFrom(numpy_helper.from_array(array))
        elif attribute.HasField("g"):
            _widen_graph(attribute.g)


def keeping_nans(model: onnx.ModelProto, dtypes: Mapping[str, DType]) -> onnx.ModelProto:
    """A copy of the model whose maxima and minima keep NaNs. A maximum of only -inf is -inf.

    ONNX does not say, and what ONNX Runtime gives depends on where in a vector the NaN stands.
    `dtypes` has the type of each result that depends on the inputs.
    """
    if opset_of(model.opset_import) < _FIRST_WITH_IS_NAN:
        return model
    (copy := _copy(model)).graph.ClearField("node")
    for node in model.graph.node:
        dtype = dtypes.get(node.output[0]) if node.op_type in _PEAKS else None
        copy.graph.node.extend(_corrected(node, dtype) if dtype and dtype.is_float else [node])
    return copy


def _corrected(node: onnx.NodeProto, dtype: DType) -> list[onnx.NodeProto]:
    """Nodes that replace a maximum or minimum, and correct its result for NaN and -inf.

    They grade each element, run the same operator on the grades, and add what the winning grade
    needs.
    """
    nodes, y = list[onnx.NodeProto](), node.output[0]
    wide = np.dtype(dtype.accumulator)

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{y} {len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def constant(numbers: Any, own: Any = wide) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(numbers, own)))

    def again(x: str, *others: str) -> str:
        nodes.append(
            helper.make_node(node.op_type, [x, *node.input[1:]], [f"{y} {len(nodes)}", *others])
        )
        nodes[-1].attribute.extend(node.attribute)
        return str(nodes[-1].output[0])

    x = add("Cast", node.input[0], to=helper.np_dtype_to_tensor_dtype(wide))
    grades = add("Where", add("Greater", x, constant(-np.inf)), *(constant(n, "f") for n in (1, 0)))
    if node.op_type == "ReduceMin":
        nan, terms = 0, [np.nan, -0.0, -0.0]
        grades = add("Add", grades, constant(1, "f"))
    else:
        nan, terms = 2, [-np.inf, -0.0, np.nan]
    grades = add("Where", add("IsNaN", x), constant(nan, "f"), grades)
    grade = add("Cast", again(grades), to=TensorProto.INT64)
    term = add("Gather", constant(terms, dtype.numpy), grade)
    add("Add", again(node.input[0], *node.output[1:]), term)
    nodes[-1].output[0] = y
    return nodes
