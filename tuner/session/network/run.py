"""Tune a network's file. The command and the library both come through here."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from measure.timing import in_long_turns
from nltsp.runtime.arrays import Array
from tuner.artifacts.network import Network
from tuner.artifacts.network_files import LIBRARY, ChipNetwork
from tuner.graph.decoders.caches import with_caches
from tuner.graph.spilling import LARGE_BYTES, give_back_freed_memory
from tuner.importers.files import read_network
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
from tuner.session.network.identity import NetworkFile, label_of
from tuner.session.network.linked import Tuned, tune_parts
from tuner.session.network.part import Subgraph, for_target, workloads_of
from tuner.session.session import CHARTS_S, Session
from tuner.session.setup import Setup

logger = logging.getLogger(__name__)

_SLOWER = "With kernels for %s, %s. Keep the original, or tune for longer."

_TURNS, _TURN_S, _CLEAR_SHARE = 2, 0.2, 0.95
_RACED_CALLS = 40
# To write the weights, and the report.
_BYTES_A_SECOND, _WRITING_S = 3e8, 0.8 + CHARTS_S


class NetworkOutcome(NamedTuple):
    """A network that has been exported: a way to have it `loaded`, and its report and JSON."""

    loaded: Callable[[], Network]
    facts: Facts
    data: dict[str, Any]
    is_interrupted: bool


@dataclass(frozen=True)
class NetworkRun:
    """A network's file that has been read, with a folder that has been checked."""

    title: str
    setup: Setup
    original: Original
    part: Subgraph
    file: NetworkFile

    @staticmethod
    def of(path: Path, setup: Setup) -> "NetworkRun":
        options, threads = setup.options, setup.target.cores if setup.backend.has_threads else 0
        original = read_network(path, options.input_shape, options.inputs, setup.seed, threads)
        original = for_target(original, setup.target)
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
            setup = with_default_folder(setup, label_of(path), [part], file)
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

    def tune(self, session: Session) -> NetworkOutcome:
        """Tune and export the whole network."""

        def epilogue_s(times_us: Sequence[float]) -> float:
            comparing_s = sum(2 * _TURNS * (_TURN_S + 4e-6 * time_us) for time_us in times_us)
            return comparing_s + _WRITING_S + self.part.weights_bytes / _BYTES_A_SECOND

        setup, budget, rows, peer_us = session.setup, session.budget, [], None
        turn_s = session.timing_share * _TURN_S
        tuned = tune_parts(session, [self.part], True, epilogue_s)
        (bound,), outcome = tuned.assembly.networks, tuned.result.outcome
        built = [(bound.plan, weights) for weights in bound.kept.values()]
        chip = ChipNetwork(setup.target, outcome, tuned.assembly.library, built)
        export(setup, tuned.parts, chip, self.file, session.ranker.model)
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
                logger.warning(_SLOWER, setup.target, said)
        facts = network.facts(self.title, tuned.result, budget, rows)
        data = network.as_json(self.title, tuned.result, budget, peer_us)
        loaded = functools.partial(
            Network.on_the_cpu, bound, outcome, setup.out.absolute() / LIBRARY
        )
        return NetworkOutcome(loaded, facts, data, tuned.result.stopped == INTERRUPTED)

    def _compare(self, tuned: Tuned, examples: Sequence[Array], turn_s: float) -> list[float]:
        """Time the original and the network, in turns that outlast the other's spinning threads."""
        calls: list[Callable[..., object]] = [
            self.original.timed or self.original.run,
            tuned.assembly.networks[0],
        ]
        bound = [functools.partial(call, *examples) for call in calls]
        first = in_long_turns(bound, 1, turn_s / 2)
        # A run in a hurry needs no second look at a clear win.
        if turn_s < _TURN_S and first[1] < _CLEAR_SHARE * first[0]:
            return first
        return [*map(min, first, in_long_turns(bound, 1, turn_s / 2))]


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
