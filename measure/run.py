"""Measure a bundle's candidates on this machine's devices.

    python -m measure.run BUNDLE

Where nltsp is not installed, the bundle brings its own code: `python BUNDLE` does the same, and so
does the line above with PYTHONPATH=BUNDLE. A bundle is code, so run only one that you trust.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from measure.bundle import Bundle, Entry, results_path
from measure.remote import Devices, Workers
from nltsp.codec import encode
from nltsp.errors import InputError, NltspError, TuningError
from nltsp.files import append_lines
from nltsp.outcome import Source, Status

_SETTLED = (Status.OK, Status.WRONG, Status.ILLEGAL)
_MAX_FAILURES = 12


def run(path: Path, results: Path, python: str, timeout_s: float | None, opencl: bool) -> bool:
    """Returns whether any candidate worked, or none was left to measure."""
    with tempfile.TemporaryDirectory(prefix="nltsp-") as scratch:
        folder = Path(scratch)
        bundle = Bundle.extract(path, folder)
        if opencl and bundle.kind == "ascend":
            raise InputError(f"{path} is for an NPU, whose source is not OpenCL. Drop --opencl.")
        devices = Devices.find(python, "opencl" if opencl else bundle.kind, folder)
        if not opencl and (found := devices.chip or devices.name) != bundle.device:
            raise InputError(
                f"{path} is for an {bundle.device}, and this machine has an {found}. "
                "Make a bundle with that chip in --target."
            )
        done = _finished(results, devices.source)
        left = [e for e in bundle.entries if _identity(json.loads(e.record)) not in done]
        print(
            f"{len(left)} of {len(bundle.entries)} candidates to measure "
            f"on {devices.count} {devices.name}"
        )
        with contextlib.closing(Workers(devices, folder, timeout_s)) as workers:
            return _measure(left, workers, folder, results) or not left


def _measure(left: list[Entry], workers: Workers, folder: Path, results: Path) -> bool:
    worked = failed = 0
    for job, group in groupby(left, lambda entry: entry.job):
        entries = list(group)
        for at, outcome in workers.measure(folder / job, [entry.source for entry in entries]):
            ending = {"outcome": encode(outcome), "at": round(time.time(), 3)}
            record = json.loads(entries[at].record) | ending
            _append(results, json.dumps(record, separators=(",", ":")))
            worked, failed = (worked + 1, failed) if outcome.latency_us else (worked, failed + 1)
            said = f"{outcome.latency_us or 0:.4g} us, {outcome.source}"
            said = said if outcome.latency_us else f"{outcome.status}: {outcome.reason}"
            print(f"{record['sketch']}: {' '.join(said.split())[:200]}", flush=True)
            if not worked and failed == _MAX_FAILURES:
                raise TuningError(
                    f"the first {failed} candidates failed. Mend the cause above, and run again."
                )
    return worked > 0


def _identity(record: dict[str, Any]) -> str:
    return json.dumps([record[key] for key in ("workload", "target", "fingerprint", "decisions")])


def _finished(results: Path, source: Source) -> set[str]:
    """What an earlier call settled. Any other failure may have come from the machine."""
    _append(results, "")
    done = set()
    for line in results.read_bytes().splitlines():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            outcome = (record := json.loads(line))["outcome"]
            if outcome["source"] == source and outcome["status"] in _SETTLED:
                done.add(_identity(record))
    return done


def _append(results: Path, line: str) -> None:
    try:
        with results.open("a+b") as file:
            append_lines(file, f"{line}\n".encode() if line else b"")
    except OSError as error:
        raise InputError(
            f"cannot write {results}: {error.strerror}. Name another file with --results."
        ) from error


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m measure.run",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("bundle", type=Path, metavar="BUNDLE")
    add("--results", type=Path, metavar="FILE", help="by default beside the bundle")
    add("--device-python", default=sys.executable, metavar="PYTHON", help="by default this one")
    add("--timeout", type=float, metavar="SECONDS", help="for one candidate (default: 120)")
    add("--opencl", action="store_true", help="only check a GPU's candidates, through OpenCL")
    arguments = parser.parse_args(argv)
    if arguments.timeout is not None and not arguments.timeout > 0:
        parser.error("--timeout must be a positive number of seconds")
    results = arguments.results or results_path(arguments.bundle)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = arguments.device_python, arguments.timeout, arguments.opencl
        worked = run(arguments.bundle, results, *options)
    except NltspError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(f"interrupted: {results} is kept, and the same command resumes", file=sys.stderr)
        return 130
    print(f"Copy {results} into the tuner's --out folder, and run the tuner again.")
    return 0 if worked else 1


if __name__ == "__main__":
    sys.exit(main())
