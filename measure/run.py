"""The command `python -m measure.run`. Bundles carry it, so it keeps to Python 3.10."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from measure.workers.bundle import Bundle, Entry, identity, results_path
from measure.workers.discovery import Devices
from measure.workers.remote import MANY_LAUNCHES, Workers
from measure.workers.routes import ROUTES
from nltsp.codec import encode
from nltsp.errors import InputError, TuningError, check_number
from nltsp.lines import append_lines, lines_of
from nltsp.outcome import Source, Status
from nltsp.scratch import scratch_folder
from nltsp.terminal import carry_out, new_parser

_SETTLED = (Status.OK, Status.WRONG, Status.ILLEGAL)
_MAX_FAILURES = 12
_EPILOG = """\
Where nltsp is not installed, the bundle brings its own code: `python BUNDLE` does the same, and so
does this command with PYTHONPATH=BUNDLE. A bundle is code, so run only one that you trust."""


def run(path: Path, results: Path, python: str, timeout_s: float | None, opencl: bool) -> bool:
    """Measure a bundle. Returns whether any candidate worked, or none was left to measure."""
    with scratch_folder() as folder:
        bundle = Bundle.extract(path, folder)
        if opencl and not (route := ROUTES[bundle.kind]).runs_in_opencl:
            raise InputError(
                f"{path} is for an {route.noun}, whose source is not OpenCL. Drop --opencl."
            )
        devices = Devices.find(python, "opencl" if opencl else bundle.kind, folder)
        if not opencl and (found := devices.chip or devices.name) != bundle.device:
            raise InputError(
                f"{path} is for an {bundle.device}, and this machine has an {found}. "
                "Make a bundle with that chip in --target."
            )
        devices.check()
        done = _finished(results, devices.source)
        left = [e for e in bundle.entries if identity(json.loads(e.record)) not in done]
        versions = f" ({devices.versions})" if devices.versions else ""
        print(
            f"{len(left)} of {len(bundle.entries)} candidates to measure "
            f"on {devices.count} {devices.name}{versions}"
        )
        if note := _about_cores(bundle, devices):
            print(note)
        with contextlib.closing(Workers(devices, folder, timeout_s)) as workers:
            return _measure(left, workers, folder, results) or not left


def _about_cores(bundle: Bundle, devices: Devices) -> str:
    """A note if the kernels are for another number of cores than the device has, or else ""."""
    target = json.loads(bundle.entries[0].record)["target"] if bundle.entries else None
    if not (devices.cores and isinstance(target, dict)) or target.get("cores") == devices.cores:
        return ""
    figures = {"wanted": target.get("cores"), "chip": target.get("chip"), "cores": devices.cores}
    return ROUTES[bundle.kind].other_cores.format(**figures)


def _measure(left: list[Entry], workers: Workers, folder: Path, results: Path) -> bool:
    worked = failed = 0
    for job, group in groupby(left, lambda entry: entry.job):
        entries = list(group)
        sources = [entry.source for entry in entries]
        for at, outcome in workers.measure(folder / job, sources, launches=MANY_LAUNCHES):
            ending = {"outcome": encode(outcome), "at": round(time.time(), 3)}
            record = json.loads(entries[at].record) | ending
            _append(results, json.dumps(record, separators=(",", ":")))
            worked, failed = (worked + 1, failed) if outcome.latency_us else (worked, failed + 1)
            said = f"{outcome.latency_us or 0:.4g} us, {outcome.source}"
            said = said if outcome.latency_us else f"{outcome.status}: {outcome.reason}"
            print(f"{record['sketch']}: {' '.join(said.split())[:200]}", flush=True)
            if not worked and failed == _MAX_FAILURES:
                raise TuningError(
                    f"the first {failed} candidates failed. Fix the cause above, and run again."
                )
    return worked > 0


def _finished(results: Path, source: Source) -> set[str]:
    """The candidates that an earlier run has settled.

    Other failures are tried again, because the machine may have caused them.
    """
    _append(results, "")
    done = set()
    with results.open("rb") as file:
        for line in lines_of(file):
            with contextlib.suppress(ValueError, LookupError, TypeError):
                outcome = (record := line.value())["outcome"]
                if outcome["source"] == source and outcome["status"] in _SETTLED:
                    done.add(identity(record))
    return done


def _append(results: Path, line: str) -> None:
    try:
        with results.open("a+b") as file:
            append_lines(file, f"{line}\n".encode() if line else b"")
    except OSError as error:
        raise InputError(
            f"cannot write {results}: {error.strerror}. Name another file with --results."
        ) from error


def _run(given: argparse.Namespace) -> int:
    check_number("--timeout", given.timeout, 0.001, whole=False)
    results = given.results or results_path(given.bundle)
    worked = run(given.bundle, results, given.device_python, given.timeout, given.opencl)
    print(f"Copy {results} into the tuner's --out folder, and run the tuner again.")
    return 0 if worked else 1


def main(argv: Sequence[str] | None = None) -> int:
    about = "Measure a bundle's candidates on this machine's devices."
    parser = new_parser("measure.run", about, _EPILOG)
    add = parser.add_argument
    add("bundle", type=Path, metavar="BUNDLE")
    add("--results", type=Path, metavar="FILE", help="where to write (default: beside the bundle)")
    add(
        "--device-python",
        default=sys.executable,
        metavar="PYTHON",
        help="the Python that reaches the devices (default: this one)",
    )
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="the time limit for one candidate (default: 120)",
    )
    add("--opencl", action="store_true", help="only check a GPU's candidates, through OpenCL")
    return carry_out(
        parser, argv, _run, "interrupted: the results are kept, and the same command resumes"
    )


if __name__ == "__main__":
    sys.exit(main())
