"""Decide for each task of a network which of Winograd's tile sizes would do its layers no harm."""

from collections.abc import Sequence

from nltsp.cache.entries import users_cache
from nltsp.cache.keys import digest_of
from nltsp.cost.models.threads import on_one_thread
from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.runtime.arrays import as_bytes
from tuner.algorithms import winograd
from tuner.algorithms.winograd import harm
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
            if at in compared and _filters(layer):
                harmful = frozenset(winograd.NAMES.values())
            found[layer.task.spec] = found.get(layer.task.spec, frozenset()) | harmful
    return found


def _filters(layer: Layer) -> tuple[Stage, int, winograd.Sliding] | None:
    algorithm = layer.task.algorithm
    return winograd.filters(algorithm) if isinstance(algorithm, Algorithm) else None


def _harmful(layer: Layer) -> list[str]:
    if (found := _filters(layer)) is None:
        return []
    table, depth, (taps, stride) = found

    def judged() -> list[str]:
        with on_one_thread():
            filters = evaluate(table, layer.weights).reshape(taps, taps, depth, -1)
            return harm.harmful(filters, stride)

    digest = digest_of(as_bytes(layer.weights[name]) for name in sorted(table.reads))
    return users_cache().kept(("harm", found, digest), judged)
