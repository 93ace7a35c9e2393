import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from measure.workers.pool import Pool, WorkerSpec
from nltsp.errors import TuningError
from nltsp.outcome import Failure, Status

HANDLER = """
import os, time

class Handler:
    def __init__(self, start_s=0):
        time.sleep(start_s)
        self.kept = []

    def do(self, what, amount=0):
        if what == "raise":
            raise KeyError("no such tile")
        if what == "die":
            os.write(2, b"last words")
            os.abort()
        if what == "be killed" and not os.path.exists(amount):
            open(amount or os.devnull, "w").close()
            os.kill(os.getpid(), 9)
        if what == "exit" and not os.path.exists(amount):
            open(amount or os.devnull, "w").close()
            os._exit(1)
        if what == "write":
            os.write(os.open("/dev/full", os.O_WRONLY), b"x")
        if what in ("hold", "leak"):
            self.kept.append(b"x" * amount)
        time.sleep({"sleep": amount, "hold": 30}.get(what, 0))
        return os.getpid()
"""


def pool(size=1, *arguments, **options):
    Path("handler.py").write_text(HANDLER)
    return closing(
        Pool(WorkerSpec(f"{Path.cwd()}/handler.py:Handler", arguments, **options), size, Path.cwd())
    )


@pytest.mark.scenario("One bad candidate ends the run")
def test_each_failure_has_its_own_cause_and_the_others_finish():
    others = set(psutil.Process().children())
    calls = [("ok",), ("raise",), ("die",), ("sleep", 30), ("hold", 300 << 20), ("ok",)]
    with pool(2, memory_bytes=200 << 20) as workers:
        results = dict(workers.map("do", calls, timeout_s=3))
    assert [getattr(results[at], "status", None) for at in range(6)] == [
        None,
        Status.RUN_ERROR,
        Status.CRASH,
        Status.TIMEOUT,
        Status.OUT_OF_MEMORY,
        None,
    ]
    assert results[1] == Failure(Status.RUN_ERROR, "KeyError: 'no such tile'")
    assert "Aborted" in results[2].reason and "last words" in results[2].reason
    assert "raise --timeout" in results[3].reason and "200 MiB" in results[4].reason
    assert set(psutil.Process().children()) <= others


@pytest.mark.scenario("Remote timeouts")
def test_neither_starting_nor_waiting_counts_as_a_timeout():
    with pool(1, 2.5) as workers:
        results = dict(workers.map("do", [("sleep", 0.8)] * 4, timeout_s=2))
    assert [type(result) for result in results.values()] == [int] * 4


def test_a_call_cut_off_by_the_deadline_is_no_failure():
    with pool() as workers:
        assert workers.call("do", "sleep", 30, timeout_s=60, deadline=time.monotonic() + 1) is None
        assert isinstance(workers.call("do", "ok", timeout_s=10), int)


@pytest.mark.scenario("Memory growth")
def test_a_worker_that_leaks_is_replaced_and_no_result_is_lost():
    with pool() as workers:
        pids = [pid for _, pid in workers.map("do", [("leak", 100 << 20)] * 8, timeout_s=60)]
    assert len(pids) == 8 and len(set(pids)) == 2


def test_a_worker_killed_between_calls_costs_no_candidate():
    with pool() as workers:
        worker = psutil.Process(workers.call("do", "ok", timeout_s=10))
        worker.kill()
        while worker.status() != psutil.STATUS_ZOMBIE or worker.num_threads() > 1:
            time.sleep(0.01)
        assert isinstance(workers.call("do", "ok", timeout_s=10), int)


def test_a_worker_that_cannot_start_is_an_error_at_once():
    with pool(1, "soon") as workers, pytest.raises(TuningError, match="could not start: TypeError"):
        workers.call("do", "ok", timeout_s=10)


@pytest.mark.parametrize("end", ["be killed", "exit"])
def test_a_call_whose_worker_is_killed_or_exits_gets_one_more_try(end):
    with pool() as workers:
        assert isinstance(workers.call("do", end, Path.cwd() / "once", timeout_s=10), int)
        assert workers.call("do", end, "", timeout_s=10).status is Status.CRASH


def test_a_disk_that_was_full_for_a_moment_is_not_the_candidates_fault():
    with pool() as workers, pytest.raises(TuningError, match="the disk is full"):
        workers.call("do", "write", timeout_s=10)


def test_a_worker_killed_as_it_starts_is_replaced():
    with pool(1, 0.5) as workers:
        workers._workers[0].process.kill()
        assert isinstance(workers.call("do", "ok", timeout_s=10), int)
