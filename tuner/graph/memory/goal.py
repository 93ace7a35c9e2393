"""What a user asks of a network's memory."""

from __future__ import annotations

import numbers
import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from nltsp.errors import InputError, unknown

OBJECTIVES = ("latency", "memory")


@dataclass(frozen=True)
class Goal:
    """A memory goal: the `smallest` network or else the fastest, within any `limit_bytes`."""

    smallest: bool
    limit_bytes: int | None

    @staticmethod
    def of(objective: Any, max_memory: Any) -> Goal | None:
        """The goal that these options ask for, or None if only speed matters."""
        if (name := str(objective or OBJECTIVES[0]).strip().lower()) not in OBJECTIVES:
            raise unknown("objective", f"{objective!s:.100}", OBJECTIVES)
        limit_bytes = None if max_memory is None else parse_size(max_memory)
        return Goal(name == "memory", limit_bytes) if name == "memory" or limit_bytes else None


def parse_size(given: Any) -> int:
    """Bytes, from a number or a text such as `8MiB`. `MB` is a million, and `M` alone is `MiB`."""
    text = unicodedata.normalize("NFKC", f"{given!s:.100}").strip().lower()
    if isinstance(given, numbers.Real) and not isinstance(given, numbers.Integral):
        text = f"{float(given):.0f}"
    found = re.fullmatch(
        r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgt])(ib?|b)?|b|bytes?)?", text
    )
    if found:
        base, power = 1000 if found[3] == "b" else 1024, " kmgt".index(found[2] or " ")
        if size_bytes := int(Fraction(found[1]) * base**power):
            return size_bytes
    raise InputError(
        f"--max-memory {given!s:.100} is impossible. Give a positive size, such as 8MiB, 1.5MB or "
        "a number of bytes, with no comma."
    )
