"""The `options` of `torch.compile`, checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nltsp.errors import InputError, unknown
from tuner.search.budget import Budget
from tuner.session.options import Options, budget_of, options_of

_NAMES = (
    "time",
    "trials",
    "target",
    "threads",
    "objective",
    "max_memory",
    "seed",
    "out",
    "store",
    "model",
    "winograd",
    "timeout",
    "freeze",
)


@dataclass(frozen=True)
class Settings:
    """With `is_frozen`, the user has promised that no parameter will change."""

    options: Options
    has_out: bool
    is_frozen: bool
    time_s: float | None
    trials: int | None

    @staticmethod
    def of(options: Mapping[str, Any]) -> Settings:
        for name in options.keys() - _NAMES:
            raise unknown("option", str(name), _NAMES)
        given = dict(options)
        limits, freeze = (
            (given.pop("time", None), given.pop("trials", None)),
            given.pop("freeze", False),
        )
        budget_of(*limits)
        if not isinstance(freeze, bool):
            raise InputError(f"the option freeze is {freeze!r:.100}. Give True or False.")
        if (checked := options_of("", **given)).backend.linker is None:
            raise InputError("this backend tunes for the CPU only. Leave the option target out.")
        return Settings(checked, bool(given.get("out")), freeze, *limits)

    def budget(self, searches: bool) -> Budget:
        """Unless it `searches`, a build takes its kernels from the records."""
        return budget_of(self.time_s, self.trials if searches else 0, is_network=True)
