"""What `nltsp.train` and `nltsp.evaluate` share: their records, their progress and their report."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nltsp.cost.metrics import Ranking, summary
from nltsp.cost.tasks import TimedTrees
from nltsp.errors import InputError
from nltsp.files import user_path
from nltsp.outcome import Source
from nltsp.records.logs.reading import RecordCounts, read_records
from nltsp.records.record import Record
from nltsp.records.tasks import tasks_of
from nltsp.terminal import console

_LINE_EVERY_S = 5.0
_PICTURES = (".png", ".svg", ".pdf")


def add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "records",
        nargs="+",
        type=user_path,
        metavar="RECORDS",
        help="files or folders: our records, MetaSchedule's databases or Ansor's logs",
    )
    add(
        "--workloads",
        type=user_path,
        metavar="FILE.py",
        help="the functions that Ansor's keys name",
    )
    add(
        "--plot",
        type=user_path,
        metavar="FILE",
        help="plot scores against measured speeds, as .png, .svg or .pdf",
    )
    add("--seed", type=int, default=0, metavar="N", help="for the random numbers (default: 0)")
    add("--json", action="store_true", help="print one JSON object in place of the summary")


def check_common(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.seed < 1 << 32:
        raise InputError(f"seed={arguments.seed} is impossible. Give a whole number from 0 up.")
    if arguments.plot and arguments.plot.suffix.lower() not in _PICTURES:
        raise InputError(f"--plot {arguments.plot} must end in {', '.join(_PICTURES)}.")
    if arguments.plot:
        check_writable(arguments.plot, "--plot")


def check_writable(path: Path, option: str) -> None:
    """Raise `InputError` if `path` cannot be written. Call it first, so that no work is lost."""
    folder = next(each for each in path.absolute().parents if each.exists())
    if path.is_dir():
        raise InputError(f"{option} {path} is a folder. Give a file's name.")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"cannot write in {folder}. Pass another {option}.")


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Show progress: as a live line on a terminal, and elsewhere as a plain line now and then."""
    errors, shown_at = console(stderr=True), time.monotonic()
    if errors.is_terminal:
        with errors.status("starting") as status:
            yield status.update
        return

    def line(text: str) -> None:
        nonlocal shown_at
        if time.monotonic() > shown_at + _LINE_EVERY_S:
            shown_at = time.monotonic()
            errors.print(text)

    yield line


def read_tasks(arguments: argparse.Namespace) -> tuple[list[TimedTrees], RecordCounts]:
    counts, errors = RecordCounts(), console(stderr=True)
    with progress() as show:

        def watched() -> Iterator[Record]:
            for record in read_records(arguments.records, counts, arguments.workloads):
                if counts.valid % 50 == 0:
                    show(f"reading: {counts}")
                yield record

        tasks = tasks_of(watched())
    for warning in counts.warnings():
        errors.print(f"warning: {warning}", style="yellow")
    if not tasks:
        remedy = "Pass --workloads." if counts.unknown else "Give records that have times."
        raise InputError(f"there is no valid record: {counts}. {remedy}")
    measured = {task.target.kind for task in tasks if task.source is Source.MEASURED}
    kept = [t for t in tasks if t.source is Source.MEASURED or t.target.kind not in measured]
    errors.print(f"{counts}, in {len(tasks)} {'tasks' if len(tasks) > 1 else 'task'}")
    if left_out := counts.valid - sum(map(len, kept)):
        errors.print(f"{left_out:,} estimates are left out, because there are measurements")
    return kept, counts


def report(
    tasks: Sequence[TimedTrees], rankings: Sequence[Ranking], counts: RecordCounts
) -> dict[str, float | None]:
    estimated = sum(len(task) for task in tasks if task.source is Source.ESTIMATED)
    left_out = {
        "failed": counts.failed,
        "unknown": counts.unknown.total(),
        "damaged": counts.damaged,
    }
    return summary(rankings) | {"estimated": estimated} | left_out


def figures_text(figures: dict[str, float | None]) -> str:
    tau = "none" if figures["kendall_tau"] is None else f"{figures['kendall_tau']:.3f}"
    lines = [f"top-{k}          {figures[f'top{k}']:.3f}" for k in (1, 5)]
    lines.append(f"Kendall's tau  {tau}")
    if figures["estimated"]:
        lines.append(f"{figures['estimated']:,} of the times are estimates, not measurements.")
    return "\n".join(lines)
