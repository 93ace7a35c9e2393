"""Draw candidates, and write their records. This needs no TVM."""

import gzip
from dataclasses import replace
from pathlib import Path

import numpy as np

from nltsp.files import replacing
from nltsp.record import Record
from nltsp.sketch import Candidate
from tuner.space import Space


def drawn(space: Space, count: int, rng: np.random.Generator) -> list[Candidate]:
    """Legal and distinct: a sketch by lot, and then each hole by lot."""
    found: dict[int, Candidate] = {}
    for _ in range(10 * count):
        sketch = space.sketches[rng.integers(len(space.sketches))]
        rows = (
            np.array([rng.choice(hole.choices, 50) for hole in sketch.holes], int).reshape(-1, 50).T
        )
        for row in rows[sketch.legal(rows)][:1]:
            candidate = Candidate(sketch, tuple(row.tolist()))
            found.setdefault(candidate.key, candidate)
        if len(found) == count:
            break
    return list(found.values())


def write(records: list[Record], path: Path) -> None:
    lines = "".join(replace(record, at=round(record.at)).to_json() + "\n" for record in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(gzip.compress(lines.encode(), mtime=0))
