"""Run the command as a user does, and the search on a device that only pretends."""

import io
import json
import logging
import math
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

from nltsp.cost.models.ours import NltspModel
from nltsp.ir.nest import stores
from nltsp.outcome import Outcome, Source, Status, Verified
from nltsp.records.log import RecordLog
from tuner import tune
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.search.search import Search

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples"
COMMAND = [sys.executable, "-m", "tuner.tune", "--store", "none"]


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT)} | more


def command(*arguments, **more):
    words = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        words, capture_output=True, text=True, env=environment(**more), timeout=300
    )


def command_here(*arguments, main=tune.main):
    """The same in this process, which has imported torch and TVM already."""
    import torch

    threads, root = torch.get_num_threads(), logging.getLogger()
    with (
        mock.patch("signal.signal"),
        mock.patch.object(root, "handlers", [*root.handlers]),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(io.StringIO()) as errors,
    ):
        status = main(["--store", "none", *map(str, arguments)])
    torch.set_num_threads(threads)
    return subprocess.CompletedProcess(arguments, status, output.getvalue(), errors.getvalue())


def report(*arguments, **more):
    return _parsed(command(*arguments, "--json", **more))


def report_here(*arguments):
    return _parsed(command_here(*arguments, "--json"))


def _parsed(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def python(source):
    Path("script.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "script.py"],
        capture_output=True,
        text=True,
        env=environment(),
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def records(folder):
    return RecordLog(Path(folder, "records.jsonl")).read()


def likes_three_rows(program):
    """A made-up time that the prior knows nothing of: tiles of three rows are the fastest."""
    path, _ = max(stores(program.body), key=lambda found: bool(found[1].combine))
    rows = next((int(loop.extent) for loop in path if loop.name in ("m.2", "w.2")), 1)
    return 100 * (1 + abs(math.log(rows / 3)))


class MadeUpDevice:
    """`judge` gives a program's time, or its whole outcome."""

    source = Source.MEASURED
    batch_size = 8
    may_abandon = True

    def __init__(self, judge=likes_three_rows):
        self.judge, self.seen = judge, []

    def outcome(self, program):
        verdict = self.judge(program)
        if isinstance(verdict, Outcome):
            return verdict
        return Outcome(Status.OK, self.source, (verdict,), Verified.DEVICE, 0.0)

    def measure(self, programs, best_us, deadline):
        for at, program in enumerate(programs):
            self.seen.append(program)
            yield at, self.outcome(program)

    def choose(self, finalists, seconds):
        return {0: self.outcome(finalists[0])}


def search(space, device, trials, seed=0, model=None, log="records.jsonl"):
    """Returns the search, its history, and why it stopped."""
    history = History(space, device.source, [RecordLog(Path(log))])
    ranker = Ranker(model or NltspModel(seed), space.target)
    run = Search(space, ranker, device, history, Budget(trials=trials), seed)
    return run, history, run.run()


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)
