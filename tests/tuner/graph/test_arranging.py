"""Passes, order, bands and places, with no kernel built."""

import math
import random
import time
from dataclasses import replace
from itertools import combinations, islice, permutations

import numpy as np
import pytest

from nltsp import InputError
from nltsp.ir.sizes import dimension, indicator
from tests.support.networks import (
    assert_layers_are_right,
    attention,
    model_of,
    part_of,
    random_network,
    saved,
)
from tuner.backends.targets import resolve_target
from tuner.graph.layers import is_move
from tuner.graph.memory.arena import Lifetime, live_bytes, offsets
from tuner.graph.memory.arrangement import Arranger, banded, ordered
from tuner.graph.memory.flow import LayerUse, MemoryFlow
from tuner.graph.memory.goal import Goal
from tuner.graph.memory.ordering import best_order
from tuner.graph.memory.search import PassSearch
from tuner.graph.memory.unrolling import unrolled
from tuner.graph.passes.fusion import DEPTH
from tuner.graph.passes.sequence import after_passes, graph_passes
from tuner.report.results import Arranged
from tuner.session.memory.layout import ArenaLayout
from tuner.session.memory.stacking import StackedLayout

CPU = resolve_target("cpu", 1)
MAP = "(float[1,8,32,32] x) => (float[] y)"


def random_flow(rng, count):
    calls, sizes = [], {}
    for at in range(count):
        reads = rng.sample(sorted(sizes), min(rng.randint(0, 3), len(sizes)))
        writes = (f"a{at}", f"b{at}")[: rng.choice([1, 1, 1, 2])]
        sizes |= {name: rng.choice([1, 2, 2, 5, 9]) for name in writes}
        spare = [n for n in reads if sizes[n] == sizes[writes[0]] and len(writes) == 1]
        calls.append(LayerUse(frozenset(reads), writes, rng.choice([0, 0, 4]), frozenset(spare)))
    return MemoryFlow(calls, sizes, frozenset([f"a{count - 1}", rng.choice(sorted(sizes))]))


def can_run(flow, order):
    made = set()
    for at in order:
        if not flow.calls[at].reads <= made:
            return False
        made.update(flow.calls[at].writes)
    return sorted(order) == [*range(len(flow.calls))]


def test_the_order_is_as_good_as_brute_force():
    gains = 0
    for seed in range(150):
        flow = random_flow(rng := random.Random(seed), rng.randint(3, 7))
        orders = (o for o in permutations(range(len(flow.calls))) if can_run(flow, o))
        least = min(flow.reordered(order).peak_bytes for order in orders)
        order, exact = best_order(flow)
        assert exact and can_run(flow, order) and flow.reordered(order).peak_bytes == least
        gains += least < flow.peak_bytes
    assert gains > 30


@pytest.mark.parametrize("seed", range(3))
def test_a_graph_too_wide_to_be_exact_gets_a_beam(seed):
    flow = random_flow(random.Random(seed), 60)
    order, exact = best_order(flow, width=20)
    assert not exact and can_run(flow, order) and flow.reordered(order).peak_bytes < flow.peak_bytes


@pytest.mark.parametrize("seed", range(8))
def test_buffers_that_live_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    lives = {
        n: Lifetime(*sorted(rng.integers(20, size=2)), rng.integers(1, 9999)) for n in range(40)
    }
    found, size = offsets(lives | {"wall": Lifetime(0, 20, 0)}, {0: 640, "wall": 20_001})
    spans = {n: (found[n], found[n] + life.size_bytes) for n, life in lives.items()}
    for a, b in combinations(lives, 2):
        together = lives[a].first <= lives[b].last and lives[b].first <= lives[a].last
        assert not (together and spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1])
    assert found[0] == 640 and not any(start < 20_001 < end for start, end in spans.values())
    assert max(end for _, end in spans.values()) <= size < 1.2 * max(live_bytes(lives.values(), 20))


def test_an_arena_may_be_planned_for_the_top_of_any_range():
    lives = {"a": Lifetime(0, 1, 1 << 71), "b": Lifetime(1, 2, 1 << 70)}
    assert offsets(lives, {}) == ({"a": 0, "b": 1 << 71}, 3 << 70)


def arranged(part, arrangement):
    return replace(part, layers=unrolled(arrangement), arranged=Arranged((), (), (), 0, 0))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24))
def test_random_networks_keep_their_results_under_any_passes_and_bands(seed):
    part, rng = part_of(saved(random_network(seed))), random.Random(seed)
    for graph in (
        after_passes(part.graph),
        after_passes(part.graph, [*rng.sample([*graph_passes()], 6), "fold"]),
    ):
        whole = ordered(Arranger(CPU).plain(graph, rng.choice([1, 2, DEPTH])))
        for arrangement in [whole, *[*banded(whole, math.inf)][-1:]]:
            assert_layers_are_right(arranged(part, arrangement), 1e-4)


def with_ranges(seed):
    """A random network with ranges, and sizes that it takes: the least, any, and one beyond."""
    axes = ["b", "w", "bhw", "h"][seed % 4]
    spans = {axis: "1..4" if axis == "b" else "9..24" for axis in axes}
    part = part_of(saved(random_network(seed, axes)), spans)
    beyond = ({axis: 5 if axis == "b" else size for axis in axes} for size in range(25, 60))
    return part, [*part.ranges.sample(3)[::2], *islice(filter(part.ranges.allows, beyond), 1)]


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_passes_and_bands_for_the_top_of_a_range_hold_at_other_sizes(seed):
    (part, points), rng = with_ranges(seed), random.Random(seed)
    graph = after_passes(part.graph, [*rng.sample([*graph_passes()], 6), "fold"])
    whole = ordered(Arranger(CPU).plain(graph, rng.choice([1, 2, DEPTH])))
    small = arranged(part, [whole, *banded(whole, math.inf)][-1])
    for point in points:
        assert_layers_are_right(small, 1e-4, point)


@pytest.mark.parametrize("seed", range(4))
def test_a_layout_for_any_size_has_no_overlap_and_is_as_small_as_the_packed_one(seed):
    (part, points), rng = with_ranges(seed), random.Random(seed)
    size = dimension(part.ranges.names[-1])
    choices = [0, 640, 64 * size, 448 * size * size, 6400 * size * indicator(11 - size)]
    packed = ArenaLayout(part, [rng.choice(choices) for _ in part.layers])
    stacked = StackedLayout.of(part, packed)
    assert part.ranges.largest(stacked.arena.size_bytes) <= packed.arena_bytes
    for layout in map(stacked.at, [*points, dict.fromkeys(part.ranges.names, 1000)]):
        spans = [(at, layout.lives[key]) for key, at in layout.offsets.items()]
        assert all(at + life.size_bytes <= layout.arena.size_bytes for at, life in spans)
        for (a, one), (b, other) in combinations(spans, 2):
            together = one.first <= other.last and other.first <= one.last
            assert not (together and max(a, b) < min(a + one.size_bytes, b + other.size_bytes))


def test_attention_needs_no_memory_for_each_pair_of_tokens():
    part = part_of(saved(attention()), "b=1..4,n=1..8192")
    whole = ordered(Arranger(CPU).plain(after_passes(part.graph), DEPTH))
    assert whole.peak_bytes <= 5 * 4 * 8192 * 32 * 4
    for each in [whole, *banded(whole, math.inf)]:
        assert_layers_are_right(arranged(part, each), point={"b": 2, "n": 7})


def test_attention_that_is_several_kernels_runs_head_by_head():
    part = part_of(saved(attention("e = Softmax(s) p = Tanh(e)")), "b=1..4,n=1..256")
    whole = ordered(Arranger(CPU).plain(after_passes(part.graph), DEPTH))
    *_, thinnest = banded(whole, math.inf)
    small = arranged(part, thinnest)
    assert ArenaLayout(small, [0] * len(small.layers)).arena_bytes < whole.peak_bytes / 2
    for b, n in (1, 1), (2, 7), (5, 3):
        assert_layers_are_right(small, point={"b": b, "n": n})


@pytest.mark.parametrize("seed", [4, 6])
def test_a_pass_that_runs_again_uses_no_name_twice(seed):
    part = part_of(saved(random_network(seed)))
    graph = after_passes(part.graph, [*["layout", "recompute"] * 3, "fold"])
    assert len({node.name for node in graph.nodes}) == len(graph.nodes)
    assert_layers_are_right(arranged(part, Arranger(CPU).plain(graph, DEPTH)), 1e-4)


CHAIN = (
    "a = Conv<pads=[1,1,1,1]>(x, w1) b = Relu(a) c = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(b)"
)


def test_bands_hold_no_whole_map_and_share_one_task_and_its_weights():
    body = f"{MAP} {{ {CHAIN} y = Conv<strides=[2,2]>(c, w2) }}"
    part = part_of(saved(model_of(body, w1=(64, 8, 3, 3), w2=(8, 64, 1, 1))))
    *_, thinnest = banded(ordered(Arranger(CPU).plain(after_passes(part.graph), DEPTH)), math.inf)
    assert_layers_are_right(small := arranged(part, thinnest))
    assert ArenaLayout(small, [0] * len(small.layers)).arena_bytes < 64 * 32 * 32 * 4 / 2
    assert len({k.task.spec for k in small.layers if not is_move(k.task)}) == len(part.layers)
    assert small.weights_bytes == part.weights_bytes


def test_only_what_is_read_in_place_and_last_is_overwritten():
    body = "a = Conv(x, w) b = Conv(a, w) c = Conv(b, w) d = Add(c, a) e = Conv(d, w) y = Add(e, d)"
    part = part_of(saved(model_of(f"{MAP} {{ {body} }}", w=(8, 8, 1, 1))))
    whole = ordered(Arranger(CPU).plain(after_passes(part.graph), DEPTH))
    assert [part.graph.label(spare) for _, spare in whole.pieces() if spare] == ["a"]
    assert_layers_are_right(arranged(part, whole))


def test_a_table_is_neither_overwritten_nor_cut_into_bands():
    body = f"""{MAP} {{
        a = Conv(x, w) b = ArgMax<axis=3, keepdims=0>(x) c = ReduceMax<axes=[0,1], keepdims=0>(b)
        d = Gather<axis=2>(a, c) e = Add(d, a) y = Conv<pads=[1,1,1,1]>(e, v) }}"""
    part = part_of(saved(model_of(body, w=(8, 8, 1, 1), v=(8, 8, 3, 3))))
    whole = ordered(Arranger(CPU).plain(after_passes(part.graph, ["views", "inline"]), DEPTH))
    assert "a" not in [part.graph.label(spare) for _, spare in whole.pieces() if spare]
    for arrangement in [whole, *banded(whole, math.inf)]:
        assert_layers_are_right(arranged(part, arrangement))


def work(graph):
    """How many sums there are, and how many elements they make."""
    sums = [int(node.buffer.size) for node in graph.nodes if node.reduce]
    return len(sums), sum(sums)


@pytest.mark.parametrize(
    ("body", "passes", "expected"),
    [
        ("a = Conv(x, w) b = Conv(x, v) y = Mul(a, b)", ["combine", "fold"], (1, 16 * 1024)),
        (
            "a = Conv(x, w) b, c = Split<axis=1>(a) d = Tanh(b) y = Mul(d, c)",
            ["split"],
            (2, 8 * 1024),
        ),
        ("a = Conv(x, w) y = Slice(a, start, end, axis)", ["narrow"], (1, 8 * 64)),
        (
            "a = Conv(x, w) b = Mul(x, one) c = Conv(b, w) y = Mul(a, c)",
            ["simplify", "views", "share"],
            (1, 8 * 1024),
        ),
    ],
)
def test_a_pass_does_what_it_is_for(body, passes, expected):
    numbers = {
        "start": [7],
        "end": [9],
        "axis": [2],
        "one": 1.0,
        "v": np.eye(8).reshape(8, 8, 1, 1),
    }
    part = part_of(saved(model_of(f"{MAP} {{ {body} }}", w=(8, 8, 1, 1), **numbers)))
    graph = after_passes(part.graph, ["simplify", "views", *passes])
    assert work(graph) == expected != work(part.graph)
    assert_layers_are_right(arranged(part, Arranger(CPU).plain(graph, DEPTH)))


@pytest.mark.parametrize(
    ("k", "strides", "pad"),
    [
        (2, [2, 2], 0),
        (4, [2, 2], 1),
        (3, [2, 1], 1),
        (3, [1, 2], 0),
        (5, [3, 2], 2),
        (2, [3, 3], 0),
    ],
)
def test_a_transposed_convolution_multiplies_no_spread_zeros(k, strides, pad):
    window = f"strides={strides}, pads={[pad] * 4}, output_padding={[s - 1 for s in strides]}"
    body = f"{MAP} {{ y = ConvTranspose<{window}>(x, w) }}"
    assert_layers_are_right(part := part_of(saved(model_of(body, w=(8, 4, k, k)))))
    products = [node for node in after_passes(part.graph).nodes if node.reduce]
    taps = math.prod(math.ceil(k / stride) for stride in strides)
    assert max(math.prod(axis.extent for axis in each.reduce) for each in products) == 8 * taps


def test_the_search_survives_a_pass_that_raises_and_arranges_no_graph_twice(monkeypatch):
    body = "a = Conv(x, w) b = Relu(a) y = Slice(b, start, end, axis)"
    model = model_of(f"{MAP} {{ {body} }}", w=(64, 8, 1, 1), start=[7], end=[9], axis=[2])
    graph, seen, plain = part_of(saved(model)).graph, [], Arranger.plain
    search = PassSearch(graph, CPU, {"broken": lambda _: 1 / 0} | graph_passes())

    def noting(self, graph, depth):
        seen.append((frozenset(graph.nodes), depth))
        return plain(self, graph, depth)

    monkeypatch.setattr(Arranger, "plain", noting)
    search.run(time.monotonic() - 1)
    assert len(seen) == 1
    search.run(math.inf)
    assert len(seen) == len(set(seen)) > 3
    assert search.smallest.peak_bytes < search.default.peak_bytes / 8
    assert {"narrow", "split"} & set(search.smallest.passes)
    assert not {"broken", "combine"} & set(search.smallest.passes)


@pytest.mark.parametrize(
    "text",
    [
        "8MiB",
        " 8 mib ",
        "8M",
        "8Mi",
        "8192KiB",
        "\uff18MiB",
        "8\xa0MiB",
        "8388608 bytes",
        "8.388608MB",
        8 << 20,
        8.0 * 2**20,
    ],
)
def test_a_size_as_people_type_it(text):
    assert Goal.of("latency", text) == Goal(False, 8 << 20)


@pytest.mark.parametrize("text", ["", "0", "-1MiB", "1,5MiB", "MiB", "8 parsecs", math.nan, True])
def test_an_impossible_size_is_named(text):
    with pytest.raises(InputError, match=r"--max-memory .* such as 8MiB"):
        Goal.of("latency", text)
