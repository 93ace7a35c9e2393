"""Tune one kernel, key by key: look in the store, rank, try the best, and keep the results."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import triton

from nltsp.errors import InputError, TuningError
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Outcome, Source, Status, Verified
from nltsp.records.record import Record
from nltsp.schedule.tree import Access, Arithmetic, Statement, Tree
from tuner.triton.ranking import ConfigRanking, RankedConfig, UnreadableError
from tuner.triton.reading.frontend import described, is_interpreted
from tuner.triton.reading.launch import KernelCall, UserKernel
from tuner.triton.reading.trace import ANY_USE, ArrayUse
from tuner.triton.space import ConfigSpace, plain, text_of
from tuner.triton.targets import default_target, device_name, named_target
from tuner.triton.trials.history import KernelHistory
from tuner.triton.trials.posterior import Facts, Observation, nearest
from tuner.triton.trials.runner import TrialRunner
from tuner.triton.trials.search import KeySearch
from tuner.triton.trials.tensors import TensorGuard

logger = logging.getLogger(__name__)

_LEAST_TRIALS, _MOST_TRIALS, _SHARE = 3, 12, 0.2
_HINTS = 16
# What the record of an unreadable kernel's winner has for a tree. No model trains on such a record.
_NO_TREE = Tree((), (Statement((), (Access("unread", "uint8", "global", 1, ()),), Arithmetic()),))

Prune = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class TuningChoices:
    """The keywords of `autotune` that are ours."""

    target: Target | None
    trials: int | None
    store: Path | None
    model: str | Path
    compare: bool


@dataclass(frozen=True)
class KeyResult:
    """The winner, and the times of the configurations that were tried. Failures have infinity."""

    config: Any
    times_us: dict[Any, float]


class KernelTuning:
    def __init__(self, kernel: UserKernel, choices: TuningChoices) -> None:
        self._kernel, self._choices = kernel, choices
        self._histories: dict[Target, KernelHistory] = {}
        self._has_warned = False

    def tune(
        self, runner: TrialRunner, space: ConfigSpace, keys: Sequence[str], prune: Prune
    ) -> KeyResult:
        call, key = runner.call, _key_of(runner.call, keys)
        is_real = not is_interpreted(self._kernel.function)
        is_real &= not any(each.is_meta for each in call.tensors.values())
        target, obstacle = self._target(is_real)
        history = self._history(target)
        effort = f"{space.fingerprint}-{self._choices.trials or 0}"
        knobs = history.winner(key, effort)
        if knobs and (config := space.find(knobs)) and prune([config]):
            return KeyResult(config, {})
        try:
            if obstacle:
                raise UnreadableError(obstacle)
            ranking = ConfigRanking(call, space, target, self._choices.model, prune)
            past = nearest(history.observations(ranking.judge), key)
            ranking.explore(_hints(past, space))
            search, trials = self._guided(runner, space, ranking, key, past, is_real)
        except (UnreadableError, TuningError) as error:
            search, trials = self._exhaustive(runner, space, prune, key, error)
        winner = search.run(trials if runner.do_bench else 1)
        source = Source.MEASURED if is_real else Source.INTERPRETED
        source = source if runner.do_bench else Source.PREDICTED
        if not search.is_vacuous and any(each.numel() for each in call.tensors.values()):
            history.add(
                key, _records(search, winner, history.workload(key), target, effort, source)
            )
        times_us = {each.config: math.inf for each in search.failures}
        times_us |= {each.config: us for each, us in search.times_us.items() if runner.do_bench}
        return KeyResult(winner.config, times_us)

    def _target(self, is_real: bool) -> tuple[Target, str]:
        """The target, and the reason that the model cannot rank for it, if there is one."""
        try:
            target, obstacle = self._choices.target or default_target(), ""
        except InputError as error:
            target, obstacle = named_target("cuda"), str(error).partition(". ")[0]
        # Times are kept under the device's own name, whatever it is ranked as.
        return replace(target, device=device_name() if is_real else "none"), obstacle

    def _history(self, target: Target) -> KernelHistory:
        if target not in self._histories:
            identity = repr(
                (triton.__version__, described(self._kernel.function), self._choices.compare)
            )
            self._histories[target] = KernelHistory(
                self._choices.store, self._kernel.name, identity, target
            )
        return self._histories[target]

    def _guided(
        self,
        runner: TrialRunner,
        space: ConfigSpace,
        ranking: ConfigRanking,
        key: Facts,
        past: list[Observation],
        is_real: bool,
    ) -> tuple[KeySearch, int]:
        climbed = set[RankedConfig]()

        def pool(fastest: RankedConfig | None) -> list[RankedConfig]:
            if fastest and not space.is_small and fastest not in climbed:
                climbed.add(fastest)
                ranking.add(space.near(fastest.config))
            # If none seems to fit, the device's own compiler has the last word.
            return ranking.fitting or [each for each, _ in ranking.dropped if each.reading]

        def refusal(ranked: RankedConfig) -> Failure | None:
            (failure,) = [None] if is_real else ranking.vendor_failures([ranked])
            return failure if failure and failure.status is Status.ILLEGAL else None

        use = ArrayUse.joined(each.reading.use for each in pool(None) if each.reading)
        guard = TensorGuard(runner.call.tensors, use)
        usual = min(max(math.ceil(_SHARE * space.size), _LEAST_TRIALS), _MOST_TRIALS)
        search = KeySearch(runner, guard, pool, refusal, key, past, self._choices.compare)
        return search, self._choices.trials or usual

    def _exhaustive(
        self, runner: TrialRunner, space: ConfigSpace, prune: Prune, key: Facts, reason: Exception
    ) -> tuple[KeySearch, int]:
        configs = prune(space.whole() if space.is_listed else space.first())
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s cannot be ranked, so %d configurations are tried as Triton would: %s",
                self._kernel.name,
                len(configs),
                reason,
            )
        pool = [RankedConfig(config, order) for order, config in enumerate(configs)]
        guard = TensorGuard(runner.call.tensors, ANY_USE)
        search = KeySearch(
            runner, guard, lambda _: pool, lambda _: None, key, [], self._choices.compare
        )
        return search, len(pool)


def _key_of(call: KernelCall, keys: Sequence[str]) -> dict[str, Any]:
    """The key as it is stored. It has the constexprs too, with which the kernel is another."""
    names = [n for n in call.named if n in keys or n in call.kernel.constexprs]
    key = {name: plain(call.named[name]) for name in names if name not in call.tensors}
    return key | {name: str(each.dtype) for name, each in call.tensors.items()}


def _hints(past: Sequence[Observation], space: ConfigSpace) -> list[Any]:
    """The configurations that won at the nearest keys."""
    fastest: dict[object, Observation] = {}
    for each in past:
        known = fastest.setdefault(name := tuple(each.key.items()), each)
        fastest[name] = min(known, each, key=lambda one: one.latency_us)
    found = (space.find(each.knobs) for each in [*fastest.values()][:_HINTS])
    return [] if space.is_small else [config for config in found if config is not None]


def _records(
    search: KeySearch,
    winner: RankedConfig,
    workload: str,
    target: Target,
    effort: str,
    source: Source,
) -> list[Record]:
    verified = Verified.DEVICE if source is Source.MEASURED else Verified.INTERPRETER
    outcomes = {e: Outcome(f.status, source, reason=f.reason) for e, f in search.failures.items()}
    for ranked, time_us in search.times_us.items():
        times_us = () if source is Source.PREDICTED else (time_us,)
        outcomes[ranked] = Outcome(
            Status.OK, source, times_us, verified if search.has_compared else Verified.NO
        )

    def record(ranked: RankedConfig) -> Record:
        tree = ranked.reading.tree if ranked.reading else _NO_TREE
        return Record(
            workload,
            target,
            text_of(ranked.config),
            effort,
            {},
            tree,
            outcomes[ranked],
            time.time(),
        )

    return [*(record(e) for e in outcomes if e.reading), replace(record(winner), chosen=True)]
