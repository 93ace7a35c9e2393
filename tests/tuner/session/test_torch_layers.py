"""The layers that a package leaves to torch: right on any stage, and by torch's own products."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.values.nodes import Buffer, apply
from tests.support import onnx_nodes
from tests.support.generated import examples
from tests.support.graphs import in_numpy
from tests.support.networks import attention, model_of, random_network, saved
from tests.support.packages import in_torch, package_in_torch
from tests.support.random_stages import RandomAlgorithm
from tests.support.runs import normal
from tuner.importers.files import read_network
from tuner.session.package.costs import operators_of
from tuner.workloads.in_torch import stage_by_stage


def read(model, shapes=None):
    return read_network(saved(model), shapes, None, 0, 1)


def exported(module, *inputs):
    torch.export.save(torch.export.export(module.eval(), inputs), "net.pt2")
    return read_network(Path("net.pt2"), None, inputs, 0, 1)


def source_of(graph, target="cuda"):
    return package_in_torch(graph, target).contents.sources["layers.py"]


def assert_is_the_original(original, limit=1e-4, target="cuda"):
    ours = in_torch(original.graph, target)(*original.examples)
    for got, right in zip(ours, original.run(*original.examples), strict=True):
        np.testing.assert_allclose(got, right, limit, limit * np.abs(right).max(initial=0))


@examples(30, 300)
@given(st.composite(lambda draw: RandomAlgorithm(draw))())
def test_random_stages_give_their_values(made):
    found = stage_by_stage(made.algorithm)(*map(torch.from_numpy, made.inputs))()
    limit = 4e-3 if any(x.dtype == "float16" for x in made.inputs) else 1e-4
    scale = np.abs(made.expected[np.isfinite(made.expected)]).max(initial=1)
    np.testing.assert_allclose(
        found.reshape(made.expected.shape), made.expected, limit, limit * scale
    )


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_is_right_at_other_sizes(seed):
    original = read(random_network(seed, "bh"), "b=1..3,h=9..24")
    network = in_torch(original.graph, ["cuda", "ascend"][seed % 2])
    for point in original.graph.ranges.sample(3):
        inputs = original.at(point).examples
        for got, right in zip(network(*inputs), original.run(*inputs), strict=True):
            np.testing.assert_allclose(got, right, 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "argmax_keepdims_random_select_last_index",
        "cumsum_2d_axis_1",
        "scatter_elements_with_duplicate_indices",
        "scatternd_max",
        "roialign_aligned_true",
        "resize_downsample_scales_cubic",
        "convinteger_with_padding",
        "div_uint16",
        "mod_mixed_sign_int32",
        "slice_neg_steps",
        "gather_elements_negative_indices",
    ],
)
def test_what_no_accelerator_has_a_kernel_for(name):
    assert onnx_nodes.outcome(onnx_nodes.cases()[f"test_{name}"], in_torch, ".") == (None, [])


def test_the_last_of_several_updates_of_a_row_stays():
    body = "(float[4,3] x, int64[5,1] i, float[5,3] u) => (float[4,3] y) { y = ScatterND(x, i, u) }"
    graph = read(model_of(body)).graph
    inputs = normal(4, 3), np.array([[1], [3], [-3], [1], [3]]), normal(5, 3)
    np.testing.assert_array_equal(in_torch(graph)(*inputs), in_numpy(graph)(*inputs))


def test_a_linear_layer_in_half_precision_is_one_operator():
    original = exported(torch.nn.Linear(24, 40).half(), torch.randn(3, 5, 24).half())
    assert re.findall(r"torch\.\w+\(|copy_", source_of(original.graph)) == ["torch.addmm("]
    assert_is_the_original(original, 2e-3)


@pytest.mark.parametrize("target", ["cuda", "ascend"])
def test_a_convolution_is_torchs_own_and_its_filters_are_laid_out_ahead_of_time(target):
    module = torch.nn.Sequential(
        torch.nn.Conv2d(8, 12, 3, stride=2, padding=2, dilation=2, groups=4), torch.nn.ReLU()
    )
    original = exported(module, torch.randn(2, 8, 11, 9))
    source = source_of(original.graph, target)
    assert re.search(r"conv2d\(.*\[2, 2\], 0, \[2, 2\], 4\)", source) and "prepared0" in source
    assert_is_the_original(original, target=target)


class Attends(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, q, k, v, *mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, *mask, **self.options)


def test_causal_grouped_attention_is_torchs_own_with_no_mask():
    inputs = torch.randn(2, 6, 200, 8), torch.randn(2, 2, 200, 8), torch.randn(2, 2, 200, 8)
    original = exported(Attends(is_causal=True, enable_gqa=True), *inputs)
    assert "enable_gqa=True, is_causal=True" in source_of(original.graph)
    assert_is_the_original(original)


def test_a_mask_is_not_repeated_for_each_head_and_may_hide_every_key():
    mask = torch.rand(2, 1, 7, 9) > 0.4
    mask[0, 0, 3] = False
    inputs = torch.randn(2, 4, 7, 8), torch.randn(2, 4, 9, 8), torch.randn(2, 4, 9, 8), mask
    original = exported(Attends(scale=0.7), *inputs)
    assert (
        "scaled_dot_product" in (source := source_of(original.graph)) and "[2, 1, 7, 9]" in source
    )
    assert_is_the_original(original)


def test_attention_that_is_written_out_keeps_its_softmax_because_torchs_own_drops_nans():
    original = read(attention(), "b=1..4,n=2..40")
    assert "scaled_dot_product" not in source_of(original.graph)
    assert_is_the_original(original)


def test_a_reduction_over_a_broadcast_is_made_in_pieces(monkeypatch):

    monkeypatch.setattr("tuner.workloads.torch_source.stages._PIECE_ELEMENTS", 2000)
    (i, j, k), a, b = (
        axes(i=50, j=30, k=20),
        Buffer.of("a", "float32", 50, 20),
        Buffer.of("b", "float32", 30, 20),
    )
    distance = apply("fabs", apply("sub", a.at(i.var, k.var), b.at(j.var, k.var)))
    stage = Stage.of("y", (i, j), distance, (k,))
    x, y = torch.randn(50, 20), torch.randn(30, 20)
    step = stage_by_stage(Algorithm("direct", (a, b), (stage.buffer,), (stage,)))(x, y)
    assert max(call.written_bytes for call in operators_of(step)[0]) <= 4 * 2000
    torch.testing.assert_close(step(), torch.cdist(x, y, 1))
