"""Attention is found however it is written, and every sketch gives what the original gives."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as fused
from tvm import te

import tuner
from measure.checks.compare import max_error
from nltsp import InputError
from nltsp.records.log import RecordLog
from nltsp.runtime.plan import size_bytes
from nltsp.runtime.planning import plan_of
from tests.support.graphs import Compiler, in_numpy, with_kernels
from tests.support.networks import model_of, part_of, saved
from tests.support.programs import assert_kernels_are_right, random_candidates, space_of
from tuner.algorithms.attention.finding import attention_of
from tuner.algorithms.attention.masks import without_band
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.graph.layers import layers_of
from tuner.graph.reference import AlgorithmReference
from tuner.importers.files import read_network
from tuner.workloads.spec import parse_spec

LEAST = torch.finfo(torch.float32).min
QUERIES, KEYS = 19, 83


def written_out(q, k, v, masked=lambda scores: scores):
    k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    scores = masked(q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1]))
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def flattened(q, k, v, seen):
    k, v = (x.repeat_interleave(2, 1).flatten(0, 1) for x in (k, v))
    shares = torch.bmm(q.flatten(0, 1), k.transpose(1, 2) * 0.3).softmax(-1)
    return torch.bmm(shares, v).view(2, 4, QUERIES, -1).transpose(1, 2).flatten(2)


def normalised_last(q, k, v, seen):
    scores = q[:, :2] @ k.transpose(-1, -2)
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers @ v / powers.sum(-1, keepdim=True)


def nans_are_zeros(q, k, v, seen):
    shares = (q[:, :2] @ k.transpose(-1, -2)).masked_fill(~seen, -math.inf).softmax(-1)
    return torch.where(shares.isnan(), 0, shares) @ v


def distances():
    return torch.arange(QUERIES)[:, None] + (KEYS - QUERIES) - torch.arange(KEYS)


def with_mask(masked):
    return lambda q, k, v, seen: written_out(q, k, v, lambda scores: masked(scores, seen))


FORMS = {
    "causal": lambda q, k, v, seen: fused(q, k, v, is_causal=True, enable_gqa=True),
    "boolean": lambda q, k, v, seen: fused(q, k, v, seen, enable_gqa=True),
    "padding": lambda q, k, v, seen: fused(q, k, v, seen[:, :, :1], enable_gqa=True),
    "window": with_mask(
        lambda s, _: s.masked_fill((distances() < 0) | (distances() > 9), -math.inf)
    ),
    "infinite": with_mask(lambda s, seen: s.masked_fill(~seen, -math.inf)),
    "least": with_mask(lambda s, seen: s + (1 - seen.float()) * LEAST),
    "both": with_mask(
        lambda s, seen: (s + (1 - seen[:, :, 1:2].float()) * LEAST).masked_fill(
            distances() < 0, -math.inf
        )
    ),
    "capped": with_mask(lambda s, seen: 3 * (s / 3).tanh() - 0.1 * distances().abs()),
    "NaNs are zeros": nans_are_zeros,
    "flattened": flattened,
    "normalised last": normalised_last,
}


def graph_of(function, *inputs):
    module = type("Form", (torch.nn.Module,), {"forward": lambda _, *given: function(*given)})()
    torch.export.save(torch.export.export(module, inputs), "form.pt2")
    return part_of("form.pt2").graph


def operands(dtype=torch.float32):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 4, QUERIES, 12), torch.randn(2, 2, 2, KEYS, 12)
    seen = torch.rand(2, 1, QUERIES, KEYS) < 0.7
    # Whole blocks are hidden at both ends, and some queries see nothing at all.
    seen[0, ..., :40] = seen[0, ..., 61:] = seen[1, :, 1, :70] = seen[1, :, 0] = False
    return q.to(dtype), k.to(dtype), v.to(dtype), seen


def attention_in(graph):
    (layer,) = (k for k in layers_of(graph) if k.task.spec.startswith("layer.attention"))
    return layer


def results_of_each_sketch(graph, inputs, folder):
    target, rng = resolve_target("cpu", 1), np.random.default_rng(0)
    build, task = Compiler(folder, target), attention_in(graph).task
    space = Space.of(task.at(dict.fromkeys(task.algorithm.dimensions, 50)), target)
    assert {sketch.family for sketch in space.sketches} == {"online"}
    for candidate in random_candidates(space, rng, len(space.sketches)):

        def kernel_of(layer, program=candidate.program):
            is_own = layer.task.unsized.spec == task.spec
            return is_own and build.kernel(program, layer.task.problem)

        yield with_kernels(graph, kernel_of)(*inputs)[0]


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("queries", [QUERIES, 2])
def test_each_form_is_one_kernel_that_gives_pytorchs_results(form, queries, tmp_path, monkeypatch):
    inputs = operands()
    if queries < QUERIES:
        inputs = inputs[0][:, :, :queries].clone(), *inputs[1:3], inputs[3][:, :, :queries].clone()
        monkeypatch.setitem(globals(), "QUERIES", queries)
    graph, right = graph_of(FORMS[form], *inputs), FORMS[form](*inputs).numpy()
    others = [k.task.problem.outputs[0] for k in layers_of(graph)[:-1]]
    assert all(tensor.size <= 2 * KEYS for tensor in others), "a mask or a copy is stored"
    assert np.isnan(right).any() == (form == "infinite")
    for ours in results_of_each_sketch(graph, [x.numpy() for x in inputs], tmp_path):
        np.testing.assert_allclose(ours, right, atol=2e-5)


@pytest.mark.usefixtures("compiler")
def test_attention_in_half_precision(tmp_path):
    inputs = operands(torch.float16)
    graph = graph_of(FORMS["boolean"], *inputs)
    for ours in results_of_each_sketch(graph, [x.numpy() for x in inputs], tmp_path):
        np.testing.assert_allclose(ours, FORMS["boolean"](*inputs).numpy(), atol=4e-3)


@pytest.mark.parametrize(("form", "edges"), [("causal", 1), ("window", 2), ("both", 1)])
def test_a_mask_by_position_bounds_the_keys(form, edges):
    attention = attention_of(attention_in(graph_of(FORMS[form], *operands())).task.algorithm)
    assert len(without_band(attention.score)[1]) == edges


def test_a_bias_that_is_gathered_from_another_product_is_no_obstacle():
    def relative(q, k, v, seen):
        places = (distances() + QUERIES).expand(2, 2, -1, -1)
        bias = (q[:, :2] @ k.repeat(1, 1, 2, 1).transpose(-1, -2)).gather(-1, places)
        return (q[:, :2] @ k.transpose(-1, -2) + bias).softmax(-1) @ v

    inputs = operands()
    attention_in(graph := graph_of(relative, *inputs))
    (ours,) = in_numpy(graph)(*(x.numpy() for x in inputs))
    np.testing.assert_allclose(ours, relative(*inputs), atol=2e-5)


@pytest.mark.usefixtures("compiler", "warm_workers")
def test_the_check_takes_a_kernel_that_skips_masked_keys():
    q, k, v, seen = operands()
    inputs = q[:, :, 2:3].clone(), k, v, seen[:, :, 2:3].clone()
    graph_of(FORMS["boolean"], *inputs)
    network = tuner.autotune("form.pt2", inputs=inputs, trials=0, out="run", store=None)
    right, k[0, :, -1], v[0, :, -1] = FORMS["boolean"](*inputs), math.nan, math.inf
    torch.testing.assert_close(network(*inputs), right, atol=2e-5, rtol=0)


def test_attention_whose_shares_are_wanted_too_stays_apart():
    def both(q, k, v, seen):
        shares = (q[:, :2] @ k.transpose(-1, -2)).softmax(-1)
        return shares @ v, shares

    assert not any("attention" in k.task.spec for k in layers_of(graph_of(both, *operands())))


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    "node",
    [
        "y = Attention<is_causal=1>(q, k, v)",
        "y = Attention<softcap=2.0>(q, k, v, seen)",
    ],
)
def test_onnx_attention_over_long_ranges(node, tmp_path):
    text = f"""(float[1,4,m,8] q, float[1,2,n,8] k, float[1,2,n,8] v, bool[m,n] seen)
        => (float[] y) {{ {node} }}"""
    original = read_network(saved(model_of(text, 23)), "m=1..64,n=1..9000", None, 0, 1)
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((1, h, n, 8), "f4") for h, n in ((4, 21), (2, 150), (2, 150))]
    inputs.append(rng.random((21, 150)) < np.linspace(1, -1, 150))
    for ours in results_of_each_sketch(original.graph, inputs, tmp_path):
        np.testing.assert_allclose(ours, original.run(*inputs)[0], atol=2e-5)


@pytest.mark.usefixtures("compiler", "warm_workers")
@pytest.mark.parametrize(
    "keys",
    [
        "b=6,m=37,n=90,d=20,group=3,causal=1",
        "b=4,m=8,n=20,d=8,group=2",
        "b=1,m=40,n=3,d=20000",
        "b=14,m=1,n=131,d=7,group=7,dtype=bfloat16",
        "b=2,m=1..40,n=1..33,d=16,causal=1,dtype=float64",
    ],
)
def test_the_named_operator(keys):
    space = space_of(f"attention:{keys}", resolve_target("cpu", 2))
    assert_kernels_are_right(space, np.random.default_rng(0), 3)


@pytest.mark.usefixtures("compiler", "warm_workers")
def test_a_prim_func_gets_the_same_kernel():
    q, k, v = (te.placeholder((3, 21, 8), name=name) for name in "qkv")
    d, a, b, c = (te.reduce_axis((0, n), name) for n, name in ((8, "d"), *[(21, "k")] * 3))
    dots = te.compute((3, 21, 21), lambda h, m, n: te.sum(q[h, m, d] * k[h, n, d], d), "dots")
    peak = te.compute((3, 21), lambda h, m: te.max(dots[h, m, a], a), "peak")
    power = te.compute(dots.shape, lambda h, m, n: te.exp(dots[h, m, n] - peak[h, m]), "power")
    total = te.compute((3, 21), lambda h, m: te.sum(power[h, m, b], b), "total")
    shares = te.compute(dots.shape, lambda h, m, n: power[h, m, n] / total[h, m], "shares")
    y = te.compute(q.shape, lambda h, e, v_: te.sum(shares[h, e, c] * v[h, c, v_], c), "y")
    kernel = tuner.autotune(te.create_prim_func([q, k, v, y]), trials=6, out="run", store=None)
    assert {record.sketch[:6] for record in RecordLog(Path("run/records.jsonl")).read()} == {
        "online"
    }
    operands = torch.randn(3, 3, 21, 8)
    torch.testing.assert_close(kernel(*operands), fused(*operands, scale=1), atol=2e-5, rtol=0)


def test_the_named_operator_needs_no_memory_for_each_pair_of_tokens():
    spec = "attention:b=32,m=65536,n=65536,causal=1"
    parse_spec(spec, memory_bytes=8 << 30)
    for sketch in space_of(spec).sketches:
        plan = plan_of(sketch.default.program)
        assert size_bytes(plan.scratch) + plan.stack_bytes < 1 << 20


def test_new_keys_change_no_name_and_are_checked():
    assert (
        parse_spec("attention:group=1,causal=0").spec
        == "attention:b=12,m=128,n=128,d=64,dtype=float32"
    )
    with pytest.raises(InputError, match="group=5 does not divide b=12"):
        parse_spec("attention:group=5")


def test_a_constant_mask_that_is_alike_for_a_whole_batch_bounds_the_keys():
    def edges(mask):
        graph = graph_of(lambda q, k, v: fused(q, k, v, mask, enable_gqa=True), *operands()[:3])
        return len(without_band(attention_of(attention_in(graph).task.algorithm).score)[1])

    mask = torch.zeros(2, 1, QUERIES, KEYS).masked_fill(distances() < 0, -math.inf)
    assert edges(mask) == 1
    mask[1, 0, 3, 0] = -math.inf
    assert edges(mask) == 0


@pytest.mark.usefixtures("compiler")
def test_a_rotary_embedding_is_one_layer(tmp_path):
    def rotary(x, cos, sin):
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    inputs = torch.randn(2, 3, 7, 64), torch.randn(7, 64), torch.randn(7, 64)
    graph = graph_of(rotary, *inputs)
    assert len(layers_of(graph)) == 1
    (ours,) = Compiler(tmp_path)(graph)(*(x.numpy() for x in inputs))
    np.testing.assert_allclose(ours, rotary(*inputs).numpy(), atol=1e-5)


def test_the_check_allows_for_scores_that_a_mask_rounds_away_in_float16():
    def masked(q, k, v, seen):
        return written_out(q, k, v, lambda s: s + torch.where(seen, 0, -65504).half())

    task, rng = (
        attention_in(graph_of(masked, *operands(torch.float16))).task,
        np.random.default_rng(0),
    )
    # No query sees any key.
    inputs = [
        (rng.normal(size=t.shape) * t.dtype.is_float).astype(t.dtype) for t in task.problem.inputs
    ]
    (as_written,) = AlgorithmReference(task.algorithm, wide=False)(inputs)
    assert max_error(as_written.values, *task.problem.reference(inputs)) < 5e-3
