"""Parse a snapshot's model, and bring it into the form that the reader and the original take."""

from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from nltsp.errors import InputError
from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.sizes import varies
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.ranges import Ranges
from tuner.importers.onnx.definitions import opset_of, weights_of, with_nested
from tuner.importers.onnx.evaluators import IR_VERSION
from tuner.importers.onnx.node import name_of
from tuner.importers.onnx.snapshot import LEAST_BYTES, Snapshot, external_data, not_a_model
from tuner.importers.shapes import Shapes, input_shapes


class LoadedModel(NamedTuple):
    """A sorted model whose inputs have their shapes.

    Unless it `is_whole`, some data came from files that the snapshot does not cover. It
    `has_weights` if any large tensor lies in the message itself, as a Constant node's does.
    """

    model: onnx.ModelProto
    inputs: list[Tensor]
    ranges: Ranges
    is_whole: bool
    has_weights: bool


def load(snapshot: Snapshot, shapes: Shapes) -> LoadedModel:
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
    return LoadedModel(model, *_fix_inputs(model, shapes), not others, has_weights)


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
        names = {name for each in with_nested(node) for name in each.input}
        edges += [(makers[name], at) for name in names & makers.keys()]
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


def _fix_inputs(model: onnx.ModelProto, given: Shapes) -> tuple[list[Tensor], Ranges]:
    """Set the inputs' shapes, and remove the weights that an old file lists among its inputs."""
    graph, weights = model.graph, weights_of(model.graph)
    for each in [each for each in graph.input if each.name in weights]:
        graph.input.remove(each)
    model.ir_version = IR_VERSION
    types = {i.name: i.type.tensor_type for i in graph.input}
    dtypes = {name: name_of(kind.elem_type) for name, kind in types.items()}
    for name, dtype in dtypes.items():
        if dtype not in KERNEL_TYPES:
            raise InputError(
                f"the input {name!r} is {dtype}. Use one of {', '.join(KERNEL_TYPES)}."
            )
    declared = {
        name: [d.dim_value if d.dim_value > 0 else d.dim_param for d in kind.shape.dim]
        if kind.HasField("shape")
        else [""] * len(given.get(name) or given.get("") or [0])
        for name, kind in types.items()
    }
    for name, kind in types.items():
        is_zero = any(d.HasField("dim_value") and not d.dim_value for d in kind.shape.dim)
        if is_zero and name not in given and "" not in given:
            raise InputError(
                f"the input {name!r} is empty, because a dimension is 0. Export the network "
                "without it, or give its shape with --input-shape if the 0 stands for any size."
            )
    shapes, ranges = input_shapes(declared, given)
    for name, kind in types.items():
        shape = [str(extent) if varies(extent) else extent for extent in shapes[name]]
        kind.shape.CopyFrom(onnx.helper.make_tensor_type_proto(0, shape).tensor_type.shape)
    # The stored shapes were inferred for other input sizes.
    graph.ClearField("value_info")
    return [Tensor(name, DType(dtypes[name]), shapes[name]) for name in types], ranges
