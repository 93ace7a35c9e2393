"""Tune for a fleet's older chips, whose files then join the export of the best chip."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nltsp.errors import InputError
from nltsp.scratch import scratch_folder
from tuner.artifacts.cpu.chips import label_of
from tuner.artifacts.ownership import RECORDS
from tuner.search.budget import Budget
from tuner.session.folder import open_logs
from tuner.session.options import Options
from tuner.session.setup import FleetMember, Setup
from tuner.workloads.workload import Workload


@contextmanager
def with_members(
    setup: Setup,
    budget: Budget,
    subject: Workload | Path,
    tune: Callable[[Options, Budget], float | None],
) -> Iterator[tuple[Setup, Budget]]:
    """Tune for the `others`, and yield the setup and the budget of the best chip's run.

    `tune` carries out one chip's run, and returns any measured latency of its result. The chips
    share the budget's time and the run's records, and each gets all the trials. The `subject` is an
    operator, or a network's file.
    """
    if not setup.others:
        yield setup, budget
        return

    def share(runs: int) -> Budget:
        return replace(budget.share(runs), trials=budget.trials)

    if isinstance(subject, Workload):
        open_logs(setup, subject)
    members, before = list[FleetMember](), _state_of(subject)
    with scratch_folder() as scratch:
        for done, target in enumerate(setup.others):
            (out := scratch / (label := label_of(target))).mkdir()
            (out / RECORDS).symlink_to((setup.out / RECORDS).absolute())
            options = setup.options._replace(target=f"{target.kind}:{label}", out=out)
            members.append(
                FleetMember(label, out, tune(options, share(len(setup.others) + 1 - done)))
            )
        if _state_of(subject) != before:
            raise InputError(
                f"{subject} has changed while it was tuned. Run the same command again."
            )
        yield replace(setup, members=tuple(members)), replace(share(1), earlier_s=budget.spent_s)


def _state_of(subject: Workload | Path) -> object:
    status = subject.stat() if isinstance(subject, Path) and subject.exists() else None
    return status and (status.st_size, status.st_mtime_ns)
