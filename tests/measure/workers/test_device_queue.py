"""Compiling and measuring overlap, and a device does one thing at a time."""

import math
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from measure.device import WorksAhead
from measure.kinds import accelerator_of
from measure.workers.device_queue import DeviceCall, DeviceQueue, finished
from measure.workers.pool import Pool, WorkerSpec
from measure.workers.remote_device import RemoteDevice
from nltsp.outcome import Failure, Outcome, Source, Status
from scripts.data.sampling import drawn
from tests.support.gpus import gpu_space

HANDLER = """
import os, pathlib, time

class Worker:
    def __init__(self, folder, number):
        self.folder, self.number, self.calls = pathlib.Path(folder), number, 0

    def count(self):
        self.calls += 1
        return self.calls

    def hold(self):
        (self.folder / f"holding{self.number}").touch()
        while not (self.folder / "go").exists():
            time.sleep(0.01)
        return self.number

    def die(self):
        os.abort()
"""


def device_queue_of(devices=1, builders=2):
    (path := Path("handler.py").absolute()).write_text(HANDLER)
    spec = WorkerSpec(f"{path}:Worker", (str(path.parent),), device=True)
    pools = [Pool(spec, 1, path.parent, number) for number in range(devices)]
    return closing(DeviceQueue(pools, builders))


def call(method, build=None):
    return DeviceCall(method, (), 60, build)


def holding(device_queue, number=0):
    future = device_queue.submit(call("hold"))
    while not Path(f"holding{number}").exists():
        time.sleep(0.01)
    return future


def test_the_device_works_while_others_are_compiled_together():
    together = threading.Barrier(3, timeout=60)
    with device_queue_of() as device_queue:
        compiling = [device_queue.submit(call("count", together.wait)) for _ in range(2)]
        assert device_queue.submit(call("count")).result() == 1
        together.wait()
        assert sorted(each.result() for each in compiling) == [2, 3]


def test_what_is_waited_for_goes_first_and_what_is_cancelled_never_runs():
    with device_queue_of() as device_queue:
        holding(device_queue)
        dropped, ahead = (device_queue.submit(call("count"), ahead=True) for _ in range(2))
        awaited = device_queue.submit(call("count"))
        assert dropped.cancel()
        Path("go").touch()
        assert (awaited.result(), ahead.result()) == (1, 2)


def test_at_the_deadline_only_what_has_begun_is_finished():
    with device_queue_of() as device_queue:
        positions = {holding(device_queue): 0, (late := device_queue.submit(call("count"))): 1}
        late.add_done_callback(lambda _: Path("go").touch())
        assert [*finished(positions, time.monotonic())] == [(0, 0)]


def test_failures_cost_only_their_own_calls():
    refusal = Failure(Status.BUILD_ERROR, "refused")
    with device_queue_of() as device_queue:
        calls = call("die"), call("count", lambda: refusal), call("count")
        found = dict(finished({device_queue.submit(c): at for at, c in enumerate(calls)}, math.inf))
        assert (found[0].status, found[1], found[2]) == (Status.CRASH, refusal, 1)
        with pytest.raises(ZeroDivisionError):
            device_queue.submit(call("count", lambda: 1 / 0)).result()


def test_each_device_has_its_number_and_closing_ends_calls_that_hang():
    before = threading.active_count()
    with device_queue_of(devices=2) as device_queue:
        device_queue.submit(call("hold"))
        holding(device_queue, 1)
    assert threading.active_count() == before


def test_a_gpu_goes_on_with_its_trials_while_the_search_thinks():
    space, begun = gpu_space("softmax:m=4,n=64"), []
    workers = SimpleNamespace(
        devices=SimpleNamespace(source=Source.MEASURED),
        batch_size=2,
        backlog=2,
        begin=lambda job, source: begun.append(Future()) or begun[-1],
        outcome=lambda time_us: Outcome(Status.OK, Source.MEASURED, (time_us,)),
    )
    device = RemoteDevice(
        accelerator_of(space.target.kind), space.workload.problem, space.target, workers, Path(), 0
    )
    kept, dropped, new = (c.program for c in drawn(space, 3, np.random.default_rng(0)))
    device.measure([kept, dropped], None, math.inf)
    begun[0].set_result(5.0)
    outcomes = device.measure([new, kept], 9.0, time.monotonic() + 60)
    assert isinstance(device, WorksAhead) and [f.cancelled() for f in begun] == [False, True, False]
    assert next(outcomes) == (1, workers.outcome(5.0))
    assert not [*device.measure([new], 5.0, 0)] and begun[2].cancelled()
