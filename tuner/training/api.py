"""Fuse a training step from Python. The command comes through here too."""

from __future__ import annotations

import logging
import math
import re
import time as clock
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nltsp.errors import InputError, check_number
from tuner.backends.targets import resolve_target
from tuner.search.budget import Budget
from tuner.session.options import Options, PathLike, options_of
from tuner.training import summary
from tuner.training.advisor import Advisor
from tuner.training.intents import FusionCandidate
from tuner.training.recording.model import TrainingModel
from tuner.training.session import fuse
from tuner.training.writing import package

logger = logging.getLogger(__name__)

# An estimate takes a few milliseconds, and a trial on an NPU several seconds.
_MEASURED_TRIALS, _ESTIMATED_TRIALS = 4, 32


def fuse_step(
    module: Any,
    inputs: Any,
    loss: Any = None,
    optimizer: Any = None,
    *,
    target: str = "ascend",
    out: PathLike | None = None,
    time: float | None = None,
    trials: int | None = None,
    seed: int = 0,
    store: PathLike | None = "default",
    model: PathLike | None = None,
    timeout: float | None = None,
    device_python: PathLike | None = None,
    advisor: str | None = None,
    advisor_model: str | None = None,
) -> dict[str, Any]:
    """Write the package `fused_step` and a report into `out`. Returns what `--json` prints.

    Args:
        module: a `torch.nn.Module` on the CPU. Its tensors are left as they are.
        inputs: a tuple of its example arguments, and then any targets that the loss takes.
        loss: a function of the output and the targets. By default, the output's mean square.
        optimizer: one over the module's parameters. By default, AdamW.
        target: `"ascend"`, with an optional `:chip`.
        out: where the package and the records go; by default under `runs/`.
        time: seconds after which each kernel takes the first tiling that works.
        trials: how many tilings to time for each kernel.
        advisor: the URL of an OpenAI-compatible endpoint, whose model proposes the groups.
        advisor_model: which of its models, if it has several.

    The others are as in `autotune`.

    Raises:
        nltsp.InputError: for a wrong call, or a step that cannot be recorded.
        nltsp.TuningError: if no package could be had.
    """
    given = {"seed": seed, "out": out, "store": store, "model": model, "timeout": timeout}
    options = options_for(type(module).__name__, target, device_python=device_python, **given)
    budget, step = (
        budget_for(time, trials, options),
        TrainingModel.of(module, inputs, loss, optimizer),
    )
    options = options if out is not None else in_a_free_folder(options, step)
    return run(type(module).__name__, step, options, budget, advisor_for(advisor, advisor_model))


def budget_for(time: float | None, trials: int | None, options: Options) -> Budget:
    check_number("time", time, 0.001, whole=False)
    check_number("trials", trials, 0, whole=True)
    default = _MEASURED_TRIALS if options.devices else _ESTIMATED_TRIALS
    return Budget(time or math.inf, default if trials is None else trials)


def options_for(name: str, target: Any, **given: Any) -> Options:
    if (kind := resolve_target(target).kind) != "ascend":
        raise InputError(
            f"a training step is fused for Ascend only, not {kind}. Use --target ascend."
        )
    return options_of(re.sub(r"\W+", "-", name).strip("-") + "-step", target, **given)


def in_a_free_folder(options: Options, step: TrainingModel) -> Options:
    """With another default folder, if a module of the same name has taken this one."""
    fingerprint, out = package.fingerprint_of(step.module), options.out
    if package.holds_another(out, fingerprint):
        return replace(options, out=out.with_name(f"{out.name}-{fingerprint[:6]}"))
    return options


def advisor_for(url: str | None, model: str | None) -> Advisor | None:
    if model and not url:
        raise InputError("--advisor-model needs --advisor. Give the endpoint's URL too.")
    return None if url is None else Advisor(url, model)


def run(
    title: str,
    step: TrainingModel,
    options: Options,
    budget: Budget,
    advisor: Advisor | None,
    told: Callable[[FusionCandidate], None] = lambda intent: None,
) -> dict[str, Any]:
    data = summary.as_json(fuse(step, options, budget, advisor, told), options.target)
    data |= {"trials": budget.used_trials, "seconds": round(clock.monotonic() - budget.start, 1)}
    if data["step_after_us"] and data["step_after_us"] >= data["step_before_us"]:
        logger.warning("The fused step is no faster than eager's, so go on without the package.")
    report = summary.write_report(options.out, title, data)
    return data | {"report": report and str(report.absolute())}
