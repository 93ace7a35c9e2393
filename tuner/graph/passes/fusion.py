"""Gather stages into groups, each of which becomes one kernel with one result.

A product or a window takes the padding before it, and the elementwise work after it. The other
reductions and elementwise stages, as of a norm or a softmax, stay together. Attention is a
group by itself.
"""

from collections.abc import Sequence
from dataclasses import replace

from nltsp.ir.algorithm import Stage
from nltsp.ir.index import Index
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import Apply, Const, Load, Select, Value, uncast
from nltsp.ir.values.queries import load_occurrences, loads, walk
from nltsp.ir.values.rewriting import replace_loads
from nltsp.schedule.epilogue import element_read, matching_point
from nltsp.schedule.patterns import chooses, factors, is_padded, iterations, long_axes, stride
from tuner.algorithms.narrow.blocks import weights_in_blocks
from tuner.graph.decoders.attention import with_attention
from tuner.graph.graph import Graph, Node, Opaque
from tuner.graph.views import (
    change_loads,
    extents_of,
    in_place,
    inlined,
    is_affine,
    named,
    over,
    position,
    renamed,
    reshaped,
)

DEPTH = 8
_MAX_NODES, _MAX_OPERANDS, _MAX_LANES = 160, 12, 16

Group = tuple[Stage, ...]


def is_heavy(stage: Stage) -> bool:
    """Whether the stage is a sum of products of two arrays, or slides a window."""
    reducing = {axis.name for axis in stage.reduce}
    indices = [index.names for load in loads(stage.value) for index in load.index]
    slides = any(used & reducing and used - reducing for used in indices)
    is_product = bool(factors(stage)) and len(loads(stage.value)) == 2
    return slides or is_product or bool(weights_in_blocks(stage))


def is_attention(group: Sequence[Stage]) -> bool:
    """Whether a group is attention. No other has a heavy stage beside another reduction."""
    return sum(bool(stage.reduce) for stage in group) > 1 and any(map(is_heavy, group))


def groups_of(graph: Graph, depth: int = DEPTH) -> list[Group | Opaque]:
    """The graph's groups in an order that can run, each of at most `depth` stages.

    Within a group, a buffer is seen in its own shape.
    """
    graph, attentions = with_attention(graph)
    nodes, readers = list(graph.nodes), graph.readers()
    leader = list(range(len(nodes)))  # For each node, the position of its group's last stage.
    heavy: set[int] = set()
    places = {node.name: at for at, node in enumerate(nodes) if isinstance(node, Stage)}
    for names in attentions:
        for name in names:
            leader[places[name]] = places[names[-1]]
    stages = sorted({*places.values()} - {places[n] for some in attentions for n in some})[::-1]
    free = set(stages)

    def stage_at(at: int) -> Stage:
        stage = nodes[at]
        assert isinstance(stage, Stage)
        return stage

    def own_readers(at: int) -> list[int]:
        """The positions of a stage's readers, if all are free stages and nothing else needs it."""
        found = readers[name := stage_at(at).name]
        return sorted(found) if name not in graph.stored and found <= free else []

    for at in (at for at in stages if is_heavy(stage_at(at))):
        after = own_readers(at)
        is_open = len(after) == 1 and after[0] not in heavy and depth > 1
        if is_open and (pair := _as_epilogue(stage_at(at), stage_at(after[0]))):
            (nodes[at], nodes[after[0]]), leader[at] = pair, after[0]
        heavy |= {at, leader[at]}
    for at in (at for at in stages if at not in heavy):
        stage, after = stage_at(at), own_readers(at)
        if len({leader[each] for each in after}) != 1 or leader.count(leader[after[0]]) >= depth:
            continue
        if after[0] in heavy:
            joins = _is_padding(stage) and len(after) == 1 and bool(stage_at(after[0]).reduce)
        else:
            joins = not any(chooses(stage_at(each)) for each in (at, *after))
        seen = {each: seeing(stage, stage_at(each)) for each in after} if joins else {}
        if seen and all(is_affine(reader.value) for reader in seen.values()):
            leader[at] = leader[after[0]]
            for each, reader in seen.items():
                nodes[each] = reader
    members: dict[int, list[int]] = {}
    for at, last in enumerate(leader):
        members.setdefault(last, []).append(at)
    return [
        node if isinstance(node := nodes[last], Opaque) else tuple(map(stage_at, members[last]))
        for last in sorted(members)
    ]


def _is_padding(stage: Stage) -> bool:
    return not stage.reduce and is_padded(stage.value)


def _joins_vectors(stage: Stage) -> bool:
    """Whether the stage only concatenates, and never within a vector."""
    value, last = stage.value, stage.axes[-1].name if stage.axes else ""
    while isinstance(value, Select) and _is_scaled(value.then):
        guards, value = [guard for guard in value.guards if last in guard.names], value.otherwise
        if any((guard - Index.of(last)).names or guard.offset % _MAX_LANES for guard in guards):
            return False
    return _is_scaled(value)


def _is_scaled(value: Value) -> bool:
    """Whether the value is an element, perhaps times a number, as a rotary embedding's half is."""
    match uncast(value):
        case Apply("mul", (element, Const()) | (Const(), element)):
            return isinstance(uncast(element), Load)
    return isinstance(value, Load)


def seeing(producer: Stage, reader: Stage) -> Stage:
    """The reader, with the producer's buffer in its own shape."""

    def own(load: Load) -> Value:
        return reshaped(load, producer.buffer, extents_of(reader))

    return replace(reader, value=replace_loads(reader.value, producer.name, own))


def inline(graph: Graph) -> Graph:
    """Compute each elementwise stage in the one elementwise stage that reads it."""
    nodes: list[Node] = list(graph.nodes)
    readers = graph.readers()
    numbers = {name for name, array in graph.constants.items() if array.size == 1}
    # Nothing goes into a stage that has taken in a concatenation, so those come last.
    late = [isinstance(node, Stage) and chooses(node) for node in nodes]
    for at in sorted(range(len(nodes)), key=lambda at: (late[at], -at)):
        stage = nodes[at]
        if isinstance(stage, Opaque) or stage.reduce or stage.name in graph.stored:
            continue
        only, *others = readers[stage.name]
        if (
            not others
            and isinstance(host := nodes[only], Stage)
            and (both := _into(stage, host, numbers))
        ):
            nodes[only] = both
            for name in stage.reads:
                readers[name] = readers[name] - {at} | {only}
    return _without_last_copies(graph.having(nodes))


def _without_last_copies(graph: Graph) -> Graph:
    """Let a stage write an output itself, if that is only a copy of it."""
    stages, readers, names = graph.elementwise(), graph.readers(), dict[str, str]()
    for copy in (stages[b.name] for b in graph.outputs if b.name in stages):
        is_cache = graph.past_bytes(copy.name)
        if isinstance(copy.value, Load) and in_place(copy.value, copy) and not is_cache:
            name = copy.value.buffer.name
            is_plain = all(isinstance(graph.nodes[at], Stage) for at in readers[name])
            if name in stages and name not in graph.stored and is_plain:
                names.setdefault(name, copy.name)

    def moved(load: Load) -> Load:
        return named(load, names.get(load.buffer.name, load.buffer.name))

    return graph.having(
        replace(node, write=moved(node.write), value=change_loads(node.value, moved))
        if isinstance(node, Stage) and not names.keys().isdisjoint([node.name, *node.reads])
        else node
        for node in graph.nodes
        if not (isinstance(node, Stage) and node.name in names.values())
    )


def _into(stage: Stage, host: Stage, numbers: set[str]) -> Stage | None:
    """The host with the stage inlined into it, or None if that would not pay."""
    load, *others = {load for load in loads(host.value) if load.buffer.name == stage.name}
    is_repeated = nominal(iterations(host)) > nominal(iterations(stage))
    # Each part of a concatenation is read once, though it is smaller than the whole.
    is_scaled = isinstance(stage.value, Apply) and _is_scaled(stage.value)
    is_a_part = is_scaled and chooses(host) and _joins_vectors(host)
    if others or host.reduce or ((chooses(host) or is_repeated) and not is_a_part):
        return None
    copies = host.value == load and _is_padding(stage)
    if chooses(stage) and not (
        copies or (_joins_vectors(stage) and load_occurrences(host.value).count(load) == 1)
    ):
        return None
    if (value := inlined(stage, load, extents_of(host))) is None:
        return None
    both = replace(host, value=replace_loads(host.value, stage.name, lambda _: value))
    # A concatenation reads only one of its operands at a time.
    operands = len((host if chooses(stage) else both).reads - numbers)
    small = len(walk(both.value)) <= _MAX_NODES and operands <= _MAX_OPERANDS
    return both if small else None


def _as_epilogue(anchor: Stage, after: Stage) -> tuple[Stage, Stage] | None:
    """Both stages over the same axes, if `after` can be the anchor's epilogue."""
    if (read := element_read(anchor.writes, after)) is None or chooses(after):
        return None
    if not in_place(read, after):
        # The anchor stores in the order in which it is read, if its vectors stay whole.
        if (point := matching_point(anchor.writes, seeing(anchor, after))) is None:
            return None
        own = {axis.var: axis for axis in anchor.axes}
        axes = tuple(own[point[axis.name]] for axis in long_axes(after.axes))
        if not axes or stride(anchor.write, axes[-1]) != 1:
            return None
        anchor = renamed(over(anchor, axes, {}))
    at = reshaped(anchor.buffer.at(*position(anchor.axes)), after.buffer, extents_of(anchor)).index
    values = {axis.name: index for axis, index in zip(after.axes, at, strict=True)}
    moved = over(after, anchor.axes, values)
    result = anchor.buffer.at(*position(anchor.axes))
    moved = replace(moved, value=replace_loads(moved.value, anchor.name, lambda _: result))
    return (anchor, moved) if is_affine(moved.value) else None
