"""What ONNX says of a node: its operator's schema, its attributes, and the function behind it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from mmap import mmap
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.sizes import varies
from nltsp.runtime.arrays import Array
from tuner.graph.ops.term import Term
from tuner.importers.onnx.node import Value

STANDARD = ("", "ai.onnx")
Attributes = Mapping[str, onnx.AttributeProto]


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int = 1) -> int:
    return max((each.version for each in imports if each.domain in STANDARD), default=default)


def schema_of(node: onnx.NodeProto, opset: int) -> defs.OpSchema | None:
    """The schema of a node's operator, or None if it is not standard in that opset."""
    if node.domain not in STANDARD or not defs.has(node.op_type, opset):
        return None
    return defs.get_schema(node.op_type, opset)


def defaults_of(schema: defs.OpSchema) -> dict[str, onnx.AttributeProto]:
    return {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}


def plain(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def constant_of(attribute: onnx.AttributeProto) -> Array:
    """What a Constant with this one attribute gives."""
    value = plain(attribute)
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return array_of(value)
    is_float = attribute.type in (attribute.FLOAT, attribute.FLOATS)
    is_integer = attribute.type in (attribute.INT, attribute.INTS)
    return np.array(value, np.float32 if is_float else np.int64 if is_integer else object)


def weights_of(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    return {t.name: t for t in graph.initializer} | {
        t.values.name: t for t in graph.sparse_initializer
    }


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    if isinstance(tensor, onnx.TensorProto):
        return numpy_helper.to_array(tensor)
    values, places = map(numpy_helper.to_array, (tensor.values, tensor.indices))
    array = np.zeros(tuple(tensor.dims), values.dtype)
    array.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, array.shape)] = values
    return array


def weight_of(tensor: onnx.TensorProto | onnx.SparseTensorProto, external: mmap) -> Array:
    """A graph's weight. One that lies in the `external` data is not copied, if its type allows."""
    if not (isinstance(tensor, onnx.TensorProto) and uses_external_data(tensor)):
        return array_of(tensor)
    place = {entry.key: entry.value for entry in tensor.external_data}
    data = np.ndarray(int(place["length"]), np.uint8, external, int(place["offset"]))
    if (dtype := helper.tensor_dtype_to_np_dtype(tensor.data_type)).name in KERNEL_TYPES:
        return data.view(dtype).reshape(tensor.dims)
    kind = {"data_type": tensor.data_type, "dims": tensor.dims}
    return array_of(onnx.TensorProto(raw_data=data.tobytes(), **kind))


def with_nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and those in its branches or its loop."""
    yield node
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
        yield from with_nested(inner)


def names_read(node: onnx.NodeProto) -> list[str]:
    """All that a node may read. Its graphs may use values from outside, and give those back."""
    nested = [*with_nested(node)]
    results = (y.name for each in nested for a in each.attribute for y in a.g.output)
    return [*filter(None, dict.fromkeys([*(x for each in nested for x in each.input), *results]))]


def has_body(schema: defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def body_of(
    schema: Any, opset: int, node: onnx.NodeProto, inputs: Sequence[Value]
) -> onnx.FunctionProto:
    """The function that defines an operator. Some depend on its attributes and inputs."""

    def newest(versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= opset), default=min(versions))

    if schema.has_function:
        text = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    else:
        text = schema.get_context_dependent_function_with_opset_version(
            newest(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [_type_of(value).SerializeToString() for value in inputs],
        )
    (function := onnx.FunctionProto()).ParseFromString(text)
    return function


def _type_of(value: Value) -> onnx.TypeProto:
    if not isinstance(value, Term):
        return onnx.TypeProto()
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype.numpy)
    return helper.make_tensor_type_proto(
        element_type, [str(n) if varies(n) else n for n in value.shape]
    )


def result_dtypes(schema: defs.OpSchema, inputs: Sequence[Value], count: int) -> list[DType | None]:
    """For each of `count` outputs, the type of the input that the schema ties it to, if any."""
    pairs = zip(schema.inputs, inputs, strict=False)
    bound = {formal.type_str: x.dtype for formal, x in pairs if isinstance(x, Term)}
    formals = [*schema.outputs, *[schema.outputs[-1]] * count]
    return [bound.get(formal.type_str) for formal in formals[:count]]
