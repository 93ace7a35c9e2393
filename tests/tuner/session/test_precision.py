"""Whole runs on networks in int8 and in half precision, and their checks."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import tuner
from nltsp import InputError, TuningError
from nltsp.ir.dtype import DType
from tests.support.compiling import compiled, kernel_calls
from tests.support.networks import attention, model_of, part_of, saved
from tests.support.quantized import convolutional, operand_types, quantized
from tests.support.runs import normal
from tuner.graph.quantized import dequantized
from tuner.importers.files import read_network
from tuner.session.checks import blame, check
from tuner.session.network.part import Subgraph

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")


def tuned(path, **options):
    return tuner.autotune(path, **{"trials": 0, "out": "run", "store": None} | options)


@pytest.mark.parametrize("by_layers", [False, True])
def test_a_quantized_network_passes_as_a_whole_and_layer_by_layer(by_layers):
    path = quantized(convolutional(), "QDQ", per_channel=True)
    with mock.patch.object(
        check, "is_as_near", (lambda *_: False) if by_layers else check.is_as_near
    ):
        network = tuned(path)
    right = part_of(path).original.run(x := normal(1, 3, 18, 18))[0]
    np.testing.assert_allclose(network(x), right, atol=0.02)


def test_layers_are_judged_in_their_own_order_of_axes():
    ours = np.random.default_rng(0).integers(100, 140, (4, 6, 3, 5), "uint8")
    right = ours.copy()
    right[1, 2, 0, 3] += 1
    # The original has merged our groups and channels, or split our channels into heads.
    merged = right.transpose(2, 3, 0, 1).reshape(15, 4, 6)
    np.testing.assert_array_equal(blame._reordered(merged, ours, 1e-3), [right])
    found = blame._reordered(right.transpose(0, 2, 1, 3), ours.reshape(4, 6, 15), 1e-3)
    np.testing.assert_array_equal(found, [right.reshape(4, 6, 15)])


def test_the_original_rounds_each_result_in_float16():
    text = "(float16[2,8] x, float16[2,1] m) => (float16[2,8] y) { s = Add(x, m) y = Softmax(s) }"
    inputs = normal(2, 8).astype("float16"), np.array([[0], [-65504]], "float16")
    (right,) = part_of(path := saved(model_of(text))).original.run(*inputs)
    np.testing.assert_array_equal(right[1], 1 / 8)
    np.testing.assert_allclose(tuned(path)(*inputs), right, atol=1e-3)


@pytest.mark.parametrize(("activations", "scale"), [("QUInt8", 2), ("QInt8", 1.7)])
def test_bytes_are_interpolated_as_the_quantizer_expects(activations, scale):
    text = """(float[1,3,9,9] x) => (float[] y) {
        a = Conv(x, w) b = Resize<mode="linear">(a, , scales) y = Conv(b, v) }"""
    model = model_of(text, w=(8, 3, 1, 1), v=(4, 8, 1, 1), scales=[1.0, 1, scale, scale])
    part = part_of(path := quantized(model, "QOperator", activations))
    ours, (right,) = tuned(path)(*part.examples), part.expected
    assert np.mean(ours != right) < 0.05


def test_precision_says_when_it_changes_nothing(caplog):
    tuned(quantized(convolutional(), "QDQ"), precision="bfloat16")
    report = Path("run/report.html").read_text()
    assert "changes nothing" in caplog.text and "products in bfloat16" not in report
    assert "roundings that fall the other way" in report


def test_a_zero_point_that_is_imported_wrongly_is_found():
    def padded(self, line, *rest):
        found = right(self, line, *rest)
        fill = replace(found.byte.otherwise, number=0)
        return replace(found, byte=replace(found.byte, otherwise=fill))

    right, path = dequantized.Dequantized._padded, quantized(convolutional(), "QDQ")
    with (
        mock.patch.object(dequantized.Dequantized, "_padded", padded),
        pytest.raises(TuningError, match="imported wrongly"),
    ):
        tuned(path)


def test_a_layers_check_sees_one_step():
    part = part_of(quantized(convolutional(), "QDQ"))
    layer = next(each for each in part.layers if each.task.label.startswith("conv"))
    problem, rng = layer.task.problem, np.random.default_rng(0)
    weights = dict(problem.weights)
    inputs = [
        weights.get(t.name, rng.integers(0, 256, t.shape).astype(t.dtype)) for t in problem.inputs
    ]
    (expected,) = problem.reference(inputs)
    assert np.mean(expected.slack > 0) < 0.01 and len(np.unique(expected.values)) > 50


def test_precision_lowers_only_products():
    original = read_network(saved(convolutional()), None, None, 0, 1)
    part = Subgraph.of(original, precision=DType.BFLOAT16)
    halves, depthwise = ("bfloat16",) * 2, ("float32",) * 2
    assert operand_types(part) == [halves] * 3 + [depthwise, halves]
    assert part.weights_bytes < 0.6 * part_of("net.onnx").weights_bytes


def test_precision_keeps_float32_at_the_ends_and_reports_its_error():
    path = saved(attention())
    network = tuned(path, precision="bfloat16", input_shape="b=1..2,n=1..9")
    part = part_of(path, "b=2,n=5")
    ours = network(*part.examples)
    assert ours.dtype == "float32"
    assert 1e-4 < np.abs(ours - part.expected[0]).max() / np.abs(ours).max() < 3e-2
    assert "products in bfloat16" in Path("run/report.html").read_text()


def test_precision_under_torch_compile(builds):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.GELU()), torch.randn(4, 64)
    with torch.no_grad():
        (function := compiled(model, precision=torch.bfloat16))(x)
        ours, calls = kernel_calls(function, x)
        assert calls == 1 and 1e-5 < (ours - model(x)).abs().max() < 2e-2


def test_half_precision_weights_stay_narrow():
    text = "(float16[3,64] x) => (float16[3,32] y) { y = MatMul(x, w) }"
    part = part_of(saved(model_of(text, w=normal(64, 32).astype("float16"))))
    assert operand_types(part) == [("float16",) * 2] and part.weights_bytes == 64 * 32 * 2


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        ("net.onnx", {"precision": "int8"}, "precision 'int8'.*bfloat16"),
        ("net.onnx", {"precision": "bf16", "target": "cuda"}, "for a network on the CPU"),
        ("matmul", {"precision": "bfloat16"}, "an operator takes dtype=bfloat16"),
        ("softmax:dtype=int8", {}, "dtype=int8 is impossible"),
    ],
)
def test_what_cannot_be_lowered_is_refused(workload, options, message):
    saved(convolutional())
    with pytest.raises(InputError, match=message):
        tuned(workload, **options)
