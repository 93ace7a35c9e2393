"""Time a mixed network on its examples, and leave to the framework whatever that runs faster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from measure.timing import in_long_turns, samples_us
from tuner.artifacts.mixed.pipeline import Leg
from tuner.importers.split import SplitModel
from tuner.importers.stretches import ModelStretch
from tuner.session.mixed.building import BuiltMix, MixBuilder, Networks

_TURNS, _TURN_S = 2, 0.1
# The races take up to this many calls of the whole network, plus this many seconds.
CALLS, LEAST_S = 25, 2.0


@dataclass(frozen=True)
class MixTimes:
    """The time of a whole call, that of the original in turns with it, and that of each stretch."""

    whole_us: float
    original_us: float
    stretches_us: Sequence[float]


def fastest(
    model: SplitModel, builder: MixBuilder, stretches: Sequence[ModelStretch], networks: Networks
) -> tuple[BuiltMix, MixTimes | None]:
    """The pipeline that has only the tuned stretches that win, and its times if it has examples."""
    mix = builder.built(stretches, networks)
    if model.examples is None:
        return mix, None
    inputs, losses = [*map(model.examples.__getitem__, model.inputs)], dict[int, str]()
    for at, (leg, values) in enumerate(_with_values(mix, inputs)):
        if leg.tuned:
            calls = [partial(each.run, values) for each in (leg._replace(tuned=None), leg)]
            theirs_us, ours_us = in_long_turns(calls, _TURNS, _TURN_S)
            if loss := _loss(theirs_us, ours_us, model.peer):
                losses[at] = loss
    if losses:
        mix = builder.built(model.cutter.leaving(stretches, losses), networks)
    if not mix.tuned:
        return mix, _times(mix, inputs, *[_time_us(partial(mix.pipeline, *inputs))] * 2)
    every = range(len(mix.stretches))
    whole = builder.built(model.cutter.leaving(mix.stretches, dict.fromkeys(every, "")), {})
    calls = [partial(each.pipeline, *inputs) for each in (whole, mix)]
    theirs_us, ours_us = in_long_turns(calls, _TURNS, _TURN_S)
    if loss := _loss(theirs_us, ours_us, model.peer):
        mix = builder.built(model.cutter.leaving(mix.stretches, dict.fromkeys(every, loss)), {})
    return mix, _times(mix, inputs, min(ours_us, theirs_us), theirs_us)


def _loss(theirs_us: float, ours_us: float, peer: str) -> str:
    if ours_us < theirs_us:
        return ""
    return f"tuned, it took {ours_us:,.0f} µs, and {peer} took {theirs_us:,.0f} µs"


def _with_values(mix: BuiltMix, inputs: Sequence[Any]) -> list[tuple[Leg, dict[str, Any]]]:
    """Each leg, with all the values of one call."""
    values = mix.pipeline.checked(inputs)
    for leg in mix.pipeline.legs:
        values.update(zip(leg.stretch.outputs, leg.run(values), strict=True))
    return [(leg, values) for leg in mix.pipeline.legs]


def _times(mix: BuiltMix, inputs: Sequence[Any], whole_us: float, original_us: float) -> MixTimes:
    if len(mix.stretches) < 2:
        return MixTimes(whole_us, original_us, [whole_us] * len(mix.stretches))
    each = [_time_us(partial(leg.run, values)) for leg, values in _with_values(mix, inputs)]
    return MixTimes(whole_us, original_us, each)


def _time_us(call: Callable[[], object]) -> float:
    call()
    return median(samples_us(call, _TURN_S, 5))
