"""Tune a network's file. The command and the library both come through here."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from measure.device import RemoteBackend
from measure.timing import sample_us, samples_us
from nltsp.runtime.arrays import Array
from nltsp.schedule.intrinsics import intrinsics_of
from tuner.graph.decoders.caches import with_caches
from tuner.graph.quantized.pairs import paired
from tuner.graph.spilling import LARGE_BYTES, give_back_freed_memory
from tuner.importers.files import check_file, read_network
from tuner.importers.original import Original
from tuner.report import network
from tuner.report.chart import figure
from tuner.report.facts import Facts
from tuner.report.page import write_report
from tuner.report.results import INTERRUPTED, KernelsResult
from tuner.report.terminal import RunObserver, counted, verdict
from tuner.search.budget import Budget
from tuner.session.kernel_task import KernelJob
from tuner.session.network.folder import export, open_folder, with_a_folder, with_default_folder
from tuner.session.network.identity import NetworkFile
from tuner.session.network.linked import Tuned, tune_parts
from tuner.session.network.part import Subgraph, workloads_of
from tuner.session.options import Options
from tuner.session.session import CHARTS_S, Session
from tuner.session.setup import Setup

logger = logging.getLogger(__name__)

_TURNS, _TURN_S = 2, 0.2
_RACED_CALLS = 40
# To write the weights, and the report.
_BYTES_A_SECOND, _WRITING_S = 3e8, 0.8 + CHARTS_S


@dataclass(frozen=True)
class NetworkRun:
    """A network's file that has been read, with a folder that has been checked."""

    title: str
    setup: Setup
    original: Original
    part: Subgraph
    file: NetworkFile

    @staticmethod
    def of(path: Path, options: Options, remote: RemoteBackend | None) -> "NetworkRun":
        check_file(path)
        setup = Setup.of(options, remote=remote, exports=True)
        if remote and (linker := setup.backend.linker):
            linker.check_runs_here(setup.target)
        threads = setup.target.cores if setup.backend.has_threads else 0
        original = read_network(path, options.input_shape, options.inputs, setup.seed, threads)
        if any(each.halves for each in intrinsics_of(setup.target)[:1]):
            original = replace(original, graph=paired(original.graph))
        if setup.backend.linker and not setup.memory:
            original = replace(original, graph=with_caches(original.graph))
        part = Subgraph.of(original, setup.precision)
        if setup.precision and not part.precision:
            logger.warning("--precision changes nothing, because %s has no float32 product.", path)
        # The layers have the weights.
        original = replace(original, graph=replace(original.graph, constants={}))
        part = part if setup.memory else replace(part, graph=None)
        file = NetworkFile.of(path, part)
        if options.out is None:
            label = re.sub(r"\W+", "_", path.stem)[:60]
            setup = with_default_folder(setup, label, [part], file)
        if part.weights_bytes > LARGE_BYTES:
            give_back_freed_memory()
        open_folder(setup, [part], file)
        return NetworkRun(str(path), setup, original, part, file)

    @property
    def about(self) -> str:
        tasks = counted(len(workloads_of([self.part])), "task")
        return f"{self.title} ({counted(len(self.part.layers), 'layer')}, {tasks})"

    def tune_each(
        self, session: Session, on_done: Callable[[KernelJob], None] = lambda job: None
    ) -> tuple[KernelsResult, Facts, dict[str, Any]]:
        """Tune and export a kernel for each task. Returns the report's facts and JSON too."""
        from tuner.session.package.tasks import tune_each  # It imports torch.

        result = tune_each(session, self.part, self.file, on_done)
        return result, *network.of_kernels(self.title, result, session.budget)

    def tune(self, session: Session) -> tuple[Tuned, Facts, dict[str, Any]]:
        """Tune and export the whole network. Returns the report's facts and JSON too."""

        def epilogue_s(times_us: Sequence[float]) -> float:
            comparing_s = sum(2 * _TURNS * (_TURN_S + 4e-6 * time_us) for time_us in times_us)
            return comparing_s + _WRITING_S + self.part.weights_bytes / _BYTES_A_SECOND

        setup, budget, rows, peer_us = session.setup, session.budget, [], None
        turn_s = session.timing_share * _TURN_S
        tuned = tune_parts(session, [self.part], True, epilogue_s)
        export(setup, tuned, self.file, session.ranker.model)
        for (view,) in tuned.views if tuned.result.stopped != INTERRUPTED else ():
            (theirs_us, ours_us), is_recalled = tuned.times.kept(
                ("beside the original", view.original.point),
                functools.partial(self._compare, tuned, view.examples, turn_s),
                holds=lambda times_us: times_us[1] < times_us[0],
                recalls=tuned.result.is_recalled,
            )
            said = verdict("the network", ours_us, "the original", theirs_us)
            said += (when := network.at_sizes(view.original.point) + network.RECALLED * is_recalled)
            if peer_us is None:
                rows.append(("original", f"{figure(theirs_us)} µs in {self.original.peer}{when}"))
            rows.append(("" if peer_us else "in turns", said))
            peer_us = peer_us or theirs_us
            if theirs_us < ours_us:
                logger.warning("%s. Keep the original, or tune for longer.", said.capitalize())
        facts = network.facts(self.title, tuned.result, budget, rows)
        last = "load it", f"network = tuner.load({str(setup.out)!r})"
        data = network.as_json(self.title, tuned.result, budget, peer_us)
        return tuned, replace(facts, rows=[*facts.rows, last]), data

    def _compare(self, tuned: Tuned, examples: Sequence[Array], turn_s: float) -> list[float]:
        """Time the original and the network, in turns that outlast the other's spinning threads."""
        calls: list[Callable[..., object]] = [
            self.original.timed or self.original.run,
            tuned.assembly.networks[0],
        ]
        times = list[float](), list[float]()
        for turn in range(_TURNS):
            if turn and turn_s < _TURN_S and max(times[1]) < min(times[0]):
                break  # A run in a hurry needs no second look at a clear win.
            for call, own in zip(calls, times, strict=True):
                bound = functools.partial(call, *examples)
                sample_us(bound, _TURN_S / 2)
                own += samples_us(bound, turn_s / 2, 5)
        return [*map(median, times)]


def tune_in_memory(
    label: str,
    parts: list[Subgraph],
    setup: Setup,
    budget: Budget,
    left: Sequence[str],
    resumes: bool,
    race: Callable[[Tuned], Sequence[str]] | None = None,
    observer: RunObserver | None = None,
) -> Tuned:
    """Tune parts of a program, whose folder gets only records and a report.

    `left` lists what could not be tuned. `race` times the tuned parts against the original, and
    lists those that lose.
    """

    def epilogue_s(times_us: Sequence[float]) -> float:
        return _WRITING_S + (_RACED_CALLS * 1e-6 * times_us[0] if race else 0)

    setup = with_a_folder(setup, label, parts)
    tuned = tune_parts(Session(setup, budget, observer), parts, resumes, epilogue_s)
    if race and tuned.result.stopped != INTERRUPTED:
        left = [*left, *race(tuned)]
    facts = network.facts(label, tuned.result, budget, network.listed("the rest", left))
    write_report(setup.out, facts)
    if tuned.result.stopped == INTERRUPTED:
        raise KeyboardInterrupt
    return tuned
