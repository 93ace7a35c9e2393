"""The sizes of a graph that Dynamo has made symbolic. It passes each as an input of its own."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache

import torch
from torch import Tensor, fx

from nltsp.ir.sizes import dimensions_of, evaluator
from tuner.graph.builder import GraphBuilder, UnsupportedError
from tuner.importers.aten.symbols import Symbols, symbols_in, usual_ranges


class GraphSizes:
    """The inputs that are symbols, and the `formulas`: the nodes that compute sizes from those.

    It rewrites the graph so that no size is read off a tensor, which may then stay in a kernel.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        given = module.graph.find_nodes(op="placeholder")
        self._inputs = {
            size.node.expr.name: node
            for node in reversed(given)
            if isinstance(size := node.meta.get("val"), torch.SymInt) and size.node.expr.is_Symbol
        }
        self.formulas = set[fx.Node]()
        ranges = usual_ranges(node.meta["val"] for node in self._inputs.values())
        symbols = Symbols(GraphBuilder(ranges=ranges))
        for node in module.graph.nodes:
            if isinstance(size := node.meta.get("val"), torch.SymInt):
                with suppress(UnsupportedError):
                    self._rewrite(node, symbols.size(size))
            elif isinstance(size, torch.SymFloat) and node.op == "call_function":
                self.formulas |= {node} if all(map(self.is_size, node.all_input_nodes)) else set()

    def _rewrite(self, node: fx.Node, size: int) -> None:
        if node.op == "placeholder":
            if node in self._inputs.values():
                return
            with node.graph.inserting_after(node.graph.find_nodes(op="placeholder")[-1]):
                own = node.graph.call_function(int)
            own.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(node := own)
        names = dimensions_of([size])
        node.target, node.kwargs = _function(size, names), {}
        node.args = tuple(self._inputs[name] for name in names)
        self.formulas.add(node)

    def are_known(self, nodes: Iterable[fx.Node]) -> bool:
        """Whether the inputs give all the sizes of these nodes, and so none depends on the data."""
        return all(s.name in self._inputs for s in symbols_in([n.meta.get("val") for n in nodes]))

    def is_size(self, node: fx.Node) -> bool:
        return node in self.formulas or node in self._inputs.values()

    def inputs_for(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        names = sorted(s.name for s in symbols_in([node.meta.get("val") for node in nodes]))
        return [self._inputs[name] for name in names]


def _function(size: int, names: tuple[str, ...]) -> Callable[..., int]:
    evaluate = evaluator([size], names)

    def computed_size(*sizes: int) -> int:
        return evaluate(*sizes)[0]

    return computed_size


@lru_cache(maxsize=1 << 10)
def carrier(size: int) -> Tensor:
    """A tensor without elements, whose shape tells a network a size."""
    with torch.inference_mode(False):
        return torch.empty((0, size), dtype=torch.uint8, device="cpu")
