"""Read files and folders of records, whichever tuner wrote them, and count what is left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import Any

from nltsp.codec import NewerFormatError
from nltsp.errors import InputError
from nltsp.lines import Line, lines_of
from nltsp.outcome import Source
from nltsp.records.logs.foreign import attempt
from nltsp.records.logs.keys import Functions, UnknownKeyError
from nltsp.records.logs.replayed import CachedDatabase
from nltsp.records.record import Record

# A line of a MetaSchedule database holds a whole module.
_MAX_LINE_BYTES = 32 << 20
_SNIFFED_LINES, _REPORTED = 1000, 3
# For each batch of MetaSchedule's records, each process prepares their workloads anew.
_AT_ONCE = 4096
_SUFFIXES = {".json", ".jsonl", ".log"}


class _Kind(Enum):
    OURS, ANSOR, TRACES, MODULES = range(4)


@dataclass
class RecordCounts:
    """How many records were read, and how many were left out for each reason.

    `failed` records have no time. `unknown` counts Ansor's records by the name in their key.
    """

    valid: int = 0
    failed: int = 0
    damaged: int = 0
    unknown: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        rest = {"failed": self.failed, "with an unknown key": self.unknown.total()}
        rest["damaged"] = self.damaged
        parts = [f"{count:,} {word}" for word, count in rest.items() if count]
        noun = "record" if self.valid == 1 else "records"
        return ", ".join([f"{self.valid:,} valid {noun}", *parts])

    def warnings(self) -> list[str]:
        if not self.unknown:
            return list(self.faults)
        keys = ", ".join(f"{name!r:.80} ({count})" for name, count in self.unknown.most_common(50))
        if len(self.unknown) > 50:
            keys += f" and {len(self.unknown) - 50} more"
        remedy = "Define a function of each name in a file, and pass it as --workloads."
        return [*self.faults, f"unknown Ansor keys, with their records: {keys}. {remedy}"]


def read_records(
    places: Iterable[Path], counts: RecordCounts, workloads: Path | None = None
) -> Iterator[Record]:
    """Yield the records that have a time. The others are only counted, in `counts`.

    A trial that is in two files, such as a run's and the store's, counts once. A network's `chosen`
    records are not trials, and do not count.
    """
    files, functions, first_in = _logs_in(places, counts), Functions(workloads), dict[int, Path]()
    for path, kind in files.items():
        if kind is _Kind.MODULES:
            continue
        convert = _converter(path, kind, files, functions)
        with closing(_lines(path)) as lines:
            while some := list(islice(lines, _AT_ONCE)):
                for line, result in zip(some, convert(some), strict=True):
                    if isinstance(result, Record) and result.chosen:
                        continue
                    is_ours = isinstance(result, Record) and result.sketch
                    if is_ours and first_in.setdefault(hash(repr(_trial(result))), path) != path:
                        continue
                    if record := _count(result, f"{path}, line {line.number},", counts):
                        yield record


def _trial(record: Any) -> tuple[Any, ...]:
    return (
        record.workload,
        record.at,
        record.sketch,
        sorted(record.decisions.items()),
        record.outcome,
    )


def _each(convert: Callable[[Any], Any]) -> Callable[[Iterable[Line]], Iterator[Any]]:
    return lambda lines: (attempt(lambda line: convert(line.value()), each) for each in lines)


def _count(result: Record | Exception | None, where: str, counts: RecordCounts) -> Record | None:
    if isinstance(result, NewerFormatError):
        raise InputError(f"{where} {result}. Upgrade nltsp.")
    if isinstance(result, UnknownKeyError):
        counts.unknown[str(result)] += 1
    elif isinstance(result, Exception):
        counts.damaged += 1
        if counts.damaged <= _REPORTED:
            reason = " ".join(str(result).split())[:300]
            plain = reason if isinstance(result, ValueError) else f"it is malformed ({reason})"
            counts.faults.append(f"{where} is skipped: {plain}")
    elif result and result.latency_us and result.outcome.source is not Source.INTERPRETED:
        counts.valid += 1
        return result
    else:
        counts.failed += 1
    return None


def _converter(
    path: Path, kind: _Kind, files: dict[Path, _Kind], functions: Functions
) -> Callable[[list[Line]], Iterator[Record | Exception | None]]:
    """The function that turns lines into records. Ansor's reader is imported on demand."""
    if kind is _Kind.ANSOR:
        from nltsp.records.logs.ansor import AnsorReader

        return _each(AnsorReader(functions).record)
    if kind is _Kind.TRACES:
        return CachedDatabase(list(_lines(_modules_of(path, files)))).records
    return _each(Record.of)


def _modules_of(traces: Path, files: dict[Path, _Kind]) -> Path:
    """The file of workloads that goes with a file of MetaSchedule's records."""
    found = [path for path in sorted(traces.parent.iterdir()) if _sniff(path) is _Kind.MODULES]
    found = found or [path for path, kind in files.items() if kind is _Kind.MODULES]
    wanted = traces.name.replace("tuning_record", "workload").replace("record", "workload")
    likeness = {path: SequenceMatcher(None, wanted, path.name).ratio() for path in found}
    nearest = [path for path in found if likeness[path] == max(likeness.values())]
    if len(nearest) != 1:
        problem = "several files of workloads fit" if nearest else "its workloads are missing"
        raise InputError(
            f"{traces} holds MetaSchedule's records, but {problem}. "
            "Put it in one folder with its database_workload.json."
        )
    return nearest[0]


def _logs_in(places: Iterable[Path], counts: RecordCounts) -> dict[Path, _Kind]:
    """The logs in these files and folders, each once. Other files in a folder are skipped."""
    found: dict[Path, tuple[Path, _Kind]] = {}
    for place in places:
        if not place.exists():
            raise InputError(f"{place} does not exist. Give a file or a folder of records.")
        paths = sorted(place.rglob("*")) if place.is_dir() else [place]
        logs, unreadable = [], []
        for path in paths:
            try:
                if kind := _sniff(path, strict=path is place or bool(_SUFFIXES & {*path.suffixes})):
                    logs.append((path, kind))
                elif ".jsonl" in path.suffixes and path.is_file() and path.stat().st_size:
                    counts.faults.append(
                        f"{path} is skipped: it does not begin with records in UTF-8."
                    )
            except InputError as error:
                unreadable.append(error)
        if unreadable and not logs:
            raise unreadable[0]
        counts.faults += [f"a file is skipped: {error}" for error in unreadable]
        if not logs:
            raise InputError(
                f"{place} holds no records. nltsp reads its own records.jsonl, MetaSchedule's "
                "databases and Ansor's logs, each in UTF-8 with one record on a line."
            )
        found |= {path.resolve(): (path, kind) for path, kind in logs}
    if all(kind is _Kind.MODULES for _, kind in found.values()):
        raise InputError(
            f"{next(iter(found.values()))[0]} holds MetaSchedule's workloads, but no records. "
            "Pass the folder that also holds database_tuning_record.json."
        )
    return dict(found.values())


def _sniff(path: Path, strict: bool = False) -> _Kind | None:
    if not path.is_file():
        return None
    try:
        with closing(_lines(path)) as lines:
            kinds = _each(_kind_of)(islice(lines, _SNIFFED_LINES))
            return next((kind for kind in kinds if isinstance(kind, _Kind)), None)
    except InputError:
        if strict:
            raise
        return None


def _kind_of(value: Any) -> _Kind | None:
    match value:
        case {"plan": _}:  # A network's manifest has an outcome too.
            return None
        case {"format": int() | float()} if {"outcome", "tree"} & value.keys():
            return _Kind.OURS
        case {"i": list(), "r": list()}:
            return _Kind.ANSOR
        case [int(), [list(), _, _, *_]]:
            return _Kind.TRACES
        case [str(), str()]:
            return _Kind.MODULES
    return None


def _lines(path: Path) -> Generator[Line]:
    try:
        with path.open("rb") as file:
            yield from lines_of(file, _MAX_LINE_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error
