"""Lookups, argmax and a variance in one pass, from a graph to kernels."""

from dataclasses import replace

import numpy as np
import pytest

from nltsp.errors import InputError
from nltsp.ir.chips.cpu import cpu_target
from nltsp.ir.dtype import DType
from nltsp.ir.nest import LoopKind, stores
from nltsp.ir.validate import algorithm_faults
from tests.support.accelerators import Ascend, Gpu, assert_gives
from tests.support.graphs import Compiler, in_numpy
from tests.support.programs import AVX2, assert_kernels_are_right, assert_trees_agree
from tuner.backends.space import Space
from tuner.graph.builder import GraphBuilder
from tuner.graph.layers import layers_of
from tuner.graph.ops import lookups, reductions, shapes
from tuner.graph.ops.term import Term
from tuner.graph.passes.sequence import after_passes, graph_passes

pytestmark = pytest.mark.usefixtures("warm_workers")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


def graph_of(function, *examples):
    builder = GraphBuilder()
    inputs = [Term.of(builder, builder.input(DType(x.dtype.name), x.shape)) for x in examples]
    return builder.finish([function(*inputs).buffer])


@pytest.fixture(scope="module")
def compiled(compiler, tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("kernels"))


TABLES = normal(50, 40), normal(2, 40), normal(12, 40)
IDS = [np.random.default_rng(0).integers(len(table), size=(2, 6)) for table in TABLES]


def embeddings(*ids, wraps=False):
    pairs = zip(TABLES, ids, strict=True)
    a, b, c = (lookups.take(at.constant(table), 0, at, wraps) for table, at in pairs)
    return (a + b).stored + c


def summed_rows(ids):
    return sum(table[at] for table, at in zip(TABLES, ids, strict=True))


def test_three_embeddings_and_their_sum_are_one_kernel_of_vectors(compiled):
    graph = graph_of(embeddings, *IDS)
    (layer,) = (k for k in layers_of(graph) if k.buffers["y"] not in graph.checks)
    assert layer.task.label.startswith("lookup") and len(layer.task.algorithm.tables) == 3
    ((path, _),) = stores(Space.of(layer.task, AVX2).default.program.body)
    assert (path[-1].kind, int(path[-1].extent)) == (LoopKind.VECTOR, 8)
    np.testing.assert_allclose(compiled(graph)(*IDS)[0], summed_rows(IDS), 1e-6)


@pytest.mark.parametrize("stray", [50, -1, 2**32 + 3, -(2**63)])
def test_an_index_outside_its_table_fails_the_call(stray, compiled):
    with pytest.raises(InputError, match="an index outside 0 to 49"):
        compiled(graph_of(embeddings, *IDS))(np.full_like(IDS[0], stray), *IDS[1:])


def test_a_negative_index_may_count_from_the_end(compiled):
    ids = [-1 - at for at in IDS]
    (found,) = compiled(graph_of(lambda *at: embeddings(*at, wraps=True), *ids))(*ids)
    np.testing.assert_allclose(found, summed_rows(ids), 1e-6)


@pytest.mark.parametrize("name", graph_passes())
def test_no_pass_cuts_down_or_drops_a_table_that_is_computed(name):
    def function(x, at):
        table, twin = (shapes.reshape((x * 2).stored, (6, 8)).stored for _ in range(2))
        return lookups.take(twin, 0, at, True) + shapes.sliced(table, 0, range(3))

    x, at = normal(48), np.array([5, -2, 0])
    (found,) = in_numpy(after_passes(graph_of(function, x, at), [name]))(x, at)
    np.testing.assert_array_equal(found, 2 * x.reshape(6, 8)[at] + 2 * x.reshape(6, 8)[:3])


def hard_rows(length):
    x = np.round(normal(9, length))
    x[0], x[1], x[2] = -np.inf, np.inf, np.nan
    x[3, [length // 3, length - 1]], x[3, 0] = np.nan, np.inf
    x[4] = np.where(np.arange(length) % 2, 0.0, -0.0)
    return x


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("combine", ["max", "min"])
@pytest.mark.parametrize(("length", "axis"), [(1, 1), (83, 1), (83, 0)])
def test_an_extreme_is_found_in_one_stage(length, axis, combine, last, compiled):
    x, find = hard_rows(length), getattr(np, f"arg{combine}")
    right = x.shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis)
    graph = graph_of(lambda x: reductions.peak_index(x, axis, combine, last=last), x)
    assert sum(bool(stage.reduce) for stage in graph.nodes) == (x.shape[axis] > 1)
    for build in (in_numpy, compiled):
        np.testing.assert_array_equal(build(graph)(x)[0], right)


def test_an_argmax_has_right_kernels_on_a_cpu_and_a_gpu(compiler, opencl):
    x, rng = hard_rows(20_000), np.random.default_rng(0)
    (layer,) = layers_of(
        graph_of(lambda x: reductions.peak_index(x, 1, "max").cast(DType.INT32), x)
    )
    assert_kernels_are_right(Space.of(layer.task, cpu_target()), rng, 4)
    assert_gives(Gpu(opencl), layer.task.algorithm, [x], [x.argmax(1)], rng)


def norm_task(*shape):
    graph = graph_of(lambda x: reductions.normalised(x, [1], 1e-12)[0], np.empty(shape, "f4"))
    return graph, layers_of(graph)[0].task


def in_one_pass(space):
    return replace(space, sketches=tuple(s for s in space.sketches if s.family == "one_pass"))


def test_a_long_row_is_one_layer_that_every_target_takes():
    (layer,) = layers_of(norm_task(3, 20_480)[0])
    assert all(device.programs(layer.task.algorithm) for device in (Gpu(None), Ascend(None)))


def test_a_row_that_stays_in_the_cache_is_read_twice():
    assert not in_one_pass(Space.of(norm_task(64, 768)[1], AVX2)).sketches


@pytest.mark.parametrize("shape", [(3, 20_480), (2, 8400, 3)])
def test_a_long_row_may_be_read_once(shape, compiler):
    task, rng = norm_task(*shape)[1], np.random.default_rng(0)
    space = in_one_pass(Space.of(task, replace(cpu_target(), memories=AVX2.memories)))
    assert not [*algorithm_faults(space.sketches[0].algorithm)]
    assert_trees_agree(space, rng)
    assert_kernels_are_right(space, rng, 3)


@pytest.mark.parametrize("first", [1e4, 0])
def test_one_pass_keeps_its_digits_at_a_large_offset(first, compiler, tmp_path, monkeypatch):
    def variance(x):
        return reductions.moments(x, [1])[1]

    x = 1e4 + normal(3, 20_480) / 100
    x[:, 0] = first
    once = Compiler(tmp_path)
    monkeypatch.setattr(once, "_program", lambda t: in_one_pass(Space.of(t, AVX2)).default.program)
    (found,) = once(graph_of(variance, x))(x)
    # The centre is a float32, which is up to 0.0005 from the mean here, as it is in two passes.
    np.testing.assert_allclose(found[:, 0], x.astype("f8").var(1), 3e-3 if first else 1e-5)
