"""Why a node cannot be read, and one message for all such nodes of a model."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx

from nltsp.errors import InputError
from tuner.importers.onnx.definitions import STANDARD
from tuner.importers.onnx.node import Value
from tuner.importers.original import UnreadError

_MAX_LISTED = 20
_REASONS = {
    "it draws random numbers": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike",
    "the shape of its result depends on the data": "ImageDecoder NonMaxSuppression NonZero Unique",
    "it is a loop": "Loop Scan",
}


class RefusalCause(enum.Enum):
    UNSUPPORTED = enum.auto()
    RANGES = enum.auto()  # The model itself takes none of the user's sizes.
    INVALID = enum.auto()  # It seems to break the specification.


@dataclass(frozen=True)
class Refusal:
    """A node that cannot be read: its operator `what`, its name `label`, and a `reason` clause."""

    what: str
    label: str
    reason: str
    cause: RefusalCause = RefusalCause.UNSUPPORTED


@dataclass(frozen=True)
class Unread:
    """A value that depends on refused nodes. `faults` has the first of each type and reason."""

    faults: tuple[Refusal, ...]

    @staticmethod
    def among(values: Iterable[Value]) -> Unread | None:
        first = dict[tuple[str, str], Refusal]()
        for value in (unread := [each for each in values if isinstance(each, Unread)]):
            for fault in value.faults:
                first.setdefault((fault.what, fault.reason), fault)
        return Unread(tuple(first.values())) if unread else None

    def refusal(self, path: Path) -> InputError:
        lines = [f"  {f.what:.100} {f.label!r:.100}: {f.reason:.300}\n" for f in self.faults]
        more = f"  and {len(lines) - _MAX_LISTED} more\n" if len(lines) > _MAX_LISTED else ""
        if all(fault.cause is RefusalCause.RANGES for fault in self.faults):
            return InputError(f"{path} does not fit the ranges:\n{''.join(lines[:1])}".rstrip())
        listed = f"{''.join(lines[:_MAX_LISTED])}{more}".rstrip()
        is_invalid = any(fault.cause is RefusalCause.INVALID for fault in self.faults)
        return UnreadError(f"{path} has parts that cannot be tuned:\n{listed}", is_invalid)


def is_random(operator: str) -> bool:
    return operator in ("Dropout", *_REASONS["it draws random numbers"].split())


def reason_for(node: onnx.NodeProto, opset: int) -> str:
    """Why a node's operator is not supported at all."""
    if node.domain not in STANDARD or not onnx.defs.has(node.op_type):
        return "it is not one of ONNX's standard operators"
    if not onnx.defs.has(node.op_type, opset):
        return f"it is not in the file's opset, {opset}"
    found = (reason for reason, names in _REASONS.items() if node.op_type in names.split())
    return next(found, "this operator cannot be tuned yet")
