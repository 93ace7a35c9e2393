"""`autotune` and `rank`, for a user's own Triton kernel."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any

# This name stays Triton's own if the user puts ours in the place of `triton.autotune`.
from triton.runtime.autotuner import autotune as tritons_autotune

from nltsp.cost.models.files import ModelName, resolve
from nltsp.errors import check_number
from nltsp.files import store_folder
from nltsp.outcome import Status
from tuner.triton.autotuner import LearnedAutotuner
from tuner.triton.ranking import ONE_AT_A_TIME, ConfigRanking, UnreadableError
from tuner.triton.reading.launch import KernelCall, UserKernel
from tuner.triton.space import ConfigSpace
from tuner.triton.targets import default_target, named_target
from tuner.triton.tuning import TuningChoices

logger = logging.getLogger(__name__)


def autotune(
    configs: Any,
    key: Any,
    prune_configs_by: Any = None,
    reset_to_zero: Any = None,
    restore_value: Any = None,
    pre_hook: Any = None,
    post_hook: Any = None,
    warmup: Any = None,
    rep: Any = None,
    use_cuda_graph: bool = False,
    do_bench: Any = None,
    cache_results: bool = False,
    *,
    trials: int | None = None,
    compare: bool = True,
    target: str | None = None,
    store: str | os.PathLike[str] | None = "default",
    model: ModelName = None,
    **others: Any,
) -> Callable[[Any], Any]:
    """A decorator in the place of `triton.autotune`, which times only the most promising.

    The arguments up to `cache_results` are Triton's. Results are kept whatever that one says.

    Args:
        configs: a list of `triton.Config`, or a dict with a list of values for each knob.
        trials: how many configurations to time for each key. The default is a fifth, from 3 to 12.
        compare: whether a configuration must give the same output as the others, to win.
        target: what to rank for, such as `"cuda:sm_90"`. The default is the current device.
        store: the folder that keeps results across processes, or None.
        model: `"pretrained"` (the default), `"untrained"`, `"random"`, or a model file's path.
    """
    check_number("trials", trials, 1, whole=True)
    wanted = None if target is None else named_target(target)
    choices = TuningChoices(wanted, trials, store_folder(store), resolve(model), compare)
    options = {"prune_configs_by": prune_configs_by, "reset_to_zero": reset_to_zero}
    options |= {"restore_value": restore_value, "pre_hook": pre_hook, "post_hook": post_hook}
    options |= {
        "warmup": warmup,
        "rep": rep,
        "use_cuda_graph": use_cuda_graph,
        "do_bench": do_bench,
    }
    if theirs := {name: value for name, value in others.items() if value is not None}:
        decorator: Callable[[Any], Any] = tritons_autotune(configs, key, **options, **theirs)
        logger.warning("Only Triton's own autotuner knows %s, so that is used.", ", ".join(theirs))
        return decorator
    return lambda function: LearnedAutotuner(function, configs, key, choices, **options)


def rank(
    kernel: Any,
    configs: Any,
    grid: Any,
    /,
    *args: Any,
    target: str | None = None,
    model: ModelName = None,
    **kwargs: Any,
) -> list[Any]:
    """The configurations that fit the target, best first. Nothing is launched.

    `grid`, `args` and `kwargs` are those of a launch, and tensors may be on torch's `meta` device.
    Of a space of more than 512 combinations, only those come back that a search has looked at.
    """
    own, user_kernel = {"target": target, "model": model}, UserKernel(kernel)
    # A kernel may have parameters of these names too, which take no text.
    for name in own.keys() & user_kernel.parameters:
        if not isinstance(own[name], str | os.PathLike | None):
            kwargs[name], own[name] = own[name], None
    call, space = KernelCall(user_kernel, grid, args, kwargs), ConfigSpace(configs)
    wanted = named_target(own["target"]) if own["target"] else default_target()
    with ONE_AT_A_TIME:
        return _ranked(
            ConfigRanking(call, space, wanted, resolve(own["model"])), space, user_kernel.name
        )


def _ranked(ranking: ConfigRanking, space: ConfigSpace, name: str) -> list[Any]:
    try:
        if space.is_listed:
            ranking.add(space.whole())
        ranking.explore()
    except UnreadableError as error:
        logger.warning("%s cannot be ranked, so the order is as given: %s", name, error)
        return space.whole() if space.is_listed else space.first()
    verdicts = [*zip(ranking.fitting, ranking.vendor_failures(ranking.fitting), strict=True)]
    # What failed for another reason than its size may compile elsewhere, and comes last.
    doubtful = [each for each, f in verdicts if f and f.status is not Status.ILLEGAL]
    doubtful += [each for each, f in ranking.dropped if f.status is Status.RUN_ERROR]
    kept = [each for each, failure in verdicts if not failure] + doubtful
    if not kept:
        reason = next(f.reason for _, f in (*verdicts, *ranking.dropped) if f)
        logger.warning("No configuration of %s fits. Of one, %s.", name, reason)
    return [each.config for each in kept]
