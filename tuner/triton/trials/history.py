"""A kernel's trials across keys and processes: a folder in the store, with a file for each key."""

from __future__ import annotations

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nltsp.errors import NltspError
from nltsp.ir.target import Target
from nltsp.outcome import Status
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from tuner.triton.judges import TreeJudge
from tuner.triton.trials.posterior import Facts, Observation

logger = logging.getLogger(__name__)

_LATEST_KEYS = 48


class KernelHistory:
    """The records of one kernel on one target. `identity` changes with the kernel's text."""

    def __init__(self, store: Path | None, name: str, identity: str, target: Target) -> None:
        self.target, self._name = target, f"triton.{name}.{_digest(identity)}"
        label = re.sub(r"\W", "_", name, flags=re.ASCII)[:80]
        where = _digest(f"{identity}{target.identity}")
        self._folder = store and store / "triton" / f"{label}-{where}"
        # Those that are not yet among the observations, once the store has been read.
        self._waiting: list[Record] | None = None
        self._observations: list[Observation] = []

    def workload(self, key: Facts) -> str:
        return f"{self._name}:{json.dumps(key)}"

    def winner(self, key: Facts, effort: str) -> dict[str, Any] | None:
        """The knobs that an earlier run chose for this key, with the same space and trials."""
        records = self._read(self._path(key)) if self._folder else []
        chosen = [each for each in records if each.chosen and each.fingerprint == effort]
        return _facts(chosen[-1].sketch) if chosen else None

    def observations(self, judge: TreeJudge) -> list[Observation]:
        """The timed trials of this process, and those of the store's latest keys."""
        if self._waiting is None:
            self._waiting = [record for path in self._latest() for record in self._read(path)]
        timed = [each for each in self._waiting if each.latency_us and not each.chosen]
        self._waiting = []
        for record, cost in zip(timed, judge.costs([each.tree for each in timed]), strict=True):
            key, knobs = _facts(record.workload.partition(":")[2]), _facts(record.sketch)
            if key is not None and knobs is not None:
                self._observations.append(Observation(key, knobs, cost, record.latency_us or 0))
        return self._observations

    def add(self, key: Facts, records: Sequence[Record]) -> None:
        if self._waiting is not None:
            self._waiting += [each for each in records if each.outcome.status is Status.OK]
        try:
            if self._folder:
                self._folder.mkdir(parents=True, exist_ok=True)
                RecordLog(self._path(key)).append(records)
        except (OSError, NltspError) as error:
            # The launch matters more than its record.
            logger.warning("Results are not kept: %s. Pass another store, or store=None.", error)
            self._folder = None

    def _path(self, key: Facts) -> Path:
        assert self._folder
        return self._folder / f"{_digest(self.workload(key))}.jsonl"

    def _latest(self) -> list[Path]:
        with suppress(OSError):
            paths = [*self._folder.glob("*.jsonl")] if self._folder else []
            return sorted(paths, key=lambda path: path.stat().st_mtime_ns)[-_LATEST_KEYS:]
        return []

    def _read(self, path: Path) -> list[Record]:
        try:
            return RecordLog(path).read()
        except NltspError as error:
            logger.warning("Earlier results are not used: %s", " ".join(str(error).split()))
            return []


def _facts(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        facts = json.loads(text)
        if isinstance(facts, dict) and not any(isinstance(v, list | dict) for v in facts.values()):
            return facts
    return None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
