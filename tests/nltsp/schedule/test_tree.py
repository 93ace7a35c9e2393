import numpy as np
import pytest
import tvm
from tvm import s_tir, te

from nltsp.cost.features import extract
from nltsp.cost.paths import paths_of_batch, paths_of_trees
from nltsp.cost.tir_reader import read_tree
from nltsp.errors import InputError
from nltsp.ir.nest import LoopKind
from nltsp.schedule.sketch import Candidate
from scripts.data.sampling import population
from tests.support.gpus import target_of
from tests.support.programs import AVX2, space_of
from tuner.report.terminal import speed


def candidate(space, name, **decisions):
    sketch = next(sketch for sketch in space.sketches if sketch.name == name)
    return Candidate(
        sketch, tuple(decisions.get(h.name.split(".")[1], h.default) for h in sketch.holes)
    )


def matmul_schedule(m=64, n=48, k=32):
    x, w = te.placeholder((m, k), name="x"), te.placeholder((k, n), name="w")
    r = te.reduce_axis((0, k), name="k")
    y = te.compute((m, n), lambda i, j: te.sum(x[i, r] * w[r, j], r), name="y")
    schedule = s_tir.Schedule(te.create_prim_func([x, w, y]))
    return schedule, schedule.get_sblock("y")


def test_a_tree_prints_as_its_loops():
    tree = candidate(space_of("conv2d"), "direct/root/columns", unroll=4, row_tiles=16).tree
    assert str(tree) == (
        "parallel h 58\n"
        "  for w 58, ci.0 8\n"
        "    vector ci.1 8\n"
        "      pad[h, w, ci] = x[h, w, ci]  (guarded)\n"
        "parallel co.0·h.0 224\n"
        "  for w.1 14\n"
        "    for kh 3, kw 3, ci.0 16\n"
        "      unroll ci.1 4, w.2 4, co.2 2\n"
        "        vector co.3 8\n"
        "          acc[w, co] += pad[h, kh, w, kw, ci] * w_packed[co, kh, kw, ci]\n"
        "    unroll w.2 4, co.2 2\n"
        "      vector co.3 8\n"
        "        y[h, w, co] = acc[w, co]"
    )


def test_a_fused_loop_is_read_as_its_parts_and_initialisation_is_dropped():
    schedule, block = matmul_schedule()
    i, j, k = schedule.get_loops(block)
    i0, unit, i1 = schedule.split(i, [None, 1, 4])
    j0, j1 = schedule.split(j, [None, 8])
    schedule.reorder(i0, j0, unit, k, i1, j1)
    schedule.parallel(schedule.fuse(i0, j0))
    schedule.annotate(unit, "pragma_auto_unroll_max_step", 64)
    schedule.vectorize(j1)
    whole = read_tree(schedule.mod)
    schedule.decompose_reduction(block, k)
    assert read_tree(schedule.mod) == whole
    assert [(loop.extent, loop.kind, loop.unroll) for loop in whole.loops] == [
        (16, LoopKind.PARALLEL, 0),
        (6, LoopKind.PARALLEL, 0),
        (32, LoopKind.SERIAL, 64),
        (4, LoopKind.SERIAL, 0),
        (8, LoopKind.VECTOR, 0),
    ]
    (statement,) = whole.statements
    assert [(access.buffer, access.strides) for access in statement.accesses] == [
        ("y", (192, 8, 0, 48, 1)),
        ("y", (192, 8, 0, 48, 1)),
        ("x", (128, 0, 1, 32, 0)),
        ("w", (0, 8, 48, 0, 1)),
    ]
    assert statement.arithmetic[:2] == (1, 1) and not statement.guarded


def test_a_gpu_schedule_with_a_tail_and_shared_memory():
    schedule, block = matmul_schedule(m=50)
    i, j, _ = schedule.get_loops(block)
    i0, i1 = schedule.split(i, [None, 16])
    schedule.bind(i0, "blockIdx.x")
    schedule.bind(i1, "threadIdx.x")
    schedule.compute_at(schedule.cache_read(block, 1, "shared"), j)
    tree = read_tree(schedule.mod)
    assert [(loop.binding, loop.extent) for loop in tree.loops[:2]] == [
        ("blockIdx.x", 4),
        ("threadIdx.x", 16),
    ]
    copy, update = tree.statements
    assert copy.path[:3] == update.path[:3] and copy.path[3] != update.path[3]
    assert copy.accesses[0].scope == "shared" and update.guarded


def test_a_block_that_is_one_instruction():
    func = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(a: T.Buffer((64, 64), "float16"), b: T.Buffer((64, 64), "float16"),
         c: T.Buffer((64, 64), "float32")):
    for i, j, k in T.grid(4, 4, 4):
        with T.sblock("mma"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            T.reads(c[vi*16:vi*16+16, vj*16:vj*16+16], a[vi*16:vi*16+16, vk*16:vk*16+16],
                    b[vk*16:vk*16+16, vj*16:vj*16+16])
            T.writes(c[vi*16:vi*16+16, vj*16:vj*16+16])
            T.evaluate(T.call_extern("int32", "mma"))
""")
    tree = read_tree(func)
    assert [(loop.kind, loop.extent) for loop in tree.loops[3:]] == [(LoopKind.TENSOR, 16)] * 2
    assert tree.statements[0].accesses[2].strides == (1024, 0, 16, 64, 1)


def test_a_symbolic_extent_is_named():
    x = te.placeholder((te.var("batch"), 4))
    with pytest.raises(InputError, match="up to batch, has no fixed extent"):
        read_tree(te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j])]))


def test_footprints_count_a_filters_overlap_once():
    tree = candidate(space_of("conv2d"), "direct/root/columns").tree
    (paths,) = paths_of_trees([tree])
    taps = [tree.loops[at].name for at in tree.statements[1].path].index("kh")
    accumulators, pixels, weights = paths.footprint[:, taps, 1]
    assert (accumulators, pixels, weights) == (4 * 16, 3 * (4 + 2) * 64, 3 * 3 * 64 * 16)


@pytest.mark.parametrize("target", [AVX2, target_of("sm_80")], ids=str)
@pytest.mark.scenario("32-bit overflow")
def test_nothing_overflows_32_bits(target):
    m, n, k = 8192, 14336, 8192
    space = space_of(f"matmul:m={m},n={n},k={k}", target)
    assert space.workload.problem.flops == 2 * m * n * k == 1_924_145_348_608
    assert "(1,924 GFLOPS)" in speed(1e6, space.workload.problem.flops)
    for sketch in space.sketches:
        batch = sketch.trees(population(sketch, np.random.default_rng(0), 50))
        update = next(s for s in batch.statements if s.template.arithmetic.multiplies)
        iterations = batch.extents[list(update.template.path)].prod(axis=0)
        assert (m * n * k <= iterations).all() and (iterations < 2 * m * n * k).all()
        features = extract(paths_of_batch(batch), len(batch), target)
        assert np.isfinite(features.loops).all() and np.isfinite(features.statements).all()
        assert (features.prior_us > 0).all() and (update.strides >= 0).all()
