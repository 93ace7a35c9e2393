"""Whether the export in a folder is of the network that is being tuned, or of another."""

from __future__ import annotations

import hashlib
import html
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

from nltsp.cache.entries import users_cache
from nltsp.records.log import RecordLog
from nltsp.runtime.arrays import as_bytes
from tuner.artifacts.network_files import TASKS, Origin, read_description, read_listing
from tuner.artifacts.ownership import RECORDS
from tuner.graph.spilling import forget_pages
from tuner.report.page import NAME as REPORT
from tuner.session.network.part import Subgraph, fingerprint

_PRODUCT = re.compile(r"layer\.(?:matmul|conv|depthwise):(.*?),id=")


@dataclass(frozen=True)
class NetworkFile:
    """A user's file as it was read: where it is, and fingerprints of its layers and weights."""

    path: Path
    layers: str
    weights: str

    @staticmethod
    def of(path: Path, part: Subgraph) -> NetworkFile:
        def weights() -> str:
            arrays = {id(x): x for layer in part.layers for x in layer.weights.values()}
            found = hashlib.sha256(" ".join(part.specs).encode())
            for array in arrays.values():
                found.update(as_bytes(array).data)
                forget_pages([array])
            return found.hexdigest()[:16]

        key = "weights", part.original.source, part.specs
        mark = users_cache().kept(key, weights) if part.original.source else weights()
        return NetworkFile(path.resolve(), fingerprint([part]), mark)

    def origin(self, folder: Path) -> Origin:
        return Origin(self.path.name, Origin.places_of(self.path, folder), self.weights)

    def made(self, origin: Origin, folder: Path) -> bool:
        """Whether this file is the origin's, perhaps retrained, or has the same weights."""
        return origin.is_at(self.path, folder) or origin.weights == self.weights


def label_of(path: Path) -> str:
    """The start of the name of a network's default folder, which is made from its file's name."""
    return re.sub(r"\W+", "_", path.stem)[:60]


def reported_file(folder: Path) -> Path | None:
    """The file that a run of format 1 tuned, if it is still there. Only its report names it."""
    with suppress(OSError, ValueError):
        report = (folder / REPORT).read_text(encoding="utf-8")
        title = re.search(r"<title>(.*) on \w+:[\w-]+</title>", report)
        if title and (path := Path(html.unescape(title[1]))).is_file():
            return path.resolve()
    return None


def resembles(folder: Path, parts: Sequence[Subgraph]) -> bool:
    """Whether an export of format 1 has these arrays, and any product of the same size.

    The export's fingerprint tells nothing, because files were read into other layers then.
    """
    if len(parts) != 1:
        return False
    (part,) = parts
    if (folder / TASKS).exists():
        specs = [task.workload for task in read_listing(folder).tasks]
    else:
        (plan,) = read_description(folder).plans
        pairs = (plan.inputs, part.inputs.values()), (plan.outputs, part.outputs.values())
        for theirs, ours in pairs:
            if [(t.dtype, t.shape) for t in theirs] != [(t.dtype, t.shape) for t in ours]:
                return False
        specs = [record.workload for record in RecordLog(folder / RECORDS).useful()]
    before, now = _products(specs), _products(part.specs)
    return not before or bool(before & now)


def _products(specs: Iterable[str]) -> set[int]:
    """How many multiplications each product has."""
    found = filter(None, map(_PRODUCT.match, set(specs)))
    return {prod(map(int, re.findall(r"=(\d{1,10})", each[1]))) for each in found}
