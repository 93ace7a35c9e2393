"""An exported program as stretches. Its trace has every shape that does not depend on the data."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import fx

from nltsp.cache.keys import digest_of
from nltsp.ir.index import VariesError
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.input_sizes import example_point
from nltsp.runtime.torch_arrays import array_of, tensor_of
from nltsp.scratch import naming_a_full_disk
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.term import Term
from tuner.importers import aten
from tuner.importers.aten.mixed.source import source_of_module
from tuner.importers.aten.reader import Reader, label_of
from tuner.importers.aten.rule import name_of
from tuner.importers.aten.symbols import is_symbolic
from tuner.importers.aten.tensors import dtype_name
from tuner.importers.examples import Examples
from tuner.importers.exported import traced_program
from tuner.importers.original import Original, UnreadError, examples_for, redrawn
from tuner.importers.shapes import Shapes
from tuner.importers.split import SplitModel, ranges_for, refused_examples, sources_in
from tuner.importers.stretches import CutNode, ModelStretch, NodeRole, work_of

_aten = torch.ops.aten
_VIEWS = _aten.view.default, _aten._unsafe_view.default


class SplitProgram(SplitModel):
    """A split `.pt2` program. Each value has the name of the node that computes it."""

    peer, suffixes = "PyTorch", (".py", ".pt")

    def __init__(
        self,
        path: Path,
        shapes: Shapes,
        given: Examples,
        seed: int,
        threads: int,
        unread: UnreadError,
    ) -> None:
        self._traced = traced = traced_program(path, shapes, given, seed)
        self._module, self.source = traced.module, digest_of([path.read_bytes()])
        self._name_the_ends()
        self.changed = traced.changed
        self._nodes = [n for n in self._module.graph.nodes if n.op not in ("placeholder", "output")]
        self._by_name = {node.name: node for node in self._module.graph.nodes}
        self._reader = reader = Reader(traced.ranges)
        reader.begin(traced.inputs, traced.constants, traced.shapes, traced.guards)
        # The ranges are taken now, before reading the nodes adds what only the kernels require.
        self.ranges = reader.builder.ranges
        self.tensors = [self._tensor(name) for name in self.inputs]
        examples = traced.examples
        if self.ranges and given is None:
            sized = [tensor.at(self.ranges.typical_point) for tensor in self.tensors]
            examples = examples_for(sized[: len(examples)], None, seed)
        examples = (*examples, *map(array_of, traced.buffers.values()))
        self._point = example_point(self.tensors, self.ranges, examples)
        self._run(examples, given is None, unread)
        nodes = [*map(self._surveyed, self._nodes)]
        known = {
            n.name: self._tensor(n.name) for n, x in reader.meanings.items() if isinstance(x, Term)
        }
        self._cut(nodes, known, sources_in(self.tensors, self.ranges))

    def _name_the_ends(self) -> None:
        """Name the inputs as their user does, and give each output a node of its own."""
        graph = self._module.graph
        for name, node in self._traced.inputs.items():
            node.name = name
        self.inputs, outputs = [*self._traced.inputs], list[str]()
        with graph.inserting_before(last := graph.output_node()):
            for at, result in enumerate(last.args[0]):  # type: ignore[arg-type]
                own = graph.create_node(
                    "call_function", _aten.clone.default, (result,), name=f"output{at}"
                )
                own.meta["val"] = result.meta["val"]  # type: ignore[union-attr]
                outputs.append(own.name)
        self.outputs = outputs

    def _run(self, first: Sequence[Array], are_ours: bool, unread: UnreadError) -> None:
        """Find examples that the program takes, and all its values for those."""
        traced, steps = self._traced, fx.Interpreter(self._module, garbage_collect_values=False)
        for examples in chain([first], redrawn(first) if are_ours else ()):
            inputs = dict(zip(traced.inputs.values(), map(tensor_of, examples), strict=True))
            try:
                with torch.no_grad(), torch.random.fork_rng([]):
                    steps.run(initial_env={**traced.constants, **inputs})
            except Exception as error:  # It raises whatever its operators do.
                if not are_ours:
                    raise refused_examples(error) from error
                failure = error
            else:
                self.examples, self._seen = dict(zip(self.inputs, examples, strict=True)), steps.env
                return
        if unread.is_invalid:
            raise unread.with_remedy(f"PyTorch fails on it too: {failure!s:.300}") from failure

    def _tensor(self, name: str) -> Tensor:
        term = self._reader.meanings[self._by_name[name]]
        return Tensor(name, term.dtype, tuple(term.shape))

    def _surveyed(self, node: fx.Node) -> CutNode:
        reader, known = self._reader, self._reader.meanings
        builder, operands = reader.builder, node.all_input_nodes
        kind = name_of(node.target) or getattr(node.target, "__name__", "")
        about = kind, [each.name for each in operands], [node.name]
        before, count, reason = builder.ranges, len(builder.nodes), ""
        builder.label = label_of(node)
        is_unpacking = node.target is operator.getitem
        if self.examples is not None and all(each in known for each in operands):
            try:
                known[node] = meaning = reader.call(node, known, ())
                results = meaning if isinstance(meaning, list) else [meaning]
                if is_unpacking and meaning is None:
                    raise UnsupportedError("it takes a result that has no kernel")
                is_data = any(isinstance(x, Term) and x.known is None for x in results)
                if is_data and not is_symbolic(node.meta.get("val")):
                    return CutNode(
                        *about, NodeRole.TUNED, work_of(builder.nodes[count:], self._point)
                    )
                return CutNode(*about, NodeRole.REPEATED)
            except (UnsupportedError, VariesError) as error:
                builder.ranges, reason = before, str(error)
        known.pop(node, None)
        # Any other result stays unknown, so that what reads it is left too.
        if isinstance(traced := node.meta.get("val"), torch.Tensor):
            with suppress(UnsupportedError):
                if (term := reader.input(traced)).size:
                    known[node] = term
        return CutNode(*about, NodeRole.LEFT, reason=reason)

    def write(self, stretch: ModelStretch, program: Path, weights: Path) -> None:
        module, _, constants = self._module_of(stretch, ())
        for node in module.graph.nodes:
            if node.target in _VIEWS:  # A tuned stretch gives other strides than were traced.
                node.target = _aten.reshape.default
        module.recompile()
        with naming_a_full_disk():
            program.write_text(source_of_module(module), encoding="utf-8")
        _save(constants.values(), weights)

    def write_buffers(self, path: Path) -> Sequence[str]:
        _save(self._traced.buffers.values(), path)
        return [*self._traced.buffers]

    def _original(self, stretch: ModelStretch, values: Mapping[str, Any]) -> Original:
        module, given, constants = self._module_of(stretch, self.carriers(stretch.inputs))
        carriers, empties = self._carrier_inputs(stretch, values)
        tensors = [self._known[name] for name in stretch.inputs] + carriers
        examples = [array_of(values[name]) for name in stretch.inputs] + empties
        inputs = dict(zip((tensor.name for tensor in tensors), given, strict=True))
        sizes = ranges_for(tensors, self._reader.builder.ranges), [t.shape for t in tensors]
        return aten.original(module, inputs, constants, tuple(examples), None, *sizes)

    def _module_of(
        self, stretch: ModelStretch, carriers: Sequence[tuple[str, int]]
    ) -> tuple[fx.GraphModule, list[fx.Node], dict[fx.Node, Any]]:
        """A stretch as a module of its constants and then its inputs, with their placeholders."""
        graph, copies, stored = fx.Graph(), dict[fx.Node, fx.Node](), self._traced.constants
        nodes = [self._nodes[at] for at in stretch.nodes]

        def placeholder(node: fx.Node) -> fx.Node:
            copies[node] = graph.placeholder(f"given{len(copies)}")
            copies[node].meta = {**node.meta}
            return copies[node]

        used = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x in stored)
        constants = {placeholder(node): stored[node] for node in used}
        given = [placeholder(self._by_name[name]) for name in stretch.inputs]
        for name, axis in carriers:
            given.append(graph.placeholder(f"size{len(given)}"))
            like = self._by_name[name].meta["val"]
            given[-1].meta["val"] = like.new_empty((0, like.shape[axis]), dtype=torch.uint8)
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[self._by_name[name]] for name in stretch.outputs])
        return fx.GraphModule(self._module, graph), given, constants

    def described(self, name: str) -> tuple[str, Sequence[int | str] | None]:
        if (whole := self._traced.source.complex_inputs.get(name)) is None:
            return super().described(name)
        return dtype_name(whole.dtype), self._known[name].shape[:-1]

    def _declared(self, name: str) -> tuple[str, Sequence[int | str] | None]:
        traced = self._by_name[name].meta["val"]
        return dtype_name(traced.dtype), [n if isinstance(n, int) else "?" for n in traced.shape]

    def _can_cross(self, name: str) -> bool:
        """A tuned stretch passes only tensors, and makes them contiguous."""
        node = self._by_name[name]
        if node not in self._reader.meanings:
            return True
        traced = node.meta.get("val")
        return name in self._known and (not self._reads_by_strides or traced.is_contiguous())

    @cached_property
    def _reads_by_strides(self) -> bool:
        return any("as_strided" in str(node.target) for node in self._nodes)

    def _values(self, names: Sequence[str]) -> Mapping[str, Any]:
        return {name: self._seen[self._by_name[name]] for name in names}


def _save(values: Iterable[Any], path: Path) -> None:
    with naming_a_full_disk():
        torch.save([x.detach().clone() if torch.is_tensor(x) else x for x in values], path)
