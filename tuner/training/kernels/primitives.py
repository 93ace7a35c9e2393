"""Take operators apart into what a kernel can compute: arithmetic, reductions and joins."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nltsp.codegen.triton.functions import is_printable
from nltsp.ir.dtype import DType
from nltsp.ir.operators import COMBINERS, Trait, TypeRule, having
from tuner.training.kernels.formulas import FORMULAS, UnfusibleError
from tuner.training.ops import Numbering, Op, View, needed_for, views_in, with_views
from tuner.training.recording.recorder import Recorder, decomposition, named_arguments

FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)
_INTEGERS = (DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64)
# Kernels hold all values as float32, which has each integer up to here.
_EXACT = 1 << 24
_DEPTH = 8
_UNKNOWN = "kernels have arithmetic, reductions and joins, and it takes more than those"
# A function that jumps would show that a kernel does not round its operand as eager does.
_FUNCTIONS = frozenset(filter(is_printable, having(TypeRule.FLOATS) - having(Trait.STEPS)))
_COMPARISONS = having(TypeRule.COMPARISON)
_COMBINES = {combiner.torch: name for name, combiner in COMBINERS.items()}
_COPIES = ("copy", "clone", "_to_copy", "convert_element_type", "lift_fresh_copy")
_FILLS = {"zeros": 0, "ones": 1, "full": "fill_value", "fill": "value", "scalar_tensor": "s"}
_ALIASES = {"maximum": "max", "minimum": "min", "abs": "fabs", "logical_and": "and"}
_ALIASES |= {"logical_or": "or", "logical_not": "not", "bitwise_and": "and", "bitwise_or": "or"}
_ALIASES |= {"bitwise_not": "not", "true_divide": "div", "where": "select"}

Operand = View | float


@dataclass(frozen=True)
class Primitive:
    """One simple step of an operator. Its operands and its result have the same rank.

    `kind` is an operation of `nltsp.ir.operators`, or one of `copy`, `neg`, `reciprocal`, `iota`,
    `cat`, `dot`, `reduce` and `partial`. `dims` are those that are joined, or reduced by `combine`.
    A `partial` sum has one more dim, the first, whose entries add up to the sum.
    """

    kind: str
    operands: tuple[Operand, ...]
    result: View
    dims: tuple[int, ...] = ()
    combine: str = ""


class Decomposer:
    """Takes operators apart, and like ones only once. `numbers` has free buffer numbers."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self.numbers = numbers
        self._known: dict[str, list[Primitive] | str] = {}
        self._given: dict[Op, list[Primitive]] = {}

    def obstacle(self, op: Op) -> str:
        """The reason that no kernel can compute the operator, or ""."""
        try:
            self.primitives(op)
        except UnfusibleError as error:
            return str(error)
        return ""

    def reduces(self, op: Op) -> bool:
        return any(each.kind == "reduce" for each in self.primitives(op))

    def primitives(self, op: Op, depth: int = 0) -> list[Primitive]:
        if op in self._given:
            return self._given[op]
        number = Numbering()
        if (key := number.key([op])) not in self._known:
            try:
                free = itertools.count(len(number.old))
                self._known[key] = self._expand(op.renumbered(number), free, depth)
            except UnfusibleError as error:
                self._known[key] = str(error)
        if isinstance(found := self._known[key], str):
            raise UnfusibleError(found)
        moved = _renumbered(found, dict(enumerate(number.old)), self.numbers)
        if depth:
            return moved
        _check_integers(moved)
        return self._given.setdefault(op, moved)

    def _expand(self, op: Op, free: Iterator[int], depth: int) -> list[Primitive]:
        _check(op)
        name = op.name.partition(".")[2]
        formula = FORMULAS.get(name) or FORMULAS.get(op.word)
        if formula is None and (found := _primitive(op, free)):
            return found
        if op.name.startswith(("aten.", "prims.")):
            formula = formula or decomposition(op.name)
        if formula is None or depth > _DEPTH:
            raise UnfusibleError(_UNKNOWN)
        outer, self.numbers = self.numbers, free
        try:
            inner = _recorded(op, formula, free)
            return [each for step in inner for each in self.primitives(step, depth + 1)]
        finally:
            self.numbers = outer


def _check(op: Op) -> None:
    if not op.made:
        raise UnfusibleError("it raises an error for invalid values, which a kernel cannot do")
    if op.random:
        raise UnfusibleError("it draws random numbers, which stay those of PyTorch's generator")
    if op.changes:
        raise UnfusibleError("it changes a part of a tensor in place")
    for view in (*op.operands, *op.made):
        if view.dtype not in (*FLOATS, *_INTEGERS, "bool"):
            raise UnfusibleError(f"kernels do not compute in {view.dtype}")
        if view.size >= 2**31:
            raise UnfusibleError("kernels address up to 2^31 elements")
    if not all(view.size and view.is_dense for view in op.made):
        raise UnfusibleError("its result is empty, or has gaps")


def _check_integers(primitives: list[Primitive]) -> None:
    """Refuse to compare two wide integers. A large one compares rightly with a small one."""
    small = {each.result.buffer for each in primitives if each.kind == "iota"}
    for each in (each for each in primitives if each.kind in _COMPARISONS):
        wide = [v for v in views_in(each.operands) if v.dtype in ("int32", "int64")]
        if len(wide) == 2 and small.isdisjoint(view.buffer for view in wide):
            raise UnfusibleError("it compares integers that float32 may not tell apart")


def _recorded(op: Op, formula: Any, free: Iterator[int]) -> list[Op]:
    """The formula's operators, and copies of its results into the operator's own."""
    recorder, storages = Recorder(free, op.phase), dict[int, torch.Tensor]()

    def tensor(view: View) -> torch.Tensor:
        if view.buffer not in storages:
            storages[view.buffer] = torch.empty(
                2**31, dtype=getattr(torch, view.dtype), device="meta"
            )
            recorder.declare(storages[view.buffer], view.buffer)
        return storages[view.buffer].as_strided(view.shape, view.strides, view.offset)

    args, kwargs = with_views((op.args, dict(op.kwargs)), tensor)
    kwargs |= {"device": "meta"} if "device" in kwargs else {}
    try:
        with recorder, torch.no_grad():
            results = formula(*args, **kwargs)
            results = results if isinstance(results, tuple | list) else [results]
            for result, view in zip(results, op.results, strict=True):
                if view:
                    source = recorder.view(
                        result if result.shape == view.shape else result.reshape(view.shape)
                    )
                    recorder.ops.append(Op("operators.copy", (source,), {}, (view,), op.phase))
    except UnfusibleError:
        raise
    except Exception as error:  # PyTorch's formulas do not cover all arguments.
        raise UnfusibleError(_UNKNOWN) from error
    return needed_for(op.writes, [each for each in recorder.ops if each.writes])


def _primitive(op: Op, free: Iterator[int]) -> list[Primitive]:
    """The operator's own primitives, or none if it needs a formula."""
    word, result = _ALIASES.get(op.word, op.word), op.made[0]
    if op.name == "operators.literal":
        return [] if result.shape else [_elementwise("copy", op.args[:1], result)]
    if word in _COPIES:
        return [_elementwise("copy", [op.args[op.name == "aten.copy.default"]], result)]
    if not op.name.startswith(("aten.", "prims.")) or len(op.made) > 1:
        return []
    given = named_arguments(op)
    if (fill := _FILLS.get(word.removeprefix("new_").removesuffix("_like"))) is not None:
        return [_elementwise("copy", [given.get(str(fill), fill)], result)]
    if word == "arange":
        start, step = given.get("start", 0), given.get("step", 1)
        truncates = result.dtype not in FLOATS and (start % 1 or step % 1)
        if abs(start) + abs(step) * result.size < _EXACT and not truncates:
            return [Primitive("iota", (float(start), float(step)), result)]
    if word == "cat":
        joined = [each for each in op.args[0] if each.size]
        _check_floats(result)
        return [Primitive("cat", tuple(joined), result, (given["dim"] % len(result.shape),))]
    if word in ("mm", "bmm"):
        _check_floats(result)
        if not op.args[0].size:
            raise UnfusibleError("it sums nothing")
        return [Primitive("dot", op.args[:2], result)]
    if word in _COMBINES and op.name.startswith("aten."):
        _check_floats(result)
        return [_reduction(_COMBINES[word], op.args[0], given.get("dim"), result)]
    operands = list(op.args)
    if word in ("add", "sub", "rsub"):
        first, second, alpha = *operands[:2], given.get("alpha", 1)
        first, second = (second, first) if word == "rsub" else (first, second)
        scaled = replace(result, buffer=next(free), dtype="float32")
        total = _elementwise(word.removeprefix("r"), [first, scaled], result)
        return [_elementwise("mul", [second, alpha], scaled), total]
    if word in _COMPARISONS:
        _check_comparison(word, operands)
        return [_elementwise(word, operands, result)]
    if word in ("and", "or", "not") and result.dtype == "bool":
        return [_elementwise(word, operands, result)]
    plain = word in ("mul", "neg", "reciprocal", "select", *_FUNCTIONS)
    if (
        plain
        or op.word in ("maximum", "minimum")
        or (word == "div" and not given.get("rounding_mode"))
    ):
        return [_elementwise(word, operands, result)]
    return []


def _check_comparison(word: str, operands: Sequence[Any]) -> None:
    """Refuse a comparison that differs between the operands' own type and float32."""
    dtypes = [view.dtype for view in views_in(operands)]
    is_half = any(DType(dtype).is_half for dtype in dtypes)
    if len(dtypes) == 2 and (is_half or (word in ("eq", "ne") and {*dtypes} <= {*FLOATS})):
        raise UnfusibleError("it compares values that a kernel would not round alike")
    for number in (each for each in operands if isinstance(each, int | float)):
        if dtypes[0] not in _INTEGERS:
            continue
        own = DType(dtypes[0])
        if abs(number) >= _EXACT or not own.least <= number <= own.most:
            raise UnfusibleError("it compares integers that a kernel would not tell apart alike")


def _elementwise(kind: str, args: Sequence[Any], result: View) -> Primitive:
    if kind not in (*_COMPARISONS, "copy", "select", "and", "or", "not") or result.dtype != "bool":
        _check_floats(result)
    numbers = [each for each in args if not isinstance(each, View)]
    if any(isinstance(each, complex) for each in numbers):
        raise UnfusibleError("kernels have no complex numbers")
    shape = result.shape
    operands = [_broadcast(each, shape) if isinstance(each, View) else float(each) for each in args]
    return Primitive(kind, tuple(operands), result)


def _check_floats(result: View) -> None:
    if result.dtype not in FLOATS:
        raise UnfusibleError("it computes with integers, and kernels with float32")


def _broadcast(view: View, shape: tuple[int, ...]) -> View:
    own = [stride if n > 1 else 0 for n, stride in zip(view.shape, view.strides, strict=True)]
    return replace(view, shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))


def _reduction(combine: str, x: View, dim: Any, result: View) -> Primitive:
    if not x.size:
        raise UnfusibleError("it reduces nothing")
    rank = len(x.shape)
    dims = tuple(sorted(d % rank for d in dim or range(rank))) if rank else ()
    if len(result.shape) < rank:
        kept = iter(zip(result.shape, result.strides, strict=True))
        shape, strides = zip(
            *((1, 1) if d in dims else next(kept) for d in range(rank)), strict=True
        )
        result = replace(result, shape=shape, strides=strides)
    dims = tuple(d for d in dims if x.shape[d] > 1)
    if not dims:
        return Primitive("copy", (x,), result)
    return Primitive("reduce", (x,), result, dims, combine)


def _renumbered(
    found: list[Primitive], known: dict[int, int], free: Iterator[int]
) -> list[Primitive]:
    def moved(view: View) -> View:
        if view.buffer not in known:
            known[view.buffer] = next(free)
        return replace(view, buffer=known[view.buffer])

    return [
        replace(p, operands=with_views(p.operands, moved), result=moved(p.result)) for p in found
    ]
