"""Find written-out attention by data flow: a matmul, a softmax of its rows, and another matmul."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import inf, prod
from typing import Any

import torch

from tuner.training.ops import Op, OpGraph, Phase, View
from tuner.training.recording.recorder import named_arguments
from tuner.training.standalone.attending import HIDING

COPIES = ("clone", "copy")
_PASSING = (*COPIES, "_to_copy")
_BEFORE = (*_PASSING, "mul", "div", "add", "masked_fill", "where")
_AFTER = (*_PASSING, "masked", "widened")
_SOFTMAXES = ("_softmax", "_safe_softmax")
_CONSTANTS = {"full": "fill_value", "scalar_tensor": "s"}
# The limits of the vendor's kernel.
_MAX_HEADS, _MAX_DEPTH, _DEPTH_STEP = 256, 256, 4


class OtherMeaningError(Exception):
    """The vendor's attention cannot stand for these operators. The message says why."""


@dataclass
class WrittenAttention:
    """The operators of one attention, in both passes. Views have batch, heads, tokens and depth.

    `operands` are the queries, keys and values, and `gradients` theirs, where those are needed.
    `incoming` is the gradient of the `result`. `constants` make numbers that the members read.
    """

    members: list[Op]
    operands: list[View]
    result: View
    incoming: View | None = None
    gradients: list[View | None] = field(default_factory=lambda: [None] * 3)
    steps: list[tuple[View, str, float]] = field(default_factory=list)
    scale: float = 1.0
    dropout: float = 0.0
    constants: list[Op] = field(default_factory=list)

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.operands[0].shape[:3], self.operands[1].shape[2]


class ChainReader:
    def __init__(self, graph: OpGraph) -> None:
        self._graph, self.readers = graph, defaultdict[int, list[Op]](list)
        self.makers = {buffer: op for op in graph.ops for buffer in op.writes}
        self.order = {op: at for at, op in enumerate(graph.ops)}
        for op in graph.ops:
            for buffer in op.reads:
                self.readers[buffer].append(op)

    def chains(self) -> Iterator[list[Op]]:
        """The forward operators from each first matmul to the second."""
        for op in self._graph.ops:
            if op.word in _SOFTMAXES and op.phase is Phase.FORWARD:
                before, after = self._upward(op, _BEFORE), self._downward(op)
                if before and after:
                    yield [*before, *after]

    def _upward(self, op: Op, words: Sequence[str]) -> list[Op]:
        """A path that ends with the operator and starts at a matmul, or an empty one."""
        for view in op.operands:
            maker = self.makers.get(view.buffer)
            if not maker or not maker.made[0].size == view.size == op.made[0].size:
                continue
            if maker.word in ("bmm", "baddbmm"):
                return [maker, op]
            if maker.word in words and (path := self._upward(maker, words)):
                return [*path, op]
        return []

    def _downward(self, op: Op) -> list[Op]:
        for reader in (each for each in self.readers[op.writes[0]] if each.phase is Phase.FORWARD):
            if reader.word == "bmm" and reader.args[0].buffer == op.writes[0]:
                return [reader]
            if reader.word in _AFTER and (path := self._downward(reader)):
                return [reader, *path]
        return []

    def read(self, chain: list[Op]) -> WrittenAttention:
        """What a chain means. Raises `OtherMeaningError` unless the vendor's kernel has that."""
        first, last = chain[0], chain[-1]
        queries, keys = first.args[-2:] if first.word == "bmm" else first.args[1:3]
        heads = _batch_and_heads(chain, queries)
        operands = [queries, _transposed(keys), last.args[1]]
        found = WrittenAttention(
            [*chain], [_split(each, heads) for each in operands], _split(last.made[0], heads)
        )
        _check_sizes(found)
        _check_scores(found, last.args[0])
        if first.word == "baddbmm":
            given = named_arguments(first)
            found.scale = float(given["alpha"])
            if given["beta"] not in (0, 1):
                raise OtherMeaningError("its bias is scaled")
            found.steps += [(_mask(first.args[0], first, heads), "add", 0.0)] * int(given["beta"])
        for maker, op in pairwise(chain[:-1]):
            self._read_step(found, op, maker.writes[0], heads)
        if found.scale <= 0:
            raise OtherMeaningError("its scale is not positive")
        self._read_backward(found, chain, operands, heads)
        found.members.sort(key=self.order.__getitem__)
        return found

    def _read_step(self, found: WrittenAttention, op: Op, scores: int, heads: Any) -> None:
        at = next(at for at, x in enumerate(op.args) if isinstance(x, View) and x.buffer == scores)
        others = [each for place, each in enumerate(op.args) if place != at]
        _check_scores(found, op.args[at], op.made[0])
        if op.word in _SOFTMAXES and op.args[1] not in (-1, len(op.made[0].shape) - 1):
            raise OtherMeaningError("its softmax is not over the keys")
        if op.word == "_safe_softmax" and found.steps:
            raise OtherMeaningError("its softmax has a rule of its own for masked rows")
        if op.word in ("mul", "div"):
            factor = self._number(found, others[0])
            is_plain = op.word == "mul" or (at == 0 and not op.kwargs)
            if not (factor and is_plain) or any(way == "add" for _, way, _ in found.steps):
                raise OtherMeaningError("its scores are not scaled by one number, before any bias")
            factor = factor if op.word == "mul" else 1 / factor
            found.scale *= factor
            found.steps = [(mask, way, fill * factor) for mask, way, fill in found.steps]
        elif op.word == "add":
            if op.kwargs or not isinstance(others[0], View) or "float" not in others[0].dtype:
                raise OtherMeaningError("what is added to its scores is not one tensor of floats")
            found.steps.append((_mask(others[0], op, heads), "add", 0.0))
        elif op.word in ("masked_fill", "where"):
            fill, least = self._number(found, others[1]), torch.finfo(_dtype(op.made[0])).min
            if fill is None or not -inf <= fill <= max(HIDING, least):
                raise OtherMeaningError("its mask's value may leave a masked key a share")
            way = "show" if (op.word, at) == ("where", 1) else "hide"
            found.steps.append((_mask(others[0], op, heads), way, fill))
        elif op.word == "masked":
            draw = self.makers[others[0].buffer]
            between = self._graph.ops[self.order[draw] + 1 : self.order[found.members[-1]]]
            if found.dropout or any(each.random for each in between):
                raise OtherMeaningError("other random numbers are drawn within it")
            found.dropout = 1 - draw.args[0]
            found.members.append(draw)

    def _number(self, found: WrittenAttention, value: Any) -> float | None:
        """The value as a number, if it is one or is a tensor that was filled with one.

        The operators that fill it join the `constants`.
        """
        if not isinstance(value, View):
            return float(value)
        if not (maker := self.makers.get(value.buffer)) or value.size != 1:
            return None
        if maker.word == "_to_copy":
            number = self._number(found, maker.args[0])
        elif maker.word == "literal" and not maker.made[0].shape:
            number = maker.args[0]
        else:
            number = (
                named_arguments(maker)[_CONSTANTS[maker.word]] if maker.word in _CONSTANTS else None
            )
        if number is None:
            return None
        found.constants.append(maker)
        return float(number)

    def _read_backward(
        self, found: WrittenAttention, chain: list[Op], operands: list[View], heads: Any
    ) -> None:
        """Add the backward operators: all that read what has the size of the scores."""
        (queries, keys, values), shares = operands, chain[-1].args[0]
        inner = {buffer for op in found.members for buffer in op.writes} - {*chain[-1].writes}
        softmax = next(op for op in chain if op.word in _SOFTMAXES)
        for op in self.readers[softmax.writes[0]]:
            if op.word == "_softmax_backward_data":
                path = self._upward(replace(op, args=op.args[:1]), _AFTER)
                if not path or path[0].args[1] != _transposed(values):
                    raise OtherMeaningError("its shares are used elsewhere too")
                found.incoming = _split(path[0].args[0], heads)
                found.members.append(path[0])
                inner.update(path[0].writes)
        for op in self._graph.ops[self.order[chain[0]] :]:
            if inner.isdisjoint(op.reads) or op in found.members:
                continue
            if op.phase is Phase.FORWARD:
                raise OtherMeaningError("its scores or its shares are used elsewhere too")
            found.members.append(op)
            if op.word == "bmm" and op.args[0] == _transposed(shares):
                found.incoming = found.incoming or _split(op.args[1], heads)
                at, made = 2, op.made[0]
            elif op.word == "bmm" and op.args[1] == keys:
                at, made = 0, op.made[0]
            elif op.word == "bmm" and op.args[0] == _transposed(queries):
                at, made = 1, _transposed(op.made[0])
            elif op.is_product or [view.size for view in op.made] != [shares.size]:
                raise OtherMeaningError("its bias needs a gradient")
            else:
                inner.update(op.writes)
                for view in op.operands:
                    self._number(found, view)
                continue
            found.gradients[at] = _split(made, heads)
        if not inner.isdisjoint(self._graph.results):
            raise OtherMeaningError("its scores or its shares, or their gradients, are returned")


def _batch_and_heads(chain: Sequence[Op], queries: View) -> tuple[int, int]:
    """How the matmuls' batch is split. The masks decide, because they are broadcast over it."""
    masking = [op for op in chain if op.word in ("add", "masked_fill", "where", "baddbmm")]
    shapes = {op.made[0].shape[:-2] for op in masking}
    if len(shapes) > 1 or any(len(shape) > 2 for shape in shapes):
        raise OtherMeaningError("its masks are not over one batch and its heads")
    shape = next(iter(shapes), chain[-2].made[0].shape[:-2])
    if len(shape) > 1:
        return prod(shape[:-1]), shape[-1]
    count = queries.shape[0]
    are_heads = queries.strides[0] < queries.strides[1] and count <= _MAX_HEADS
    return (1, count) if are_heads else (count, 1)


def _check_sizes(found: WrittenAttention) -> None:
    queries, keys, values = found.operands
    _, heads, _, depth = queries.shape
    if len({view.dtype for view in found.operands}) > 1 or queries.dtype == "float64":
        raise OtherMeaningError("its operands do not have one of the vendor's types")
    if keys.shape != values.shape or not queries.size * keys.size:
        raise OtherMeaningError("its keys and its values differ in size, or are empty")
    if heads > _MAX_HEADS or depth > _MAX_DEPTH or depth % _DEPTH_STEP:
        raise OtherMeaningError(f"the vendor's kernel does not take {heads} heads of {depth}")


def _check_scores(found: WrittenAttention, *views: View) -> None:
    if any(view.shape[-2:] != found.scores_shape[2:] or not view.is_row_major for view in views):
        raise OtherMeaningError("its scores are reshaped or transposed on their way")


def _mask(view: View, op: Op, heads: tuple[int, int]) -> View:
    """A mask of the operator's, in four dimensions. Those along which it repeats have size 1."""
    dims = [(n, s) if s else (1, 0) for n, s in zip(view.shape, view.strides, strict=True)]
    dims = [(1, 0)] * (len(op.made[0].shape) - len(dims)) + dims
    while len(dims) < 4:
        dims.insert(1 if len(dims) == 3 and heads[1] == 1 else 0, (1, 0))
    return replace(view, shape=tuple(n for n, _ in dims), strides=tuple(s for _, s in dims))


def _split(view: View, heads: tuple[int, int]) -> View:
    strides = (view.strides[0] * heads[1], *view.strides)
    return replace(view, shape=(*heads, *view.shape[1:]), strides=strides)


def _transposed(view: View) -> View:
    (batch, rows, columns), (a, b, c) = view.shape, view.strides
    return replace(view, shape=(batch, columns, rows), strides=(a, c, b))


def _dtype(view: View) -> torch.dtype:
    return getattr(torch, view.dtype)  # type: ignore[no-any-return]
