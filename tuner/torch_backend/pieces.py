"""Cut a traced graph into the pieces that can be tuned, and the rest that PyTorch runs."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from nltsp.errors import InputError
from nltsp.value import ITEM_BYTES
from tuner.importers.aten import Importer, dtype_name
from tuner.importers.exported import array_of, decomposed, original_of, quietly
from tuner.network.part import Part

_RANDOM = torch.Tag.nondeterministic_seeded
_A_VIEW = "a view"
# Of an output in eager PyTorch, which a later view relies on. None if it is contiguous.
Strides = tuple[int, ...] | None


@dataclass(frozen=True)
class Piece:
    nodes: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    outputs: Sequence[fx.Node]
    part: Part
    strides: Sequence[Strides]


def is_random(node: fx.Node) -> bool:
    return _RANDOM in getattr(node.target, "tags", ())


class Pieces:
    """`left` says what is in none of the `found`, and why."""

    def __init__(self, program: ExportedProgram, inputs: Sequence[torch.Tensor]) -> None:
        self.found, self.left = list[Piece](), list[str]()
        self._module = program.module(check_guards=False)
        interpreter = fx.Interpreter(self._module, garbage_collect_values=False)
        with torch.random.fork_rng(devices=[]):
            interpreter.run(*inputs)
        self._values, self._constant = interpreter.env, set[fx.Node]()
        nodes, importer = list(self._module.graph.nodes), Importer()
        self.is_random = any(map(is_random, nodes))
        for node in nodes:
            fixed = self._constant.issuperset(node.all_input_nodes) and not is_random(node)
            if node.op == "get_attr" or (node.op == "call_function" and fixed):
                self._constant.add(node)
        work = [n for n in nodes if n.op == "call_function" and n not in self._constant]
        reasons = {node: self._objection(node, importer) for node in work}
        # A result that is a view must stay one, for its user may write to it.
        for node in filter(_is_view, reversed(work)):
            if any(user.op == "output" or reasons.get(user) == _A_VIEW for user in node.users):
                reasons[node] = _A_VIEW
        for reason, row in itertools.groupby(work, reasons.__getitem__):
            if reason == _A_VIEW:
                continue
            if reason:
                self._leave([*row], reason)
            else:
                self.found += self._pieces([*row])
        self._values = {node: self._values[node] for node in self._constant}

    def joined(self, calls: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        """The whole graph, with a call in the place of each piece."""
        module, graph = self._module, self._module.graph
        names: dict[fx.Node, fx.Node] = {}
        for piece, call in zip(self.found, calls, strict=True):
            with graph.inserting_after(piece.nodes[-1]):
                node = graph.call_function(
                    _as_eager(call, piece.strides), tuple(names.get(n, n) for n in piece.inputs)
                )
            for at, old in enumerate(piece.outputs):
                with graph.inserting_after(node):
                    names[old] = graph.call_function(operator.getitem, (node, at))
                old.replace_all_uses_with(
                    names[old], set(old.users).difference(piece.nodes).__contains__
                )
            for old in reversed(piece.nodes):
                graph.erase_node(old)
        graph.eliminate_dead_code()
        module.recompile()
        return module.forward

    def _objection(self, node: fx.Node, importer: Importer) -> str:
        if node.target is operator.getitem and (
            inherited := self._objection(node.all_input_nodes[0], importer)
        ):
            return inherited
        if is_random(node) or not importer.knows(node):
            return "the operator is not supported"
        for each in (node, *node.all_input_nodes):
            value, traced = self._values[each], each.meta.get("val")
            if value is None or isinstance(value, tuple | list):  # Its parts are nodes too.
                continue
            if not isinstance(value, torch.Tensor):
                return "it works on a value that is no tensor"
            if not all(isinstance(size, int) for size in getattr(traced, "shape", ())):
                return "a shape depends on the data"
            known = dtype_name(value.dtype) in ITEM_BYTES
            if not (known and value.is_cpu and value.layout is torch.strided and value.numel()):
                return "a tensor is empty, sparse, not on the CPU, or of an unsupported type"
        return ""

    def _leave(self, nodes: Sequence[fx.Node], reason: str) -> None:
        self.left += [f"{n.target}: {reason}" for n in nodes if n.target is not operator.getitem]

    def _pieces(self, nodes: list[fx.Node]) -> Iterator[Piece]:
        """If they cannot be read together, each half is tried."""
        own = set(nodes)
        needed = dict.fromkeys(each for n in nodes for each in n.all_input_nodes if each not in own)
        inputs = [node for node in needed if node not in self._constant]
        outputs = [node for node in nodes if not own.issuperset(node.users)]
        try:
            if not all(isinstance(self._values[node], torch.Tensor) for node in inputs + outputs):
                raise InputError("it passes on several tensors as one")
            if outputs:
                like = [torch.empty_like(self._values[node]) for node in outputs]
                strides = [None if each.is_contiguous() else each.stride() for each in like]
                yield Piece(nodes, inputs, outputs, self._part(nodes, [*needed], outputs), strides)
        except InputError as error:
            cuts = [
                at for at, node in enumerate(nodes) if at and node.target is not operator.getitem
            ]
            if not cuts:
                self._leave(nodes, str(error).partition("\n")[0].partition(". ")[0])
                return
            middle = cuts[len(cuts) // 2]
            yield from itertools.chain(self._pieces(nodes[:middle]), self._pieces(nodes[middle:]))

    def _part(self, nodes: list[fx.Node], needed: list[fx.Node], outputs: list[fx.Node]) -> Part:
        root, graph, names, inputs = torch.nn.Module(), fx.Graph(), {}, []
        for node in sorted(needed, key=self._constant.__contains__):
            value = self._values[node]
            if node not in self._constant:
                names[node] = graph.placeholder(node.name)
                inputs.append(_telling(value))
            elif isinstance(value, torch.Tensor):
                root.register_buffer(f"constant_{node.name}", value.detach().contiguous())
                names[node] = graph.get_attr(f"constant_{node.name}")
            else:
                raise InputError("it reads a constant that is no tensor")
        for node in nodes:
            names[node] = graph.node_copy(node, names.__getitem__)
        graph.output([names[node] for node in outputs])
        eager = fx.GraphModule(root, graph)
        try:
            with quietly():
                program = decomposed(torch.export.export(eager, tuple(inputs)))
        except Exception as error:  # It raises whatever the traced code does.
            raise InputError(f"it cannot be exported alone ({error!s:.100})") from error
        labels = tuple(node.name for node in needed if node not in self._constant)
        return Part.of(original_of(program, eager, labels, tuple(map(array_of, inputs))))


def _is_view(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False)


def _telling(example: torch.Tensor) -> torch.Tensor:
    """A check on the zeros of a warm-up would prove little."""
    if example.is_floating_point() and (example == example.flatten()[0]).all():
        drawn = torch.rand(example.shape, generator=torch.Generator().manual_seed(0))
        return (drawn + 0.5).to(example.dtype)
    return example.detach().contiguous().clone()


def _as_eager(call: Callable[..., Any], strides: Sequence[Strides]) -> Callable[..., Any]:
    def tuned(*inputs: torch.Tensor) -> Any:
        results = call(*inputs)
        return [
            y if own is None else y.new_empty_strided(y.shape, own).copy_(y)
            for y, own in zip(results if strides[1:] else [results], strides, strict=True)
        ]

    return tuned
