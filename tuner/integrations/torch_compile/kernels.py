"""From a piece and an example of its inputs to a part that can be tuned, and back to a call."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array
from nltsp.runtime.torch_arrays import array_of
from tuner.importers.aten import original
from tuner.importers.aten.symbols import usual_ranges
from tuner.integrations.torch_compile.devices import HOST, move_to_the_host
from tuner.integrations.torch_compile.pieces import Call, Piece, Pieces, alone, memory_order
from tuner.integrations.torch_compile.sizes import carrier
from tuner.integrations.torch_compile.tracing import storages_of, tensors_of
from tuner.session.network.part import Subgraph


class PieceExample:
    """A piece, and what passed through it in one run of the graph in PyTorch.

    `eager` runs it in PyTorch, on its inputs and then its weights. `given` is an example of those.
    """

    def __init__(self, piece: Piece, pieces: Pieces) -> None:
        self.piece, self.given = piece, list[Tensor]()
        self.eager = pieces.between([*piece.inputs, *piece.weights], piece.outputs)
        self._constants = pieces.between(piece.weights, piece.constants)
        self._written = {at for at, node in enumerate(piece.inputs) if pieces.is_written(node)}
        self._results, self._device = list[Tensor](), pieces.device
        self._expected: list[Array] | None = None

    def record(self, *given: Tensor) -> Sequence[Tensor]:
        """Run the piece in PyTorch, and keep the example."""
        results = self.eager(*given)
        self.given = [
            copy_of(x) if at in self._written else x.detach() if isinstance(x, Tensor) else x
            for at, x in enumerate(given)
        ]
        self._results = [torch.empty_strided(y.shape, y.stride(), device="meta") for y in results]
        if self._device == HOST:
            self._expected = [array_of(_in_order(y, memory_order(y)).clone()) for y in results]
        return results

    def part(self, parameters: Set[object], precision: DType | None) -> Subgraph:
        """The piece as a subgraph. Its check keeps the inputs that lie in `parameters`."""
        piece, count = self.piece, len(self.piece.inputs)
        inputs, ends = [*map(_as_tensor, self.given[:count])], (*piece.inputs, *piece.outputs)
        orders = dict(zip(ends, map(memory_order, (*inputs, *self._results)), strict=True))
        for y, node in zip(self._results, piece.outputs, strict=True):
            if not _in_order(y, orders[node]).is_contiguous():
                raise InputError("a result has gaps in its memory")
        module, given = alone(piece, orders)
        if self._device != HOST:
            move_to_the_host(module.graph)
            module.recompile()
        constants = [value.cpu().contiguous() for value in self._constants(*self.given[count:])]
        names, examples, weights = [node.name for node in given[:count]], [], set[str]()
        for name, node, x in zip(names, piece.inputs, inputs, strict=True):
            if storages_of(node) & parameters:
                weights.add(name)
            # A tensor that numpy has viewed can never be resized again.
            example = _in_order(x if name in weights else x.clone(), orders[node])
            examples.append(array_of(example.cpu()))
        read = original(
            module,
            dict(zip(names, given, strict=False)),
            dict(zip(given[count:], constants, strict=True)),
            tuple(examples),
            ranges=usual_ranges(n.meta["val"] for n in piece.inputs if not tensors_of(n)),
        )
        read = replace(read, weights=frozenset(weights))
        return Subgraph.of(read.knowing(self._expected), precision, spills=False)

    def tuned(self, run: Callable[..., Any]) -> Call:
        """A call like `eager`, given that of the tuned part. It keeps no example alive."""
        eager, count, is_single = self.eager, len(self.piece.inputs), len(self._results) == 1
        scattered = [
            (at, memory_order(x))
            for at, x in enumerate(self.given[:count])
            if not _as_tensor(x).is_contiguous()
        ]
        strided = [
            (at, y, memory_order(y))
            for at, y in enumerate(self._results)
            if y.stride() != torch.empty(y.shape, device="meta").stride()
        ]

        sizes = [at for at, x in enumerate(self.given[:count]) if not isinstance(x, Tensor)]

        def tuned(*given: Tensor) -> Any:
            inputs = [*given[:count]]
            for at, order in scattered:
                inputs[at] = _in_order(inputs[at], order).contiguous()
            try:
                for at in sizes:
                    inputs[at] = _as_tensor(inputs[at])
                results = (run(*inputs),) if is_single else run(*inputs)
            except InputError:  # Such as an index out of range. PyTorch has its own error for it.
                results = None
            if results is None:
                return eager(*given)
            for at, like, order in strided:
                if sizes:
                    like = _in_order(results[at], order and tuple(map(order.index, sorted(order))))
                results[at].as_strided_(like.shape, like.stride())
            return results

        return tuned


def copy_of(tensor: Tensor) -> Tensor:
    """A copy with the same strides, even where they leave gaps or repeat an element."""
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    copy[distinct] = tensor.detach()[distinct]
    return copy


def _as_tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor) and value < 1:
        raise InputError("a number that varies is not positive")
    return value if isinstance(value, Tensor) else carrier(value)


def _in_order(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    return tensor.permute(order) if order else tensor
