"""The task scheduler, on devices that only pretend."""

from dataclasses import dataclass, replace

from nltsp.cost.models.model import RandomModel
from nltsp.outcome import Outcome, Source, Status
from tests.support.programs import space_of
from tests.support.records import timed
from tests.support.runs import MadeUpDevice
from tuner.backends.space import Space
from tuner.search import scheduler
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.search.search import Search
from tuner.search.task import Task

SPECS = "matmul:m=96,n=64,k=64", "matmul:m=48,n=64,k=64"


def task_of(space, budget, time_us=9.0, count=1):
    task, device = (
        Task(space.spec, space.workload.problem.flops, count),
        MadeUpDevice(lambda _: time_us),
    )
    history, ranker = History(space, device.source, []), Ranker(RandomModel(0), space.target)
    task.begin(Search(space, ranker, device, history, budget, 0))
    return task


def test_rounds_go_to_the_task_that_takes_most_of_the_time():
    budget = Budget(trials=18)
    rare, common = (
        task_of(space_of(spec), budget, count=n) for spec, n in zip(SPECS, (1, 10**4), strict=True)
    )
    assert scheduler.search([rare, common], budget) == "the trials are spent"
    assert (len(rare.records), len(common.records)) == (1, 17)


def test_joint_trials_have_a_round_of_every_task_at_once():
    budget, batches = Budget(trials=18), []
    tasks = [task_of(space_of(spec), budget) for spec in SPECS]

    def jointly(proposed):
        batches.append([tasks.index(task) for task, _ in proposed])
        return enumerate([timed(5.0)] * len(proposed))

    scheduler.search(tasks, budget, jointly)
    assert batches == [[0, 1], [0] * 8 + [1] * 8] and [len(t.records) for t in tasks] == [9, 9]


def test_a_compilers_refusal_narrows_the_space():
    @dataclass(frozen=True)
    class Narrowing(Space):
        def narrowed(self, refused, reason):
            return replace(
                self, sketches=tuple(s for s in self.sketches if s is not refused.sketch)
            )

    space = Narrowing(**vars(space_of(SPECS[0])))
    search = task_of(space, Budget()).search
    search.note(space.default, Outcome(Status.TIMEOUT, Source.MEASURED))
    assert search.space is space
    search.note(space.default, Outcome(Status.ILLEGAL, Source.MEASURED))
    proposed = search.propose(8) + search.guesses(8)
    assert proposed and space.sketches[0] not in {each.sketch for each in proposed}
