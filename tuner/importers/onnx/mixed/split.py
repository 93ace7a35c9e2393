"""An ONNX file as stretches, each of which is a model of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from nltsp.errors import InputError, NltspError
from nltsp.runtime.onnx_runtime import LEFT_DATA, numpy_type
from nltsp.scratch import naming_a_full_disk
from tuner.importers.examples import Examples, listed_for
from tuner.importers.onnx import file
from tuner.importers.onnx.definitions import names_read
from tuner.importers.onnx.mixed.probes import first_probes, more_probes
from tuner.importers.onnx.mixed.survey import OnnxSurvey, Sighting
from tuner.importers.onnx.mixed.watching import Watcher
from tuner.importers.onnx.model import inputs_of, load, set_shapes
from tuner.importers.onnx.snapshot import Snapshot
from tuner.importers.original import Original, UnreadError
from tuner.importers.shapes import Shapes
from tuner.importers.split import SplitModel, ranges_for, refused_examples
from tuner.importers.stretches import CutNode, ModelStretch, NodeRole

_LINE_BYTES = 64


class SplitOnnx(SplitModel):
    """A split ONNX model. Shapes after a node that is left are guessed from ONNX Runtime's runs."""

    peer, suffixes = "ONNX Runtime", (".onnx", ".bin")

    def __init__(
        self,
        path: Path,
        shapes: Shapes,
        given: Examples,
        seed: int,
        threads: int,
        unread: UnreadError,
    ) -> None:
        self._snapshot, self._seed, self._threads = Snapshot(path), seed, threads
        self._model = load(self._snapshot).model
        graph, self.source = self._model.graph, self._snapshot.digest
        self.inputs, self.outputs = ([x.name for x in xs] for xs in (graph.input, graph.output))
        given = listed_for(self.inputs, given)
        self.tensors, self.ranges, _ = inputs_of(graph, shapes, given)
        set_shapes(graph, self.tensors)
        try:
            self._watcher = Watcher(self._model, self._snapshot.folder, threads)
        except NltspError:
            raise
        except Exception as error:  # Its errors have no common base.
            raise unread.with_remedy(
                f"ONNX Runtime cannot run it either: {error!s:.300}"
            ) from error
        if survey := self._surveyed(given, unread):
            self._surveyed_ranges = survey.ranges
            self._cut(survey.nodes, survey.tensors, survey.sources)
        else:
            self._cut([*map(_as_left, graph.node)], {}, {})

    def _surveyed(self, given: Examples, unread: UnreadError) -> OnnxSurvey | None:
        ends = self.tensors, self.ranges
        firsts = first_probes(self._model.graph, *ends, given, self._seed)
        for first in firsts:
            probes = [first, *more_probes(first, *ends)]
            if (seen := self._watcher.shapes([feeds for _, feeds in probes]))[0] is not None:
                self.examples, pairs = first[1], zip(probes, seen, strict=True)
                sightings = [Sighting({**p}, own) for (p, _), own in pairs if own is not None]
                model = self._model, self._snapshot.pages
                return OnnxSurvey(*model, *ends, self._watcher.types, sightings)
        try:
            self._watcher.values(self.outputs, firsts[0][1])
        except Exception as error:  # Its errors have no common base.
            if given is not None:
                raise refused_examples(error) from error
            if unread.is_invalid:
                raise unread.with_remedy(f"ONNX Runtime fails on it too: {error!s:.300}") from error
        return None

    def _declared(self, name: str) -> tuple[str, Sequence[int | str] | None]:
        graph, spelt = self._model.graph, self._watcher.types[name]
        kind = next(x for x in (*graph.input, *graph.output) if x.name == name).type.tensor_type
        shape = [
            d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in kind.shape.dim
        ]
        dtype = numpy_type(spelt) or ("string" if spelt == "tensor(string)" else spelt)
        return dtype, shape if kind.HasField("shape") else None

    def _values(self, names: Sequence[str]) -> Mapping[str, Any]:
        return self._watcher.values(names, self.examples or {})

    def write(self, stretch: ModelStretch, program: Path, weights: Path) -> None:
        model = self._model_of(stretch)
        with naming_a_full_disk(), weights.open("wb") as data:
            for tensor in model.graph.initializer:
                if place := {entry.key: entry for entry in tensor.external_data}:
                    start, length = (int(place[key].value) for key in ("offset", "length"))
                    place["location"].value, place["offset"].value = LEFT_DATA, str(data.tell())
                    pages = memoryview(self._snapshot.pages)[start : start + length]
                    data.writelines([pages, bytes(-length % _LINE_BYTES)])
            program.write_bytes(model.SerializeToString())

    def _original(self, stretch: ModelStretch, values: Mapping[str, Any]) -> Original:
        model = self._model_of(stretch)
        carriers, empties = self._carrier_inputs(stretch, values)
        model.graph.input.extend(_value_info(each.name, "uint8") for each in carriers)
        tensors = [self._known[name] for name in stretch.inputs] + carriers
        examples = [values[name] for name in stretch.inputs] + empties
        # A stretch of the model's own inputs gets no fallback, so it must require no guess.
        is_sure = {*stretch.inputs} <= {*self.inputs}
        ranges = ranges_for(tensors, self.ranges if is_sure else self._surveyed_ranges)
        with naming_a_full_disk():
            (path := self._snapshot.folder / "stretch.onnx").write_bytes(model.SerializeToString())
        try:
            return file.read_as(path, tensors, ranges, examples, self._seed, self._threads)
        except InputError as error:
            raise InputError(str(error).replace(str(path), "it")) from error

    def _model_of(self, stretch: ModelStretch) -> onnx.ModelProto:
        whole, nodes = self._model.graph, self.cutter.nodes
        used = {name for at in stretch.nodes for name in nodes[at].reads} | {*stretch.outputs}
        declared = {each.name: each for each in whole.input}
        inputs = [
            declared.get(name) or _value_info(name, numpy_type(self._watcher.types[name]))
            for name in stretch.inputs
        ]
        graph = onnx.helper.make_graph(
            [whole.node[at] for at in stretch.nodes],
            whole.name,
            inputs,
            [onnx.ValueInfoProto(name=name) for name in stretch.outputs],
            [each for each in whole.initializer if each.name in used],
            sparse_initializer=[x for x in whole.sparse_initializer if x.values.name in used],
        )
        own = {"ir_version": self._model.ir_version, "functions": self._model.functions}
        return onnx.helper.make_model(graph, opset_imports=self._model.opset_import, **own)

    def _can_cross(self, name: str) -> bool:
        spelt = self._watcher.types[name]
        return bool(numpy_type(spelt)) or spelt == "tensor(string)"


def _value_info(name: str, dtype: str | None) -> onnx.ValueInfoProto:
    """A tensor of any shape. With no `dtype`, it holds strings."""
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype or object))
    return onnx.helper.make_tensor_value_info(name, kind, None)


def _as_left(node: onnx.NodeProto) -> CutNode:
    return CutNode(node.op_type, names_read(node), [*filter(None, node.output)], NodeRole.LEFT)
