"""Copies of an ONNX model for the check of a network. None changes what it means, or its opset."""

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
# For each product of bytes, which inputs are its second operand and that one's zero point.
_WEIGHTS = {"ConvInteger": (1, 3), "DynamicQuantizeMatMul": (1, 3), "MatMulInteger": (1, 3)}
_WEIGHTS |= {"MatMulIntegerToFloat": (1, 5), "QGemm": (3, 5)}
_WEIGHTS |= {"QLinearConv": (3, 5), "QLinearMatMul": (3, 5)}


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


def rounding(model: onnx.ModelProto, dtypes: Mapping[str, DType]) -> onnx.ModelProto:
    """A copy of the model in which each result in float16 is really rounded.

    ONNX Runtime computes most operators in float32, and drops the casts between them. It also moves
    a lone operator in float16 to float32, so each result passes through two.
    """
    if DType.FLOAT16 not in dtypes.values():
        return model
    (copy := _copy(model)).graph.ClearField("node")
    for node in model.graph.node:
        (own := copy.graph.node.add()).CopyFrom(node)
        for at, name in enumerate(node.output):
            if dtypes.get(name) is DType.FLOAT16:
                own.output[at], between = f"{name} computed", f"{name} rounded"
                copy.graph.node.append(helper.make_node("Identity", [own.output[at]], [between]))
                copy.graph.node.append(helper.make_node("Identity", [between], [name]))
    return copy


def in_full_precision(model: onnx.ModelProto, _: Mapping[str, DType]) -> onnx.ModelProto:
    """A copy of the model in which no product with narrow weights quantizes its inputs."""
    if not any(node.op_type == "MatMulNBits" for node in model.graph.node):
        return model
    for node in (copy := _copy(model)).graph.node:
        for attribute in (each for each in node.attribute if each.name == "accuracy_level"):
            attribute.i = 1
    return copy


def unsaturated(model: onnx.ModelProto, dtypes: Mapping[str, DType]) -> onnx.ModelProto:
    """A copy of the model in which unsigned bytes are multiplied only by unsigned ones.

    On x86 without VNNI, ONNX Runtime's sums of their products with signed bytes saturate.
    """
    if not any(node.op_type in _WEIGHTS for node in model.graph.node):
        return model
    signed = {name for name, dtype in dtypes.items() if dtype is DType.INT8}
    signed |= {each.name for each in model.graph.initializer if each.data_type == TensorProto.INT8}
    (copy := _copy(model)).graph.ClearField("node")

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"unsigned {len(copy.graph.node)}"
        copy.graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def shifted(name: str) -> str:
        total = add("Constant", value=numpy_helper.from_array(np.array(128, np.int32)))
        total = add("Add", add("Cast", name, to=TensorProto.INT32), total) if name else total
        return add("Cast", total, to=TensorProto.UINT8)

    for node in model.graph.node:
        inputs, places = [*node.input], _WEIGHTS.get(node.op_type)
        if places and inputs[places[0]] in signed and inputs[0] not in signed:
            inputs += [""] * (places[1] + 1 - len(inputs))
            inputs = [shifted(x) if at in places else x for at, x in enumerate(inputs)]
        copy.graph.node.append(node)
        copy.graph.node[-1].input[:] = inputs
    return copy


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


# What makes ONNX Runtime give the results that the operators' definitions say.
FOR_THE_CHECK = (keeping_nans, unsaturated, in_full_precision, rounding)
