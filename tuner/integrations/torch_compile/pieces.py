"""Cut an ATen graph into the pieces that can be tuned, and the rest that PyTorch runs.

A piece is a run of nodes in the graph's own order, none of which has an effect. It gives fresh
tensors only. Every view that is needed outside it is made by PyTorch, so that results share memory
as eager's do, and so that what is written in place reaches all who read it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from tuner.importers.aten import objection
from tuner.integrations.torch_compile.devices import HOST, twin_on_the_host
from tuner.integrations.torch_compile.sizes import GraphSizes
from tuner.integrations.torch_compile.tracing import (
    is_aten,
    is_foreign,
    is_random,
    is_view,
    producer_of,
    storages_of,
    tensors_of,
    written_arguments,
    written_by,
)

Call = Callable[..., Sequence[Any]]

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default)


@dataclass(frozen=True, eq=False)
class Piece:
    """A piece of a traced graph, which replaces the nodes in `row`.

    `nodes` compute the `outputs` from the `inputs` and the `constants`. The constants follow from
    the `weights`, which are inputs of the whole graph. The last inputs may be sizes.
    """

    row: Sequence[fx.Node]
    nodes: Sequence[fx.Node]
    inputs: Sequence[fx.Node]
    constants: Sequence[fx.Node]
    weights: Sequence[fx.Node]
    outputs: Sequence[fx.Node]

    @property
    def label(self) -> str:
        work = [n for n in self.nodes if is_aten(n) and not is_view(n) and n is producer_of(n)]
        names = [*dict.fromkeys(str(node.target).split(".")[1] for node in work)]
        return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)


class Pieces:
    """`left` says what is in none of the `found`, and why. The `weights` are constants.

    All of a piece's tensors lie on the `device`.
    """

    def __init__(
        self, module: fx.GraphModule, weights: Iterable[fx.Node], device: torch.device
    ) -> None:
        self.device, self.code = device, module.code
        self._objections = dict[str, str]()
        self._module, self._constant, self._sizes = module, set(weights), GraphSizes(module)
        self._order = {node: at for at, node in enumerate(module.graph.nodes)}
        self._views = set(filter(is_view, module.graph.nodes))
        self._written = written_by(module)
        for node in module.graph.nodes:
            is_plain = node.op == "get_attr" or (is_aten(node) and not _has_effect(node))
            is_known = self._constant.issuperset(node.all_input_nodes) and tensors_of(node)
            if is_plain and is_known and not self.is_written(node):
                self._constant.add(node)
        work = [n for n in self._order if n.op == "call_function" and n not in self._constant]
        work = [node for node in work if node not in self._sizes.formulas]
        self.found, self.left = list[Piece](), list[str]()
        for reason, row in itertools.groupby(work, self._objection):
            if reason:
                own = (node for node in row if node.target is not operator.getitem)
                self.left += [f"{node.target}: {reason}" for node in own]
            elif (piece := self._piece([*row])).inputs and piece.outputs:
                self.found.append(piece)

    def is_written(self, node: fx.Node) -> bool:
        """Whether the graph writes to the node's memory in place."""
        return not self._written.isdisjoint(storages_of(node))

    def _objection(self, node: fx.Node) -> str:
        """The reason that a node is left to PyTorch, or an empty string."""
        node = producer_of(node)
        if is_random(node):
            return "it draws random numbers"
        if written_arguments(node):
            return "it writes in place"
        if "as_strided" in str(node.target):
            return "it reads memory by strides"
        tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
        operands = [each for each in node.all_input_nodes if not self._sizes.is_size(each)]
        if not all(map(tensors_of, (node, *operands))) and not is_foreign(node):
            return "it works on a value that is not a tensor"
        if not is_aten(node):
            return "the operator is not supported"
        if not all(x.device == self.device and x.layout is torch.strided for x in tensors):
            return (
                f"a tensor is sparse, or not on {'the CPU' if self.device == HOST else self.device}"
            )
        if not self._sizes.are_known([node, *operands]):
            return "a shape depends on the data"
        # A model repeats its layers, and each objection takes a millisecond.
        if (call := _spelt(node)) not in self._objections:
            own = node if self.device == HOST else twin_on_the_host(node)
            self._objections[call] = objection(own) or ""
        return self._objections[call]

    def _piece(self, row: list[fx.Node]) -> Piece:
        members, outside = set(row), set[fx.Node]()
        for node in reversed(row):
            if any(u not in members or (u in outside and u in self._views) for u in node.users):
                outside.add(node)
        outputs = [node for node in row if node in outside and node not in self._views]

        def is_inside(node: fx.Node) -> bool:
            is_constant_view = node in self._constant and node in self._views
            return (
                node in members
                or node in self._sizes.formulas
                or (is_constant_view and not self._objection(node))
            )

        nodes, needed = self._behind(outputs, is_inside)
        constants = [node for node in needed if node in self._constant]
        inputs = [n for n in needed if n not in self._constant and not self._sizes.is_size(n)]
        inputs += self._sizes.inputs_for([*needed, *nodes])
        _, weights = self._behind(constants, lambda node: node.op != "placeholder")
        return Piece(row, nodes, inputs, constants, weights, outputs)

    def _behind(
        self, ends: Iterable[fx.Node], is_inside: Callable[[fx.Node], bool]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nodes inside that the ends need, and those outside at which the search stops."""
        seen, pending = dict[fx.Node, bool](), [*ends]
        while pending:
            if (node := pending.pop()) not in seen:
                seen[node] = is_inside(node)
                pending += node.all_input_nodes if seen[node] else ()
        ordered = sorted(seen, key=self._order.__getitem__)
        return [n for n in ordered if seen[n]], [n for n in ordered if not seen[n]]

    def between(self, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Call:
        """PyTorch's own way from these nodes to those."""
        graph = fx.Graph()
        names = {node: graph.placeholder(f"given{at}") for at, node in enumerate(inputs)}
        for node in self._behind(outputs, lambda node: node not in inputs)[0]:
            names[node] = graph.node_copy(node, names.__getitem__)
        graph.output([names[node] for node in outputs])
        return fx.GraphModule(self._module, graph).forward

    def joined(self, calls: Mapping[Piece, Call]) -> Call:
        """The whole graph, with a call in the place of some pieces.

        Each call takes the piece's inputs, and then its weights.
        """
        graph, names = fx.Graph(), dict[fx.Node, fx.Node]()
        replaced = {node for piece in calls for node in piece.row}
        lasts = {piece.row[-1]: piece for piece in calls}

        def name_of(node: fx.Node) -> fx.Node:
            """Constants are computed only if PyTorch needs them."""
            for each in self._behind([node], lambda each: each not in names)[0]:
                names[each] = graph.node_copy(each, names.__getitem__)
            return names[node]

        for node in self._order:
            if piece := lasts.get(node):
                given = tuple(map(name_of, (*piece.inputs, *piece.weights)))
                results = graph.call_function(calls[piece], given)
                for at, output in enumerate(piece.outputs):
                    names[output] = graph.call_function(operator.getitem, (results, at))
                members = set(piece.row)
                for each in piece.row:
                    if not members.issuperset(each.users):
                        name_of(each)
            elif node.op == "placeholder":
                names[node] = graph.placeholder(node.name)
            elif node.op == "output":
                graph.output(fx.map_arg(node.args[0], name_of))
            elif not (node in replaced or node in self._constant or node in self._sizes.formulas):
                name_of(node)
        return fx.GraphModule(self._module, graph).forward


def _spelt(node: fx.Node) -> str:
    """A call with the types and shapes of its operands and results, and which of those are used."""

    def kind(each: fx.Node) -> Any:
        tensors = [(x.dtype, x.shape, x.stride()) for x in tensors_of(each)]
        return tensors or each.meta.get("val")

    used = [user.args[1] for user in node.users if user.target is operator.getitem and user.users]
    return repr((node.target, fx.map_arg((node.args, node.kwargs), kind), kind(node), used))


def _has_effect(node: fx.Node) -> bool:
    return is_random(node) or bool(written_arguments(producer_of(node)))


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from the widest stride to the narrowest, unless they lie in their order."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return None
    order = tuple(sorted(range(tensor.ndim), key=lambda at: -tensor.stride()[at]))
    return None if order == tuple(range(tensor.ndim)) else order


def alone(
    piece: Piece, orders: Mapping[fx.Node, Sequence[int] | None]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """The piece as a graph of its own, and its placeholders: the inputs, then the constants.

    It takes and gives contiguous tensors, each with its dimensions in one of the `orders`. So a
    tensor that lies channels last, say, needs no copy. A size comes as its `carrier`.
    """
    graph, names = fx.Graph(), dict[fx.Node, fx.Node]()

    def permuted(node: fx.Node, order: Sequence[int]) -> fx.Node:
        new = graph.call_function(_aten.permute.default, (node, [*order]))
        new.meta["val"] = node.meta["val"].permute(order)
        return new

    for node in (*piece.inputs, *piece.constants):
        names[node], value = graph.placeholder(node.name), node.meta["val"]
        if isinstance(value, torch.SymInt):
            value = tensors_of(piece.outputs[0])[0].new_empty((0, value), dtype=torch.uint8)
        names[node].meta["val"] = value.permute(order) if (order := orders.get(node)) else value
    given = [*names.values()]
    for node in piece.inputs:
        if not tensors_of(node):
            names[node] = graph.call_function(_aten.sym_size.int, (names[node], 1))
            names[node].meta["val"] = node.meta["val"]
        elif order := orders[node]:
            names[node] = permuted(names[node], sorted(range(len(order)), key=order.__getitem__))
    for node in piece.nodes:
        names[node] = graph.node_copy(node, names.__getitem__)
        if node.target in _RESHAPES:  # Whether a view can be had depends on the strides.
            names[node].target = _aten.reshape.default
    graph.output([permuted(names[n], o) if (o := orders[n]) else names[n] for n in piece.outputs])
    return fx.GraphModule(torch.nn.Module(), graph), given
