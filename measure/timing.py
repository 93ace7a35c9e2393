"""Time calls on the host."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Call = Callable[[], object]
# Times one round: it runs each of the calls once, wherever they run, and returns their times.
RoundTimer = Callable[[Sequence[Any]], list[float]]
_Key = TypeVar("_Key")

TURN_S = 0.002
COLD_US = 30_000  # Cold caches do not matter to a call this long.
_THINNING = 3
_SETTLING_S = 0.1
_GLANCE_S, _NEIGHBOURS, _FAR_BEHIND = 0.0003, 10, 1.5
_OUTLYING = 0.2  # in log time


def sample_us(call: Call, seconds: float) -> float:
    """The mean time of as many calls as fill `seconds`, and at least one."""
    start, count = time.perf_counter(), 0
    while True:
        call()
        count += 1
        if (elapsed := time.perf_counter() - start) >= seconds:
            return elapsed / count * 1e6


def samples_us(call: Call, seconds: float, count: int) -> list[float]:
    """Up to `count` samples in about `seconds`. A call that takes long gets fewer."""
    end = time.perf_counter() + seconds
    samples = [sample_us(call, seconds / count)]
    while len(samples) < count and time.perf_counter() < end:
        samples.append(sample_us(call, seconds / count))
    return samples


def in_long_turns(calls: Sequence[Call], turns: int, turn_s: float) -> list[float]:
    """The median time of each call, in turns that outlast the others' spinning threads."""
    times = [list[float]() for _ in calls]
    for _ in range(turns):
        for call, own in zip(calls, times, strict=True):
            sample_us(call, _SETTLING_S)
            own += samples_us(call, turn_s, 5)
    return [float(np.median(each)) for each in times]


def _turns_us(calls: Sequence[Call]) -> list[float]:
    """Time each call in turn.

    A short one is warmed up first, because the others evicted its data.
    """
    times = []
    for call in calls:
        first_us = sample_us(call, TURN_S / 3)
        times.append(first_us if first_us > COLD_US else sample_us(call, TURN_S))
    return times


def race_us(calls: Sequence[Any], seconds: float, timer: RoundTimer = _turns_us) -> list[float]:
    """The time of each call, measured relative to the fastest call's.

    A machine's speed changes from moment to moment, so the calls take short turns, and only the
    turns of one round are compared. The slower calls drop out in stages.
    """
    end, left = time.perf_counter() + seconds, list(range(len(calls)))
    rounds: list[Mapping[int, float]] = []
    behind = np.ones(len(calls))
    for stages in range(math.ceil(math.log(len(calls), _THINNING) - 1e-9), 0, -1):
        share_s = (end - time.perf_counter()) / stages
        rounds += in_turns({at: calls[at] for at in left}, share_s, timer)
        logs = np.log([[times[at] for at in left] for times in rounds])
        # A mean is used, because kernels that tie on an idle machine can differ on a busy one.
        gaps = np.clip(logs - np.median(logs, axis=1)[:, None], -_OUTLYING, _OUTLYING).mean(axis=0)
        behind *= np.exp(np.ptp(gaps))
        behind[left] = np.exp(gaps - gaps.min())
        left = sorted(left, key=behind.__getitem__)[: math.ceil(len(left) / _THINNING)]
    return list(map(float, behind * np.median([times[left[0]] for times in rounds])))


def in_turns(
    calls: Mapping[_Key, Any], seconds: float, timer: RoundTimer = _turns_us
) -> list[dict[_Key, float]]:
    """Time the calls in rounds for about `seconds`, and return the times of each round."""
    end, round_s = time.perf_counter() + seconds, 0.0
    rounds: list[dict[_Key, float]] = []
    while not rounds or time.perf_counter() + round_s / 2 < end:
        start = time.perf_counter()
        rounds.append(dict(zip(calls, timer([*calls.values()]), strict=True)))
        round_s = time.perf_counter() - start
    return rounds


def survey_us(calls: Sequence[Call], rounds: int, seed: int) -> list[list[float]]:
    """Each call's three best times, from rounds that each run the calls in a random order.

    A disturbance only adds time, so the best times are the most accurate. A slowdown of all the
    calls around one moment is the machine's drift, and is divided out. Calls that are far behind
    get only a third of the rounds.
    """
    if not calls:
        return []
    rng, first = np.random.default_rng(seed), max(rounds // 3, 2)

    def one_round(chosen: Iterable[int]) -> list[tuple[int, float]]:
        return [(at, _glance_us(calls[at])) for at in rng.permutation([*chosen])]

    turns = [turn for _ in range(first) for turn in one_round(range(len(calls)))]
    # Each call's second best time so far, which one short burst of speed cannot change.
    usual = np.array([time_us for _, time_us in sorted(turns)])[1::first]
    for _ in range(first, rounds):
        turns += one_round(np.flatnonzero(usual <= _FAR_BEHIND * usual.min()))
    whose, times = map(np.array, zip(*turns, strict=True))
    slowed = np.pad(times / usual[whose], _NEIGHBOURS, "reflect")
    around = sliding_window_view(slowed, 2 * _NEIGHBOURS + 1)
    drift = np.quantile(around, 0.2, axis=1)
    times *= np.quantile(drift, 0.2) / drift
    return [np.sort(times[whose == at])[:3].tolist() for at in range(len(calls))]


def _glance_us(call: Call) -> float:
    """A quick timing of a call. Its first sample only warms the caches, unless the call is long."""
    first_us = sample_us(call, _GLANCE_S)
    return first_us if first_us > COLD_US else min(sample_us(call, _GLANCE_S) for _ in range(2))
