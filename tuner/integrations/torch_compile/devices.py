"""Graphs on an NPU or a GPU. They are read and checked as twins on the CPU."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from tuner.integrations.torch_compile.tracing import (
    VENDORS_BATCH_NORMS,
    arguments_of,
    producer_of,
    tensors_of,
)

HOST = torch.device("cpu")
_aten = torch.ops.aten
# What attention is traced as on a device. The CPU has none of these.
_ATTENTIONS = {
    f"aten._scaled_dot_product_{name}.default"
    for name in (
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
}


def device_of(inputs: Sequence[Any]) -> torch.device:
    """The device that a graph is tuned for: that of its first tensor which is not on the CPU."""
    return next((x.device for x in inputs if isinstance(x, Tensor) and not x.is_cpu), HOST)


def keeping_random_numbers(device: torch.device) -> AbstractContextManager[Any]:
    if device == HOST:
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device.index], device_type=device.type)


def waited_for(call: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """The call as it is timed: until the device has done what it was given."""
    if device == HOST:
        return call
    module = getattr(torch, device.type)

    def whole() -> None:
        call()
        with module.device(device):
            module.synchronize()

    return whole


def move_to_the_host(graph: fx.Graph) -> None:
    """Make a graph of a device's tensors, and its operators, one that runs on the CPU."""
    for node in [*graph.nodes]:
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(Tensor, _twin, node.meta["val"])
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: HOST if isinstance(x, torch.device) else x
        )
    for node in [*graph.nodes]:
        if str(node.target) in VENDORS_BATCH_NORMS and _gives_only_its_first(node):
            node.target, node.meta["val"] = _aten.native_batch_norm.default, node.meta["val"][:3]
        elif str(node.target) in _ATTENTIONS and _gives_only_its_first(node):
            _make_plain_attention(node)


def twin_on_the_host(node: fx.Node) -> fx.Node:
    """A copy of a node on the CPU, in a graph that has only its operands and its results."""
    graph, names = fx.Graph(), dict[fx.Node, fx.Node]()
    for operand in node.all_input_nodes:
        names[operand] = graph.placeholder(operand.name)
        names[operand].meta = {**operand.meta}
    twin = names[node] = graph.node_copy(node, names.__getitem__)
    parts = (user for user in node.users if producer_of(user) is node)
    graph.output([graph.node_copy(part, names.__getitem__) for part in parts] or twin)
    move_to_the_host(graph)
    return twin


def _twin(fake: Any) -> Any:
    if fake.is_cpu:
        return fake
    with fake.fake_mode:
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=HOST)


def _gives_only_its_first(node: fx.Node) -> bool:
    return all(user.target is operator.getitem and user.args[1] == 0 for user in node.users)


def _make_plain_attention(node: fx.Node) -> None:
    given = arguments_of(node)
    q, k, v = (given[name] for name in ("query", "key", "value"))
    heads, groups = (tensors_of(each)[0].shape[1] for each in (q, k))
    node.target, node.meta["val"] = _aten.scaled_dot_product_attention.default, tensors_of(node)[0]
    node.args = q, k, v, given.get("attn_bias"), given["dropout_p"], given["is_causal"]
    node.kwargs = {"scale": given["scale"], "enable_gqa": bool(heads != groups)}
    for user in [*node.users]:
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)
