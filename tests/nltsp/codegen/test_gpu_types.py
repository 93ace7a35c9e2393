"""GPU kernels for bfloat16, bytes, wide integers and packed weights, and for lookups."""

import re
from pathlib import Path

import numpy as np
import pytest

from nltsp.ir.algorithm import Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer, Const, Gather, Select, apply, cast
from nltsp.runtime.gpu.launches import plan_in
from tests.nltsp.codegen.test_accelerator_values import algorithm_of, elementwise, function
from tests.nltsp.codegen.test_gpu_kernels import assert_right
from tests.support.accelerators import Gpu, assert_gives
from tests.support.gpus import candidate_with, gpu_space, source, target_of
from tests.support.networks import file_of, part_of
from tests.support.programs import random_candidates
from tests.support.quantized import convolutional, quantized
from tests.support.sanitized import hazard
from tests.tuner.decoders.test_block_products import product_file
from tuner.backends.space import Space
from tuner.session.network.part import workloads_of

CHIPS = ["sm_80", "gfx90a", "gfx906"]
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def gpu(opencl):
    return Gpu(opencl)


def test_bfloat16_rounds_to_the_nearest_and_a_tie_to_even(gpu):
    upper = np.array([0, 1, 0x7F, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7FFF, 0xBF81, 0xFFFF], "u4")
    x = (upper[:, None] << 16 | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")).ravel()
    x = x.view("f4")
    algorithm = elementwise([lambda x: cast(cast(x, "bfloat16"), "float32")], x)
    with np.errstate(invalid="ignore"):
        assert_gives(gpu, algorithm, [x], [x.astype(DType.BFLOAT16.numpy).astype("f4")], rtol=0)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_product_is_right_with_the_warps_instructions_emulated(dtype, chip, opencl):
    space = gpu_space(f"conv2d:h=5,w=4,ci=16,co=24,bias=1,act=relu,dtype={dtype}", chip)
    assert space.sketches[0].name == "direct/tiled"
    assert_right(opencl, space, random_candidates(space, np.random.default_rng(0), 1))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "types",
    [("uint8", "int8"), *(pytest.param((t, "uint8"), marks=SLOW) for t in ("int8", "uint8"))],
)
def test_bytes_of_either_sign_are_summed_exactly_over_padding(types, chip, opencl):
    (m, n, k), rng = axes(m=18, n=20, k=68), np.random.default_rng(0)
    x, w = Buffer.of("x", types[0], 18, 64), Buffer.of("w", types[1], 68, 20)
    padded = Select((63 - k.var,), x.at(m.var, k.var), Const(7, types[0]))
    term = apply("mul", cast(padded, "int32"), cast(w.at(k.var, n.var), "int32"))
    algorithm = algorithm_of([x, w], Stage.of("y", (m, n), term, (k,)))
    a, b = (rng.integers(0, 256, [*map(int, t.shape)], "u1").view(t.dtype) for t in (x, w))
    a[0], b[:, 0] = (DType(t).least or DType(t).most for t in types)
    right = np.pad(a, [(0, 0), (0, 4)], constant_values=7).astype("i4") @ b.astype("i4")
    device = Gpu(opencl, chip)
    assert "_BYTES(\n" in device.source(device.programs(algorithm)[0][1])
    assert_gives(device, algorithm, [a, b], [right], rtol=0)


@pytest.mark.parametrize(
    ("chip", "dtype", "instruction"),
    [
        ("sm_80", "bfloat16", r"m16n8k16\.row\.col\.f32\.bf16\.bf16"),
        ("sm_80", "int8", r"m16n8k32\.row\.col\.s32\.s8\.s8"),
        ("gfx90a", "bfloat16", "v_mfma_f32_16x16x16bf16_1k"),
        ("gfx942", "int8", "v_mfma_i32_16x16x32_i8"),
        ("gfx906", "int8", "v_dot4_i32_i8"),
        pytest.param("sm_75", "bfloat16", r"fma\.rn\.f32", marks=SLOW),
        pytest.param("sm_75", "int8", r"m8n8k16\.row\.col\.s32\.s8\.s8", marks=SLOW),
        pytest.param("gfx908", "bfloat16", "v_mfma_f32_16x16x8bf16", marks=SLOW),
        pytest.param("gfx90a", "int8", "v_mfma_i32_16x16x16i8", marks=SLOW),
    ],
)
def test_the_assembly_has_the_instruction(chip, dtype, instruction, gpu_compiler):
    space = gpu_space(f"matmul:m=64,n=64,k=64,dtype={dtype}", chip)
    built = gpu_compiler(chip).build(source(space, space.default), Path("built"))
    assert re.search(instruction, built.assembly)


def test_bytes_that_no_tile_can_hold_get_plain_kernels(opencl):
    space = gpu_space("conv2d:h=7,w=6,ci=3,co=19,layout=nchw,dtype=int8")
    assert all(sketch.default.excess() is None for sketch in space.sketches)
    assert_right(opencl, space, [space.default])


@pytest.mark.parametrize("dtype", ["int8", "int64", *(pytest.param(t, marks=SLOW) for t in "BhHI")])
def test_integers_of_every_width_do_as_numpys(dtype, gpu):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    a, b = rng.integers(limits.min, limits.max, (2, 64), dtype, endpoint=True)
    b, bits = np.where(np.isin(b, [0, -1]), 3, b), (np.arange(64) % limits.bits).astype(dtype)
    names = ["add", "mul", "floordiv", "floormod", "max", "bitwisexor", "lt"]
    formulas = [function(name, 2) for name in names]
    formulas += [lambda a, _, by, op=op: apply(op, a, by) for op in ("lshift", "rshift")]
    right = [a + b, a * b, a // b, a % b, np.maximum(a, b), a ^ b, a < b, a << bits, a >> bits]
    ((_, program),) = gpu.programs(elementwise(formulas, a, b, bits))
    for ours, expected in zip(gpu.run(program, [a, b, bits]), right, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_lookup_counts_from_the_end_and_never_leaves_its_table(gpu):
    table, rows, (i, j) = (
        Buffer.of("x", "float16", 5, 8),
        Buffer.of("r", "int64", 7),
        axes(i=7, j=8),
    )
    stage = Stage.of("y", (i, j), Gather(table.at(0, j.var), 0, rows.at(i.var)))
    x, given = np.arange(40, dtype="f2").reshape(5, 8), np.array([0, 4, -1, -5, 5, 2**40, -(2**40)])
    assert_gives(gpu, algorithm_of([table, rows], stage), [x, given], [x[[0, 4, 4, 0, 4, 4, 0]]])


def test_a_team_sums_integers_exactly(gpu):
    x, (i, j) = Buffer.of("x", "int32", 3, 300), axes(i=3, j=300)
    algorithm = algorithm_of([x], Stage.of("y", (i,), x.at(i.var, j.var), (j,)))
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 300), "i4")
    assert gpu.programs(algorithm)[0][0] == "direct/rows"
    assert_gives(gpu, algorithm, [values], [values.sum(1, dtype="i4")], rtol=0)


def test_sines_and_small_powers_need_no_library(opencl, gpu_compiler):
    sizes = np.concatenate([np.geomspace(1e-40, 3e38, 4000), np.arange(4000) * np.pi / 2])
    x, device = np.array([*sizes, *-sizes, np.inf, np.nan], "f4"), Gpu(opencl, "gfx90a")
    formulas = [function("sin"), function("cos"), lambda x: apply("pow", x, Const(3, "float32"))]
    with np.errstate(all="ignore"):
        right = [np.sin(x.astype("f8")), np.cos(x.astype("f8")), x * x * x]
    assert_gives(device, algorithm := elementwise(formulas, x), [x], right, rtol=1e-6, atol=1e-37)
    text = device.source(device.programs(algorithm)[0][1])
    assert gpu_compiler("gfx90a").build(text, Path("built")).registers


@pytest.mark.parametrize(
    ("rows", "sizes", "styles"),
    [
        ("1", (128, 20, 4, 32, 0), "tiled split rows points"),
        ("2,9", (100, 24, 4, 32, 4, True), "tiled split"),
        pytest.param("3", (128, 9, 2, 64, 0, True), "tiled split rows points", marks=SLOW),
        pytest.param("20", (64, 17, 8, 16, 4), "tiled", marks=SLOW),
    ],
)
def test_weights_of_a_few_bits_are_unpacked_as_they_are_read(rows, sizes, styles, opencl):
    task = part_of(product_file(*sizes, rows=rows)).layers[-1].task
    space = Space.of(task, target_of("sm_80"))
    assert [sketch.name for sketch in space.sketches] == [f"direct/{s}" for s in styles.split()]
    assert not plan_in(source(space, space.default)).scratch
    candidates = random_candidates(space, np.random.default_rng(0), len(space.sketches))
    assert_right(opencl, space, candidates)


@pytest.mark.parametrize("chip", ["sm_80", pytest.param("gfx90a", marks=SLOW)])
def test_packed_weights_of_a_float16_network_go_to_the_matrix_instructions(chip, opencl):
    rng, node = np.random.default_rng(0), "ms.MatMulNBits<K=64, N=24, bits=4, block_size=32>"
    path = file_of(
        f"(float16[20,64] x) => (float16[] y) {{ y = {node}(x, steps, scales) }}",
        steps=rng.integers(0, 256, (24, 2, 16), "uint8"),
        scales=rng.random((24, 2)).astype("f2"),
    )
    space = Space.of(part_of(path).layers[-1].task, target_of(chip))
    assert "tensor" in str(space.default.tree)
    assert_right(opencl, space, [space.default])


def test_one_row_reads_packed_weights_by_whole_words(opencl):
    task = (
        part_of(product_file(512, 20, 4, 32, 0, rows="m"), "m=1..64").layers[-1].at({"m": 1}).task
    )
    space = Space.of(task, target_of("sm_80"))
    (rows,) = (sketch for sketch in space.sketches if sketch.name == "direct/rows")
    text = source(space, chosen := candidate_with(rows, vector=16))
    assert re.search(r"LOAD2\(u32, GLOBAL, \w+, w_ ", text)
    assert_right(opencl, space, [chosen])


@SLOW
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("spec", ["matmul:m=37,n=75,k=333", "conv2d:h=9,w=7,ci=16,co=40"])
def test_no_kernel_has_a_hazard(spec, dtype):
    space = gpu_space(f"{spec},dtype={dtype}", "sm_90")
    for candidate in random_candidates(space, np.random.default_rng(0), 3):
        assert not hazard(source(space, candidate)), candidate.decisions


@SLOW
@pytest.mark.parametrize("chip", CHIPS)
def test_every_layer_of_a_quantized_network_is_right(chip, opencl):
    for task, _ in workloads_of([part_of(quantized(convolutional(), "QDQ", "QUInt8"))]):
        space = Space.of(task, target_of(chip))
        assert_right(opencl, space, [space.default])
