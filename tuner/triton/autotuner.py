"""The object that `autotune` gives: Triton's own `Autotuner`, with another way to choose."""

from __future__ import annotations

import os
import time
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from nltsp.errors import InputError, unknown
from tuner.triton.ranking import ONE_AT_A_TIME
from tuner.triton.reading.frontend import is_interpreted
from tuner.triton.reading.launch import KernelCall, UserKernel
from tuner.triton.space import ConfigSpace
from tuner.triton.trials.runner import TrialRunner, knobs_for
from tuner.triton.tuning import KernelTuning, Prune, TuningChoices


class LearnedAutotuner(Autotuner):  # type: ignore[misc]
    """An autotuner with Triton's attributes: `cache`, `best_config` and so on."""

    def __init__(
        self, function: Any, configs: Any, key: Any, choices: TuningChoices, **options: Any
    ) -> None:
        self._kernel, self._space = UserKernel(function), ConfigSpace(configs)
        names = [*self._kernel.parameters]
        # Triton before 3.9 takes any name in a key, and ignores those that it does not know.
        key = [name for name in ([key] if isinstance(key, str) else key) if name in names]
        for name in (*(options["reset_to_zero"] or ()), *(options["restore_value"] or ())):
            if name not in names:
                raise unknown(f"argument of {self._kernel.name}", name, names)
        self._is_timed = bool(options["do_bench"]) or not is_interpreted(self._kernel.function)
        # Triton 3.2 would look for the device at once.
        options["do_bench"] = options["do_bench"] or _bench_on_the_device
        self._listed = self._space.whole() if self._space.is_listed else self._space.first()
        super().__init__(function, names, self._listed, key, **options)
        self._tuning = KernelTuning(self._kernel, choices)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        config = self.configs[0]
        if len(self.configs) > 1:
            named = dict(zip(self.arg_names, args, strict=False)) | kwargs
            key = (
                *(named[name] for name in self.keys if name in named),
                *(str(value.dtype) for value in named.values() if hasattr(value, "dtype")),
            )
            if key not in self.cache:
                given = {n: value for n, value in kwargs.items() if n not in ("grid", "warmup")}
                if kwargs.get("warmup"):
                    return self.warmup(*args, grid=kwargs["grid"], **given)
                call = KernelCall(self._kernel, kwargs["grid"], args, given)
                with ONE_AT_A_TIME:
                    if key not in self.cache:
                        if (config := self._tuned(call)) is None:
                            self.best_config = self.configs[0]
                            return None
                        self.cache[key] = config
            config = self.cache[key]
        self.best_config = config
        knobs = knobs_for(self._kernel, config)
        if config.pre_hook is not None:
            config.pre_hook(
                dict(zip(self.arg_names, args, strict=False)) | kwargs | config.all_kwargs()
            )
        return self.fn.run(*args, **kwargs, **knobs)

    def _candidates(self, call: KernelCall) -> tuple[ConfigSpace, Prune]:
        """A call's space. A plain list is pruned at once, and lists of values as they are read."""
        named = dict(zip(self.arg_names, call.args, strict=False))
        kwargs, early = call.kwargs | {"grid": call.grid, "warmup": False}, self.early_config_prune
        # Libraries and tests replace an autotuner's configurations.
        if self.configs is self._listed and not self._space.is_listed:
            return self._space, lambda some: [*early(some, named, **kwargs)] if early else some
        self.nargs: dict[str, Any] | None = named
        try:
            pruned = self.prune_configs(kwargs)
        finally:
            self.nargs = None
        if not pruned:
            raise InputError(
                f"prune_configs_by leaves {self._kernel.name} no configuration. Keep one."
            )
        return ConfigSpace(pruned), list

    def _tuned(self, call: KernelCall) -> Any:
        """The best configuration, or None if the grid is empty, which tells none from another."""
        start, (space, prune) = time.monotonic(), self._candidates(call)
        if all(0 in call.launch(each).grid for each in space.first()):
            return None
        do_bench = self.do_bench if self._is_timed else None
        runner = TrialRunner(self.fn, call, self.pre_hook, self.post_hook, do_bench)
        result = self._tuning.tune(runner, space, self.keys, prune)
        self.configs_timings = {c: [us / 1e3] * 3 for c, us in result.times_us.items()}
        self.bench_time = time.monotonic() - start
        self.pre_hook(
            call.named | {"grid": call.grid} | result.config.all_kwargs(), reset_only=True
        )
        if os.environ.get("TRITON_PRINT_AUTOTUNING") == "1":
            print(
                f"Triton autotuning for function {self._kernel.name} finished after "
                f"{self.bench_time:.2f}s; best config selected: {result.config};"
            )
        return result.config


def _bench_on_the_device(launch: Any, quantiles: Any) -> Any:
    return triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles)
