"""A file of records: append-only JSON Lines, locked and synced on every write."""

import fcntl
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nltsp.codec import NewerFormatError
from nltsp.errors import InputError, TuningError
from nltsp.lines import Line, append_lines, lines_of
from nltsp.records.prefilter import useful_lines
from nltsp.records.record import Record

logger = logging.getLogger(__name__)

_REPORTED_LINES = 3


@dataclass(frozen=True)
class RecordLog:
    path: Path

    def read(self) -> list[Record]:
        """Every good record. Damaged lines are reported and left where they are."""
        return self._read(lambda lines: lines)

    def useful(self) -> list[Record]:
        """The records that a search starts from: all of them, unless a task has over a thousand."""
        return self._read(useful_lines)

    def _read(self, select: Callable[[Iterable[Line]], Iterable[Line]]) -> list[Record]:
        records, damaged = [], 0
        try:
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                for line in select(lines_of(file)):
                    try:
                        records.append(Record.of(line.value()))
                    except NewerFormatError as error:
                        raise InputError(
                            f"{self.path}, line {line.number}, {error}.\n"
                            "Upgrade nltsp, or pass another --out or --store."
                        ) from None
                    except ValueError as error:
                        if (damaged := damaged + 1) <= _REPORTED_LINES:
                            logger.warning(
                                "%s, line %d, is skipped: %s", self.path, line.number, error
                            )
        except FileNotFoundError:
            return []
        except OSError as error:
            raise InputError(
                f"cannot read {self.path}: {error.strerror}. Check its permissions."
            ) from error
        if damaged > _REPORTED_LINES:
            logger.warning("%s: %d damaged lines in all are skipped", self.path, damaged)
        return records

    def append(self, records: Iterable[Record]) -> None:
        append_to_each([self], records)

    def _write(self, lines: bytes) -> None:
        try:
            with self.path.open("a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                append_lines(file, lines)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise TuningError(
                f"cannot write to {self.path}: {error.strerror}. Its earlier records are safe; "
                "make room or choose another folder, and run again to resume."
            ) from error


def append_to_each(logs: Sequence[RecordLog], records: Iterable[Record]) -> None:
    lines = "".join(record.to_json() + "\n" for record in records).encode() if logs else b""
    for log in logs:
        log._write(lines)
