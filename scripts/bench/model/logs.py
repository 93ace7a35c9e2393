"""Read every public log, and see how memory grows with the records."""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from nltsp.records.logs.reading import RecordCounts, read_records
from scripts.bench.tables import header, row
from scripts.collect import DATASETS


def logs(arguments: argparse.Namespace) -> None:
    folder = arguments.public_logs
    header("log", "what was read", "seconds")
    for place in sorted(each for each in folder.glob("*/*") if arguments.only in each.name):
        counts, start = RecordCounts(), time.monotonic()
        for _ in read_records([place], counts, folder / "ansor_workloads.py"):
            pass
        row(place.relative_to(folder), counts, f"{time.monotonic() - start:.0f}")


def memory(_: argparse.Namespace) -> None:
    """Measure training's memory over one epoch, on copies of the CPU set under other names."""
    records = [*read_records([DATASETS / "cpu"], RecordCounts())]
    lines = (
        replace(record, workload=f"{record.workload},copy={copy}").to_json() + "\n"
        for copy in itertools.count()
        for record in records
    )
    header("records", "peak memory of `nltsp.train`, MB", "seconds")
    with tempfile.TemporaryDirectory() as folder:
        path, written = Path(folder, "records.jsonl"), 0
        for count in (20_000, 200_000):
            with path.open("a") as file:
                file.writelines(itertools.islice(lines, count - written))
            written, start = count, time.monotonic()
            row(
                f"{count:,}",
                f"{_peak_bytes(path, count) / 1e6:.0f}",
                f"{time.monotonic() - start:.0f}",
            )


def _peak_bytes(path: Path, count: int) -> int:
    words = [sys.executable, "-m", "nltsp.train", str(path), "--out", f"{path}.npz", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        assert run.stdout and run.stderr
        next(line for line in run.stderr if line.startswith("epoch"))
        run.send_signal(signal.SIGINT)
        assert json.load(run.stdout)["records"] == count
        return os.wait4(run.pid, 0)[2].ru_maxrss * 1024
