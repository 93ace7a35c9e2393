"""Launch and time a call under one configuration, with Triton's hooks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from triton.errors import TritonError

from tuner.triton.reading.frontend import is_interpreted
from tuner.triton.reading.launch import KernelCall, UserKernel
from tuner.triton.trials.tensors import Outputs, TensorGuard

# What Triton raises for a configuration that does not compile or fit.
CONFIG_ERRORS = (TritonError,)


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials of `function`, the kernel under its wrappers.

    With no `do_bench` there are no times, as in the interpreter.
    """

    function: Any
    call: KernelCall
    pre_hook: Callable[..., object]
    post_hook: Callable[..., object]
    do_bench: Callable[..., Any] | None

    def outputs(self, config: Any, guard: TensorGuard) -> Outputs:
        """What one launch gives, from the tensors as the caller passed them."""
        guard.restore()
        guard.poison()
        found: list[Outputs] = []
        # The outputs are taken before the hook that undoes them.
        self._launch(config, lambda: found.append(guard.outputs()))
        return found[0]

    def time_us(self, config: Any, guard: TensorGuard) -> float:
        def launch() -> None:
            guard.restore_integers()
            self._launch(config)

        assert self.do_bench
        guard.restore()
        times = self.do_bench(launch, quantiles=(0.5, 0.2, 0.8))
        time_us = 1e3 * float(times[0] if isinstance(times, list | tuple) else times)
        return math.inf if math.isnan(time_us) else max(time_us, 1e-3)

    def _launch(self, config: Any, then: Callable[[], None] = lambda: None) -> None:
        call, knobs = self.call, knobs_for(self.call.kernel, config)
        named = call.named | {"grid": call.grid} | config.all_kwargs()
        if config.pre_hook:
            config.pre_hook(named)
        self.pre_hook(named)
        try:
            self.function.run(*call.args, grid=call.grid, warmup=False, **call.kwargs, **knobs)
            then()
        except Exception as error:
            self.post_hook(named, exception=error)
            raise
        self.post_hook(named, exception=None)


def knobs_for(kernel: UserKernel, config: Any) -> dict[str, Any]:
    """The keywords of a launch. triton-ascend's interpreter refuses its compiler's options."""
    knobs: dict[str, Any] = config.all_kwargs()
    if not is_interpreted(kernel.function):
        return knobs
    known = ("num_warps", "num_stages", "num_ctas", *kernel.parameters)
    return {name: value for name, value in knobs.items() if name in known}
