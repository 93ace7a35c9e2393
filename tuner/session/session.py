"""`Session`: one run of any number of tasks, on one budget, one model and one set of workers.

An operator is a run of one task, or of one for each anchor of a range. A network and a training
step are runs of many. They differ in what they make of the winners.
"""

import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from measure.checks.verify import Problem
from measure.device import Device, DeviceGroup, DeviceLostError, DeviceSettings
from nltsp.cost.models.files import open_model
from nltsp.records.log import RecordLog
from nltsp.records.record import Record
from nltsp.scratch import scratch_folder
from tuner.artifacts.ownership import RECORDS
from tuner.backends.sketches import Sketches
from tuner.backends.targets import open_workers
from tuner.report.page import load_drawing
from tuner.report.results import INTERRUPTED, Effort
from tuner.report.terminal import RunObserver
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.ranking import Ranker
from tuner.search.search import Search
from tuner.search.task import Task
from tuner.session.setup import Setup

logger = logging.getLogger(__name__)

# The time to draw a report's charts, once matplotlib is imported.
CHARTS_S = 0.15
_HURRIED_SHARE = 0.4


class Session:
    """What the tasks of a run share. The `observer` is told of each trial.

    The caller sets `tasks`, and may set `closing_s`, which gives the seconds needed after the
    search. It is asked again after each trial, and the budget keeps that much in reserve.
    """

    def __init__(self, setup: Setup, budget: Budget, observer: RunObserver | None = None) -> None:
        self.setup, self.budget, self._observer = setup, budget, observer
        self.tasks: Sequence[Task] = ()
        self.closing_s: Callable[[], float] | None = None

    @functools.cached_property
    def ranker(self) -> Ranker:
        """The model is opened on first use, so that the workers can start meanwhile."""
        setup = self.setup
        return Ranker(open_model(setup.model, setup.target, setup.seed), setup.target)

    @functools.cached_property
    def log(self) -> RecordLog:
        """The records in the run's own folder."""
        return RecordLog(self.setup.out / RECORDS)

    @functools.cached_property
    def earlier(self) -> dict[str, list[Record]]:
        """What the `log` held before this run, by workload."""
        found = defaultdict[str, list[Record]](list)
        for record in self.log.useful():
            found[record.workload].append(record)
        return dict(found)

    @property
    def timing_share(self) -> float:
        """How long the result is timed, as a share of the usual. No trials means a hurry."""
        return 1 if self.budget.trials else _HURRIED_SHARE

    @contextmanager
    def devices(
        self, problems: Sequence[Problem], cold_bytes: int = 0, may_be_idle: bool = False
    ) -> Iterator[DeviceGroup]:
        """Open the devices that measure these problems, on this machine or elsewhere."""
        setup, timeout_s = self.setup, self.setup.options.timeout
        # matplotlib loads while the runtime compiles and the workers start, and before any timing.
        # A run that may measure nothing may also find its charts in the cache.
        (drawing := threading.Thread(target=None if may_be_idle else load_drawing)).start()
        with scratch_folder() as folder, open_workers(setup.devices, timeout_s) as workers:
            settings = DeviceSettings(folder, setup.seed, timeout_s, cold_bytes, may_be_idle)
            if setup.remote:
                group = setup.remote.open(problems, settings)
            elif workers and (accelerator := setup.backend.accelerator):
                group = accelerator.on_devices(problems, setup.target, settings, workers)
            else:
                group = setup.backend.devices(problems, setup.target, settings)
            with closing(group):
                drawing.join()
                yield group

    def new_search(self, space: Sketches, device: Device[Any], history: History) -> Search:
        seed = self.setup.seed
        return Search(space, self.ranker, device, history, self.budget, seed, self.on_trial)

    def on_trial(self) -> None:
        """Bring the budget's reserve and the observer up to date."""
        if self.closing_s:
            self.budget.reserve_s = self.closing_s()
        if self._observer and (searched := [task for task in self.tasks if task.history]):
            is_known = all(task.best_us or task.is_plain for task in self.tasks)
            best_us = sum(task.count * task.best_us for task in self.tasks) if is_known else None
            flops = sum(task.count * task.flops for task in self.tasks)
            self._observer.trial(self.budget, best_us, searched[0].search.device.source, flops)

    def on_stage(self, doing: str) -> None:
        if self._observer:
            self._observer.stage(doing)

    def effort(self, records: Sequence[Record], trials_elsewhere: int = 0) -> Effort:
        """The work that the run has done so far, with the `records` of its trials."""
        trials = self.budget.used_trials + trials_elsewhere
        return Effort(trials, records, self.ranker.scored, self.ranker.seconds)

    def until_stopped(self, search: Callable[[], str]) -> str:
        """Run a search, and say why it stopped.

        Once any task has a result, neither Ctrl-C nor the loss of the devices loses it.
        """
        try:
            return search()
        except (KeyboardInterrupt, DeviceLostError) as error:
            if not any(task.best_us for task in self.tasks):
                raise
            if isinstance(error, KeyboardInterrupt):
                return INTERRUPTED
            logger.warning("The search ends early, with the best so far: %s", error)
            return "the devices went away"
