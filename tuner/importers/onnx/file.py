"""Read an ONNX file, or take its graph from the cache, which needs no import of onnx."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nltsp.cache.entries import users_cache
from nltsp.cache.keys import digest_of
from nltsp.runtime.arrays import Array, Tensor, as_bytes
from nltsp.runtime.input_sizes import example_point
from tuner.importers.onnx.snapshot import Snapshot
from tuner.importers.original import Original, Reading, examples_for
from tuner.importers.shapes import Shapes

if TYPE_CHECKING:
    from tuner.importers.onnx.original import OnnxOriginal

# The most that the cache keeps of a file's constants and results. Large weights stay in the file.
_MAX_CACHED_BYTES = 4 << 20


@dataclass(frozen=True)
class _ReadFile:
    """A file as it was read. Its original runs on `peer`, and gave the examples' `results`.

    `is_whole` and `has_weights` are as in `LoadedModel`.
    """

    reading: Reading
    inputs: Sequence[Tensor]
    output_names: tuple[str, ...]
    is_whole: bool
    has_weights: bool
    peer: str = ""
    results: Sequence[Array] | None = None


def read(
    path: Path, shapes: Shapes, given: Sequence[Any] | None, seed: int, threads: int
) -> Original:
    snapshot, cache = Snapshot(path), users_cache()
    key = "onnx", snapshot.digest, shapes, seed
    kept = cache.get(key) if given is None else None
    found = snapshot.unpickled(kept) if kept else _read(snapshot, shapes)
    graph, held = found.reading.graph, found.reading.held
    point = example_point(found.inputs, graph.ranges, given)
    examples = examples_for([tensor.at(point) for tensor in found.inputs], given, seed)
    original = _Deferred(snapshot, shapes, held, threads, found.peer)
    if not kept:
        outputs = [Tensor.of(buffer).at(point).shape for buffer in graph.outputs]
        results = original.opened.choose_engine(outputs, examples)
        found = replace(found, peer=original.opened.peer, results=results)
        arrays = [*graph.constants.values(), *(results or ())]
        is_small = sum(x.nbytes for x in arrays if not snapshot.holds(x)) <= _MAX_CACHED_BYTES
        if found.is_whole and is_small and not found.has_weights and given is None:
            cache.put(key, snapshot.pickled(found))
    return Original(
        graph,
        tuple(tensor.name for tensor in found.inputs),
        found.output_names,
        examples,
        original.method("run"),
        found.peer,
        inner=original.method("inner"),
        wide=original.method("wide") if any(b.dtype.is_half for b in held.values()) else None,
        table_sizes=found.reading.table_sizes,
        timed=original.method("timed"),
        optimised=original.method("optimised"),
        point=point,
        rest=original.rest,
        source=repr((key, digest_of(map(as_bytes, examples)))) if found.is_whole else "",
    ).knowing(found.results)


def _read(snapshot: Snapshot, shapes: Shapes) -> _ReadFile:
    from tuner.importers.onnx.model import load
    from tuner.importers.onnx.reader import read_graph
    from tuner.importers.onnx.refusals import Unread

    model, tensors, ranges, is_whole, has_weights = load(snapshot, shapes)
    if isinstance(reading := read_graph(model, tensors, ranges, snapshot.pages), Unread):
        raise reading.refusal(snapshot.path)
    names = tuple(each.name for each in model.graph.output)
    return _ReadFile(reading, tensors, names, is_whole, has_weights)


class _Deferred:
    """An `OnnxOriginal` that is `opened` when it is first run. It takes that one's arguments."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    @functools.cached_property
    def opened(self) -> OnnxOriginal:
        from tuner.importers.onnx.original import OnnxOriginal

        return OnnxOriginal(*self._arguments)

    def method(self, name: str) -> Callable[..., Any]:
        return lambda *inputs: getattr(self.opened, name)(*inputs)

    def rest(self) -> None:
        if "opened" in vars(self):
            self.opened.rest()
