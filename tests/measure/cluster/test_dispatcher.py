"""The cluster's queues, on slots that only pretend."""

import math
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from measure.cluster.core_lock import CoreClaim, CoreLock
from measure.cluster.device import ClusterDevice
from measure.cluster.dispatcher import Dispatcher, SlotLostError
from nltsp.cost.models.model import RandomModel
from nltsp.errors import TuningError
from nltsp.ir.chips.gpu import gpu_target
from nltsp.outcome import Outcome, Source, Status
from tests.support.programs import outcomes, space_of
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.search.search import Search

TARGET, GOOD = gpu_target("cuda", "sm_80"), Outcome(Status.OK, Source.MEASURED, (5.0,))


@dataclass(eq=False)
class FakeSlot:
    node: str
    error: Exception | None = None
    builds: int = 0
    times: bool = True
    is_free: threading.Event | None = None
    measured: list = field(default_factory=list)
    name, cores = "a slot", frozenset()

    @contextmanager
    def hold(self):
        if self.is_free:
            self.is_free.wait()
        yield self.call

    def call(self, method, *arguments):
        if method != "start" and self.error:
            raise self.error
        if method == "measure":
            self.measured += arguments[1]
            return [GOOD for _ in arguments[1]]
        return None


@pytest.fixture
def dispatcher():
    yield (made := Dispatcher())
    made.end()


def device_on(dispatcher, *slots, on_loss=lambda reason: None):
    for slot in slots:
        dispatcher.add(slot, on_loss)
    return ClusterDevice(dispatcher, 0, TARGET, Source.MEASURED, dispatcher.end)


def test_one_lost_node_with_many_devices_is_not_blamed_on_the_candidate(dispatcher):
    losses = []

    def on_loss(reason):
        losses.append(reason)
        if len(losses) == 4:
            dispatcher.add(FakeSlot("b"), on_loss)

    dead = [FakeSlot("a", SlotLostError("gone")) for _ in range(4)]
    assert outcomes(device_on(dispatcher, *dead, on_loss=on_loss), ["program"]) == [GOOD]


@pytest.mark.parametrize("error", [SlotLostError("it went"), TuningError("it went")])
def test_work_that_fails_on_three_nodes_is_given_up(error, dispatcher):
    device = device_on(dispatcher, *(FakeSlot(node, error) for node in "abcdef"))
    (outcome,) = outcomes(device, ["program"])
    assert outcome.status is Status.RUN_ERROR and "3 nodes failed" in outcome.reason
    with pytest.raises(TuningError, match=r"3 nodes failed .* it went"):
        device.choose(["program"], 1)


def test_a_node_that_keeps_coming_back_unable_to_start_ends_the_run(dispatcher, monkeypatch):
    class Unable(FakeSlot):
        def call(self, method, *arguments):
            time.sleep(0.05)
            raise TuningError("the disk is full")

    def on_loss(reason):
        dispatcher.add(Unable("a"), on_loss)

    device = device_on(dispatcher, first := FakeSlot("a"), on_loss=on_loss)
    assert outcomes(device, ["program"]) == [GOOD]
    monkeypatch.setattr("measure.cluster.dispatcher.PATIENCE_S", 0.2)
    first.error = TuningError("the disk is full")
    with pytest.raises(TuningError, match=r"no device to measure on: .* disk is full"):
        outcomes(device, ["another"])


def test_the_first_time_is_waited_for_past_the_deadline(dispatcher):
    device = device_on(dispatcher, FakeSlot("a", is_free=(free := threading.Event())))
    threading.Timer(0.2, free.set).start()
    assert [*device.measure(["program"], None, time.monotonic())] == [(0, GOOD)]


def test_a_device_builds_for_itself_while_the_builders_are_taken(dispatcher, monkeypatch):
    monkeypatch.setattr("measure.cluster.dispatcher._BLOCKED_S", 0.1)
    builder = FakeSlot("a", builds=4, times=False, is_free=threading.Event())
    assert outcomes(device_on(dispatcher, builder, FakeSlot("a")), ["program"]) == [GOOD]
    builder.is_free.set()


def test_ctrl_c_keeps_the_trials_that_have_finished(dispatcher):
    space, slot = space_of("softmax", TARGET, on_device=True), FakeSlot("a")
    history, device = History(space, Source.MEASURED, []), device_on(dispatcher, slot)

    def on_trial():
        if len(history.records) == 2:
            while not all(work.is_done for work in device._under_way.values()):
                time.sleep(0.01)
            raise KeyboardInterrupt

    ranker = Ranker(RandomModel(0), TARGET)
    with pytest.raises(KeyboardInterrupt):
        Search(space, ranker, device, history, Budget(trials=40), 0, on_trial).run()
    assert len(history.records) == len(slot.measured) == len(set(slot.measured)) > 2


def test_a_claim_that_is_withdrawn_stops_waiting():
    lock, first, second = CoreLock(), CoreClaim(frozenset("a"), True), CoreClaim(frozenset("a"))
    lock.enter(first)
    threading.Timer(0.2, lock.leave, [second]).start()
    lock.enter(second, math.inf)
    assert lock._claims == [first]
