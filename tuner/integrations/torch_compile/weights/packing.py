"""Choose the weights to pack ahead of time. Kernels read all other tensors as they are."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from tuner.integrations.torch_compile.tracing import is_view, tensors_of, written_inputs

_aten = torch.ops.aten
_LOOKUPS = (_aten.embedding.default, _aten.index_select.default, _aten.index.Tensor)
_PRODUCTS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default)
# With so few rows, a product takes as long as reading its weights. So would checking them.
_FEW_ROWS = 2
# Checking a weight this small costs little more than passing it.
_SMALL_BYTES = 64 << 10


def packed_inputs(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    held: Collection[int],
    is_frozen: bool,
    device: torch.device,
) -> list[int]:
    """The positions of the inputs to pack: parameters, and of the `held` ones those that last.

    A buffer that is like a result may be a state, which the module replaces at each call.
    """
    nodes, written = module.graph.find_nodes(op="placeholder"), written_inputs(module)
    results = [y for node in module.graph.output_node().all_input_nodes for y in tensors_of(node)]
    states = {(str(y.shape), y.dtype) for y in results}

    def pays(at: int, x: torch.Tensor) -> bool:
        is_parameter = isinstance(x, torch.nn.Parameter)
        if not is_parameter and (at not in held or (str(x.shape), x.dtype) in states):
            return False
        is_free = (is_frozen and is_parameter) or x.nbytes <= _SMALL_BYTES
        return any(
            not _looks_up(user, read) and (is_free or not _has_few_rows(user, read))
            for user, read in _readers(nodes[at])
        )

    return [
        at
        for at, x in enumerate(inputs)
        if isinstance(x, torch.Tensor) and x.device == device and at not in written and pays(at, x)
    ]


def _readers(node: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each node that computes with the tensor, and the view of it that it reads."""
    for user in node.users:
        yield from _readers(user) if is_view(user) else [(user, node)]


def _looks_up(user: fx.Node, table: fx.Node) -> bool:
    return user.target in _LOOKUPS and user.args[0] is table


def _has_few_rows(user: fx.Node, weight: fx.Node) -> bool:
    if user.target not in _PRODUCTS or user.args[-1] is not weight:
        return False
    *batches, rows, _ = user.meta["val"].shape
    shared = batches and weight.meta["val"].stride(0) == 0
    rows = rows * batches[0] if shared else rows
    return isinstance(rows, int) and rows <= _FEW_ROWS
