"""A tuner of the soak: the real command, with faults planted in some of its kernels.

It also keeps a ledger, on a disk that never fills, of each record that it treats as finished.
"""

import functools
import json
import os
import signal
import time
import traceback
import zlib
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import tuner
from nltsp.ir.nest import Nest
from nltsp.outcome import Outcome
from nltsp.schedule.sketch import Candidate
from scripts.soak import faults
from tuner import tune
from tuner.search.history import History

PLANTS = {
    "a wrong result": faults.wrong,
    "a half-written result": faults.half_written,
    "a crashing kernel": faults.overrunning,
    "a hung kernel": faults.hanging,
}
_FULL_S = 60.0


@dataclass(frozen=True)
class Planter:
    """Spoils one candidate in `rarity`. Like a compiler's bug, it always strikes the same ones."""

    seed: int
    rarity: int

    def plant(self, sketch: str, decisions: dict[str, int]) -> str | None:
        lot = zlib.crc32(f"{self.seed}{sketch}{decisions}".encode()) % (self.rarity * len(PLANTS))
        return [*PLANTS][lot] if lot < len(PLANTS) else None


@dataclass(frozen=True)
class TunerSettings:
    """How a tuner of the soak runs.

    `notes` is the folder for ledgers. From `start` on, the workload changes every `epoch_s`.
    """

    folder: Path
    notes: Path
    arguments: tuple[str, ...]
    planter: Planter
    start: float
    epoch_s: float

    def workload(self) -> tuple[str, Path]:
        """The current workload, and its folder."""
        epoch = int((time.monotonic() - self.start) / self.epoch_s)
        a, b, c = np.random.default_rng([self.planter.seed, epoch]).integers(24, 96, 3)
        spec = f"conv2d:h={a // 4},w=13,ci={b},co={c}" if epoch % 2 else f"matmul:m={a},n={b},k={c}"
        return spec, self.folder / str(epoch)


def work(plan: TunerSettings, lasts: bool) -> None:
    """The main function of a tuner's process. It does one run, unless it `lasts`.

    A tuner that lasts goes on until a run succeeds after the file `stop` has appeared.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with (plan.notes / f"{os.getpid()}.ledger").open("a", buffering=1) as ledger:
        note = functools.partial(_note, ledger)
        with suppress(KeyboardInterrupt):
            while True:
                spec, out = plan.workload()
                note("checked", verdict=_verdict(plan.planter, spec, out))
                status, output, errors = _command(plan, spec, out, note)
                note("ended", status=status, output=output, errors=errors)
                if (verdict := _verdict(plan.planter, spec, out)) == "none" and status == 0:
                    verdict = f"{out} has no kernel"
                note("checked", verdict=verdict)
                if not lasts or (status == 0 and (plan.notes / "stop").exists()):
                    return
                if status:
                    time.sleep(1)


def _note(ledger: Any, what: str, **facts: Any) -> None:
    ledger.write(json.dumps({"what": what, **facts}) + "\n")


def _command(plan: TunerSettings, spec: str, out: Path, note: Any) -> tuple[int, str, str]:
    def program(candidate: Candidate) -> Any:
        right = candidate.sketch.program(candidate)
        plant = plan.planter.plant(candidate.sketch.name, candidate.decisions)
        return PLANTS[plant](right) if plant and isinstance(right, Nest) else right

    def add(history: History, candidate: Candidate, outcome: Outcome) -> None:
        really_add(history, candidate, outcome)
        note("record", out=str(out), line=history.records[-1].to_json())

    really_add, planted = History.add, functools.cached_property(program)
    planted.__set_name__(Candidate, "program")
    paths = [plan.notes / f"{os.getpid()}.{name}" for name in ("out", "err")]
    with (
        paths[0].open("w") as output,
        paths[1].open("w") as errors,
        redirect_stdout(output),
        redirect_stderr(errors),
        mock.patch.object(Candidate, "program", planted),
        mock.patch.object(History, "add", add),
        mock.patch("logging.root.handlers", []),
    ):
        try:
            status = tune.main(["--workload", spec, "--out", str(out), *plan.arguments])
        except Exception:
            status = -1
            traceback.print_exc()
    return status, paths[0].read_text(), paths[1].read_text()


def _verdict(planter: Planter, spec: str, out: Path) -> str:
    """The verdict on a folder's kernel, retried while a full disk keeps it from loading."""
    end = time.monotonic() + _FULL_S
    while "disk is full" in (verdict := _check(planter, spec, out)) and time.monotonic() < end:
        time.sleep(0.5)
    return verdict


def _check(planter: Planter, spec: str, out: Path) -> str:
    """Check a folder's kernel against torch in float64, on fresh inputs."""
    if not (manifest := out / "kernel.json").exists():
        return "none"
    try:
        described = json.loads(manifest.read_text())
        if plant := planter.plant(*map(described["record"].get, ("sketch", "decisions"))):
            return f"{out}: the winner has {plant}"
        rng = np.random.default_rng()
        x, w = (rng.standard_normal(each["shape"], np.float32) for each in described["inputs"])
        result = tuner.load(out)(x, w)
    except Exception as error:
        return f"{out}: {error!r}"
    a, b = torch.from_numpy(x).double(), torch.from_numpy(w).double()
    if spec.startswith("conv2d"):
        a, b = a.permute(0, 3, 1, 2), b.permute(3, 2, 0, 1)
        expected = torch.conv2d(a, b, padding=1).permute(0, 2, 3, 1).numpy()
    else:
        expected = (a @ b).numpy()
    error_share = abs(result - expected).max() / abs(expected).max()
    return "right" if error_share < 1e-4 else f"{out}: off by {error_share:.2g}"
