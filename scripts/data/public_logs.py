"""The public logs of github.com/lac-dcc/bennu, which the project does not hold.

`datasets/README.md` says which files these are.
"""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

from nltsp.cost.tasks import TimedTrees
from nltsp.files import replacing
from nltsp.records.logs.reading import RecordCounts, read_records
from nltsp.records.record import Record
from nltsp.records.tasks import tasks_of

A100 = "metaschedule/a100-resnet34"


def ansor_logs(gpu: str) -> list[str]:
    return [f"ansor/{gpu}_{name}.log.gz" for name in ("conv2d", "depthwise", "matmul", "pooling")]


def add_options(parser: argparse.ArgumentParser) -> None:
    add, root = parser.add_argument, Path(__file__).parents[2]
    add("--public-logs", type=Path, default=root / "public-logs", metavar="DIR")
    add("--timings", type=Path, default=root / "triton-timings", metavar="DIR")
    add(
        "--keep",
        type=Path,
        default=root / "runs" / "model",
        metavar="DIR",
        help="where slow results are saved and reused (default: runs/model)",
    )


def tasks(arguments: argparse.Namespace, name: str) -> list[TimedTrees]:
    """The tasks of a file or folder among the logs.

    Replaying takes minutes, so records are kept.
    """
    logs = arguments.public_logs

    def records() -> Iterable[Record]:
        if not (logs / name).exists():
            raise SystemExit(f"{logs / name} is missing. See datasets/README.md for --public-logs.")
        return read_records([logs / name], RecordCounts(), logs / "ansor_workloads.py")

    return kept_tasks(arguments.keep / f"{Path(name).name}.jsonl", records)


def kept_tasks(kept: Path, records: Callable[[], Iterable[Record]]) -> list[TimedTrees]:
    """The tasks of the records in a file, which is written first if it is not there."""
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with replacing(kept) as draft, draft.open("w") as file:
            for record in records():
                print(record.to_json(), file=file)
    return tasks_in(kept)


def tasks_in(*places: Path) -> list[TimedTrees]:
    return tasks_of(read_records(places, RecordCounts()))
