"""Read an ONNX file, or take its graph from the cache, which needs no import of onnx."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nltsp.cache.entries import users_cache
from nltsp.cache.keys import digest_of
from nltsp.errors import InputError
from nltsp.runtime.arrays import Array, Tensor, as_bytes
from nltsp.runtime.input_sizes import example_point
from nltsp.runtime.onnx_runtime import options_for, session_of
from nltsp.runtime.ranges import Ranges
from tuner.importers.examples import Examples, listed_for
from tuner.importers.onnx.snapshot import Snapshot
from tuner.importers.original import Original, Reading, examples_for
from tuner.importers.shapes import Shapes

if TYPE_CHECKING:
    from onnx import GraphProto

    from tuner.importers.onnx.original import OnnxOriginal

    _Inputs = Callable[[GraphProto], tuple[Sequence[Tensor], Ranges]]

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


def read(path: Path, shapes: Shapes, given: Examples, seed: int, threads: int) -> Original:
    def inputs(graph: GraphProto) -> tuple[Sequence[Tensor], Ranges]:
        from tuner.importers.onnx.model import inputs_of
        from tuner.importers.onnx.refusals import Refusal, Unread

        examples = listed_for([each.name for each in graph.input], given)
        tensors, ranges, others = inputs_of(graph, shapes, examples)
        if others:
            faults = tuple(Refusal("the input", *pair) for pair in others.items())
            raise Unread(faults).refusal(path)
        return tensors, ranges

    return _original(Snapshot(path), inputs, shapes, given, seed, threads)


def read_as(
    path: Path,
    tensors: Sequence[Tensor],
    ranges: Ranges,
    examples: Sequence[Array],
    seed: int,
    threads: int,
) -> Original:
    """Read a model whose inputs are these tensors, whatever shapes it declares."""
    return _original(Snapshot(path), lambda _: (tensors, ranges), tensors, examples, seed, threads)


def as_users_run(
    path: Path, threads: int
) -> tuple[str, Callable[[Sequence[Any]], Callable[[], Any]]]:
    import onnx

    from tuner.importers.onnx.model import load

    onnx.save(load(snapshot := Snapshot(path)).model, own := snapshot.folder / "model.onnx")
    try:
        session = session_of(own, options_for(threads))
    except Exception as error:  # Its errors have no common base.
        raise InputError(f"ONNX Runtime cannot run {path}: {error!s:.400}") from error
    names = [each.name for each in session.get_inputs()]

    def call_on(inputs: Sequence[Any], alive: object = snapshot) -> Callable[[], Any]:
        return functools.partial(session.run, None, dict(zip(names, inputs, strict=True)))

    return "ONNX Runtime", call_on


def _original(
    snapshot: Snapshot, inputs: _Inputs, sizes: object, given: Examples, seed: int, threads: int
) -> Original:
    """Read a model, or take it from the cache.

    `sizes` is part of the cache's key. It must hold all that the function `inputs` depends on,
    other than the model and the examples.
    """
    cache, key = users_cache(), ("onnx", snapshot.digest, sizes, seed)
    kept = cache.get(key) if given is None else None
    found = snapshot.unpickled(kept) if kept else _read(snapshot, inputs)
    given = listed_for([tensor.name for tensor in found.inputs], given)
    graph, held = found.reading.graph, found.reading.held
    point = example_point(found.inputs, graph.ranges, given)
    examples = examples_for([tensor.at(point) for tensor in found.inputs], given, seed)
    original = _Deferred(snapshot, found.inputs, held, threads, found.peer)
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
        source=repr((key, found.inputs, digest_of(map(as_bytes, examples))))
        if found.is_whole
        else "",
    ).knowing(found.results)


def _read(snapshot: Snapshot, inputs: _Inputs) -> _ReadFile:
    from tuner.importers.onnx.model import load
    from tuner.importers.onnx.reader import read_graph
    from tuner.importers.onnx.refusals import Unread

    model, is_whole, has_weights = load(snapshot)
    tensors, ranges = inputs(model.graph)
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
