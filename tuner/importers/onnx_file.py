"""Read an ONNX file."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import tvm
from google.protobuf.message import DecodeError
from onnx import external_data_helper, version_converter
from tvm.relax.frontend.onnx import onnx_frontend

from measure.arrays import Array, Tensor
from measure.scratch import scratch_folder
from nltsp.errors import InputError
from nltsp.value import ITEM_BYTES
from tuner.graph.lowering import graph_of
from tuner.importers import onnx_runtime
from tuner.importers.original import Original, Shapes, examples_for, fixed_shapes

_STANDARD = ("", "ai.onnx")
# TVM reads many operators only as they have been since this version.
_LEAST_OPSET = 13
_LFS_POINTER = b"version https://git-lfs"


def read(
    path: Path, shapes: Shapes, given: Sequence[Any] | None, seed: int, threads: int
) -> Original:
    model = _load(path)
    _refuse({f"{n.domain}.{n.op_type}": n.name for n in _foreign(model)}, path)
    tensors = _fix_inputs(model, shapes)
    examples, outputs = examples_for(tensors, given, seed), [o.name for o in model.graph.output]
    with scratch_folder() as folder, _blaming(path):
        if _opset(model) < _LEAST_OPSET:
            model = version_converter.convert_version(model, _LEAST_OPSET)
        onnx.save(model, fixed := folder / "fixed.onnx", save_as_external_data=True)
        onnx_runtime.simplify(fixed, simple := folder / "simple.onnx")
        session, model = onnx_runtime.session(fixed, threads), onnx.load(simple)
    known = {*onnx_frontend._get_convert_map(), "Constant"}
    _refuse({n.op_type: n.name for n in model.graph.node if n.op_type not in known}, path)
    importer = _Importer({}, None, sanitize=False)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        module = importer.from_onnx(model.graph, _opset(model))
    names = tuple(tensor.name for tensor in tensors)

    def run(*inputs: Array) -> list[Array]:
        with _blaming(path):
            return list(session.run(None, dict(zip(names, inputs, strict=True))))

    graph = graph_of(module, importer.labels)
    return Original(graph, names, tuple(outputs), examples, run, "ONNX Runtime")


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output or not model.opset_import:
            raise DecodeError
    except DecodeError:
        with path.open("rb") as file:
            is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
        if is_pointer:
            raise InputError(f"{path} is only Git LFS's pointer. Run git lfs pull.") from None
        raise InputError(
            f"{path} is truncated, or is no ONNX model. Export or download it again."
        ) from None
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"cannot read the external data of {path}: {error!s:.400} "
            "Put the whole data file beside the model, under the name that it was exported with."
        ) from error
    return model


def _opset(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in _STANDARD), default=1)


def _foreign(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    own = {(function.domain, function.name) for function in model.functions}
    for node in model.graph.node:
        standard = node.domain in _STANDARD and onnx.defs.has(node.op_type)
        if not standard and (node.domain, node.op_type) not in own:
            yield node


def _refuse(operators: dict[str, str], path: Path) -> None:
    if operators:
        listed = [
            f"{op.lstrip('.'):.100}" + f" (at {at!r:.100})" * bool(at)
            for op, at in operators.items()
        ]
        raise InputError(
            f"{path} has operators that are not supported: {', '.join(listed[:20])}. Export the "
            "network without them or as .pt2, or use torch.compile(backend='nltsp'), which leaves "
            "them to PyTorch."
        )


def _fix_inputs(model: onnx.ModelProto, given: Shapes) -> list[Tensor]:
    """An old file lists its weights among the inputs too, and they are taken out."""
    graph, weights = model.graph, {tensor.name for tensor in model.graph.initializer}
    for each in [each for each in graph.input if each.name in weights]:
        graph.input.remove(each)
    model.ir_version = max(model.ir_version, 4)
    types = {i.name: i.type.tensor_type for i in graph.input}
    dtypes = {
        name: onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name
        if kind.elem_type
        else "no tensor"
        for name, kind in types.items()
    }
    for name, dtype in dtypes.items():
        if dtype not in ITEM_BYTES:
            raise InputError(f"the input {name!r} is {dtype}. Use one of {', '.join(ITEM_BYTES)}.")
    declared = {
        name: [d.dim_value if d.dim_value > 0 else d.dim_param for d in kind.shape.dim]
        if kind.HasField("shape")
        else [""] * len(given.get(name) or given.get("") or [0])
        for name, kind in types.items()
    }
    shapes = fixed_shapes(declared, given)
    for name, kind in types.items():
        kind.shape.CopyFrom(onnx.helper.make_tensor_type_proto(0, shapes[name]).tensor_type.shape)
    # They were inferred for other sizes.
    graph.ClearField("value_info")
    return [Tensor(name, dtypes[name], shapes[name]) for name in types]


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise InputError(
            f"ONNX Runtime cannot run {path}: {error!s:.500}\n"
            "Check --input-shape, or export it again."
        ) from error


class _Importer(onnx_frontend.ONNXGraphImporter):  # type: ignore[misc]
    """It keeps the name of the node that each variable came from, and names one that fails."""

    def _construct_nodes(self, graph: Any) -> None:
        self.labels: dict[str, str] = {}
        for node in graph.node:
            label = node.name or node.output[0]
            try:
                if node.op_type == "IsInf" and not all(each.i for each in node.attribute):
                    raise ValueError("it tells the signs apart")
                super()._construct_nodes(onnx.GraphProto(node=[node]))
            except Exception as error:  # Its converters raise whatever comes.
                raise InputError(
                    f"the {node.op_type} at {label!r:.200} is not supported as it is used there: "
                    f"{error!s:.300}\nExport the network without it."
                ) from error
            for name in filter(self._nodes.__contains__, node.output):
                if isinstance(self._nodes[name], tvm.ir.Call):
                    self._nodes[name] = self.bb.emit(self._nodes[name])
                if isinstance(self._nodes[name], tvm.ir.Var):
                    self.labels.setdefault(self._nodes[name].name, label)
