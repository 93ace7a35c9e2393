"""Fuse a training step from Python. The command comes through here too."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nltsp.errors import InputError
from tuner.backends.targets import resolve_target
from tuner.search.budget import Budget
from tuner.session.options import Caller, Options, from_keywords, takes_options
from tuner.session.session import Session
from tuner.session.setup import Setup
from tuner.training import summary
from tuner.training.advisor import Advisor
from tuner.training.candidates import FusionCandidate
from tuner.training.recording.model import TrainingModel
from tuner.training.session import fuse
from tuner.training.standalone.autocasting import without_autocast
from tuner.training.writing import package

logger = logging.getLogger(__name__)

# An estimate takes a few milliseconds, and a trial on an NPU several seconds.
_MEASURED_TRIALS, _ESTIMATED_TRIALS = 4, 32


@takes_options(Caller.FUSE_STEP)
def fuse_step(
    module: Any,
    inputs: Any,
    loss: Any = None,
    optimizer: Any = None,
    *,
    autocast: Any = None,
    **keywords: Any,
) -> dict[str, Any]:
    """Write the package `fused_step` and a report into `out`. Returns what `--json` prints.

    Args:
        module: a `torch.nn.Module` on the CPU. Its tensors are left as they are.
        inputs: a tuple of its example arguments, and then any targets that the loss takes. Or a
            dict of its keywords and the targets, such as a tokenizer gives.
        loss: a function of the output and the targets. By default, the output's own `loss` if it
            has one, and else its mean square.
        optimizer: one over the module's parameters. By default, AdamW.
        autocast: `torch.bfloat16` or `torch.float16`, if the training loop calls the step under
            `torch.autocast`. By default, that of the `torch.autocast` around this call, if any.

    Raises:
        nltsp.InputError: for a wrong call, or a step that cannot be recorded.
        nltsp.TuningError: if no package could be had.
    """
    options, name = from_keywords(Caller.FUSE_STEP, keywords), type(module).__name__
    setup = setup_for(name, options)
    budget, step = budget_for(setup), TrainingModel.of(module, inputs, loss, optimizer, autocast)
    return run(name, step, Session(in_a_free_folder(setup, step), budget), advisor_for(options))


def budget_for(setup: Setup) -> Budget:
    """The budget of a step. Its `trials` are for each kernel."""
    time, trials = setup.options.time, setup.options.trials
    default = _MEASURED_TRIALS if setup.devices else _ESTIMATED_TRIALS
    return Budget(time or math.inf, default if trials is None else trials)


def setup_for(name: str, options: Options) -> Setup:
    if (kind := resolve_target(options.target).kind) != "ascend":
        raise InputError(
            f"a training step is fused for Ascend only, not {kind}. Use --target ascend."
        )
    return Setup.of(options, re.sub(r"\W+", "-", name).strip("-") + "-step")


def in_a_free_folder(setup: Setup, step: TrainingModel) -> Setup:
    """The setup with another default folder, if a module of the same name has taken this one."""
    fingerprint, out = package.fingerprint_of(step.module), setup.out
    if setup.options.out is None and package.holds_another(out, fingerprint):
        return replace(setup, out=out.with_name(f"{out.name}-{fingerprint[:6]}"))
    return setup


def advisor_for(options: Options) -> Advisor | None:
    if options.advisor_model and not options.advisor:
        raise InputError("--advisor-model needs --advisor. Give the endpoint's URL too.")
    return None if options.advisor is None else Advisor(options.advisor, options.advisor_model)


def run(
    title: str,
    step: TrainingModel,
    session: Session,
    advisor: Advisor | None,
    told: Callable[[FusionCandidate], None] = lambda candidate: None,
) -> dict[str, Any]:
    setup, budget = session.setup, session.budget
    with without_autocast("cpu"):
        data = summary.as_json(fuse(step, session, advisor, told), setup.target)
    data |= {"trials": budget.used_trials, "seconds": round(budget.spent_s, 1)}
    if data["step_after_us"] and data["step_after_us"] >= data["step_before_us"]:
        logger.warning("The fused step is no faster than eager's, so go on without the package.")
    report = summary.write_report(setup.out, title, data)
    return data | {"report": report and str(report.absolute())}
