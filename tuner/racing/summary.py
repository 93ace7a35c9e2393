"""What `nltsp bench` prints."""

import math
from collections.abc import Sequence
from typing import Any

from nltsp.runtime.input_sizes import shown
from tuner.racing.rivals import Heat, Rivals
from tuner.report.terminal import counted, table, verdict

_MAX_LISTED = 6


def text_of(rivals: Rivals, heats: Sequence[Heat]) -> str:
    parts = [f"{rivals.title} beside {rivals.peer}, on {counted(rivals.threads, 'thread')}"]
    for heat in heats:
        shapes = [f"{name} {shown(shape)}" for name, shape in heat.shapes.items()]
        worst = sorted(heat.errors.items(), key=lambda pair: -pair[1])
        rows = [
            ("inputs", f"{heat.file or 'random'}: {_some(shapes)}"),
            ("in turns", verdict("nltsp", heat.ours_us, rivals.peer, heat.theirs_us)),
            ("errors", _some([f"{name} {error:.1e}" for name, error in worst])),
        ]
        parts.append(table(rows, None))
    return "\n\n".join(parts)


def _some(items: Sequence[str]) -> str:
    first, more = ", ".join(items[:_MAX_LISTED]), len(items) - _MAX_LISTED
    return f"{first} and {more} more" if more > 0 else first


def as_json(rivals: Rivals, heats: Sequence[Heat]) -> dict[str, Any]:
    races = [
        {
            "inputs": heat.file,
            "shapes": heat.shapes,
            "latency_us": round(heat.ours_us, 3),
            "original_latency_us": round(heat.theirs_us, 3),
            "errors": {name: x if math.isfinite(x) else None for name, x in heat.errors.items()},
        }
        for heat in heats
    ]
    return {
        "workload": rivals.title,
        "peer": rivals.peer,
        "threads": rivals.threads,
        "races": races,
    }
