"""Inductor's GPU kernels, and their alignment with an eager graph. These run the real Inductor."""

import dataclasses
import logging
import operator
import time

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from nltsp.errors import TuningError
from tuner.training.evidence.alignment import align
from tuner.training.evidence.flow import Evidence, FlowNode, GpuKernel, Role, role_of
from tuner.training.evidence.inductor import gpu_evidence

REDUCING = ("sum", "mean", "norm", "softmax", "nll_loss_forward")


class Block(nn.Module):
    def __init__(self, width=64, heads=4, length=32):
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 2 * width) for _ in range(2))
        self.down = nn.Linear(2 * width, width)
        self.future = torch.ones(length, length, dtype=torch.bool).triu(1)

    def forward(self, x):
        h = self.first(x)
        q, k, v = (
            each.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for each in (self.q(h).sin(), self.k(h).cos(), self.v(h).tanh())
        )
        scores = (q @ k.transpose(2, 3) / 4).masked_fill(self.future, -1e9)
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        x = x + functional.dropout(self.out(mixed), 0.1)
        h = self.second(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


def step_of(module, x):
    state = dict(module.named_parameters()) | dict(module.named_buffers())

    def loss(x, *values):
        given = dict(zip(state, values, strict=True))
        return torch.func.functional_call(module, given, (x,)).square().mean()

    return loss, [x, *state.values()]


def record(loss, inputs):
    """Eager's graph, and the name of each node."""

    def both(*values):
        return torch.autograd.grad(loss(*values), [each for each in values if each.requires_grad])

    def size(node):
        values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
        return max((each.numel() for each in values if each is not None), default=0)

    graph = make_fx(both, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs).graph
    nodes, names, places, backward = [], [], {}, False
    for node in graph.nodes:
        name = getattr(node.target, "__name__", node.op).partition(".")[0]
        reads = tuple(places[each] for each in node.all_input_nodes if each in places)
        view = getattr(node.target, "is_view", False) or name == "_unsafe_view"
        if view or node.target is operator.getitem:
            places |= dict.fromkeys([node], reads[0]) if reads else {}
        elif node.op in ("placeholder", "call_function"):
            backward |= name == "ones_like"
            role = Role.INPUT if node.op == "placeholder" else role_of(name)
            reduces = any(word in name for word in REDUCING)
            elements = max(map(size, node.all_input_nodes if reduces else [node]))
            places[node] = len(nodes)
            nodes.append(
                FlowNode(role, backward, () if "_like" in name else reads, elements, reduces)
            )
            names.append(name)
    return nodes, names


def aligned(evidence, loss, inputs):
    """For each eager operator, the kernel of each of its calls."""
    nodes, names = record(loss, inputs)
    found = {}
    for node, name, at in zip(nodes, names, align(nodes, evidence), strict=True):
        found.setdefault(name, []).append(None if at is None else evidence.kernels[at])
        assert at is None or evidence.kernels[at].backward == node.backward
    return found


@pytest.fixture(scope="module")
def block():
    step = step_of(Block(), torch.randn(2, 32, 64))
    evidence = gpu_evidence(*step)
    return evidence, aligned(evidence, *step)


def test_a_block_is_a_few_kernels_each_way(block):
    evidence, _ = block
    assert 8 <= sum(not kernel.backward for kernel in evidence.kernels) <= 13
    assert 10 <= sum(kernel.backward for kernel in evidence.kernels) <= 17
    assert [each.operators for each in evidence.kernels if not each.generated] == [
        ("inductor_seeds",)
    ]
    assert sum(node.role is Role.PRODUCT for node in evidence.nodes) == 27


def test_data_flows_from_the_inputs_into_the_backward(block):
    nodes = block[0].nodes
    assert [at for at, node in enumerate(nodes) if node.role is Role.INPUT] == list(range(19))
    assert all(read < at for at, node in enumerate(nodes) for read in node.reads)
    assert all(len(node.reads) >= 2 for node in nodes if node.role is Role.PRODUCT)


def test_the_softmax_chain_is_one_kernel_each_way(block):
    _, found = block
    chain = [found["_softmax"][0], found["_softmax_backward_data"][0]]
    assert found["masked_fill"] == [found["div"][0], found["div"][-1]] == chain
    assert {"div", "masked_fill", "_softmax"} <= set(chain[0].operators)
    # Inductor has this form for GPUs only.
    assert "prepare_softmax_online" in chain[0].operators


def test_parallel_branches_of_one_shape_are_told_apart(block):
    _, found = block
    for name in ("sin", "cos", "tanh", "tanh_backward", "neg", "silu", "silu_backward"):
        assert all(name in kernel.operators for kernel in found[name]), name
    assert len({found[name][0] for name in ("sin", "cos", "tanh")}) == 3
    assert len(set(found["sum"])) == 7, "each bias has its own gradient"


def test_dropout_joins_the_residual_and_the_norm(block):
    _, found = block
    assert found["bernoulli_"] == [found["add"][0]] == [found["native_layer_norm"][1]]
    assert "native_dropout" in found["bernoulli_"][0].operators


def test_inputs_products_and_the_seed_have_no_kernel(block):
    _, found = block
    for name in ("placeholder", "addmm", "mm", "bmm", "ones_like"):
        assert set(found[name]) == {None}, name


def test_batch_norm_is_found_and_nothing_is_disturbed(caplog, recwarn):
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(2)]
    module = nn.Sequential(*layers[0], nn.Dropout(0.5), *layers[1], nn.Conv2d(8, 8, 1))
    loss, inputs = step_of(module, torch.randn(4, 8, 8, 8))
    values, state = [each.clone() for each in inputs], torch.get_rng_state()
    evidence = gpu_evidence(loss, inputs)
    assert all(map(torch.equal, values, inputs)) and torch.equal(state, torch.get_rng_state())
    # This logger goes nowhere without TORCH_TRACE, but pytest listens to it.
    assert {each.name for each in caplog.records} <= {"torch.__trace"}
    assert not recwarn.list and not logging.root.manager.disable
    found = aligned(evidence, loss, inputs)
    for name in ("native_batch_norm", "native_batch_norm_backward"):
        assert len(set(found[name])) == 2
        assert all(name in " ".join(kernel.operators) for kernel in found[name])
    assert "native_dropout" in found["bernoulli_"][0].operators


@torch.library.custom_op("test_evidence::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(lambda x: torch.empty_like(x.contiguous()[:]))
twice.register_autograd(lambda _, gradient: twice(gradient))


def test_a_tied_weight_of_terabytes_and_a_custom_operator():
    def loss(tokens, table):
        logits = functional.linear(twice(functional.embedding(tokens, table)), table)
        return functional.cross_entropy(logits, tokens)

    table = torch.zeros(1, 1).expand(2**20, 2**20).requires_grad_()
    evidence = gpu_evidence(loss, [torch.zeros(64, dtype=torch.long), table])
    calls = [each.backward for each in evidence.kernels if each.operators == ("twice",)]
    assert calls == [False, True]


def test_what_cannot_be_traced_is_a_tuning_error():
    x, count = torch.ones(3, requires_grad=True), torch.zeros(3)
    with pytest.raises(TuningError, match="data-dependent"):
        gpu_evidence(lambda x: x.sum() if x.sum() > 0 else x.mean(), [x])
    with pytest.raises(TuningError, match="no gradient"):
        gpu_evidence(lambda x: x.detach().sum(), [x])
    with pytest.raises(TuningError, match="not among its inputs"):
        gpu_evidence(lambda x: (x * count.add_(1)).sum(), [x])
    assert not count.any()


def test_a_deep_residual_stream_aligns_quickly():
    depth = 1000
    nodes = [FlowNode(Role.INPUT, False, (), 64, False)] * (depth + 1)
    for layer in range(depth):
        at = len(nodes)
        norm = FlowNode(Role.OTHER, False, (at - 1,), 64, True)
        product = FlowNode(Role.PRODUCT, False, (at, layer), 64, False)
        activation = FlowNode(Role.OTHER, False, (at + 1,), 64, False)
        nodes += [
            norm,
            product,
            activation,
            dataclasses.replace(activation, reads=(at - 1, at + 2)),
        ]
    norms = [at for at, node in enumerate(nodes) if node.reduces]
    kernels = tuple(GpuKernel(False, (), frozenset({at}), True) for at in norms)
    start = time.process_time()
    found = align(nodes, Evidence(tuple(nodes), kernels))
    assert time.process_time() - start < 5
    assert [found[at] for at in norms] == list(range(depth))


def test_a_model_that_reads_values_only_when_it_is_not_compiled_has_evidence():
    def loss(x):
        is_plain = not torch.compiler.is_compiling() and bool((x > 0).all())
        return (x if is_plain else x.relu()).square().sum()

    assert gpu_evidence(loss, [torch.ones(8, 8, requires_grad=True)]).kernels
    assert not torch.compiler.is_compiling()
