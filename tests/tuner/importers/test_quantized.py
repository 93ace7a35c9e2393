"""Quantized networks from each front end keep to integers, and give the original's results."""

import importlib

import numpy as np
import onnx
import pytest
import torch
import tvm
from tvm import relax

import tuner
from tests.support.graphs import Compiler, in_numpy
from tests.support.networks import attention, model_of, part_of, saved
from tests.support.quantized import convolutional, operand_types, quantized
from tests.support.runs import normal
from tuner.graph.layers import layers_of
from tuner.graph.quantized.pairs import paired
from tuner.session.checks.quantized import is_as_near

BYTES = ("uint8", "int8")


@pytest.fixture(scope="module")
def build(compiler, tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("kernels"))


def assert_near(build, part, inputs=None):
    inputs = inputs or part.examples
    ours, right = build(part.graph)(*inputs), part.original.run(*inputs)
    assert np.ptp(right[0]) > 0
    is_close = np.allclose(ours[0], right[0], rtol=0, atol=0.02 * np.abs(right[0]).max())
    assert is_close or is_as_near(ours, right, part.original, inputs)


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        ("QDQ", "QInt8", "QInt8", True),
        ("QOperator", "QUInt8", "QInt8", True),
        ("QDQ", "QUInt8", "QUInt8", False),
        ("QOperator", "QInt8", "QInt8", False),
        ("QOperator", "QUInt8", "QUInt8", True),
        ("dynamic", "", "QUInt8", False),
    ],
)
def test_what_the_quantizer_writes(build, form, activations, weights, per_channel):
    part = part_of(quantized(convolutional(), form, activations, weights, per_channel))
    assert operand_types(part) == [BYTES] * 5
    assert_near(build, part)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_products_of_activations_and_ranges(form):
    part = part_of(quantized(attention(), form, "QUInt8", per_channel=True), "b=1..4,n=1..20")
    assert operand_types(part).count(BYTES) == (4 if form == "dynamic" else 6)
    for sizes in ((1, 1), (2, 7)):
        assert_near(in_numpy, part, [normal(*sizes, part.examples[0].shape[-1])])


def test_activations_stay_bytes_and_layers_share_tasks():
    steps = "".join(
        f"a{n} = Conv<pads=[1,1,1,1]>(x{n}, w{n}, b) s{n} = Add(a{n}, x{n}) x{n + 1} = Relu(s{n}) "
        for n in range(4)
    )
    rng = np.random.default_rng(0)
    weights = {f"w{n}": rng.standard_normal((8, 8, 3, 3)) / 9 for n in range(4)}
    pool = "y = MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>(x4)"
    text = f"(float[1,8,6,6] x0) => (float[1,8,6,6] y) {{ {steps} {pool} }}"
    layers = part_of(quantized(model_of(text, b=(8,), **weights), "QDQ", per_channel=True)).layers
    assert {layer.task.problem.outputs[0].dtype for layer in layers[:-1]} == {"uint8"}
    convolutions = [layer for layer in layers if layer.task.label.startswith("conv")]
    assert len(convolutions) == 4 and len(layers) <= 8
    assert len({layer.task.spec for layer in convolutions[1:]}) == 1


@pytest.mark.parametrize("first", BYTES)
@pytest.mark.parametrize("second", BYTES)
def test_integer_products_are_exact_at_the_extremes(build, first, second):
    def extremes(dtype, *shape):
        ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        return ends[np.random.default_rng(len(shape)).integers(2, size=shape)]

    x, w = extremes(first, 5, 301), extremes(second, 301, 19)
    a, b = extremes(first, 5), extremes(second, 19)
    text = f"({first}[5,301] x) => (int32[5,19] y) {{ y = MatMulInteger(x, w, a, b) }}"
    original = part_of(saved(model_of(text, w=w, a=a[0], b=b)))
    right = (x.astype(int) - a[0]) @ (w.astype(int) - b)
    np.testing.assert_array_equal(build(original.graph)(x)[0], right)
    np.testing.assert_array_equal(original.original.run(x)[0], right)


@pytest.mark.parametrize(
    ("weight", "is_small"), [(64, True), (-64, True), (65, False), (-65, False)]
)
def test_only_weights_that_cannot_saturate_count_as_small(build, weight, is_small):
    text = "(uint8[2,16] x) => (int32[2,8] y) { y = MatMulInteger(x, w) }"
    part = part_of(saved(model_of(text, w=np.full((16, 8), weight, "int8"))))
    assert layers_of(graph := paired(part.graph))[0].task.spec.endswith("weights=small") == is_small
    assert (build(graph)(np.full((2, 16), 255, "uint8"))[0] == 16 * 255 * weight).all()


@pytest.mark.parametrize(
    ("first", "second", "is_small"),
    [
        ((127, 127), (-90, -100), True),
        ((127, -127), (3, 4), True),
        ((127, 127), (90, -100), False),
        ((-128, -128), (3, 4), False),
    ],
)
def test_rows_are_negated_where_that_keeps_pairs_from_saturating(build, first, second, is_small):
    rng, text = np.random.default_rng(0), "(uint8[3,128] x) => (int32[3,130] y)"
    w, x = rng.integers(-60, 60, (128, 130), "int8"), rng.integers(0, 256, (3, 128), "uint8")
    w[6:8, 1], w[6:8, 129], x[0], x[1] = first, second, 255, 0
    graph = paired(part_of(saved(model_of(text + " { y = MatMulInteger(x, w) }", w=w))).graph)
    assert layers_of(graph)[-1].task.spec.endswith("weights=small") == is_small
    np.testing.assert_array_equal(build(graph)(x)[0], x.astype("int32") @ w)


def test_scales_by_tensor_share_a_task():
    text = """(float[4,8] x) => (float[4,8] y, float[4,8] z) {
        a = MatMul(x, w) y = Mul(a, a) b = MatMul(x, v) z = Mul(b, b) }"""
    model = model_of(text, w=normal(8, 8), v=3 * normal(8, 8))
    part = part_of(quantized(model, "dynamic"))
    assert len(part.layers) - len(set(part.specs)) == 2
    assert_near(in_numpy, part)


def test_the_runtimes_fused_products(build):
    text = """(float[3,16] x) => (float[3,8] y) {
        h = com.microsoft.DynamicQuantizeMatMul(x, w, s, z, b)
        q, k, n = DynamicQuantizeLinear(h)
        y = com.microsoft.MatMulIntegerToFloat(q, v, k, s, n, z, b)
    }"""
    rng = np.random.default_rng(0)
    w, v = (rng.integers(-127, 128, (rows, 8), "int8") for rows in (16, 8))
    model = model_of(text, w=w, v=v, s=rng.random(8) / 50, z=np.zeros(8, "int8"), b=(8,))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    part = part_of(saved(model))
    assert operand_types(part) == [BYTES] * 2
    assert_near(build, part)


def test_a_tensor_of_zeros_is_quantized_dynamically(build):
    part = part_of(quantized(attention(), "dynamic"), "b=1,n=3")
    zeros = np.zeros_like(part.examples[0])
    np.testing.assert_array_equal(build(part.graph)(zeros)[0], part.original.run(zeros)[0])


class Exported(torch.nn.Module):
    """A convolution with static scales, and a linear layer with dynamic ones, as PT2E writes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.randint(-127, 128, (8, 4, 3, 3), dtype=torch.int8))
        self.register_buffer("v", torch.randint(-127, 128, (5, 8), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(8) / 500)
        self.register_buffer("zeros", torch.zeros(8, dtype=torch.int64))

    def forward(self, x):
        ops, span = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.03, 5, *span), 0.03, 5, *span)
        w = ops.dequantize_per_channel(self.w, self.scales, self.zeros, 0, *span)
        y = torch.conv2d(x, w, padding=1).relu().mean((2, 3))
        given = *ops.choose_qparams.tensor(y, -128, 127, 1e-7, torch.int8), *span
        y = ops.dequantize_per_tensor.tensor(ops.quantize_per_tensor.tensor(y, *given), *given)
        return torch.nn.functional.linear(y, ops.dequantize_per_tensor(self.v, 0.01, 0, *span))


def test_pytorchs_exported_operators(build):
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    torch.manual_seed(0)
    torch.export.save(torch.export.export(Exported(), (torch.randn(2, 4, 6, 6),)), "net.pt2")
    part = part_of("net.pt2")
    assert operand_types(part) == [BYTES] * 2
    assert_near(build, part)


def test_relaxs_operators(compiler, warm_workers):
    rng, builder = np.random.default_rng(0), relax.BlockBuilder()
    w, scales = rng.integers(-127, 128, (24, 10), "int8"), rng.random(10, "f4") / 100
    given = relax.const(0.02, "float32"), relax.const(3, "int8")
    x = relax.Var("x", relax.TensorType([5, 24], "float32"))
    with builder.function("main", [x]):
        data = relax.op.dequantize(relax.op.quantize(x, *given), *given)
        weights = map(relax.const, (w, scales, np.zeros(10, "int8")))
        builder.emit_func_output(relax.op.matmul(data, relax.op.dequantize(*weights, axis=1)))
    module = tuner.TunePass(trials=0, out="run", store=None)(builder.get())
    assert 'int8"' in module.script() and "int16" in module.script()
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    x = normal(5, 24)
    steps = np.clip(np.rint(x / np.float32(0.02)) + 3, -128, 127) - 3
    ours = machine["main"](tvm.runtime.tensor(x)).numpy()
    np.testing.assert_allclose(ours, steps * 0.02 @ (w * scales), rtol=1e-4, atol=1e-5)
