"""The reference of a `PrimFunc`: the function as TVM compiles it with no schedule."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm_ffi import structural_map

from measure.checks.compare import Expected
from nltsp.codegen.tir_nodes import Tir, find, operation, truncates
from nltsp.codegen.tir_sizes import function_at
from nltsp.ir.chips.cpu import CHIPS, runnable_chips
from nltsp.ir.dtype import DType
from nltsp.ir.program import Signature
from nltsp.ir.sizes import Point, value_at
from nltsp.runtime.arrays import Array, Tensor
from tuner.workloads.reference import sample_rows

# About half a second of plain loops.
_REFERENCE_FLOPS = 3 * 10**8
_EXACT = re.compile(r"floor|ceil|round|trunc|nearbyint|reinterpret|call_\w+")


@dataclass(frozen=True)
class UnscheduledReference:
    function_json: str
    signature: Signature
    flops: int
    axis: int = -1

    @staticmethod
    def of(func: Tir, signature: Signature, flops: int, keeps_types: bool) -> UnscheduledReference:
        """The function's reference, in float64 unless its results depend on rounding or on bits.

        Half precision counts as such if the kernel `keeps_types`, and so rounds at each step.
        """
        text: str = tvm.ir.save_json(func)
        exact = (
            any(not buffer.dtype.is_float for buffer in signature.outputs)
            or truncates(func.body)
            or any(map(_EXACT.fullmatch, map(operation, find(func.body, tvm.ir.Call))))
            or (keeps_types and 'float16"' in text)
        )
        if not exact:
            text = re.sub(r'("dtype": ?")(bfloat16|float16|float32)"', r'\1float64"', text)
        return UnscheduledReference(text, signature, flops)

    @staticmethod
    def as_written(func: Tir, signature: Signature, flops: int) -> UnscheduledReference:
        """The function's reference in its own types.

        A maximum propagates NaNs here. TIR leaves that undefined, so the reference from `of` may
        not.
        """

        def keeping_nans(node: Tir) -> Tir:
            if str(node.ty.dtype) not in ("float16", "float32", "float64"):
                return node
            either = tirx.Or(tirx.isnan(node.a), tirx.isnan(node.b))
            return tirx.Select(either, node.a + node.b, node)

        body = structural_map(func.body, [(tirx.Max, keeping_nans), (tirx.Min, keeping_nans)])
        return UnscheduledReference(tvm.ir.save_json(func.with_body(body)), signature, flops)

    def at(self, point: Point) -> UnscheduledReference:
        """The reference of a function that takes sizes, at these."""
        text = tvm.ir.save_json(function_at(tvm.ir.load_json(self.function_json), point))
        return UnscheduledReference(text, self.signature.at(point), value_at(self.flops, point))

    def __call__(self, inputs: Sequence[Array], rows: Array | None = None) -> list[Expected]:
        func, extra = tvm.ir.load_json(self.function_json), []
        total = prod(map(int, self.signature.outputs[0].shape[:-1]))
        if self.flops > _REFERENCE_FLOPS and (by_rows := _by_rows(func, self.signature)):
            cost = max(s_tir.analysis.estimate_tir_flops(by_rows.body), self.flops)
            chosen = sample_rows(total, _REFERENCE_FLOPS / cost) if rows is None else rows
            if chosen is not None and len(chosen) * cost / total < self.flops:
                func, rows = _only_wanted_rows(by_rows), chosen
                extra.append(tvm.runtime.tensor(np.isin(np.arange(total), rows)))
        compiled = _compiled(tvm.ir.save_json(func))

        def run(fill: int) -> list[Array]:
            given = dict(zip(self.signature.reads, inputs, strict=True))
            params = list(func.params)[: len(func.params) - len(extra)]
            arguments = [_argument(param, given.get(at, fill)) for at, param in enumerate(params)]
            compiled(*(tensor for _, tensor in arguments), *extra)
            results = [_result(*arguments[at]) for at in self.signature.writes]
            return [matrix if rows is None else matrix[rows] for matrix in results]

        results = run(0)
        if self.signature.cleared:
            self._check_independent(results, run(1))
        return [Expected(matrix, rows) for matrix in results]

    def _check_independent(self, on_zeros: list[Array], on_ones: list[Array]) -> None:
        """Refuse a function whose results depend on what an output held before the call."""
        for buffer, first, second in zip(self.signature.outputs, on_zeros, on_ones, strict=True):
            if not ((first == second) | (first != first)).all():
                raise ValueError(
                    f"{buffer.name} depends on what an output held before the call. Give the "
                    "function that as an input of its own, and copy it into the output first."
                )


@lru_cache(maxsize=4)
def _compiled(function_json: str) -> Tir:
    """Compile for this CPU, so that products and sums are fused and rounded as in the kernel."""
    target = {"kind": "llvm", "mcpu": CHIPS[runnable_chips()[0]].llvm_cpu}
    return tvm.compile(tvm.ir.load_json(function_json), target)


def _argument(param: Tir, value: Array | int) -> tuple[Array | None, Tir]:
    """A tensor that holds the value, and the array that shares its memory, if one can."""
    array = Tensor(param.name, DType(str(param.dtype)), tuple(map(int, param.shape))).empty()
    array[...] = value
    if array.dtype.kind in "iuf":
        return array, tvm.runtime.from_dlpack(array)
    return None, tvm.runtime.tensor(array)


def _result(array: Array | None, tensor: Tir) -> Array:
    whole = np.atleast_1d(tensor.numpy() if array is None else array)
    return whole.reshape(-1, whole.shape[-1])


def _by_rows(func: Tir, signature: Signature) -> Tir | None:
    """The function as one loop over its output's rows, each computing only what it reads."""
    if len(signature.writes) > 1 or signature.writes[0] in signature.reads:
        return None
    output = func.params[signature.writes[0]]
    try:
        schedule = s_tir.Schedule(func, error_render_level="none")
        *producers, last = schedule.get_child_blocks(schedule.get_sblock("root"))
        block, loops = schedule.get(last), schedule.get_loops(last)[: len(output.shape) - 1]
        bound = dict(zip((v.var for v in block.iter_vars), _bindings(schedule, last), strict=True))
        (region,) = block.writes
        leading = [bound.get(part.min) for part in region.region][:-1]
        plain = [schedule.get(loop) for loop in loops]
        if not (loops and region.source.same_as(output)) or any(
            not loop.loop_var.same_as(var) or int(loop.extent) != int(extent)
            for loop, var, extent in zip(plain, leading, output.shape[:-1], strict=True)
        ):
            return None
        row = schedule.fuse(*loops)
        for producer in reversed(producers):
            schedule.compute_at(producer, row)
    except (RuntimeError, ValueError):
        return None
    result = schedule.mod["main"]
    return result if isinstance(result.body.block.body, tirx.For) else None


def _bindings(schedule: Tir, block: Tir) -> Tir:
    parent = schedule.get(schedule.get_loops(block)[-1]).body
    if not isinstance(parent, s_tir.SBlockRealize):
        raise ValueError("the block is not alone in its loops")
    return parent.iter_values


def _only_wanted_rows(func: Tir) -> Tir:
    """Add a parameter to the function that says, for each row, whether to compute it."""
    rows = func.body.block.body
    wanted = tirx.decl_buffer([rows.extent], "bool", "wanted", layout=None)

    def skip(loop: Tir) -> Tir:
        if not loop.loop_var.same_as(rows.loop_var):
            return loop
        body = tirx.IfThenElse(tirx.BufferLoad(wanted, [loop.loop_var]), loop.body, None)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

    body = structural_map(func.body, (tirx.For, skip))
    return tirx.PrimFunc([*func.params, wanted], body, attrs=func.attrs)
