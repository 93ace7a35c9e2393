"""A record: one trial, described so that it stands alone and outlives any version of TVM."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from nltsp.codec import check_format, decode, encode
from nltsp.ir.target import Target
from nltsp.outcome import Outcome
from nltsp.schedule.tree import Tree

RECORD_FORMAT = 1


@dataclass(frozen=True)
class Record:
    """One trial of one program.

    `workload` is a SPEC with every key, or a `PrimFunc`'s fingerprint. `at` is in seconds since
    1970.

    `sketch` and `decisions` rebuild the program for as long as the sketch of that name has this
    `fingerprint`, or gives this `tree`. The tree can train a model either way.

    A `chosen` record is not a trial: it says that a network took this program, and gives its time
    there. Estimates can be compared only if they have the same version of the `estimator`.
    """

    workload: str
    target: Target
    sketch: str
    fingerprint: str
    decisions: dict[str, int]
    tree: Tree
    outcome: Outcome
    at: float
    chosen: bool = False
    estimator: int = 0

    @property
    def latency_us(self) -> float | None:
        return self.outcome.latency_us

    def to_json(self) -> str:
        fields = {"format": RECORD_FORMAT} | encode(self)
        return json.dumps(fields, separators=(",", ":"), allow_nan=False)

    @staticmethod
    def of(data: Any) -> Record:
        """A record from JSON values. Raises `ValueError` with the reason if they are not one."""
        check_format(data, "record", RECORD_FORMAT)
        record = decode(Record, data)
        record.tree.check()
        record.target.check()
        return replace(record, tree=record.tree.canonical())
