"""Read a piece with the importer of exported programs."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from measure.arrays import Array
from nltsp.errors import InputError
from nltsp.value import ITEM_BYTES
from tuner.importers.aten import Importer, dtype_name
from tuner.importers.exported import decomposed, original_of, quietly, tensor_of
from tuner.importers.original import Original
from tuner.torch_backend.tracing import tensors_of


def objection(node: fx.Node) -> str | None:
    importer, table = _known()
    if not (importer.knows(node) or node.target in table):
        return "the operator is not supported"
    used = [user for user in node.users if isinstance(node.meta["val"], tuple | list)] or [node]
    for value in (y for each in (*used, *node.all_input_nodes) for y in tensors_of(each)):
        if dtype_name(value.dtype) not in ITEM_BYTES or not value.numel():
            return "a tensor is empty, or of an unsupported type"
    return None


@functools.cache
def _known() -> tuple[Importer, set[object]]:
    return Importer(), {
        *torch.export.default_decompositions(),
        torch.ops.aten.native_batch_norm.default,
    }


def original(
    module: fx.GraphModule,
    inputs: Mapping[str, fx.Node],
    constants: Mapping[fx.Node, torch.Tensor],
    examples: Sequence[Array],
) -> Original:
    eager = _Bound(module, [*constants.values()])
    try:
        with quietly():
            program = decomposed(torch.export.export(eager, tuple(map(tensor_of, examples))))
    except Exception as error:  # It raises whatever the traced code does.
        raise InputError(f"it cannot be exported alone ({error!s:.100})") from error
    return original_of(program, eager, tuple(inputs), tuple(examples))


class _Bound(torch.nn.Module):
    def __init__(self, whole: fx.GraphModule, constants: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.whole, self._count = whole, len(constants)
        for at, value in enumerate(constants):
            self.register_buffer(f"constant{at}", value)

    def forward(self, *tensors: torch.Tensor) -> object:
        return self.whole(*tensors, *(getattr(self, f"constant{at}") for at in range(self._count)))
