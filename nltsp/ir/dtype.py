"""The types of elements. Bundles carry this module, so it keeps to Python 3.10."""

from __future__ import annotations

import importlib
import math
from enum import Enum
from typing import Any

import numpy as np


class NumberKind(Enum):
    BOOL = "bool"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"


class DType(str, Enum):  # noqa: UP042
    """The type of an element. It equals its name, and prints and is stored as its name.

    `bits` is the room that one element takes in memory.
    """

    kind: NumberKind
    bits: int
    _exponent_bits: int

    BOOL = "bool", NumberKind.BOOL, 8
    BFLOAT16 = "bfloat16", NumberKind.FLOAT, 16, 8
    FLOAT16 = "float16", NumberKind.FLOAT, 16, 5
    FLOAT32 = "float32", NumberKind.FLOAT, 32, 8
    FLOAT64 = "float64", NumberKind.FLOAT, 64, 11
    INT4 = "int4", NumberKind.SIGNED, 4
    INT8 = "int8", NumberKind.SIGNED, 8
    INT16 = "int16", NumberKind.SIGNED, 16
    INT32 = "int32", NumberKind.SIGNED, 32
    INT64 = "int64", NumberKind.SIGNED, 64
    UINT4 = "uint4", NumberKind.UNSIGNED, 4
    UINT8 = "uint8", NumberKind.UNSIGNED, 8
    UINT16 = "uint16", NumberKind.UNSIGNED, 16
    UINT32 = "uint32", NumberKind.UNSIGNED, 32
    UINT64 = "uint64", NumberKind.UNSIGNED, 64

    def __new__(cls, name: str, *facts: Any) -> DType:
        member = str.__new__(cls, name)
        member._value_ = name
        member.kind, member.bits, *exponent = facts
        member._exponent_bits = sum(exponent)
        return member

    __str__ = str.__str__
    __repr__ = str.__repr__

    @property
    def is_float(self) -> bool:
        return self.kind is NumberKind.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.kind in (NumberKind.SIGNED, NumberKind.UNSIGNED)

    @property
    def is_signed(self) -> bool:
        """Whether the type has negative numbers, as floats do."""
        return self.kind in (NumberKind.SIGNED, NumberKind.FLOAT)

    @property
    def is_half(self) -> bool:
        """Whether the type is a 16-bit float, which is used for storage and not for arithmetic."""
        return self.is_float and self.bits == 16

    @property
    def item_bytes(self) -> int:
        """The bytes that must be read to get one element."""
        return self.size_bytes(1)

    def size_bytes(self, count: int) -> int:
        """The bytes that `count` elements take, packed closely."""
        return (count * self.bits + 7) // 8

    @property
    def storage(self) -> DType:
        """The type that holds these elements in memory. It differs only where C lacks this type."""
        if self.bits < 8:
            return DType.UINT8
        return DType.UINT16 if self is DType.BFLOAT16 else self

    @property
    def accumulator(self) -> DType:
        """The type in which sums of this type are accumulated."""
        return DType.FLOAT32 if self.is_half else self

    @property
    def is_byte(self) -> bool:
        """Whether the type is an 8-bit integer, as the elements of quantized tensors are."""
        return self.is_integer and self.bits == 8

    @property
    def most(self) -> float:
        """The greatest finite value. It is an exact `int` unless the type is a float."""
        if self.is_float:
            fraction_bits = self.bits - 1 - self._exponent_bits
            return math.ldexp(2 - 2.0**-fraction_bits, (1 << self._exponent_bits - 1) - 1)
        return 1 if self is DType.BOOL else (1 << self.bits - self.is_signed) - 1

    @property
    def least(self) -> float:
        """The least finite value."""
        if not self.is_signed:
            return 0
        return -self.most if self.is_float else -self.most - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        """numpy's type for one element. numpy gives a whole byte to a type of four bits."""
        if self.storage is not self:
            # ml_dtypes registers the name with numpy. It takes a second to import.
            importlib.import_module("ml_dtypes")
        return np.dtype(str(self))


# By name, the types that a kernel's arrays can have. No kernel unpacks four bits yet.
KERNEL_TYPES: dict[str, DType] = {each.value: each for each in DType if each.bits >= 8}
