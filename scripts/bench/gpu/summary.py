"""The results as a page of Markdown, which is short enough to read at the end of a log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean, median

from nltsp.outcome import Status
from scripts.bench.gpu.results import FAILURES, Race, Results
from tuner.workloads.spec import keys_of, parse_spec

_MAX_NOTES, _MAX_CAUSES, _MAX_WIDTH = 12, 8, 300
_CAUSE_WIDTH = 160  # what comes later does not tell causes apart
_FAILURES_WIDTH = 2000  # of all causes together, so that a single one shows with its remedy


def summary(results: Results) -> str:
    with results.lock:
        notes = [f"- {note[:_MAX_WIDTH]}" for note in results.notes[:_MAX_NOTES]]
        parts = [_checks(results), _races(results), _records(results), _failures(results)]
        lines = [f"# After {results.seconds:.0f} s", "", *notes]
        return "\n".join([*lines, *(line for part in parts for line in part), ""])


def _table(title: str, names: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [f"| {' | '.join(map(str, row))} |" for row in [names, ["---"] * len(names), *rows]]
    return ["", f"## {title}", "", *lines]


def _checks(results: Results) -> Iterator[str]:
    if not results.to_check:
        return
    ran = [each for each in results.checks if each.status is not Status.ILLEGAL]
    dtypes = sorted({each.kind.dtype for each in ran})
    verdicts = defaultdict[str, defaultdict[str, list[bool]]](lambda: defaultdict(list))
    for each in ran:
        sketch = f"`{each.kind.sketch}`"
        if each.kind.copies:
            sketch += " with `cp.async`"
        for name in (sketch, keys_of(each.spec)[0]):
            verdicts[name][each.kind.dtype].append(each.status is Status.OK)
    rows = [
        [name, *(f"{sum(found[d])} of {len(found[d])}" if found[d] else "" for d in dtypes)]
        for name, found in sorted(verdicts.items())
    ]
    yield from _table("Kernels that were right", ["sketch or operator", *dtypes], rows)
    pipelines = {(e.kind, e.pipeline) for e in ran if e.pipeline and e.status is Status.OK}
    reached = {each.spec for each in ran}
    missed = [spec for spec in results.to_check if spec not in reached]
    yield ""
    yield f"{len(pipelines)} combinations of sketch, dtype and pipeline were right."
    if missed:
        names = ", ".join(sorted({keys_of(spec)[0] for spec in missed}))
        yield f"{len(missed)} of {len(results.to_check)} workloads were not checked: {names}."


def _races(results: Results) -> Iterator[str]:
    names = ["workload", "trials", "winner", "ours, µs", "TFLOP/s", "max error", "C, µs"]
    names += ["Triton, µs", "torch, µs", "torch as it comes, µs", "× torch"]
    rows = [
        [parse_spec(spec, "float16").label, *(_race(race) if race else ["no result"])]
        for spec, race in results.races.items()
    ]
    yield from _table(
        "Beside torch, with TF32 only where the winner has it. float16 unless named", names, rows
    )
    ratios, drifts = defaultdict(list), []
    for race in filter(None, results.races.values()):
        assert race.ours.latency_us
        drifts.append(abs(race.ours.latency_us / race.trial_us - 1))
        if race.speed_up:
            ratios[keys_of(race.spec)[1]["dtype"]].append(race.speed_up)
    yield ""
    for dtype, each in sorted(ratios.items()):
        yield f"{dtype}: {geometric_mean(each):.2f}× torch, the geometric mean of {len(each)}."
    if drifts:
        yield f"A winner's last time differs from its trial's by {median(drifts):.1%} (the median)."


def _race(race: Race) -> list[object]:
    ours_us, peer = race.ours.latency_us, race.peer
    assert ours_us
    ours = f"{ours_us:.1f}", f"{race.flops / ours_us / 1e6:.3g}", f"{race.ours.max_error:.0e}"
    routes = (f"{us:.1f}" if us else "" for us in (race.in_c_us, race.in_triton_us))
    cells: list[object] = [race.trials, race.sketch, *ours, *routes]
    if peer is None:
        return [*cells, "not timed"]
    theirs = f"{peer.exact_us:.1f}", f"{peer.usual_us or peer.exact_us:.1f}"
    return [*cells, *theirs, f"{race.speed_up:.2f}"]


def _records(results: Results) -> Iterator[str]:
    counts = defaultdict(list)
    for (path, _), count in (+results.timed).items():
        counts[path].append(count)
    rows = [[path, len(each), sum(each)] for path, each in sorted(counts.items())]
    yield from _table(f"{results.timed.total():,} records", ["file", "workloads", "timed"], rows)
    if results.statuses:
        yield ""
        statuses = ", ".join(f"{count:,} {name}" for name, count in results.statuses.most_common())
        yield f"Of all candidates: {statuses}."


def _failures(results: Results) -> Iterator[str]:
    """The lines on failures. Causes that differ only in their numbers count as one."""
    counts, examples = Counter[str](), dict[str, tuple[str, str]]()
    for reason, specs in results.failures.items():
        counts[cause := re.sub(r"\d[\d.e+-]*", "", reason)[:_CAUSE_WIDTH]] += len(specs)
        examples.setdefault(cause, (reason, specs[0]))
    where = f", all in {FAILURES}" if counts else ""
    yield from ["", f"## {counts.total()} failures{where}", ""]
    for cause, count in (shown := counts.most_common(_MAX_CAUSES)):
        reason, spec = examples[cause]
        yield f"- {count} × {reason[: _FAILURES_WIDTH // len(shown)]} ({spec})"
