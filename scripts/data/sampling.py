"""Draw workloads and candidates, and write their records. This needs no TVM."""

import gzip
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nltsp.errors import InputError
from nltsp.files import replacing
from nltsp.records.record import Record
from nltsp.schedule.batch import Ints
from nltsp.schedule.sketch import Candidate, Sketch
from tuner.backends.space import Space
from tuner.workloads.spec import OPERATORS, parse_spec

MOSTLY_FLOAT32 = ("float32",) * 4 + ("float16", "bfloat16", "float64", "int32")
_OF_IMAGES: Mapping[str, Sequence[int]] = {
    "n": (1, 2, 3),
    "d": (1, 4, 9),
    "h": (1, 6, 13, 19),
    "w": (1, 6, 13, 19),
    "k": (1, 2, 3, 3, 4),
    "stride": (1, 1, 2, 3),
    "pad": (0, 1, 2),
    "output_pad": (0, 1),
    "dilation": (1, 1, 2),
    "groups": (1, 1, 2),
}


def random_spec_of(
    name: str,
    rng: np.random.Generator,
    dtypes: Sequence[str] = MOSTLY_FLOAT32,
    lengths: Sequence[int] = (1, 6, 16, 38, 130),
    of_images: Mapping[str, Sequence[int]] = _OF_IMAGES,
) -> str:
    """A random SPEC of an operator, with ragged sizes. Channels and matrices take `lengths`."""
    operator = OPERATORS[name]
    own = {"b": (1, 3), "group": (1, 3)} if "m" in operator.sizes else of_images
    while True:
        keys: dict[str, object] = {key: rng.choice(own.get(key, lengths)) for key in operator.sizes}
        keys |= {key: rng.choice(words) for key, words in operator.options.items()}
        keys["dtype"] = rng.choice(dtypes)
        try:
            return parse_spec(name + "".join(f" {k}={v}" for k, v in keys.items())).spec
        except InputError:
            continue


def population(sketch: Sketch, rng: np.random.Generator, count: int, lots: int = 20) -> Ints:
    """Up to `count` legal rows of decisions, out of `lots` times as many random ones."""
    columns = [rng.choice(hole.choices, lots * count) for hole in sketch.holes]
    rows = np.stack(columns, axis=1) if columns else np.zeros((1, 0), np.int64)
    return rows[sketch.legal(rows)][:count]


def drawn(space: Space, count: int, rng: np.random.Generator) -> list[Candidate]:
    """Distinct legal candidates, each a random sketch with a random value in each hole."""
    found: dict[int, Candidate] = {}
    for _ in range(10 * count):
        sketch = space.sketches[rng.integers(len(space.sketches))]
        for row in population(sketch, rng, 1, lots=50):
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
