"""Read an operator by the rule that `torch.compile` and `.pt2` files use, and give primitives.

A rule builds stages over dense tensors, and rounds as eager does. Here it is told that every float
is a float32, so nothing is rounded. Each of its loads then becomes a strided view, and each of its
operations a primitive.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nltsp.codegen.triton.functions import is_printable
from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.operators import Trait, having
from nltsp.ir.values.nodes import Apply, Const, Load, Value
from nltsp.ir.values.queries import fold
from tuner.backends.ascend.fused.group import strides
from tuner.graph.builder import GraphBuilder, UnsupportedError
from tuner.graph.ops.term import Term
from tuner.graph.views import dense_axes, position, shape_of
from tuner.importers.aten.operators import pointwise, reducing
from tuner.importers.aten.rule import TracedOperator, rule_for, with_defaults
from tuner.training.kernels.primitives import (
    BEYOND_KERNELS,
    Operand,
    Primitive,
    UnfusibleError,
    broadcast,
    check_floats,
    elementwise,
)
from tuner.training.ops import Op, View, with_views
from tuner.training.recording.recorder import operator

# The other reductions need integers, scans or checks, which kernels lack, or have a cheaper formula
# in `formulas`. `_log_softmax` is left to PyTorch's decomposition, which has one sum and not two.
_REDUCTIONS = (
    "sum.default sum.dim_IntList mean.default mean.dim amax amin max.default min.default "
    "logsumexp _softmax _safe_softmax native_group_norm"
)
_RULES = {name: reducing.RULES[name] for name in _REDUCTIONS.split()}
# Kernels have no `pow`, but PyTorch's decomposition turns a power of 2 into `exp2`.
_RULES |= {name: rule for name, rule in pointwise.RULES.items() if name != "pow"}
# A function that jumps would show that a kernel does not round its operand as eager does.
_JUMPS = having(Trait.STEPS)


def primitives_by_rule(op: Op, free: Iterator[int]) -> list[Primitive]:
    """The operator's primitives, or none if it has no rule. `free` has unused buffer numbers."""
    if (rule := rule_for(target := operator(op.name), _RULES)) is None:
        return []
    if not all(view.size for view in op.operands):
        raise UnfusibleError("one of its operands is empty")
    translator, first = _Translator(free), op.made[0]
    args, kwargs = with_views(with_defaults(target, op.args, op.kwargs), translator.input)
    traced = TracedOperator(translator.builder, target, _unrounded(first), first.shape)
    try:
        results = rule(traced, *args, **kwargs)
        terms = results if isinstance(results, list) else [results]
        for term, view in zip(terms, op.results, strict=False):
            if view:
                translator.write(term.cast(_unrounded(view)), view, is_alone=len(terms) == 1)
    except UnsupportedError as reason:
        raise UnfusibleError(str(reason)) from None
    return translator.primitives


class _Translator:
    """Turns the terms and stages that one rule has built into `primitives`.

    A value over some axes becomes a view with a dimension for each axis. The dimension's extent is
    1 if the value does not depend on that axis.
    """

    def __init__(self, free: Iterator[int]) -> None:
        # `lowering` cuts long sums itself, into a share for each core.
        self.builder, self.primitives = GraphBuilder(splits_sums=False), list[Primitive]()
        self._free, self._views = free, dict[str, View]()

    def input(self, view: View) -> Term:
        buffer = self.builder.input(_unrounded(view), view.shape)
        self._views[buffer.name] = view
        return Term.of(self.builder, buffer)

    def write(self, term: Term, result: View, is_alone: bool) -> None:
        """Compute the term into the result. `is_alone` says that the rule gave no other term."""
        axes = dense_axes(term.shape)
        found = self._whole(self._operand(term.element(position(axes)), axes), term.shape)
        last = self.primitives[-1] if self.primitives else None
        if is_alone and last and _has_same_elements(last.result, found, result):
            self.primitives[-1] = replace(last, result=self._reshaped(result, last.result.shape))
        else:
            source = self._reshaped(found, result.shape)
            self.primitives.append(elementwise("copy", [source], result))

    def _operand(self, formula: Value, axes: Sequence[Axis]) -> Operand:
        def translated(node: Value, args: list[Operand]) -> Operand:
            if isinstance(node, Const):
                return float(node.number)
            if isinstance(node, Load):
                return self._loaded(node, axes)
            if not isinstance(node, Apply) or not is_printable(node.op) or node.op in _JUMPS:
                raise UnfusibleError(BEYOND_KERNELS)
            if node.op == "cast" and _keeps_value(node.args[0].dtype, node.dtype):
                return args[0]
            views = [each for each in args if isinstance(each, View)]
            shape = [max((view.shape[at] for view in views), default=1) for at in range(len(axes))]
            result = self._new(node.dtype, shape, views)
            self.primitives.append(elementwise(node.op, args, result))
            return result

        return fold(formula, translated)

    def _loaded(self, load: Load, axes: Sequence[Axis]) -> View:
        view = self._reshaped(self._view_of(load.buffer.name), shape_of(load.buffer))
        steps = zip(load.index, view.strides, strict=True)
        address = sum((index * step for index, step in steps), Index.of(view.offset))
        used = {name for index in load.index for name in index.names}
        assert address.is_affine, "none of the rules that are used here divides an index"
        stride_of = dict(strides(address))
        shape = tuple(axis.extent if axis.name in used else 1 for axis in axes)
        own = tuple(stride_of.get(axis.name, 0) for axis in axes)
        return replace(view, shape=shape, strides=own, offset=address.offset)

    def _view_of(self, name: str) -> View:
        """The view that holds an input, or a stage. A stage is translated when it is first read."""
        if name not in self._views:
            stages = (node for node in self.builder.nodes if isinstance(node, Stage))
            if (stage := next((each for each in stages if each.name == name), None)) is None:
                raise UnfusibleError(BEYOND_KERNELS)
            self._views[name] = self._staged(stage)
        return self._views[name]

    def _staged(self, stage: Stage) -> View:
        axes = stage.axes + stage.reduce
        x = self._whole(self._operand(stage.value, axes), [axis.extent for axis in axes])
        if not stage.reduce:
            return x
        assert isinstance(stage.combine, str), "kernels reduce with add, max or min"
        kept = shape_of(stage.buffer)
        result = self._new(stage.buffer.dtype, [*kept, *[1] * len(stage.reduce)], [x])
        check_floats(result)
        dims = tuple(range(len(kept), len(axes)))
        self.primitives.append(Primitive("reduce", (x,), result, dims, stage.combine))
        return self._reshaped(result, kept)

    def _whole(self, operand: Operand, shape: Sequence[int]) -> View:
        """A number or a view, as a view of this shape."""
        if not isinstance(operand, View):
            result = self._new(DType.FLOAT32, shape, [])
            self.primitives.append(elementwise("copy", [operand], result))
            return result
        return broadcast(operand, tuple(shape))

    def _new(self, dtype: DType, shape: Sequence[int], operands: Sequence[View]) -> View:
        """A new buffer. As in eager, it has the memory order of an operand that spans it."""
        moving = [dim for dim, extent in enumerate(shape) if extent > 1]
        spanning = (x for x in operands if all(x.shape[d] > 1 and x.strides[d] for d in moving))
        like = next(spanning, View.dense(0, dtype, shape))
        steps, size = [1] * len(shape), 1
        for dim in sorted(moving, key=lambda dim: (like.strides[dim], -dim)):
            steps[dim], size = size, size * shape[dim]
        return View(next(self._free), dtype, tuple(shape), tuple(steps))

    def _reshaped(self, view: View, shape: Sequence[int]) -> View:
        """The view in another shape. It is copied first if its strides do not allow that."""
        if [extent for extent, _ in _long_dims(view)] == [n for n in shape if n > 1]:
            own = (stride for _, stride in _long_dims(view))
            steps = tuple(next(own) if extent > 1 else 1 for extent in shape)
            return replace(view, shape=tuple(shape), strides=steps)
        if _long_dims(view) != _long_dims(View.dense(0, view.dtype, view.shape)):
            source, view = view, View.dense(next(self._free), _unrounded(view), view.shape)
            self.primitives.append(elementwise("copy", [source], view))
        return replace(View.dense(view.buffer, view.dtype, shape), offset=view.offset)


def _unrounded(view: View) -> DType:
    return DType(view.dtype).accumulator


def _long_dims(view: View) -> list[tuple[int, int]]:
    """The extent and the stride of each dimension that is longer than 1."""
    return [(n, stride) for n, stride in zip(view.shape, view.strides, strict=True) if n > 1]


def _has_same_elements(made: View, found: View, result: View) -> bool:
    """Whether `found` is all of the buffer `made`, and `result` can take that buffer's place."""
    is_whole = made.buffer == found.buffer and _long_dims(made) == _long_dims(found)
    extents = [[n for n, _ in _long_dims(view)] for view in (made, result)]
    return is_whole and extents[0] == extents[1] and made.dtype == _unrounded(result)


def _keeps_value(source: DType, target: DType) -> bool:
    """Whether a cast does nothing in a kernel, which holds every value as a float32."""
    if target.is_float or source == DType.BOOL:
        return True
    return not source.is_float and target.least <= source.least and source.most <= target.most
