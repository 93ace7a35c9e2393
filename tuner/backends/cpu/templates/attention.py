"""The sketches of attention, in one kernel with an online softmax."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.sizes import nominal, varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Load
from nltsp.schedule.sketch import Sketch
from tuner.algorithms.attention.definition import Attention
from tuner.backends.cpu.templates.few_queries import FewQueries
from tuner.backends.cpu.templates.many_queries import ManyQueries

_FEW = 32
# A task keeps whole rows of its queries and results on the stack.
_MAX_ROW_BYTES = 8 << 10


def attention_sketches(direct: Algorithm, attention: Attention, target: Target) -> Iterator[Sketch]:
    """The sketches, or none if the heads are too large."""
    longest = max(attention.depth.extent, attention.widths[0].extent)
    if longest * attention.dtype.item_bytes > _MAX_ROW_BYTES:
        return
    algorithm, rows = replace(direct, name="online"), [axis.extent for axis in attention.rows]
    lanes = target.vector_bytes // attention.dtype.item_bytes
    if fills_lanes := 2 * max(map(nominal, rows), default=0) > lanes:
        # A value is broadcast for free only if it is loaded as it is.
        is_plain = isinstance(attention.keys, Load) and isinstance(attention.values, Load)
        for packs in (False, True) if is_plain else (True,):
            yield ManyQueries(algorithm, attention, target, packs).sketch()
    if not fills_lanes or varies(*rows) or prod(rows) <= _FEW:
        yield FewQueries(algorithm, attention, target).sketch()
