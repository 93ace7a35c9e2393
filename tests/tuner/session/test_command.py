import json
import os
import pty
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import tuner
from measure.cpu.device import CpuDevice
from nltsp.ir.chips.cpu import cpu_target
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.log import RecordLog
from scripts.data.sampling import drawn
from tests.support.programs import all_illegal, space_of
from tests.support.records import record_of, timed
from tests.support.runs import (
    COMMAND,
    SAMPLES,
    command,
    command_here,
    environment,
    python,
    records,
    report_here,
)
from tuner.backends.space import Space

pytestmark = pytest.mark.usefixtures("warm_workers")

SMALL, TINY = "conv2d:h=12,w=12,ci=16,co=32", "matmul:m=24,n=32,k=16"


def test_help_has_examples_and_imports_nothing_heavy():
    assert "python -m tuner.tune --workload conv2d --target ascend" in command("--help").stdout
    source = "import sys, tuner.tune; print({'numpy', 'torch', 'tvm', 'rich'} & set(sys.modules))"
    assert python(source) == "set()"


def test_the_summary_and_the_plain_progress(compiler):
    done = command_here("--workload", SMALL, "--trials", 5, "--out", "my [bold]run")
    assert done.returncode == 0 and "\x1b" not in done.stderr + done.stdout
    assert "1 trial, best" in done.stderr
    for text in (
        "vector co",
        "GFLOPS), measured",
        "PyTorch",
        "on the device",
        "failed   none",
        "tuner.load('my [bold]run')",
    ):
        assert text in done.stdout


def test_a_terminal_gets_a_live_bar(compiler):
    ours, theirs = pty.openpty()
    words = [*COMMAND, "--workload", TINY, "--trials", "3", "--model", "random", "--json"]
    with subprocess.Popen(
        words,
        stdout=subprocess.DEVNULL,
        stderr=theirs,
        env=environment(TERM="xterm", COLUMNS="120"),
    ):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(ours, 4096)
    assert "━" in shown.decode() and "3 trials, best" in shown.decode()


def test_json_and_resuming_in_the_default_folder(compiler):
    first = report_here("--workload", SMALL, "--trials", 4, "--no-winograd", "--threads", 1)
    assert (first["source"], first["verified"], first["trials"], first["failed"]) == (
        "measured",
        "device",
        4,
        0,
    )
    assert first["latency_us"] > 0 and 0 < first["max_error"] < 1e-4
    assert first["scored"] > 100 and 0 < first["scoring_seconds"] < first["seconds"]
    folder = Path(first["kernel"]).parent
    assert folder.parent.name == "runs" and folder.name.startswith("conv2d-h12-w12-ci16-co32-cpu")
    assert all(record.sketch.startswith("direct") for record in records(folder))
    second = report_here(
        "--workload", SMALL, "--trials", 3, "--threads", 1, "--model", folder / "model.npz"
    )
    assert second["trials"] == 3 and len({record.tree for record in records(folder)}) == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--workload is missing"),
        ("--workload matmull", "Did you mean 'matmul'?"),
        ("--workload conv2d --target cpuu", "Did you mean 'cpu'?"),
        ("--workload conv2d --trails 3", "Did you mean '--trials'?"),
        ("--workload conv2d --model randm", "Did you mean 'random'?"),
        ("--workload conv2d: h=28, n=99999999", "n=99999999: the arrays need"),
        ("--workload conv2d --time 0", "time=0.0 is impossible"),
        ("--workload conv2d --time nan", "time=nan is impossible"),
        ("--workload conv2d --seed -1", "seed=-1 is impossible"),
        ("--workload conv2d --threads 9999", "threads=9999 is more than"),
        ("--workload conv2d --out /dev/null/run", "Pass another --out"),
        ("--workload conv2d:dtype=float64 --target ascend", "Use dtype=float16"),
    ],
)
def test_a_wrong_call_exits_with_2_and_one_clear_error(arguments, message):
    done = command_here(*arguments.split(), "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.scenario("No usable result")
def test_when_every_build_fails_the_causes_are_counted_and_one_is_shown(compiler):
    Path("cc").write_text(
        '#!/bin/sh\ncase "$*" in *[0-9].so*) echo "disk on fire" >&2; exit 1;; esac\nexec cc "$@"\n'
    )
    Path("cc").chmod(0o755)
    done = command(
        "--workload", TINY, "--trials", 4, "--model", "random", CC=str(Path.cwd() / "cc")
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "no candidate worked (4 build_error)" in done.stderr and "disk on fire" in done.stderr


@pytest.mark.scenario("Search never ends")
def test_when_no_candidate_is_legal_the_reason_is_given(compiler, monkeypatch):
    plain = Space.of
    monkeypatch.setattr(Space, "of", lambda *given, **more: all_illegal(plain(*given, **more)))
    done = command_here("--workload", TINY, "--trials", 5)
    assert done.returncode == 1 and "no candidate fits" in done.stderr
    assert "L1: needs 2 KiB, has 1 KiB" in done.stderr


@pytest.mark.scenario("Tuned is slower")
def test_the_summary_says_when_nothing_beat_the_default(compiler, monkeypatch):
    measure = CpuDevice.measure

    def slower_than_the_first(self, programs, best_us, deadline):
        for at, outcome in measure(self, programs, best_us, deadline):
            yield at, replace(outcome, times_us=(2 * best_us,)) if best_us else outcome

    monkeypatch.setattr(CpuDevice, "measure", slower_than_the_first)
    done = command_here("--workload", TINY, "--trials", 3, "--out", "run")
    assert "the default schedule: nothing that was tried beat it" in done.stdout
    kept = json.loads(Path("run/kernel.json").read_text())["record"]
    assert kept["decisions"] == records("run")[0].decisions


@pytest.mark.scenario("Failed or zero timings")
def test_a_run_goes_on_from_times_that_cannot_be_true_and_reports_none_of_them(compiler):
    space = space_of(TINY, cpu_target())
    odd = timed(0.0), timed(), Outcome(Status.BUILD_ERROR, Source.MEASURED, (1e10,)), timed(7.0)
    candidates = drawn(space, len(odd), np.random.default_rng(0))
    Path("run").mkdir()
    RecordLog(Path("run/records.jsonl")).append(map(partial(record_of, space), candidates, odd))
    done = report_here("--workload", TINY, "--trials", 0, "--out", "run")
    assert done["decisions"] == candidates[-1].decisions
    assert "10,000,000,000" not in Path("run/report.html").read_text()


@pytest.mark.parametrize("name", ["train", "DMatrix"])
@pytest.mark.scenario("Cost model failure")
def test_an_xgboost_that_lacks_a_name_is_reported_before_any_measuring(name, compiler, monkeypatch):
    monkeypatch.delattr(f"xgboost.{name}")
    monkeypatch.delitem(sys.modules, "nltsp.cost.models.boosted", raising=False)
    model = SAMPLES / "model-1-xgboost.npz"
    done = command_here("--workload", TINY, "--model", model, "--trials", 9, "--out", "run")
    assert done.returncode == 1 and "xgboost is unusable" in done.stderr and name in done.stderr
    assert not records("run")


@pytest.mark.scenario("Cost model failure")
def test_an_unusable_torch_does_not_stop_a_tuning(compiler):
    Path("torch").mkdir()
    Path("torch/__init__.py").touch()
    done = command("--workload", SMALL, "--trials", 6, "--out", "run")
    assert done.returncode == 0 and "PyTorch is not timed" in done.stderr and records("run")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.scenario("Interrupted run")
def test_an_interrupted_run_leaves_no_worker_and_resumes(stop, compiler):
    task = "--workload", "matmul:m=48,n=64,k=32", "--threads", "1", "--out", "run"
    words = [*COMMAND, *task, "--model", "random", "--json", "--trials", "500"]
    # A shell's background job would inherit a SIGINT that is ignored.
    words = ["env", "--default-signal=INT", *words]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, env=environment(TMPDIR=str(Path.cwd())), text=True
    ) as run:
        while len(records("run")) < 10:
            assert run.poll() is None
            time.sleep(0.05)
        workers = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(stop)
        output, _ = run.communicate()
    assert len(workers) >= 2
    _, left = psutil.wait_procs(workers, timeout=10)
    assert not [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE]
    if stop == signal.SIGINT:
        assert (
            run.returncode == 130
            and json.loads(output)["latency_us"] == tuner.load("run").latency_us
        )
    kept = records("run")
    report_here(*task, "--trials", 4)
    assert (
        records("run")[: len(kept)] == kept
        and len({r.tree for r in records("run")}) == len(kept) + 4
    )


@pytest.mark.parametrize("presses", [1, 2])
def test_only_a_second_ctrl_c_in_the_race_stops_the_export(presses, compiler, monkeypatch):
    choose, left = CpuDevice.choose, [KeyboardInterrupt] * presses

    def interrupted(*arguments):
        if left:
            raise left.pop()
        return choose(*arguments)

    monkeypatch.setattr(CpuDevice, "choose", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tuner.autotune(TINY, trials=1, threads=1, out="run", store=None)
    assert len(records("run")) == 1
    assert Path("run", "kernel.so").exists() == (presses == 1)


def test_ascend_with_the_vendors_tools(ascend_tools):
    result = report_here(
        "--workload", "conv2d", "--target", "ascend", "--out", "run", "--trials", 8
    )
    assert len(result["runners_up"]) == 4
    assert (result["source"], result["verified"], result["failed"]) == (
        "estimated",
        "interpreter",
        0,
    )
    assert result["max_error"] < 5e-3 and "def launch(x, w):" in Path(result["kernel"]).read_text()
    assert {record.outcome.source for record in records("run")} == {"estimated"}


def test_ascend_without_them_is_predicted_and_gives_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    done = command_here("--workload", "conv2d", "--target", "ascend", "--no-install", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["source"], result["verified"]) == (0, "predicted", "no")
    assert result["latency_us"] is None and result["max_error"] is None and result["scored"] > 0
    compile(Path(result["kernel"]).read_text(), "kernel.py", "exec")
    if sys.platform == "linux" and sys.version_info[:2] == (3, 11):
        assert "python -m measure.ascend.tools" in done.stderr
