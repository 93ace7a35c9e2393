"""Learn from trials how far the model is out, and choose the next trial.

The model's error is a Gaussian process over the knobs and the keys. Alike configurations have alike
errors, at this key and at alike keys. So one or two trials already teach something, and knobs that
no loop tree shows are learned too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from nltsp.cost.models.threads import on_one_thread
from nltsp.cost.paths import Floats

_NEAREST = 192
# The spread of each part of the error, in logarithms: at every key, at alike keys, at one key
# alone, in a timing, and in the model's slope. A key's level is free, because only ratios matter.
_GENERAL, _LOCAL, _OWN, _NOISE, _SLOPE, _LEVEL = 0.03, 0.05, 0.03, 0.015, 0.1, 10.0
# The doublings of the knobs, and of the keys' sizes, over which errors stay alike.
_KNOB_SCALE, _KEY_SCALE = 3.0, 6.0
# How many standard deviations of hope an untried configuration gets.
_HOPE = 1.0
# An error is never clipped to less than this.
_FREAK = 0.2

Facts = Mapping[str, Any]


@dataclass(frozen=True)
class Prediction:
    """A configuration at a key, and the logarithm of its predicted time."""

    key: Facts
    knobs: Facts
    cost: float


@dataclass(frozen=True)
class Observation(Prediction):
    latency_us: float


def nearest(past: Sequence[Observation], key: Facts) -> list[Observation]:
    """The observations that are worth learning from at a key: the nearest, and the latest."""
    latest = past[: -8 * _NEAREST - 1 : -1]
    distances = _distances([key, *(each.key for each in latest)], 1)[0, 1:]
    return [latest[at] for at in np.argsort(distances, kind="stable")[:_NEAREST]]


@on_one_thread()
def next_trial(options: Sequence[Prediction], seen: Sequence[Observation]) -> int:
    """The place of the option to try: the likeliest to win, or to beat the best at its key."""
    costs = np.array([each.cost for each in options])
    if not seen:
        return int(costs.argmin())
    count, points = len(seen), [*seen, *options]
    own = [at for at, each in enumerate(seen) if each.key == options[0].key]
    covariance, variance = _covariance(points, count)
    errors, telling = _errors(seen)
    inverse = np.linalg.inv(covariance[:, :count] + _NOISE**2 * np.eye(count))
    weights = (inverse * errors).sum(axis=1)
    means = costs + (weights * covariance[:, count:].T).sum(axis=1)
    if not own:
        return int(means.argmin())
    best = min(own, key=lambda at: seen[at].latency_us)
    # The spread of each option's difference from the best, which the key's level drops out of.
    against = covariance[:, count:] - covariance[:, [best]]
    spread = variance[count:] + variance[best] - 2 * covariance[best, count:]
    spread -= (inverse @ against * against).sum(axis=0)
    # Where the model has been further out than is usual, it is trusted less.
    surprise = ((weights * errors).sum() + 2) / (telling + 2)
    return int((means - _HOPE * np.sqrt(spread.clip(0) * surprise)).argmin())


def _errors(seen: Sequence[Observation]) -> tuple[Floats, int]:
    """The model's errors, each from its key's median; and how many of them say anything.

    They are clipped, or one freak time would turn later keys away from a family of configurations.
    """
    errors, places = np.array([math.log(e.latency_us) - e.cost for e in seen]), defaultdict(list)
    for at, each in enumerate(seen):
        places[tuple(each.key.items())].append(at)
    for own in places.values():
        errors[own] -= median(errors[own])
    most = max(_FREAK, 4 * float(np.median(np.abs(errors))))
    return errors.clip(-most, most), len(seen) - len(places)


def _covariance(points: Sequence[Prediction], count: int) -> tuple[Floats, Floats]:
    """The covariances of the first `count` points with all, and the variances of all."""
    knobs = np.exp(-_distances([each.knobs for each in points], count) / _KNOB_SCALE)
    keys = _distances([each.key for each in points], count)
    names, least = [tuple(each.key.items()) for each in points], dict[object, float]()
    for name, each in zip(names, points, strict=True):
        least[name] = min(each.cost, least.get(name, math.inf))
    slopes = _SLOPE * (np.array([each.cost for each in points]) - [least[name] for name in names])
    alike, same = np.exp(-keys / _KEY_SCALE), keys == 0
    covariance = knobs * (_GENERAL**2 + _LOCAL**2 * alike + _OWN**2 * same) + _LEVEL**2 * same
    variance = _GENERAL**2 + _LOCAL**2 + _OWN**2 + _LEVEL**2 + slopes**2
    return covariance + slopes[:count, None] * slopes, variance


def _distances(facts: Sequence[Facts], count: int) -> Floats:
    """[count, all]: the doublings between numbers, and two for each word that differs."""
    total = np.zeros((count, len(facts)))
    for name in {name for each in facts for name in each}:
        values = [each.get(name) for each in facts]
        if len(codes := {value: at for at, value in enumerate(dict.fromkeys(values))}) == 1:
            continue
        places = np.array([codes[value] for value in values])
        if all(type(value) is int and value >= 0 for value in codes):
            scale = np.log2([max(value or 0, 0.5) for value in codes])[places]
            total += np.abs(scale[:count, None] - scale)
        else:
            total += 2 * (places[:count, None] != places)
    return total
