"""Parse a snapshot's model, and bring it into the form that the reader and the original take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from nltsp.errors import InputError
from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.sizes import varies
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import shape_of
from nltsp.runtime.ranges import Ranges
from tuner.importers.onnx.definitions import names_read, opset_of, weights_of
from tuner.importers.onnx.evaluators import IR_VERSION
from tuner.importers.onnx.node import name_of
from tuner.importers.onnx.snapshot import LEAST_BYTES, Snapshot, external_data, not_a_model
from tuner.importers.shapes import Shapes, input_shapes


class LoadedModel(NamedTuple):
    """A sorted model, whose inputs do not list its weights.

    Unless it `is_whole`, some data came from files that the snapshot does not cover. It
    `has_weights` if any large tensor lies in the message itself, as a Constant node's does.
    """

    model: onnx.ModelProto
    is_whole: bool
    has_weights: bool


def load(snapshot: Snapshot) -> LoadedModel:
    path = snapshot.path
    try:
        model = onnx.load_model_from_string(snapshot.model)
        if not model.graph.output or not model.opset_import:
            raise DecodeError
    except DecodeError:
        raise not_a_model(path) from None
    # The main graph's weights come first, and those lie in the snapshot.
    tensors = [*external_data_helper._get_all_tensors(model)]
    others = tensors[len(model.graph.initializer) :]
    for tensor in (others := [*filter(external_data_helper.uses_external_data, others)]):
        place = {entry.key: entry.value for entry in tensor.external_data}
        tensor.raw_data, tensor.data_location = bytes(external_data(path, place)), tensor.DEFAULT
        del tensor.external_data[:]
    _check_opset(model, path)
    _sort(model.graph, path)
    sizes = [each.ByteSize() for each in (*tensors, *model.graph.sparse_initializer)]
    has_weights = max(sizes, default=0) > 2 * LEAST_BYTES
    graph, weights = model.graph, weights_of(model.graph)
    for each in [each for each in graph.input if each.name in weights]:
        graph.input.remove(each)
    # The stored shapes were inferred for other input sizes.
    graph.ClearField("value_info")
    model.ir_version = IR_VERSION
    return LoadedModel(model, not others, has_weights)


def _check_opset(model: onnx.ModelProto, path: Path) -> None:
    opset, newest = opset_of(model.opset_import), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise InputError(
            f"{path} has opset {opset}, and the installed onnx knows only up to {newest}. "
            "Run pip install --upgrade onnx, or export it with an earlier opset."
        )


def _sort(graph: onnx.GraphProto, path: Path) -> None:
    """Sort the nodes topologically, because some converters, as to float16, leave them unsorted."""
    makers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    edges = list[tuple[int, int]]()
    for at, node in enumerate(graph.node):
        edges += [(makers[name], at) for name in names_read(node) if name in makers]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _sort(attribute.g, path)
    if all(maker < reader for maker, reader in edges):
        return
    import networkx  # It is slow to import, and few files need it.

    needs = networkx.DiGraph()
    needs.add_nodes_from(range(len(graph.node)))
    needs.add_edges_from(edges)
    if not networkx.is_directed_acyclic_graph(needs):
        raise InputError(f"{path} has nodes that read each other in a cycle. Export it again.")
    nodes = [graph.node[at] for at in networkx.lexicographical_topological_sort(needs)]
    graph.ClearField("node")
    graph.node.extend(nodes)


def inputs_of(
    graph: onnx.GraphProto, given: Shapes, examples: Any
) -> tuple[list[Tensor], Ranges, dict[str, str]]:
    """The inputs that kernels can take, with their ranges, and the reason for each other input.

    `examples` is a list with one for each input, if the user has given those.
    """
    names = [each.name for each in graph.input]
    seen = dict(zip(names, examples or (), strict=False))
    declared, dtypes, others = dict[str, list[int | str]](), dict[str, DType](), dict[str, str]()
    for name, each in zip(names, graph.input, strict=True):
        kind, shape = each.type.tensor_type, given.get(name) or given.get("")
        is_zero = any(d.HasField("dim_value") and not d.dim_value for d in kind.shape.dim)
        if not each.type.HasField("tensor_type"):
            others[name] = "it is not a tensor"
        elif (dtype := name_of(kind.elem_type)) not in KERNEL_TYPES:
            others[name] = f"its type is {dtype}"
        elif is_zero and not shape and 0 in shape_of(seen.get(name, ())):
            others[name] = "it is empty. If its 0 stands for any size, give its --input-shape"
        elif kind.HasField("shape"):
            declared[name] = [
                d.dim_value if d.dim_value > 0 else d.dim_param for d in kind.shape.dim
            ]
        else:
            declared[name] = [""] * len(shape or shape_of(seen.get(name, [0])))
        if name in declared:
            dtypes[name] = DType(dtype)
    given = {name: shape for name, shape in given.items() if name not in others}
    shapes, ranges = input_shapes(declared, given, [seen[n] for n in declared if n in seen])
    return [Tensor(name, dtypes[name], shapes[name]) for name in declared], ranges, others


def set_shapes(graph: onnx.GraphProto, inputs: Sequence[Tensor]) -> None:
    types = {each.name: each.type.tensor_type for each in graph.input}
    for tensor in inputs:
        shape = [str(extent) if varies(extent) else extent for extent in tensor.shape]
        kind = onnx.helper.make_tensor_type_proto(0, shape).tensor_type
        types[tensor.name].shape.CopyFrom(kind.shape)
