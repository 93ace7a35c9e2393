"""The bias and the activation that may follow a sum of products, as a stage of their own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import size_of
from nltsp.ir.values.nodes import Buffer, Const, Load, Value, apply, cast
from nltsp.runtime.arrays import Array, Tensor
from tuner.workloads.reference import Rows

OPTIONS = {"bias": ("0", "1"), "act": ("none", "relu", "gelu", "silu")}


def require_float(what: str, dtype: DType) -> None:
    if not dtype.is_float:
        raise InputError(f"dtype={dtype} is impossible with {what}. Use a float type.")


def wide(value: Value) -> Value:
    """The value in the type that it is computed in: float32 for halves, and int32 for bytes."""
    return cast(value, DType.INT32 if value.dtype.is_byte else value.dtype.accumulator)


def times(left: Value, right: Value) -> Value:
    return apply("mul", wide(left), wide(right))


@dataclass(frozen=True)
class Epilogue:
    """An operator's optional bias and activation.

    The bias has one element for each column of the result, and is the last input. `dtype` is
    that of both.
    """

    bias: bool
    act: str
    dtype: DType

    @staticmethod
    def of(bias: str, act: str, dtype: DType) -> "Epilogue":
        if act in ("gelu", "silu"):
            require_float(f"act={act}", dtype)
        return Epilogue(bias == "1", act, DType.INT32 if dtype.is_byte else dtype)

    def name(self, total: str, result: str) -> str:
        """The name for the sum's buffer: `result` if nothing follows the sum, else `total`."""
        plain = not self.bias and self.act == "none" and not self.dtype.is_half
        return result if plain else total

    def inputs(self, columns: int) -> tuple[Tensor, ...]:
        return (Tensor("bias", self.dtype, (columns,)),) if self.bias else ()

    def stages(
        self, total: Buffer, result: str, axes: Sequence[str], columns: Sequence[str]
    ) -> tuple[tuple[Buffer, ...], tuple[Stage, ...]]:
        """The bias's buffer and the last stage, if any. `axes` name the sum's dimensions."""
        if total.name == result:
            return (), ()
        dense = tuple(map(Axis, axes, map(size_of, total.shape)))
        value: Value = Load(total, tuple(axis.var for axis in dense))
        along = [axis for axis in dense if axis.name in columns]
        bias = Buffer.of("bias", self.dtype, *(axis.extent for axis in along))
        if self.bias:
            value = apply("add", value, wide(bias.at(*(axis.var for axis in along))))
        last = Stage.of(result, dense, cast(self._activate(value), self.dtype))
        return (bias,) if self.bias else (), (last,)

    def _activate(self, x: Value) -> Value:
        def number(value: float) -> Const:
            return Const(value, x.dtype)

        if self.act == "gelu":
            erf = apply("erf", apply("mul", x, number(math.sqrt(0.5))))
            return apply("mul", x, apply("add", apply("mul", erf, number(0.5)), number(0.5)))
        if self.act == "silu":
            return apply("mul", x, apply("sigmoid", x))
        return apply("max", number(0), x) if self.act == "relu" else x

    def rows(self, sums: Rows, inputs: Sequence[Array], rows: Array) -> Array:
        """The chosen rows of the reference result, given the reference `sums`."""
        x = sums(inputs[:2], rows)
        if self.bias:
            x += inputs[-1].astype(np.float64)
        if self.act == "gelu":
            for row in x:
                row *= (1 + np.fromiter(map(math.erf, (row / math.sqrt(2)).tolist()), float)) / 2
        if self.act == "silu":
            x *= np.exp(-np.logaddexp(0, -x))
        return np.maximum(x, 0) if self.act == "relu" else x

    def in_torch(self, total: str) -> str:
        return total if self.act == "none" else f"torch.nn.functional.{self.act}({total})"

    @property
    def arguments(self) -> tuple[str, ...]:
        return ("bias",) if self.bias else ()
