"""A whole run on a GPU: checks, races and records, within a time that nothing can overrun.

Several workloads are in hand at once, so that one's reference or finals never idle the compilers.
They share the workers, so the GPU still runs one thing at a time. The main thread only saves.
"""

import argparse
import gc
import itertools
import logging
import math
import os
import platform
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np

from gpu_bench import tasks, workloads
from gpu_bench.results import Results
from gpu_bench.summary import summary
from measure.cpus import available_cpus
from measure.scratch import scratch_folder
from nltsp.errors import InputError
from nltsp.files import replacing
from nltsp.models.files import open_model
from tuner.targets import open_workers, resolve_target, with_devices
from tuner.workloads.spec import parse_spec

_AT_ONCE = 4
# Of the time that is left when each begins: the most for the checks, and for the races.
_CHECKING, _RACING = 0.2, 0.35
_RACE_TRIALS, _LAYER_TRIALS = 256, 80
_TIMEOUT_S, _SAVE_S, _CLOSING_S, _EXIT_S = 30.0, 2.0, 10.0, 4.0
_AS_A_USER = "`tuner.autotune` and `tuner.load`"

Task = tuple[str, Callable[[], None]]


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
    logging.getLogger().addHandler(_Noting(results))
    gc.set_threshold(50_000)
    # The thread that feeds the GPU must get the interpreter back soon from those that search.
    sys.setswitchinterval(0.0005)
    last = end - min(_CLOSING_S, 3 * arguments.minutes)
    work = _started(_guarded, results, "the run", partial(_run, arguments, results, last))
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
    kind = arguments.target
    target = resolve_target(kind)
    loading = _started(open_model, "pretrained", target, 0)  # torch is imported meanwhile.
    target, devices = with_devices(kind, target, arguments.device_python or sys.executable)
    cores = f"{available_cpus()} cores, Python {platform.python_version()}, numpy {np.__version__}"
    results.note(f"{target.device} ({target.chip}, {target.cores} multiprocessors); {cores}")
    with scratch_folder() as scratch, open_workers(devices, _TIMEOUT_S) as workers:
        assert workers
        rig = tasks.Rig(target, workers, results, scratch, arguments.seed)
        loading.join()
        if not arguments.specs:
            _check(rig, time.monotonic() + _CHECKING * (end - time.monotonic()))
        results.note("timing begins")
        _share_out(results, _timed_tasks(rig, arguments, end), end)


def _check(rig: tasks.Rig, deadline: float) -> None:
    """A user's own process runs meanwhile, since it would disturb any timing."""
    with _as_a_user(rig, deadline):
        specs = workloads.checked(rig.target, rig.rng("checks"))
        rig.results.to_check = [parse_spec(spec).spec for spec in specs]
        checks = (
            (spec, partial(tasks.check, rig, spec, spec in workloads.THOROUGH, deadline))
            for spec in specs
        )
        _share_out(rig.results, checks, deadline)


@contextmanager
def _as_a_user(rig: tasks.Rig, deadline: float) -> Iterator[None]:
    program, log = Path(__file__).with_name("as_a_user.py"), rig.scratch / "as_a_user.txt"
    paths = [str(program.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    python = rig.workers.devices.python
    with log.open("wb") as file:
        process = subprocess.Popen(
            [Path(python).absolute() if os.sep in python else python, program, rig.target.kind],
            stdout=file,
            stderr=file,
            cwd=rig.scratch,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        )
    try:
        yield
        process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        rig.results.note(f"{_AS_A_USER} were not checked, because they took too long")
        return
    finally:
        process.kill()
        process.wait()
    if process.returncode:
        said = log.read_text(errors="replace").strip()[-20_000:]
        last_line = said.rpartition("\n")[2] or f"exit status {process.returncode}"
        rig.results.add_failure(_AS_A_USER, last_line, output=said)
    else:
        rig.results.note(f"{_AS_A_USER} were right on tensors, arrays, a thread and a stream")


def _timed_tasks(rig: tasks.Rig, arguments: argparse.Namespace, end: float) -> Iterator[Task]:
    specs, most = [*rig.results.races], arguments.trials
    share, trials = (1, most) if arguments.specs else (_RACING, min(most, _RACE_TRIALS))
    seconds = share * (end - time.monotonic()) / math.ceil(len(specs) / _AT_ONCE)
    races = [(spec, partial(tasks.race, rig, spec, seconds, trials, end)) for spec in specs]
    layers = (
        (spec, partial(tasks.collect, rig, spec, split, int(min(most, _LAYER_TRIALS)), end))
        for split, spec in workloads.layers(rig.rng("layers"))
    )
    return itertools.chain(races, () if arguments.specs else layers)


def _share_out(results: Results, todo: Iterable[Task], deadline: float) -> None:
    """No task begins after the deadline."""
    waiting, lock = iter(todo), threading.Lock()

    def work() -> None:
        while time.monotonic() < deadline:
            with lock:
                task = next(waiting, None)
            if task is None:
                return
            _guarded(results, *task)
            print(f"{results.seconds:.0f} s: {task[0]}\n", end="", flush=True)

    for thread in [_started(_guarded, results, "the run", work) for _ in range(_AT_ONCE)]:
        thread.join()


def _guarded(results: Results, name: str, work: Callable[[], None]) -> None:
    try:
        work()
    except Exception as error:  # Time on a GPU is scarce, so the others go on.
        reason = f"{type(error).__name__}: {error}"
        results.add_failure(name, reason, traceback=traceback.format_exc())


def _started(function: Callable[..., object], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread


class _Noting(logging.Handler):
    def __init__(self, results: Results) -> None:
        super().__init__(logging.WARNING)
        self._results = results

    def emit(self, record: logging.LogRecord) -> None:
        self._results.note(" ".join(record.getMessage().split()))
