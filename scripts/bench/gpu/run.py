"""A whole run on a GPU: checks, races and records, within a hard time limit.

A thread shares the work out among the lanes. The main thread only saves, and watches the clock.
"""

import argparse
import logging
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from measure.workers.discovery import Devices
from measure.workers.pool import Pool
from nltsp.cpus import available_cpus
from nltsp.errors import InputError
from nltsp.files import replacing
from nltsp.outcome import Failure
from nltsp.scratch import scratch_folder
from scripts.bench.gpu import tasks, workloads
from scripts.bench.gpu.lanes import WarningRecorder, guarded, open_lanes
from scripts.bench.gpu.results import Results
from scripts.bench.gpu.summary import summary
from tuner.backends.targets import resolve_target, with_devices
from tuner.workloads.spec import parse_spec

_CORES_OF_A_LANE, _MAX_LANES = 2, 12
# The most that the checks and the races may take, as a share of the time left when each begins.
_CHECKING, _RACING = 0.25, 0.35
_RACE_TRIALS, _LAYER_TRIALS = 256, 80
_SAVE_S, _CLOSING_S, _EXIT_S = 2.0, 10.0, 2.0
_AS_A_USER, _USER_S = "`tuner.autotune` and `tuner.load`", 90.0


def kernels(arguments: argparse.Namespace) -> int:
    if not (0 < arguments.minutes < math.inf and arguments.trials >= 1):
        raise InputError("--minutes and --trials must be positive. Give numbers such as 9 and 64.")
    end, results = time.monotonic() + 60 * arguments.minutes - _EXIT_S, Results(arguments.out)
    given = (parse_spec(spec, dtype).spec for spec in arguments.specs for dtype in workloads.FLOATS)
    results.races = dict.fromkeys([*given] or workloads.HEADLINES)
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        _save(results)
    except OSError as error:
        raise InputError(
            f"cannot write to {arguments.out}: {error.strerror}. Name another --out."
        ) from error
    logging.getLogger().addHandler(WarningRecorder(results))
    last = end - min(_CLOSING_S, 3 * arguments.minutes)
    run = guarded(results, "the run")(_run)
    (work := threading.Thread(target=run, args=(arguments, results, last), daemon=True)).start()
    with suppress(KeyboardInterrupt):
        while work.is_alive() and (left_s := end - time.monotonic()) > 0:
            work.join(min(_SAVE_S, left_s))
            _save(results)
    if is_cut_short := work.is_alive():
        results.note("the run was stopped with work under way")
    print(_save(results), flush=True)
    status = int(bool(results.failures) or not results.timed.total())
    if is_cut_short:
        os._exit(status)  # Nothing is waited for. The workers end with their parent.
    return status


def _save(results: Results) -> str:
    results.save()
    with replacing(results.folder / "summary.md") as draft:
        draft.write_text(text := summary(results), encoding="utf-8")
    return text


def _run(arguments: argparse.Namespace, results: Results, end: float) -> None:
    kind, rng = arguments.target, np.random.default_rng(arguments.seed)
    python = arguments.device_python or sys.executable
    target, devices = with_devices(kind, resolve_target(kind), python)
    assert devices
    cores = f"{available_cpus()} cores; {devices.versions}, numpy {np.__version__}"
    results.note(f"{target.device} ({target.chip}, {target.cores} multiprocessors); {cores}")
    count = min(max(available_cpus() // _CORES_OF_A_LANE, 1), _MAX_LANES, len(results.races))
    with (
        scratch_folder() as folder,
        open_lanes(count, target, devices, results, folder, arguments.seed) as lanes,
    ):
        layers, share, trials = [], 1.0, arguments.trials
        if not arguments.specs:
            deadline = time.monotonic() + _CHECKING * (end - time.monotonic())
            # That process has a worker of its own, so it runs while nothing is timed.
            with _as_a_user(devices, results, folder, min(deadline, time.monotonic() + _USER_S)):
                layers, specs = [*workloads.layers(rng)], workloads.checked(target, rng)
                results.to_check = [parse_spec(spec).spec for spec in specs]
                checks = [(tasks.check, s, deadline, s in workloads.THOROUGH) for s in specs]
                _share_out(lanes, checks, results)
            share, trials = _RACING, min(trials, _RACE_TRIALS)
        results.note("timing begins")
        seconds = share * (end - time.monotonic()) / math.ceil(len(results.races) / count)
        races = [(tasks.race, spec, end, seconds, trials) for spec in results.races]
        each = int(min(trials, _LAYER_TRIALS))
        collections = [(tasks.collect, spec, end, split, each) for split, spec in layers]
        _share_out(lanes, [*races, *collections], results)


def _share_out(lanes: Pool, calls: Sequence[tuple[Any, ...]], results: Results) -> None:
    """Run the calls on the lanes. Each call has the arguments of `Lane.run`."""
    for at, result in lanes.map("run", calls, math.inf):
        _, spec, *_ = calls[at]
        if isinstance(result, Failure):
            results.add_failure(spec, result.reason)
        if result:
            print(f"{results.seconds:.0f} s: {spec}", flush=True)


@contextmanager
def _as_a_user(devices: Devices, results: Results, folder: Path, deadline: float) -> Iterator[None]:
    program, log = Path(__file__).with_name("as_a_user.py"), folder / "as_a_user.txt"
    paths = [str(program.parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    python = Path(devices.python).absolute() if os.sep in devices.python else devices.python
    with log.open("wb") as file:
        process = subprocess.Popen(
            [python, program, devices.kind],
            stdout=file,
            stderr=file,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        )
    try:
        yield
        process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        results.note(f"{_AS_A_USER} were not checked, because they took too long")
        return
    finally:
        process.kill()
        process.wait()
    if process.returncode:
        said = log.read_text(errors="replace").strip()[-20_000:]
        last_line = said.rpartition("\n")[2] or f"exit status {process.returncode}"
        results.add_failure(_AS_A_USER, last_line, output=said)
    else:
        results.note(f"{_AS_A_USER} were right on tensors, arrays, a thread and a stream")
