"""The configurations of a kernel: listed one by one, or as lists of values."""

from __future__ import annotations

import copy
import functools
import hashlib
import itertools
import json
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import triton

from nltsp.errors import InputError
from tuner.triton.reading.frontend import described, is_jitted

# A space up to this size is ranked whole.
_WHOLE = 512
_DRAWN = 96


@dataclass(frozen=True)
class _Combinations:
    """Every combination of some `values`, on top of one configuration."""

    base: Any
    values: dict[str, Sequence[Any]]

    @staticmethod
    def of(config: Any) -> _Combinations:
        if isinstance(config, Mapping):
            lists = {n: [*v] if isinstance(v, tuple) else v for n, v in config.items()}
            options = vars(triton.Config({})).keys() - {"kwargs"}
            config = triton.Config({n: v for n, v in lists.items() if n not in options})
            vars(config).update({n: v for n, v in lists.items() if n in options})
        if not hasattr(config, "all_kwargs"):
            raise InputError(
                f"{config!r:.60} is no configuration. Give a list of triton.Config, or a dict with "
                "a list of values for each knob."
            )
        knobs = config.all_kwargs()
        values = {n: [*dict.fromkeys(v)] for n, v in knobs.items() if isinstance(v, list | range)}
        if empty := [name for name, each in values.items() if not each]:
            raise InputError(f"the knob {empty[0]} has no values. Give at least one.")
        return _Combinations(config, {**values})

    @property
    def size(self) -> int:
        return prod(map(len, self.values.values()))

    def config(self, chosen: Iterable[Any]) -> Any:
        if not self.values:
            return self.base
        config = copy.copy(self.base)
        # Triton's own way to copy leaves some of a vendor's options out.
        vars(config).update(vars(self.base), kwargs=dict(self.base.kwargs))
        for name, value in zip(self.values, chosen, strict=True):
            (config.kwargs if name in config.kwargs else vars(config))[name] = value
        return config

    def place_of(self, knobs: Mapping[str, Any]) -> list[Any] | None:
        """The values that give a configuration with these knobs, or None if none do."""
        spelt = {name: {plain(v): v for v in each} for name, each in self.values.items()}
        if any(knobs.get(name) not in spelt[name] for name in spelt):
            return None
        chosen = [spelt[name][knobs.get(name)] for name in spelt]
        return chosen if knobs_of(self.config(chosen)) == knobs else None


class ConfigSpace:
    def __init__(self, configs: Any) -> None:
        is_one = isinstance(configs, Mapping) or not isinstance(configs, Iterable)
        given = [configs] if is_one else [*configs]
        self._grids = [*map(_Combinations.of, given if configs and given else [triton.Config({})])]
        self.size = sum(grid.size for grid in self._grids)
        self.is_listed = not any(grid.values for grid in self._grids)

    @property
    def is_small(self) -> bool:
        return self.size <= _WHOLE

    @property
    def fingerprint(self) -> str:
        text = "".join(text_of(grid.base) for grid in self._grids)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def whole(self) -> list[Any]:
        return [
            g.config(each) for g in self._grids for each in itertools.product(*g.values.values())
        ]

    def first(self) -> list[Any]:
        """Where a search starts: the whole of a small space, or else a seeded draw."""
        if self.is_small:
            return self.whole()
        lots = random.Random(0)
        grids = lots.choices(self._grids, [float(grid.size) for grid in self._grids], k=_DRAWN)
        drawn = [grid.config(map(lots.choice, grid.values.values())) for grid in grids]
        # The first values are most often the smallest, which fit if any do.
        return [self._grids[0].config(each[0] for each in self._grids[0].values.values()), *drawn]

    def near(self, config: Any) -> list[Any]:
        """The configurations that differ from one by a step of one knob."""
        knobs, found = knobs_of(config), []
        for grid in self._grids:
            if not grid.values:
                other = knobs_of(grid.base)
                found += [grid.base] * (sum(other.get(n) != v for n, v in knobs.items()) == 1)
            elif chosen := grid.place_of(knobs):
                for at, values in enumerate(grid.values.values()):
                    place = values.index(chosen[at])
                    steps = values[max(place - 1, 0) : place + 2]
                    found += [grid.config([*chosen[:at], v, *chosen[at + 1 :]]) for v in steps]
        return found

    def find(self, knobs: Mapping[str, Any]) -> Any:
        """The configuration with these knobs, or None."""
        places = ((grid, grid.place_of(knobs)) for grid in self._grids)
        return next((grid.config(chosen) for grid, chosen in places if chosen is not None), None)


def knobs_of(config: Any) -> dict[str, Any]:
    """A configuration's knobs, as numbers and words that are the same in every process."""
    return {name: plain(value) for name, value in config.all_kwargs().items()}


def text_of(config: Any) -> str:
    return json.dumps(knobs_of(config), sort_keys=True)


def shown(config: Any) -> str:
    """A configuration as messages give it, without the options that are at their defaults."""
    usual = knobs_of(triton.Config({}))
    return ", ".join(f"{n}={v}" for n, v in knobs_of(config).items() if usual.get(n, ()) != v)


def plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    return (
        _function_name(value)
        if is_jitted(value)
        else getattr(value, "__name__", None) or str(value)
    )


@functools.lru_cache(256)
def _function_name(jitted: Any) -> str:
    """A name that changes with the function's text."""
    return (
        f"{jitted.fn.__name__}@{hashlib.sha256(repr(described(jitted)).encode()).hexdigest()[:8]}"
    )
