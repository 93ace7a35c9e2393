"""Products with weights of a few bits in blocks, which stay packed."""

import numpy as np
import onnx
import pytest

import tuner
from measure.checks.inputs import InputKind
from measure.checks.verify import Case
from nltsp.ir.chips.cpu import cpu_target
from nltsp.runtime.plan import size_bytes
from nltsp.runtime.planning import plan_of
from nltsp.schedule.intrinsics import INTRINSICS
from tests.support.graphs import in_numpy
from tests.support.instructions import compiler_for, target_for
from tests.support.networks import file_of, part_of
from tests.support.programs import AVX2, assert_trees_agree, random_candidates
from tuner.backends.space import Space
from tuner.importers.files import read_network
from tuner.importers.onnx import evaluators
from tuner.importers.onnx import original as onnx_original
from tuner.session.checks import check

RNG = np.random.default_rng(0)


def product_file(depth, columns, bits, block, level, has_zeros=False, rows="2,m", after=""):
    blocks = -(-depth // block)
    attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
    text = f"""(float[{rows},{depth}] x) => (float[] y) {{
        z = ms.MatMulNBits<{attributes}>(x, steps, scales{", zeros" * has_zeros})
        {after or "y = Relu(z)"}
    }}"""
    return file_of(
        text,
        steps=RNG.integers(0, 256, (columns, blocks, block * bits // 8), "uint8"),
        zeros=RNG.integers(0, 256, (columns, -(-blocks * bits // 8)), "uint8"),
        scales=RNG.random((columns, blocks)) / 9
        if has_zeros
        else RNG.integers(1, 9, (columns, blocks)) / 64,
        gain=(columns,),
    )


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("maddubs256", (96, 37, 4, 32, 4)),
        ("maddubs256", (70, 9, 4, 16, 4, True)),
        ("maddubs256", (256, 20, 2, 128, 4, True)),
        ("maddubs256", (64, 17, 8, 64, 4)),
        ("maddubs256", (100, 21, 4, 64, 0, True)),
        ("maddubs256", (32, 8, 8, 16, 1)),
        ("madd128", (64, 9, 4, 32, 4)),
        ("maddubs512", (64, 33, 4, 32, 4)),
        ("vnni256", (64, 17, 8, 32, 4, True)),
        ("vnni512", (128, 40, 4, 64, 4)),
    ],
)
def test_every_sketch_is_right_at_the_extremes(name, sizes, tmp_path):
    if cpu_target().chip == "neon":
        pytest.skip("needs an x86 CPU")
    layer = part_of(product_file(*sizes), "m=1..64").layers[-1].at({"m": 7})
    space, problem = Space.of(layer.task, target_for(INTRINSICS[name])), layer.task.problem
    assert {sketch.family for sketch in space.sketches} == {"blocks"}
    inputs = [tensor.empty() for tensor in problem.inputs]
    with compiler_for(INTRINSICS[name], tmp_path) as build:
        for candidate in random_candidates(space, RNG, 2):
            run = build.kernel(candidate.program, problem)
            case = Case(problem, inputs, 0, InputKind.WIDE)
            assert not isinstance(case.verdict(run(inputs)), str), candidate.decisions
            for x in (x for x in inputs if x.dtype.itemsize == 1):
                x[...] = -128 if x.dtype == "int8" else 255
            (right,) = problem.reference(inputs)
            np.testing.assert_allclose(run(inputs)[0].ravel(), right.values.ravel(), 1e-4, 1e-3)


def test_trees_are_those_of_the_programs():
    task = part_of(product_file(128, 48, 4, 64, 4, rows="12")).layers[-1].task
    assert_trees_agree(Space.of(task, AVX2), RNG)


def test_weights_stay_packed_and_scales_are_as_narrow_as_is_exact():
    task = part_of(product_file(512, 256, 4, 32, 4, rows="1")).layers[-1].task
    plan = plan_of(Space.of(task, AVX2).default.program)
    assert size_bytes(plan.weights) == 512 * 256 // 2 + 2 * 512 * 256 // 32


@pytest.mark.parametrize(("level", "rounds"), [(0, False), (3, False), (4, True)])
def test_rows_are_rounded_only_where_the_file_allows(level, rounds):
    original = read_network(product_file(96, 16, 4, 32, level, rows="5"), None, None, 0, 1)
    (x,) = original.examples
    x[0, :32] = 0
    (ours,), (right,), (theirs,) = (
        run(x) for run in (in_numpy(original.graph), original.run, original.timed)
    )
    assert (np.abs(ours - right).max() > 1e-4) == rounds
    assert np.linalg.norm(ours - right) <= 1.05 * np.linalg.norm(theirs - right) + 1e-4


@pytest.mark.usefixtures("compiler", "warm_workers")
def test_rounded_rows_pass_the_check_layer_by_layer(monkeypatch):
    monkeypatch.setattr(check, "is_as_near", lambda *given: False)
    after = "y = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(z, x, gain)"
    path = product_file(64, 64, 4, 32, 4, rows="1,3", after=after)
    network = tuner.autotune(path, trials=0, out="run", store=None)
    x = RNG.standard_normal((1, 3, 64), "f4")
    np.testing.assert_allclose(network(x), part_of(path).original.run(x)[0], atol=0.02)


def test_a_large_original_packs_only_narrow_weights():
    narrow = onnx.load(product_file(64, 16, 4, 32, 4))
    floats = onnx.load(file_of("(float[2,8] x) => (float[] y) { y = MatMul(x, w) }", w=(8, 8)))
    key = "session.disable_prepacking"
    assert evaluators.literal_options(1, floats).get_session_config_entry(key) == "1"
    with pytest.raises(RuntimeError, match=key):
        evaluators.literal_options(1, narrow).get_session_config_entry(key)


@pytest.mark.usefixtures("compiler", "warm_workers")
def test_a_large_original_is_not_opened_again_for_each_input_of_the_check(monkeypatch):
    for module in (check, onnx_original):
        monkeypatch.setattr(module, "LARGE_BYTES", 0)
    opened, session = [], evaluators.session

    def counted(path, threads, is_exact):
        opened.append(is_exact)
        return session(path, threads, is_exact)

    monkeypatch.setattr(evaluators, "session", counted)
    tuner.autotune(product_file(64, 64, 4, 32, 4, rows="3"), trials=0, out="run", store=None)
    assert opened.count(True) == 1
