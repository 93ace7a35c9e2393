"""The passes over a graph by name, and the sequence of them that suits speed."""

from collections.abc import Callable, Iterable
from functools import partial

from tuner.graph.graph import Graph
from tuner.graph.passes.branches import combined, recomputed
from tuner.graph.passes.cleaning import constants_folded, narrowed, shared, simplified
from tuner.graph.passes.fusion import inline
from tuner.graph.passes.layout import laid_out

# The passes for a network that has memory to spare.
FOR_SPEED = ("simplify", "fold", "layout", "inline")

Pass = Callable[[Graph], Graph]


def graph_passes() -> dict[str, Pass]:
    """The passes by name. Each also drops the stages that nothing reads any more."""
    return {
        "simplify": simplified,
        "fold": partial(constants_folded, known={}),
        "share": shared,
        "narrow": narrowed,
        "split": partial(narrowed, apart=True),
        "views": partial(laid_out, reorders=False),
        "layout": laid_out,
        "inline": inline,
        "combine": combined,
        "recompute": recomputed,
    }


def after_passes(graph: Graph, names: Iterable[str] = FOR_SPEED) -> Graph:
    passes = graph_passes()
    for name in names:
        graph = passes[name](graph)
    return graph
