"""Take a training step's operators apart into primitives.

An operator is read by the first of these that knows it: a formula that was chosen for the NPU, the
copies, fills, joins and matmuls of this module, a rule of the importers, PyTorch's decomposition.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from nltsp.ir.dtype import DType
from nltsp.ir.operators import TypeRule, having
from tuner.importers.aten.decompositions import pytorch_formula
from tuner.training.kernels.by_rule import primitives_by_rule
from tuner.training.kernels.formulas import FORMULAS
from tuner.training.kernels.primitives import (
    BEYOND_KERNELS,
    FLOATS,
    Primitive,
    UnfusibleError,
    check_floats,
    elementwise,
)
from tuner.training.ops import Numbering, Op, View, needed_for, views_in, with_views
from tuner.training.recording.recorder import Recorder, named_arguments, operator

_INTEGERS = (DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64)
# Kernels hold all values as float32, which has each integer up to here.
_EXACT = 1 << 24
_DEPTH = 8
_COMPARISONS = having(TypeRule.COMPARISON)
_COPIES = ("clone", "_to_copy", "convert_element_type", "lift_fresh_copy")
_FILLS = {"zeros": 0, "ones": 1, "full": "fill_value", "scalar_tensor": "s"}


class Decomposer:
    """Takes operators apart, and equal operators only once. `numbers` has free buffer numbers."""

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
        if formula is None and (primitive := _primitive(op)):
            return [primitive]
        if formula is None and _is_pytorchs(op):
            if found := primitives_by_rule(op, free):
                return found
            formula = pytorch_formula(operator(op.name))
        if formula is None or depth > _DEPTH:
            raise UnfusibleError(BEYOND_KERNELS)
        outer, self.numbers = self.numbers, free
        try:
            inner = _recorded(op, formula, free)
            return [each for step in inner for each in self.primitives(step, depth + 1)]
        finally:
            self.numbers = outer


def _check(op: Op) -> None:
    if not op.made:
        raise UnfusibleError("it raises an error for invalid values, which a kernel cannot do")
    if op.inner:
        raise UnfusibleError("it looks at a mask's values, to choose how attention runs")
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
    if any(isinstance(each, complex) for each in (*op.args, *op.kwargs.values())):
        raise UnfusibleError("kernels have no complex numbers")
    if op.word == "cumsum":  # PyTorch's decomposition does quadratic work.
        raise UnfusibleError("it is a scan, which kernels lack")
    if op.word in _COMPARISONS:
        _check_comparison(op.word, op.args)


def _check_integers(primitives: list[Primitive]) -> None:
    """Refuse to compare two wide integers, unless one is a position, which is always exact."""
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
        raise UnfusibleError(BEYOND_KERNELS) from error
    return needed_for(op.writes, [each for each in recorder.ops if each.writes])


def _primitive(op: Op) -> Primitive | None:
    """The one primitive of a copy, a fill, a range, a join or a matmul."""
    word, result = op.word, op.made[0]
    if op.name == "operators.literal":
        return None if result.shape else elementwise("copy", op.args[:1], result)
    if op.name == "operators.copy" or word in _COPIES:
        return elementwise("copy", op.args[:1], result)
    if not _is_pytorchs(op):
        return None
    given = named_arguments(op)
    if (fill := _FILLS.get(word.removeprefix("new_").removesuffix("_like"))) is not None:
        return elementwise("copy", [given.get(str(fill), fill)], result)
    if word == "arange":
        start, step = given.get("start", 0), given.get("step", 1)
        truncates = result.dtype not in FLOATS and (start % 1 or step % 1)
        if abs(start) + abs(step) * result.size < _EXACT and not truncates:
            return Primitive("iota", (float(start), float(step)), result)
    if word == "cat":
        joined = [each for each in op.args[0] if each.size]
        check_floats(result)
        return Primitive("cat", tuple(joined), result, (given["dim"] % len(result.shape),))
    if word in ("mm", "bmm"):
        check_floats(result)
        if not op.args[0].size:
            raise UnfusibleError("it sums nothing")
        return Primitive("dot", op.args[:2], result)
    return None


def _is_pytorchs(op: Op) -> bool:
    return op.name.startswith(("aten.", "prims."))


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
