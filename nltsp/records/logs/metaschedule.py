"""MetaSchedule's JSON databases, of today's TVM and of 0.16 and 0.17."""

import base64
import hashlib
import importlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import s_tir

from nltsp.codegen.tir_nodes import Tir
from nltsp.cost.tir_reader import read_tree
from nltsp.cost.tvm_target import describe, times_us
from nltsp.lines import Line
from nltsp.records.logs import old_graph
from nltsp.records.logs.foreign import attempt, foreign_record
from nltsp.records.logs.forked import map_forked
from nltsp.records.logs.traces.instructions import TraceReader
from nltsp.records.record import Record
from nltsp.schedule.tree import Tree

_LENGTH_BYTES = 8
_MAX_PROCESSES = 8


class Database:
    """A database. A record names its workload by its position in `workloads`, the other file."""

    def __init__(self, workloads: Sequence[Line]) -> None:
        self._lines = workloads
        self._modules: dict[int, tuple[str, Tir]] = {}
        self._readers: dict[int, TraceReader] = {}

    def records(self, lines: Sequence[Line]) -> Iterator[Record | Exception | None]:
        """A record for each line: None for a failed trial, and an error for a damaged line."""
        if any(line.mentions(b'"Tensorize"') for line in lines):
            importlib.import_module("tvm.s_tir.tensor_intrin")  # It takes a minute.
        processes = min(os.cpu_count() or 1, _MAX_PROCESSES)
        for found in map_forked(self._read, lines, processes):
            yield attempt(_record, found) if isinstance(found, tuple) else found

    def _read(self, line: Line) -> tuple[str, Any, Tree, tuple[float, ...]] | None:
        number, (trace, seconds, target, *rest) = line.value()
        if not (times := times_us(seconds)):
            return None
        workload, module = self._module(number)
        if rest and rest[0]:
            _check_result(rest[0][-1], module)
        try:
            tree = self.read_directly(number, trace)
        except Exception:  # If the trace is damaged, TVM's replay gives the reason.
            tree = read_tree(self.replay(number, trace).mod)
        return workload, target, tree, times

    def read_directly(self, number: int, trace: Any) -> Tree:
        """The tree that `replay` would give. Raises an error for a trace that needs the replay."""
        instructions, decisions = trace
        reader = self._readers.setdefault(number, TraceReader(self._module(number)[1]))
        return reader.tree([_current(*each) for each in instructions], dict(decisions))

    def replay(self, number: int, trace: Any) -> Tir:
        instructions, decisions = trace
        schedule = s_tir.Schedule(self._module(number)[1], error_render_level="fast")
        current = [_current(*instruction) for instruction in instructions]
        s_tir.Trace.apply_json_to_schedule([current, decisions], schedule)
        return schedule

    def _module(self, number: int) -> tuple[str, Tir]:
        if not 0 <= number < len(self._lines):
            raise ValueError(f"the file of workloads has no entry {number}")
        if number not in self._modules:
            try:
                self._modules[number] = _load(self._lines[number].value()[1])
            except ValueError as error:
                line = self._lines[number].number
                raise ValueError(f"its workload, on line {line}, is unusable: {error}") from None
        return self._modules[number]


def _check_result(described: list[Any], module: Tir) -> None:
    """Check that a record's output shape is one of its workload's shapes.

    A missing or extra line among the workloads shifts all their positions. Only the output is
    checked, because inputs may be in another layout.
    """
    shapes = [
        [*map(int, each.shape)]
        for function in module.functions.values()
        for each in function.params
        if hasattr(each, "shape")
    ]
    if described[2] not in shapes:
        raise ValueError(
            "its workload has other shapes. Pass each database as TVM wrote it, in its own folder"
        )


def _record(read: tuple[str, Any, Tree, tuple[float, ...]]) -> Record:
    workload, target, tree, times = read
    return foreign_record(workload, describe(target), tree, times)


def _load(encoded: str) -> tuple[str, Tir]:
    text = base64.b64decode(encoded)[_LENGTH_BYTES:].decode()
    graph = json.loads(text)
    module = old_graph.load(graph) if old_graph.is_old(graph) else tvm.ir.load_json(text)
    return f"metaschedule:{hashlib.sha256(text.encode()).hexdigest()[:16]}", module


def _current(kind: str, inputs: list[Any], attrs: list[Any], outputs: list[str]) -> list[Any]:
    """An instruction as today's TVM spells it."""
    if kind == "Split" and len(attrs) == 1:
        attrs = [*attrs, 0]  # disable_predication=False
    if kind in ("TransformLayout", "TransformBlockLayout"):
        inputs, attrs = [*map(_current_graph, inputs)], [*map(_current_graph, attrs)]
    return ["GetSBlock" if kind == "GetBlock" else kind, inputs, attrs, outputs]


def _current_graph(value: Any) -> Any:
    """An attribute as today's TVM spells it. An index map is stored as a graph, in a string."""
    if (
        isinstance(value, str)
        and value.startswith("{")
        and old_graph.is_old(g := json.loads(value))
    ):
        return tvm.ir.save_json(old_graph.load(g))
    return value
