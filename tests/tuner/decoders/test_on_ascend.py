"""A decoder's operators as Ascend kernels, in the vendor's compiler and interpreter."""

from contextlib import closing

import numpy as np
import pytest
import torch
from torch.nn import functional

from measure.ascend import estimate
from measure.ascend.device import VendorPools
from nltsp.codegen.triton.source import launches
from nltsp.runtime.planning import plan_of
from tests.support.ascend_layers import TARGET, AscendLayers
from tests.support.graphs import in_numpy
from tests.support.networks import part_of
from tests.support.programs import space_of
from tests.support.quantized import convolutional, quantized
from tests.tuner.decoders.test_attention import FORMS, graph_of, operands
from tests.tuner.decoders.test_block_products import product_file


@pytest.fixture(scope="module")
def pools(ascend_tools, warm_workers, tmp_path_factory):
    with closing(VendorPools(ascend_tools, TARGET, tmp_path_factory.mktemp("npu"), 1 << 24)) as own:
        yield own


def assert_as_in_torch(layers, function, *inputs, atol=0):
    (ours,) = layers(graph_of(function, *inputs))(*(x.numpy() for x in inputs))
    np.testing.assert_allclose(ours, function(*inputs).numpy(), 1e-5 * bool(atol), atol)
    assert not layers.refused


def named(word):
    return lambda sketches: next((s for s in sketches if word in s.name), sketches[0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sweep
def test_each_form_of_attention_is_one_kernel(form, pools):
    layers = AscendLayers(pools, np.random.default_rng(1))
    assert_as_in_torch(layers, FORMS[form], *operands(), atol=2e-5)
    assert layers.sketches["online/masked"] == 1 and not layers.illegal


@pytest.mark.parametrize("word", ["masked", "peeled"])
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (1, 70), (90, 33)])
@pytest.mark.sweep
def test_causal_attention_of_one_tuning_at_any_length(word, queries, keys, pools):
    class Causal(torch.nn.Module):
        def forward(self, q, k, v):
            m, n = q.shape[2], k.shape[2]
            seen = torch.arange(n) <= torch.arange(m)[:, None] + (n - m)
            return functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)

    def draw(m, n):
        return torch.randn(1, 4, m, 24).half(), *(torch.randn(1, 2, n, 24).half() for _ in "kv")

    m, n = (torch.export.Dim(name, min=1, max=512) for name in "mn")
    exported = torch.export.export(Causal(), draw(5, 9), dynamic_shapes=[{2: m}, {2: n}, {2: n}])
    torch.export.save(exported, "causal.pt2")
    layers, inputs = (
        AscendLayers(pools, np.random.default_rng(queries), named(word)),
        draw(queries, keys),
    )
    (ours,) = layers(part_of("causal.pt2").graph)(*(x.numpy() for x in inputs))
    np.testing.assert_allclose(ours, Causal()(*inputs).numpy(), atol=4e-3)
    assert [*layers.sketches] == [f"online/{word}"]


def test_causal_attention_stores_no_scores_and_skips_the_hidden_keys():
    def time_us(causal):
        space = space_of(
            f"attention:b=32,m=4096,n=4096,d=128,causal={causal},dtype=float16", TARGET
        )
        assert not any(plan_of(sketch.default.program).scratch for sketch in space.sketches)
        return estimate.time_us(launches(space.default.program, TARGET), TARGET.chip)

    assert time_us(causal=1) < 0.7 * time_us(causal=0)


def rotary(x, cos, sin):
    return x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin


def rms_norm(x, gain):
    return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


LAYERS = {
    "rotary": (rotary, (2, 3, 19, 24), (19, 24), (19, 24)),
    "rms norm": (rms_norm, (2, 19, 200), (200,)),
    "swiglu": (lambda x, a, b: functional.silu(x @ a) * (x @ b), (19, 40), (40, 72), (40, 72)),
    "nested choices": (torch.block_diag, (2, 3), (4, 1), (3, 5)),
    "positions": (lambda x: (torch.arange(7)[:, None] * 1e4**-x).sin().trunc(), (12,)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_decoders_layers(name, pools):
    function, *shapes = LAYERS[name]
    torch.manual_seed(0)
    layers = AscendLayers(pools)
    assert_as_in_torch(layers, function, *map(torch.randn, shapes), atol=2e-4)
    assert not layers.illegal


INTEGERS = {
    "lookup": lambda a, b: torch.arange(3000.0).view(100, 30)[a % 200 - 100] + b[:, None].sign(),
    "pairs": lambda a, b: (a[:, None] < b) * 1 + (a[:, None] == b) * 2,
    "flooring": lambda a, b: (a // (b | 1)) ^ (a % (b | 1)),
    "wrapping": lambda a, b: (a.char() * b.char() >> 1).long() + (a.byte() + b.byte()).sum(),
    "truths": lambda a, b: torch.minimum(a > 0, b > 0) | (a < -9)[:, None],
    "choices": lambda a, b: torch.block_diag(a[:6].view(2, 3), b[None, :4], a[6:, None]),
    "extremes": lambda a, b: torch.where(a > b, a, 2**40).amin() + (a != b).any(),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_are_exact_over_their_whole_range(name, pools):
    a = torch.tensor([0, 1, -1, 77, -300, 2**22, 2**24 + 1, 2**44 - 1, 2**62 + 1, -(2**62) - 1])
    layers = AscendLayers(pools)
    assert_as_in_torch(layers, INTEGERS[name], a, torch.cat([a[5:] - 1, a[:5].flip(0)]))
    assert not layers.illegal


@pytest.mark.parametrize(
    ("order", "sizes", "rows"),
    [
        ("turned", (200, 37, 4, 32, 0, True), "2,9"),
        ("sorted", (96, 20, 4, 32, 4), "1"),
        ("sorted", (256, 20, 2, 128, 0, True), "3"),
        ("turned", (64, 17, 8, 16, 4), "40"),
    ],
)
@pytest.mark.sweep
def test_weights_of_a_few_bits_are_unpacked_on_the_chip(order, sizes, rows, pools):
    part, layers = part_of(product_file(*sizes, rows=rows)), AscendLayers(pools, pick=named(order))
    (ours,), (right,) = (run(part.graph)(*part.examples) for run in (layers, in_numpy))
    np.testing.assert_allclose(ours, right, atol=1e-4 * np.abs(right).max())
    assert layers.sketches[f"packed/{order}"] == 1 and not (layers.refused or layers.illegal)


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
@pytest.mark.sweep
def test_a_quantized_network_multiplies_bytes_on_the_cube(weights, pools):
    path, layers = quantized(convolutional(), "QDQ", "QUInt8", weights), AscendLayers(pools)
    part = part_of(path)
    (ours,), (right,) = (run(part.graph)(*part.examples) for run in (layers, in_numpy))
    np.testing.assert_array_equal(ours, right)
    assert any(name.endswith("cube") for name in layers.sketches) and not layers.refused
