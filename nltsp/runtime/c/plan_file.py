"""Write `nltsp.plan`, from which the C interface runs an export. `plan.c` and `engine.c` read it.

It is little-endian words of 64 bits: a mark, the CRC-32 of the rest, the format, and a list for
each instruction set. A list is its length in words and then its items. A text is a list that holds
UTF-8, padded with at least one zero byte.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nltsp.ir.chips.cpu import CHIPS
from nltsp.ir.sizes import Point, varies
from nltsp.ir.target import Target
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.c.features import bits_of
from nltsp.runtime.cpu.library import extras_used
from nltsp.runtime.cpu.sizing import SizeScript
from nltsp.runtime.input_sizes import shown
from nltsp.runtime.plan import Plan
from nltsp.runtime.ranges import NO_RANGES

PLAN_FORMAT = 1
_MARK = b"written by nltsp, for C\n"
# In the order of `nltsp_type`, which starts at 1.
_TYPES = (
    *("float32", "float64", "float16", "bfloat16"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "bool",
)


class FileEntry(NamedTuple):
    name: str = ""
    size_bytes: int = 0
    crc32: int = 0


@dataclass(frozen=True)
class PlannedLibrary:
    """A library's file, and its plan. A network's one array of weights is in the file `weights`.

    For Winograd's kernel, `squares` has the name of the scratch array that gets the input's
    greatest square, and the limit from which the plain kernel repeats the call.
    """

    name: str
    content: bytes
    plan: Plan
    weights: FileEntry | None = None
    squares: tuple[str, float] | None = None


@dataclass(frozen=True)
class ChipExport:
    """The libraries that are exported for one target: Winograd's, if any, and then the plain one.

    `constants` names the inputs that are an operator's weights.
    """

    target: Target
    libraries: Sequence[PlannedLibrary]
    constants: Sequence[str] = ()


def plan_file(exports: Sequence[ChipExport]) -> bytes:
    """The file for these exports, of which a CPU takes the first that it can run."""
    body = _packed([PLAN_FORMAT, *map(_variant, exports)])
    return _MARK + _packed([zlib.crc32(body)]) + body


def _packed(items: Sequence[Any]) -> bytes:
    """Numbers, texts and lists of those, as words."""
    if all(isinstance(item, int) for item in items):
        return np.array(items, "<i8").tobytes()
    parts = []
    for item in items:
        if isinstance(item, int):
            parts.append(_packed([item]))
            continue
        content = item.encode(errors="replace") + b"\0" if isinstance(item, str) else _packed(item)
        content += bytes(-len(content) % 8)
        parts += [_packed([len(content) // 8]), content]
    return b"".join(parts)


def _variant(export: ChipExport) -> list[Any]:
    target, plan = export.target, _tokens_first(export.libraries[-1].plan)
    used = (name for each in export.libraries for name in extras_used(each.content, target))
    bits = bits_of(target.chip, (CHIPS[target.chip].extras[name].linux for name in used))
    features = [item for name, own in bits.items() for item in (name, *own)]
    inputs = [tensor for tensor in plan.inputs if tensor.name not in export.constants]
    weights = [tensor for tensor in plan.inputs if tensor.name in export.constants]
    point, names = plan.ranges.small_points(1)[0], [tensor.name for tensor in inputs]
    pasts = {cache.present: names.index(cache.past) for cache in plan.caches}
    groups = inputs, weights, plan.outputs
    ports = ([_port(t, point, pasts.get(t.name, -1)) for t in some] for some in groups)
    engines = (_engine(each, *groups) for each in export.libraries)
    return [str(target), features, target.cores, *ports, *engines]


def _tokens_first(plan: Plan) -> Plan:
    """The plan with the axis of tokens first in each cache's shape, as the kernels store it."""
    axes = {name: cache.axis for cache in plan.caches for name in (cache.past, cache.present)}

    def turned(tensor: Tensor) -> Tensor:
        at, shape = axes.get(tensor.name, 0), tensor.shape
        return replace(tensor, shape=(*shape[at : at + 1], *shape[:at], *shape[at + 1 :]))

    inputs, outputs = (tuple(map(turned, some)) for some in (plan.inputs, plan.outputs))
    return replace(plan, inputs=inputs, outputs=outputs)


def _port(tensor: Tensor, point: Point, past: int) -> list[Any]:
    shapes = [-1 if varies(extent) else extent for extent in tensor.shape], tensor.at(point).shape
    kind = _TYPES.index(tensor.dtype) + 1, tensor.item_bytes
    return [*shapes, tensor.name, shown(tensor.shape), *kind, past]


def _engine(
    library: PlannedLibrary,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> list[Any]:
    plan = library.plan
    mapped, packed = (plan.weights[0].name, ()) if library.weights else ("", plan.weights)
    names = [t.name for t in (*inputs, *weights, *outputs)] + [mapped]
    slots = {name: at for at, name in enumerate(names + [t.name for t in packed + plan.scratch])}
    setup = SizeScript((), NO_RANGES, plan.setup, slots)
    run = SizeScript(inputs, plan.ranges, plan.calls, slots)
    checks = ((slots[c.place.array], run.place(c.place.offset), c.message) for c in plan.checks)
    arrays = [
        [tensor.size_bytes for tensor in packed],
        run.places(tensor.size_bytes for tensor in inputs),
        run.places(size for tensor in outputs for size in (*tensor.shape, tensor.size_bytes)),
        run.places(tensor.size_bytes for tensor in plan.scratch),
        [item for check in checks for item in check],
    ]
    code = FileEntry(library.name, len(library.content), zlib.crc32(library.content))
    squares = (slots[library.squares[0]], int(library.squares[1])) if library.squares else (-1, 0)
    files = *code, *(library.weights or FileEntry())
    return [*files, *_script(setup), *_script(run), *arrays, *squares]


def _script(script: SizeScript) -> list[Any]:
    return [script.words(), script.value_count, script.table_words, script.faults, script.kernels]
