"""The operators that stand for one written-out attention, with as few copies as they can have.

A matmul needs each head's rows together, so eager copies its operands and its result. The vendor's
kernel also takes them as a linear layer gives them, with each token's heads together.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tuner.training.attention.finding import COPIES, ChainReader, WrittenAttention
from tuner.training.kernels.lowering import Lowered
from tuner.training.ops import HANDLE, Op, OpGraph, Phase, View, causal_share
from tuner.training.rewrite import Rewrite
from tuner.training.standalone.operators import lie_alike


class Substitute:
    """Builds the rewrite of one attention. `masks` is the operator that looks at its masks."""

    def __init__(
        self, found: WrittenAttention, graph: OpGraph, finder: ChainReader, free: Iterator[int]
    ) -> None:
        self._found, self._graph, self._finder, self._free = found, graph, finder, free
        self._members, self._skipped, self._calls = [*found.members], list[Op](), list[Op]()
        self._sources = [*map(self._source, found.operands)]
        self._tokens_first = sum(view.is_row_major for view in self._sources) < 2

    def rewrite(self, masks: Op | None, is_causal: bool) -> Rewrite:
        found, order = self._found, self._finder.order
        share = causal_share(found.scores_shape[-1]) if is_causal else 1.0
        operands = [self._taken(view, Phase.FORWARD) for view in self._sources]
        handles = [View.dense(next(self._free), HANDLE, ()) for _ in range(4)]
        args = *operands, masks and masks.made[0], found.scale, found.dropout
        self._give(
            Op("operators.masked_attention", args, {}, (), Phase.FORWARD, random=found.dropout > 0),
            [found.result],
            handles,
            share,
        )
        if found.incoming:
            args = self._taken(self._source(found.incoming), Phase.BACKWARD), *handles
            like = zip(found.gradients, found.operands, strict=True)
            results = [own or replace(view, buffer=-1) for own, view in like]
            self._give(
                Op("operators.attention_backward", args, {}, (), Phase.BACKWARD), results, [], share
            )
        members = {*self._members}
        members |= {op for op in self._skipped if self._is_only_for(op.writes[0], members)}
        ops = sorted({*members, *self._skipped, *found.constants}, key=order.__getitem__)
        calls = [*filter(None, [masks]), *self._calls]
        old = {buffer for op in members for buffer in op.writes}
        wanted = [buffer for op in calls for buffer in op.writes if buffer in old]
        layouts = self._graph.layouts | {view.buffer: view for op in calls for view in op.made}
        ordered = sorted(members, key=order.__getitem__)
        return Rewrite(ordered, ops, wanted, Lowered([], {}), layouts, operators=tuple(calls))

    def _is_only_for(self, buffer: int, readers: set[Op]) -> bool:
        return {*self._finder.readers[buffer]} <= readers and buffer not in self._graph.results

    def _laid(self, view: View, buffer: int) -> View:
        """A view of this shape, as the kernel takes and gives it."""
        _, heads, tokens, depth = view.shape
        inner = (depth, heads * depth) if self._tokens_first else (tokens * depth, depth)
        return View(buffer, view.dtype, view.shape, (heads * tokens * depth, *inner, 1))

    def _source(self, view: View) -> View:
        """The same elements before any copy.

        The copy of an input stays, because the input may change. So does that of a batched matmul,
        which may be another attention's, and is then never stored.
        """
        inputs, makers = {each.buffer for each in self._graph.inputs}, self._finder.makers
        while (maker := makers.get(view.buffer)) and (own := _through(view, maker)):
            if own.buffer in inputs or (own.buffer in makers and makers[own.buffer].word == "bmm"):
                break
            self._skipped.append(maker)
            view = own
        return view

    def _taken(self, view: View, phase: Phase) -> View:
        if lie_alike(view.shape, view.strides, self._laid(view, 0).strides):
            return view
        result = self._laid(view, next(self._free))
        self._calls.append(Op("operators.copy", (view,), {}, (result,), phase))
        return result

    def _give(self, op: Op, results: list[View], handles: list[View], share: float) -> None:
        """Add the operator, and copies of its results into the buffers that eager has for them."""
        made = [self._place_for(view) for view in results]
        self._calls.append(replace(op, results=(*made, *handles), work_share=share))
        for own, view in zip(made, results, strict=True):
            if view.buffer >= 0 and own.buffer not in self._finder.makers:
                self._calls.append(Op("operators.copy", (own,), {}, (view,), op.phase))

    def _place_for(self, view: View) -> View:
        """Where the kernel writes a result: in eager's buffer, in its only copy, or in a new one.

        The gradient reads the result again, so it goes nowhere that the caller could change it.
        """
        readers, results = self._finder.readers[view.buffer], self._graph.results
        if view.buffer >= 0 and view.buffer not in results:
            if _same(own := self._laid(view, view.buffer), view):
                return own
            if len(readers) == 1 and (copy := readers[0]).word in COPIES:
                source = _through(own := self._laid(view, copy.writes[0]), copy)
                is_whole = copy.made[0].size == view.size and own.buffer not in results
                is_now = copy.phase is self._finder.makers[view.buffer].phase
                if is_whole and is_now and source and _same(source, view):
                    self._members.append(copy)
                    return own
        return self._laid(view, next(self._free))


def _same(a: View, b: View) -> bool:
    return (a.buffer, a.offset) == (b.buffer, b.offset) and lie_alike(a.shape, a.strides, b.strides)


def _through(view: View, op: Op) -> View | None:
    """A view of a copy's result as a view of its operand, or None if it cannot be one."""
    if op.word not in COPIES or not op.eager or view.offset:
        return None
    source, result = op.operands[0], op.made[0]
    if (source.dtype, source.shape) != (result.dtype, result.shape):
        return None
    steps, reach = list[int](), [0] * len(result.shape)
    for n, stride in zip(view.shape, view.strides, strict=True):
        dims = enumerate(zip(result.shape, result.strides, strict=True))
        dim = next((d for d, (size, step) in dims if step <= stride < step * size), None)
        if n == 1 or not stride:
            steps.append(0)
        elif dim is None or stride % result.strides[dim]:
            return None
        else:
            steps.append(stride // result.strides[dim] * source.strides[dim])
            reach[dim] += stride // result.strides[dim] * (n - 1)
    if any(far >= size for far, size in zip(reach, result.shape, strict=True)):
        return None
    return replace(source, shape=view.shape, strides=tuple(steps))
