"""Read an ONNX file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from nltsp.errors import InputError
from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.sizes import varies
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import example_point
from nltsp.runtime.ranges import Ranges
from tuner.importers.onnx.definitions import opset_of, weights_of, with_nested
from tuner.importers.onnx.evaluators import IR_VERSION
from tuner.importers.onnx.node import name_of
from tuner.importers.onnx.original import OnnxOriginal
from tuner.importers.onnx.reader import read_graph
from tuner.importers.onnx.refusals import Unread
from tuner.importers.original import Original, examples_for
from tuner.importers.shapes import Shapes, input_shapes

_LFS_POINTER = b"version https://git-lfs"


def read(
    path: Path, shapes: Shapes, given: Sequence[Any] | None, seed: int, threads: int
) -> Original:
    model = _load(path)
    _check_opset(model, path)
    _sort(model.graph, path)
    tensors, ranges = _fix_inputs(model, shapes)
    if isinstance(reading := read_graph(model, tensors, ranges), Unread):
        raise reading.refusal(path)
    point = example_point(tensors, reading.graph.ranges, given)
    examples = examples_for([tensor.at(point) for tensor in tensors], given, seed)
    names = tuple(t.name for t in tensors), tuple(output.name for output in model.graph.output)
    original = OnnxOriginal(path, model, reading, threads)
    del model  # Protobuf frees the weights only with the whole message.
    original.choose_engine([Tensor.of(b).at(point).shape for b in reading.graph.outputs], examples)
    return Original(
        reading.graph,
        *names,
        examples,
        original.run,
        original.peer,
        inner=original.inner,
        wide=original.wide if original.has_halves else None,
        table_sizes=reading.table_sizes,
        timed=original.timed,
        optimised=original.optimised,
        point=point,
        rest=original.rest,
    )


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output or not model.opset_import:
            raise DecodeError
    except DecodeError:
        with path.open("rb") as file:
            is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
        if is_pointer:
            raise InputError(f"{path} is only a Git LFS pointer. Run git lfs pull.") from None
        raise InputError(
            f"{path} is truncated, or is not an ONNX model. Export or download it again."
        ) from None
    try:
        for tensor in external_data_helper._get_all_tensors(model):
            if external_data_helper.uses_external_data(tensor):
                _read_data(tensor, path)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read the external data of {path}: {error!s:.400} "
            "Put the whole data file beside the model, under the name that it was exported with."
        ) from error
    return model


def _read_data(tensor: onnx.TensorProto, model: Path) -> None:
    """Read a tensor's external data. ONNX's reader refuses symlinks, which model caches use."""
    place = external_data_helper.ExternalDataInfo(tensor)
    file = (model.parent / place.location).resolve()
    if not any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise ValueError(f"{place.location} lies outside the model's folder.")
    start = place.offset or 0
    if not file.is_file() or start + (place.length or 0) > file.stat().st_size:
        raise ValueError(f"{place.location} is missing, or is cut short.")
    with file.open("rb") as data:
        data.seek(start)
        tensor.raw_data = data.read(place.length or -1)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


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
