"""Store a plan in a comment at the head of a GPU's source, as a table of arrays and launches.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from nltsp.codec import NewerFormatError, check_format, decode, encode, parse_json
from nltsp.ir.sizes import varies
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Call, Place, Plan, arrays_of
from nltsp.runtime.stored import NamedPlan

# Only a table whose kernels take sizes has the second format.
LAUNCHES_FORMAT = 2
# Addresses are computed in 32 bits.
MAX_ELEMENTS = 1 << 30
# A source that has these lines is Triton. Its table is in a comment of Python's.
TRITON_IMPORTS = "\nimport triton\nimport triton.language as tl\n"
_START = "/* launches: "


@dataclass(frozen=True)
class _StoredLaunch:
    """One launch in the table.

    CUDA's shared memory is dynamic, so a launch must ask for it. HIP's is static.
    """

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class _StoredTable:
    """The whole table. Arrays are dense and aligned to 16 bytes. `scratch` is uninitialised."""

    chip: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scratch: tuple[Tensor, ...]
    launches: tuple[_StoredLaunch, ...]


@dataclass(frozen=True)
class _SizedTable:
    """The table for kernels that take sizes, each as an `int` after their arrays."""

    chip: str
    plan: NamedPlan


def comment_of(plan: Plan, chip: str) -> str:
    """The comment that stores an operator's plan, which has no offsets and no setup."""
    assert not plan.setup and not any(p.offset for call in plan.calls for p in call.arguments)
    launches = tuple(
        _StoredLaunch(c.kernel, c.blocks, c.threads, c.shared_bytes, arrays_of([c]))
        for c in plan.calls
    )
    table = _StoredTable(chip, plan.inputs, plan.outputs, plan.scratch, launches)
    data = {"format": 1} | encode(table)
    if any(call.sizes for call in plan.calls):
        data = {"format": LAUNCHES_FORMAT} | encode(_SizedTable(chip, NamedPlan.of(plan)))
    text = json.dumps(data)
    return _START + re.sub(r'(?<=[\[ ])(?=\{"(name|kernel)")', "\n   ", text) + " */"


def is_in_triton(source: str) -> bool:
    return TRITON_IMPORTS in source


def chip_in(source: str) -> str:
    return _table_in(source).chip


def plan_in(source: str) -> Plan:
    """The source's plan. Raises `ValueError` if the table is missing or inconsistent."""
    table = _table_in(source)
    plan = table.plan.plan() if isinstance(table, _SizedTable) else _plan_of(table)
    for tensor in plan.arrays:
        tensor.check()
    names = {tensor.name for tensor in plan.arrays}
    for call in plan.calls:
        sizes = 1 if varies(call.blocks) else call.blocks, call.threads, call.shared_bytes + 1
        if not names.issuperset(arrays_of([call])) or not all(0 < n < 1 << 32 for n in sizes):
            raise ValueError(f"its launch of {call.kernel!r:.40} is impossible")
    return plan


def _plan_of(table: _StoredTable) -> Plan:
    calls = tuple(
        Call(
            each.kernel,
            tuple(map(Place, each.arguments)),
            blocks=each.blocks,
            threads=each.threads,
            shared_bytes=each.shared_bytes,
        )
        for each in table.launches
    )
    return Plan(table.inputs, table.outputs, calls, scratch=table.scratch)


def _table_in(source: str) -> _StoredTable | _SizedTable:
    _, found, rest = source.partition(_START)
    if not found:
        raise ValueError("its table of launches is missing")
    text = rest.partition("*/")[0].replace("\n#", "\n")
    try:
        check_format(data := parse_json(text), "launch", LAUNCHES_FORMAT)
    except NewerFormatError:
        raise ValueError("a later nltsp wrote it") from None
    if data["format"] > 1:
        return decode(_SizedTable, data, "launches")
    return decode(_StoredTable, data, "launches")
