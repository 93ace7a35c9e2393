"""Time a tuned call against eager PyTorch's."""

from statistics import median

from measure.timing import Call, in_turns

_ROUNDS, _SECONDS = 5, 0.03
# A gap this wide is not noise, and further rounds would only cost time.
_DECISIVE = 3


def loss(ours: Call, eager: Call) -> str:
    """How much slower ours is, in words, or an empty string if it is not."""
    calls, rounds = {"ours": ours, "eager": eager}, list[dict[str, float]]()
    # A first call allocates, and may compile. On a device, our second captures a graph.
    for call in (ours, *calls.values()):
        call()
    while len(rounds) < _ROUNDS:
        rounds += in_turns(calls, _SECONDS)
        ours_us, eager_us = (median(times[side] for times in rounds) for side in calls)
        if rounds[2:] and all(times["ours"] < times["eager"] for times in rounds):
            break
        if rounds[1:] and not 1 / _DECISIVE < ours_us / eager_us < _DECISIVE:
            break
    if ours_us <= eager_us:
        return ""
    return f"tuned, it takes {ours_us:,.1f} µs, and PyTorch takes {eager_us:,.1f} µs"
