"""Rank a kernel's configurations for one call, with no device."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nltsp.errors import NltspError
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Status
from tuner.triton.judges import frontend_for, judge_of, vendor_verdicts
from tuner.triton.reading.launch import KernelCall, KernelLaunch
from tuner.triton.reading.reader import KernelReader, KernelReading
from tuner.triton.space import ConfigSpace, text_of

# In a large space, the model climbs from this many leaders, and reads about so many configurations.
_LEADERS, _MOST_READ = 4, 400

# Readers and workers serve one thread at a time, and two tunings would spoil each other's times.
ONE_AT_A_TIME = threading.RLock()
# Each kernel's IRs last as long as it does, because making them takes most of the time.
_readers: weakref.WeakKeyDictionary[Any, dict[str, KernelReader]] = weakref.WeakKeyDictionary()


class UnreadableError(NltspError):
    """No configuration of a kernel could be read."""


@dataclass(frozen=True, eq=False)
class RankedConfig:
    """A configuration, with the logarithm of its predicted time. `order` is its place as given."""

    config: Any
    order: int
    launch: KernelLaunch | None = None
    reading: KernelReading | None = None
    cost: float = 0.0


class ConfigRanking:
    """The configurations that have been read for a call: those that may fit, and the `dropped`."""

    def __init__(
        self,
        call: KernelCall,
        space: ConfigSpace,
        target: Target,
        model: str | Path,
        prune: Callable[[list[Any]], list[Any]] = list,
    ) -> None:
        self._call, self._space, self._target, self._prune = call, space, target, prune
        self.judge = judge_of(target, model)
        readers = _readers.setdefault(call.kernel.function.fn, {})
        if target.kind not in readers:
            readers[target.kind] = KernelReader(frontend_for(call.kernel, target))
        self._reader = readers[target.kind]
        self.fitting: list[RankedConfig] = []
        self.dropped: list[tuple[RankedConfig, Failure]] = []
        self._seen: set[tuple[str, Any]] = set()

    def explore(self, hints: Sequence[Any] = ()) -> None:
        """Read a small space whole. In a large one, climb from a draw and the `hints`."""
        self.add([*self._space.first(), *(() if self._space.is_small else hints)])
        climbed = set[RankedConfig]()
        while not self._space.is_small and len(self._seen) < _MOST_READ:
            if not (leaders := [each for each in self.fitting[:_LEADERS] if each not in climbed]):
                break
            climbed.update(leaders)
            self.add(other for each in leaders for other in self._space.near(each.config))
        if not self.fitting and all(each.reading is None for each, _ in self.dropped):
            raise UnreadableError(self.dropped[0][1].reason if self.dropped else "all are pruned")

    def add(self, configs: Iterable[Any]) -> None:
        new = {(text_of(each), each.pre_hook): each for each in configs}
        kept = [each for key, each in new.items() if key not in self._seen]
        self._seen.update(new)
        kept, start = kept and self._prune(kept), len(self.fitting) + len(self.dropped)
        launches = [*map(self._call.launch, kept)]
        readings = self._reader.read(self._call, launches) if kept else []
        read = [at for at, each in enumerate(readings) if isinstance(each, KernelReading)]
        trees = [each.tree for each in readings if isinstance(each, KernelReading)]
        misfits = self.judge.misfits([launches[at] for at in read], trees) if read else []
        judged = dict(zip(read, zip(self.judge.costs(trees), misfits, strict=True), strict=True))
        for at, reading in enumerate(readings):
            if isinstance(reading, Failure):
                self.dropped.append((RankedConfig(kept[at], start + at, cost=math.inf), reading))
                continue
            cost, misfit = judged[at]
            ranked = RankedConfig(kept[at], start + at, launches[at], reading, float(cost))
            if misfit:
                self.dropped.append((ranked, Failure(Status.ILLEGAL, misfit)))
            else:
                self.fitting.append(ranked)
        self.fitting.sort(key=lambda each: each.cost)

    def vendor_failures(self, chosen: Sequence[RankedConfig]) -> list[Failure | None]:
        """What the target's compiler says of some configurations, where one runs with no device."""
        verdicts = vendor_verdicts(self._target)
        launches = [each.launch for each in chosen if each.launch]
        if verdicts is None or len(launches) < len(chosen):
            return [None] * len(chosen)
        return verdicts.of(self._call, launches)
