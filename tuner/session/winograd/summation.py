"""Decide for each task of a network which of Winograd's tile sizes would do its layers no harm."""

from collections.abc import Sequence

from nltsp.ir.algorithm import Algorithm
from nltsp.runtime.arrays import Array
from tuner.algorithms import winograd, winograd_harm
from tuner.graph.evaluate import evaluate
from tuner.graph.layers import Layer
from tuner.session.checks.flow import ValueFlow
from tuner.session.network.part import Subgraph


def harmful_algorithms(parts: Sequence[Subgraph]) -> dict[str, frozenset[str]]:
    """By a task's SPEC, the names of the algorithms that would harm any of its layers."""
    found, judged = dict[str, frozenset[str]](), dict[int, frozenset[str]]()
    for part in parts:
        compared = ValueFlow(part.layers).compared_sums
        for at, layer in enumerate(part.layers):
            if id(layer.weights) not in judged:
                judged[id(layer.weights)] = frozenset(_harmful(layer))
            harmful = judged[id(layer.weights)]
            if at in compared and _filters(layer) is not None:
                harmful = frozenset(winograd.NAMES.values())
            found[layer.task.spec] = found.get(layer.task.spec, frozenset()) | harmful
    return found


def _filters(layer: Layer) -> Array | None:
    """The filters as [3, 3, input channels, output channels], if Winograd applies to them."""
    algorithm = layer.task.algorithm
    found = winograd.filters(algorithm) if isinstance(algorithm, Algorithm) else None
    if found is None:
        return None
    table, depth = found
    return evaluate(table, layer.weights).reshape(3, 3, depth, -1)


def _harmful(layer: Layer) -> list[str]:
    return [] if (filters := _filters(layer)) is None else winograd_harm.harmful(filters)
