"""Find a decoder's caches: inputs that come back as outputs, with more tokens at their end."""

from dataclasses import replace

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Buffer, Load, Select
from nltsp.ir.values.queries import accesses
from nltsp.runtime.plan import Cache
from tuner.graph.graph import Graph
from tuner.graph.views import in_place, over, position, renamed, shape_of

_LEAST_RANK = 3


def with_caches(graph: Graph) -> Graph:
    """The graph in which each present is computed only where it is new, and lies token by token.

    The stage that joined it to its past becomes a view of it.
    """
    stages, readers = graph.elementwise(), graph.readers()
    changed, caches = dict[str, list[Stage]](), list[Cache]()
    for output in graph.outputs:
        joined = stages[output.name]
        while (
            isinstance(x := joined.value, Load) and in_place(x, joined) and x.buffer.name in stages
        ):
            joined = stages[x.buffer.name]
        is_whole = joined.name not in changed and joined.buffer.shape == output.shape
        if is_whole and (found := _past_and_axis(joined)):
            past, at = found
            if past in graph.inputs and len(readers[past.name]) == 1:
                changed |= {joined.name: _tail_and_view(joined, past, at, output), output.name: []}
                caches.append(Cache(past.name, output.name, at))
    return replace(graph, caches=tuple(caches)).replacing(changed)


def _past_and_axis(joined: Stage) -> tuple[Buffer, int] | None:
    """The buffer that the stage starts with, if it goes on along an axis of tokens."""
    match joined.value:
        case Select((guard,), new, Load(past, index)) if [*index] == position(joined.axes):
            is_read = any(load.buffer.name == past.name for load in accesses(new))
            if len(index) >= _LEAST_RANK and past.dtype.is_float and not is_read:
                for at, extent in enumerate(shape_of(past)[:-1]):
                    if varies(extent) and guard == index[at] - extent:
                        return past, at
    return None


def _tail_and_view(joined: Stage, past: Buffer, at: int, present: Buffer) -> list[Stage]:
    tokens, others = joined.axes[at], joined.axes[:at] + joined.axes[at + 1 :]
    new, count = Stage.of(present.name, joined.axes, joined.value.operands[0]), shape_of(past)[at]
    axes = Axis(tokens.name, tokens.extent - count), *others
    tail = over(new, axes, {tokens.name: tokens.var + count})
    whole = Buffer.of(present.name, present.dtype, *(axis.extent for axis in (tokens, *others)))
    return [renamed(tail), replace(joined, value=whole.at(*position((tokens, *others))))]
