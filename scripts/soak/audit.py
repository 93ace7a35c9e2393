"""Check the files that a soak has left against the work that its tuners reported as finished."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from scripts.soak.tuners import Planter


@dataclass
class Audit:
    """The findings of an audit.

    `planted` counts the faulty kernels that were tried, and `ends` the exit statuses. `wronged`
    counts the failures of sound kernels, by cause, and `runs` counts the good runs, by place.
    """

    records: int = 0
    winners: int = 0
    planted: Counter[str] = field(default_factory=Counter)
    ends: Counter[int] = field(default_factory=Counter)
    wronged: Counter[str] = field(default_factory=Counter)
    runs: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)


def audit(notes: Path, disk: Path, planter: Planter) -> Audit:
    found = Audit()
    logs = {path: RecordLog(path).read() for path in disk.rglob("*.jsonl")}
    lines = {path: Counter(each.to_json() for each in records) for path, records in logs.items()}
    stored = sum(
        (counts for path, counts in lines.items() if path.parent.name == "store"), Counter()
    )
    for path, records in logs.items():
        timed = Counter((r.sketch, str(r.decisions)) for r in records if r.latency_us)
        if max(lines[path].values(), default=0) > 1:
            found.problems.append(f"{path} has a record twice")
        if path.parent.name != "store" and max(timed.values(), default=0) > 1:
            found.problems.append(f"{path} has a candidate that was measured twice")
    for note in _notes(notes):
        if note["what"] == "record":
            found.records += 1
            line = Record.of(json.loads(note["line"])).to_json()
            if not (stored[line] and lines[Path(note["out"], "records.jsonl")][line]):
                found.problems.append(f"a record of {note['out']} is lost")
            _count_plant(json.loads(note["line"]), planter, found)
        elif note["what"] == "ended":
            found.ends[note["status"]] += 1
            found.problems += _unclean(**note)
            if note["status"] == 0:
                found.runs["on the cluster" if "in the cluster" in note["errors"] else "here"] += 1
        elif note["verdict"] == "right":
            found.winners += 1
        elif note["verdict"] != "none":
            found.problems.append(f"a wrong winner: {note['verdict']}")
    if len(found.runs) < 2:
        found.problems.append(f"runs have ended well only {[*found.runs]}")
    return found


def _notes(folder: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(folder.glob("*.ledger")):
        for line in path.read_text().splitlines():
            with suppress(ValueError):  # The tuner was killed in mid-line.
                yield json.loads(line)


def _count_plant(record: dict[str, Any], planter: Planter, found: Audit) -> None:
    if plant := planter.plant(record["sketch"], record["decisions"]):
        found.planted[plant] += 1
        if record["outcome"]["status"] == "ok":
            found.problems.append(f"{plant} has passed: {record['workload']} {record['decisions']}")
    elif (status := record["outcome"]["status"]) != "ok":
        # On an overloaded machine, a sound kernel may well run out of time.
        found.wronged[status] += 1
        if status != "timeout":
            found.problems.append(f"a sound kernel is blamed: {record['outcome']}")


def _unclean(what: str, status: int, output: str, errors: str) -> list[str]:
    """The problem with a run's end, if any. Only a full disk may fail a run, and it must say so."""
    is_full = "disk is full" in errors or "No space left" in errors
    with suppress(ValueError):
        is_whole = status == 0 and json.loads(output)["verified"] == "device"
        if "Traceback" not in errors and (is_whole or status == 130 or (is_full and status > 0)):
            return []
    return [
        f"a run ended with status {status}: {output[:200]} … {output[200:][-500:]} {errors[-1500:]}"
    ]
