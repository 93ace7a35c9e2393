"""Run a model in ONNX Runtime, to see the values inside it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from nltsp.runtime.onnx_runtime import numpy_type, session_of
from nltsp.scratch import naming_a_full_disk
from tuner.importers.onnx.evaluators import literal_options

Feeds = Mapping[str, Any]
Shapes = Mapping[str, tuple[int, ...]]


class Watcher:
    """Runs variants of a model, whose external data is in the `folder`.

    `types` has the runtime's name for the type of each value of the main graph. Any method raises
    whatever the runtime does.
    """

    def __init__(self, model: onnx.ModelProto, folder: Path, threads: int) -> None:
        self._model, self._path, self._threads = model, folder / "watched.onnx", threads
        self._results = [name for node in model.graph.node for name in node.output if name]
        outputs = [each.name for each in model.graph.output]
        session = self._session(dict.fromkeys([*self._results, *outputs]))
        self.types = {x.name: x.type for x in (*session.get_inputs(), *session.get_outputs())}

    def shapes(self, probes: Sequence[Feeds]) -> list[Shapes | None]:
        """For each probe, the shapes of all the tensors, or None if the model refuses it."""
        names = [name for name in self._results if numpy_type(self.types[name])]
        mark = "#" * (1 + max((name.count("#") for name in self.types), default=0))
        nodes = [onnx.helper.make_node("Shape", [name], [mark + name]) for name in names]
        outputs = [mark + name for name in names] + [x.name for x in self._model.graph.output]
        session, found = self._session(outputs, nodes), list[Shapes | None]()
        for feeds in probes:
            try:
                shapes = (tuple(each.tolist()) for each in session.run(None, feeds)[: len(names)])
                found.append(dict(zip(names, shapes, strict=True)))
            except Exception:  # Its errors have no common base.
                found.append(None)
        return found

    def values(self, names: Iterable[str], feeds: Feeds) -> dict[str, Any]:
        """The values that have these names, with the inputs."""
        wanted = [name for name in dict.fromkeys(names) if name not in feeds]
        results = self._session(wanted).run(None, feeds) if wanted else []
        return {**feeds, **dict(zip(wanted, results, strict=True))}

    def _session(self, outputs: Iterable[str], more: Iterable[onnx.NodeProto] = ()) -> Any:
        (model := onnx.ModelProto()).CopyFrom(self._model)
        if not any(each.domain == "" for each in model.opset_import):
            model.opset_import.append(onnx.helper.make_opsetid("", 13))
        declared = {each.name: each for each in self._model.graph.output}
        model.graph.node.extend(more)
        del model.graph.output[:]
        model.graph.output.extend(declared.get(n) or onnx.ValueInfoProto(name=n) for n in outputs)
        with naming_a_full_disk():
            self._path.write_bytes(model.SerializeToString())
        return session_of(self._path, literal_options(self._threads, large=model))
