"""GPU kernels run through OpenCL, and are compiled by the vendors' compilers."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm import te, topi

from measure.gpu.checking import INSIDE, MARGIN_BYTES
from measure.sources import source_of
from measure.workers.job import add_harder, write_job
from nltsp.cost.models.model import RandomModel
from nltsp.errors import InputError
from nltsp.ir.chips.gpu import gpu_target
from nltsp.outcome import Status
from nltsp.runtime.gpu.compilers import GpuBinary
from nltsp.runtime.gpu.launches import plan_in
from scripts.data.sampling import random_spec_of
from scripts.soak import faults
from tests.support import programs
from tests.support.functions import function
from tests.support.gpus import candidate_with, gpu_space, run_all, source, target_of
from tests.support.programs import random_candidates
from tests.support.runs import MadeUpDevice, environment, search
from tuner.backends.space import Space
from tuner.workloads.spec import OPERATORS
from tuner.workloads.tir.prim_func import from_prim_func

CHIPS = ["sm_80", "gfx90a", "gfx906"]
PIPELINED = "matmul:m=40,n=72,k=200"


def assert_right(opencl, space, candidates):
    outcomes = run_all(opencl, space, [source(space, each) for each in candidates])
    pairs = zip(candidates, outcomes, strict=True)
    failed = [(c.sketch.name, c.decisions, o.reason) for c, o in pairs if o.status is not Status.OK]
    assert candidates and not failed, (space.workload.spec, space.target.chip)


def differences_of_rows(x):
    total = topi.sum(x, axis=1)
    return te.compute(total.shape, lambda i: te.if_then_else(i > 0, total[i] - total[i - 1], 0.0))


def with_the_names_of_loops():
    x, y = te.placeholder((2, 16, 32), name="batch"), te.placeholder((2, 24, 32), name="m_1")
    return te.create_prim_func([x, y, topi.nn.batch_matmul(x, y)])


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_is_right(name, opencl):
    rng = np.random.default_rng([*name.encode()])
    space = gpu_space(random_spec_of(name, rng, ["float32"]), rng.choice(CHIPS))
    assert_right(opencl, space, random_candidates(space, rng, 2))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "spec",
    [
        "conv2d:h=9,w=7,ci=16,co=40,bias=1,act=gelu",
        "conv2d_grad_input:h=9,w=6,ci=19,co=16,stride=2",
        "conv2d_grad_weight:h=12,w=11,ci=16,co=24",
    ],
)
def test_float16_is_right_with_the_warps_instructions_emulated(spec, chip, opencl):
    space = gpu_space(f"{spec},dtype=float16", chip)
    assert_right(
        opencl, space, random_candidates(space, np.random.default_rng([*chip.encode()]), 1)
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "func",
    [
        lambda: function(topi.nn.dense, (4, 2048), (768, 2048), dtype="float16"),
        lambda: function(lambda x, w, b: topi.nn.dense(x, w) + b, (1, 512), (1000, 512), (1, 1000)),
    ],
)
@pytest.mark.scenario("Awkward shapes")
def test_awkward_shapes(func, seed, opencl):
    space = Space.of(from_prim_func(func()), target_of("sm_80"))
    run, _, _ = search(space, MadeUpDevice(lambda _: 9.0), 4, seed, RandomModel(seed))
    assert_right(opencl, space, run.guesses(1))


@pytest.mark.scenario("Awkward shapes")
def test_a_product_that_tensor_cores_do_not_fit_gets_ordinary_tiles(opencl):
    def product(x, w):
        return topi.matmul(topi.cast(x, "float32"), topi.cast(w, "float32") * 3)

    func = function(product, (5, 7), (7, 3), dtype="float16")
    space = Space.of(from_prim_func(func), target_of("sm_80"))
    assert "tensor" not in str(space.default.tree)
    assert_right(opencl, space, [space.default])


@pytest.mark.parametrize(
    "func",
    [
        lambda: function(topi.sum, (50_001,)),
        lambda: function(lambda x: topi.max(x, axis=0), (700, 12)),
        lambda: function(
            lambda x, y: te.compute(x.shape, lambda i, j: te.tanh(x[i, j]) * y[j, i]),
            (6, 20),
            (20, 6),
        ),
        lambda: function(differences_of_rows, (64, 128)),
        lambda: function(lambda x: [topi.sum(x, axis=1), topi.exp(x)], (9, 40)),
        lambda: function(lambda x, w: topi.matmul(x, w), (20, 70), (70, 24), dtype="int32"),
        with_the_names_of_loops,
    ],
)
def test_reductions_and_elementwise_programs(func, opencl):
    space = Space.of(from_prim_func(func()), target_of("gfx90a"))
    assert_right(
        opencl, space, random_candidates(space, np.random.default_rng(0), len(space.sketches))
    )


@pytest.mark.parametrize(
    ("spec", "sketch", "decisions"),
    [
        ("softmax:m=2,n=30011", "direct/points", {}),
        ("layer_norm:m=1,n=262144", "direct/rows", {"team": 4, "rows": 16, "vector": 1}),
    ],
)
def test_one_threads_long_sum_keeps_to_the_error_limit(spec, sketch, decisions, opencl):
    space, job = gpu_space(spec), Path("job").absolute()
    (chosen,) = (candidate_with(e, **decisions) for e in space.sketches if e.name == sketch)
    add_harder(write_job(space.workload.problem, job, 0), job)
    outcome = opencl.measure(str(job), source(space, chosen), 0)
    assert outcome["status"] == "ok" and outcome["max_error"] < 1e-6, outcome


def test_a_long_sum_keeps_an_infinity(opencl):
    space = Space.of(
        from_prim_func(function(lambda x: topi.sum(x, 1), (2, 2000))), target_of("sm_80")
    )
    text = source(space, space.sketches[-1].default)
    x, y = np.ones((2, 2000), "f4"), np.zeros(2, "f4")
    x[0, 5], plan = np.inf, plan_in(text)
    fenced = [np.pad(array.reshape(-1).view("u1"), MARGIN_BYTES) for array in (x, y)]
    opencl.bind(
        text, {t.name: a for t, a in zip(plan.inputs + plan.outputs, fenced, strict=True)}
    )()
    assert "add_term(&" in text and fenced[1][INSIDE].view("f4").tolist() == [np.inf, 2000]


def test_a_block_of_the_most_threads_fits_opencls_stack(opencl):
    space, job = gpu_space("layer_norm:m=20,n=1024"), Path("job").absolute()
    write_job(space.workload.problem, job, 0)
    largest = source(space, candidate_with(space.sketches[0], team=64, rows=16))
    program = (
        "import sys; from measure.gpu.opencl import OpenClWorker\n"
        "OpenClWorker.builds = OpenClWorker.builds[1:]\n"
    )
    program += "print(OpenClWorker(0).measure(sys.argv[1], sys.stdin.read(), 0)['status'])"
    words = [sys.executable, "-c", program, job]
    done = subprocess.run(words, input=largest, capture_output=True, text=True, env=environment())
    assert done.stdout == "ok\n", done.stderr


def test_a_block_whose_last_warp_stores_nothing_is_not_taken_for_wrong(opencl):
    space = programs.space_of("conv2d:h=6,w=6,ci=8,co=16", gpu_target("cuda", "sm_86", "x", 20))
    assert_right(type(opencl)(0), space, [space.default])


def test_a_race_or_a_stray_write_is_caught(opencl):
    space = gpu_space(PIPELINED)
    candidate = candidate_with(space.sketches[0], stages=3, copies=2)
    right = source(space, candidate)
    body = right.rsplit("KERNEL(", 1)[1]
    start = right.removesuffix(body)
    halved = faults.half_written(candidate.program)
    planted = [
        start + body.replace("WAIT(1)", "WAIT(2)"),
        start + body.replace("BARRIER();", ""),
        start + body.replace("const int", "out_[-1] = 0; const int", 1),
        source_of(halved, space.workload.problem, space.target),
    ]
    statuses = [outcome.status for outcome in run_all(opencl, space, [right, *planted])]
    assert statuses == [Status.OK] + [Status.WRONG] * len(planted)


@pytest.mark.scenario("Wrong output")
def test_a_wrong_lane_of_the_tensor_cores_is_caught(opencl):
    space = gpu_space(f"{PIPELINED},dtype=float16")
    right = source(space, space.default)
    swapped = re.sub(r"(MMA\(\n)(.*\n)(.*\n)", r"\1\3\2", right)
    assert [o.status for o in run_all(opencl, space, [right, swapped])] == [Status.OK, Status.WRONG]


@pytest.mark.parametrize(
    ("chip", "instructions"),
    [
        ("sm_75", [r"mma\.sync\.aligned\.m16n8k8"]),
        ("sm_90", [r"mma\.sync\.aligned\.m16n8k16", r"ld\.shared\.v4"]),
        ("gfx906", ["v_dot2_f32_f16"]),
        ("gfx90a", ["v_mfma_f32_16x16x16f16", "ds_read_b128"]),
        ("gfx942", ["v_mfma_f32_16x16x16_f16"]),
    ],
)
def test_the_assembly_has_the_matrix_instructions(chip, instructions, gpu_compiler):
    space = gpu_space("conv2d:h=14,w=14,dtype=float16", chip)
    built = gpu_compiler(chip).build(source(space, space.default), Path("built"))
    assert all(re.search(each, built.assembly) for each in instructions)
    assert built.binary.read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("chip", "kib"),
    [("sm_87", 163), ("sm_103", 227), ("sm_110", 227), ("sm_121", 99), ("gfx950", 160)],
)
def test_newer_chips_use_their_own_shared_memory(chip, kib, gpu_compiler):
    space = gpu_space("matmul:m=2048,n=2048,k=512,dtype=float16", chip)
    sources = [source(space, c) for c in random_candidates(space, np.random.default_rng(0), 24)]
    (limit,) = (each for each in space.sketches[0].limits if each.resource == "shared memory")
    assert limit.available == kib << 10
    largest = max(sources, key=lambda text: plan_in(text).calls[0].shared_bytes)
    assert isinstance(gpu_compiler(chip).build(largest, Path("built")), GpuBinary)


def test_a_gpu_of_nvidias_that_is_not_listed_gets_what_all_of_them_have(gpu_compiler):
    target = gpu_target("cuda", "sm_88", "A later GPU", 12)
    space = programs.space_of("matmul:dtype=float16", target)
    built = gpu_compiler("sm_88").build(source(space, space.default), Path("built"))
    assert ".target sm_88" in built.assembly and "mma.sync" in built.assembly
    for kind, chip in [("cuda", "sm_70"), ("rocm", "gfx1100")]:
        with pytest.raises(InputError, match="unknown"):
            gpu_target(kind, chip, "Another GPU")


@pytest.mark.parametrize("chip", ["sm_80", "gfx90a"])
def test_a_sample_compiles_within_the_limits(chip, gpu_compiler):
    rng, sources = np.random.default_rng(0), []
    for spec in ("attention:dtype=float16", "matmul:act=gelu", "depthwise_conv2d", "layer_norm"):
        space = gpu_space(spec, chip)
        sources += [source(space, each) for each in random_candidates(space, rng, 1)]
    results = [*gpu_compiler(chip).build_all(sources, Path("built"))]
    assert all(isinstance(each, GpuBinary) and 0 < each.registers < 256 for each in results), (
        results
    )


@pytest.mark.parametrize("chip", ["sm_80", "gfx90a"])
def test_a_kernel_that_spills_is_illegal(chip, gpu_compiler):
    space = gpu_space(PIPELINED, chip)
    indexed = "volatile f32 many[900]; many[THREAD] = 1; out_[0] = many[BLOCK]; const int"
    start, body = source(space, space.default).rsplit("KERNEL(", 1)
    failure = gpu_compiler(chip).build(
        f"{start}KERNEL({body.replace('const int', indexed, 1)}", Path("built")
    )
    assert failure.status is Status.ILLEGAL and "registers: needs" in failure.reason


def test_the_stack_frame_of_a_sine_is_no_spill(gpu_compiler):
    space = Space.of(from_prim_func(function(topi.sin, (64, 64))), target_of("sm_90"))
    assert isinstance(gpu_compiler("sm_90").build(source(space, space.default), Path()), GpuBinary)


@pytest.mark.scenario("Device limits")
def test_tiles_too_large_for_shared_memory_are_dropped_with_the_sizes():
    sketch = gpu_space("conv2d:h=64,w=64,ci=256,co=256,layout=nchw", "gfx90a").sketches[0]
    large = candidate_with(sketch, row_tiles=16, row_warps=2, column_tiles=8, depth=32, stages=2)
    assert large.excess() == "shared memory: needs 96 KiB, has 64 KiB"
    assert sketch.default.excess() is None
