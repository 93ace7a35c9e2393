"""Tune a network's file. The command and the library both come through here."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from measure.timing import sample_us, samples_us
from nltsp.records.log import RecordLog
from tuner.importers.files import check_file, read_network
from tuner.importers.original import Original
from tuner.report import network
from tuner.report.chart import figure
from tuner.report.facts import Facts
from tuner.report.page import write_report
from tuner.report.terminal import counted, verdict
from tuner.search.budget import Budget
from tuner.session.network.folder import export, open_folder, with_default_folder
from tuner.session.network.identity import NetworkFile
from tuner.session.network.part import Subgraph, workloads_of
from tuner.session.network.session import Tuned, tune_parts
from tuner.session.options import Options, options_of
from tuner.session.run import INTERRUPTED, Observer

logger = logging.getLogger(__name__)

_TURNS, _TURN_S = 2, 0.2
_RACED_CALLS = 40
# To write the weights, and the report.
_BYTES_A_SECOND, _WRITING_S = 3e8, 0.8


@dataclass(frozen=True)
class NetworkRun:
    title: str
    options: Options
    original: Original
    part: Subgraph
    file: NetworkFile
    log: RecordLog

    @staticmethod
    def of(
        path: Path, target: Any, input_shape: Any, inputs: Sequence[Any] | None, **given: Any
    ) -> "NetworkRun":
        check_file(path)
        options = options_of("", target, **given)
        if options.site and (linker := options.backend.linker):
            linker.check_runs_here(options.target)
        threads = options.target.cores if options.backend.has_threads else 0
        original = read_network(path, input_shape, inputs, options.seed, threads)
        part = Subgraph.of(original, fuses_lookups=options.backend.linker is not None)
        file = NetworkFile.of(path, part)
        if given.get("out") is None:
            label = re.sub(r"\W+", "_", path.stem)[:60]
            options = with_default_folder(options, label, [part], file)
        # The layers have their own copy of the weights.
        original = replace(original, graph=replace(original.graph, constants={}))
        part = part if options.memory else replace(part, graph=None)
        log = open_folder(options, [part], file)
        return NetworkRun(str(path), options, original, part, file, log)

    @property
    def about(self) -> str:
        tasks = counted(len(workloads_of([self.part])), "task")
        return f"{self.title} ({counted(len(self.part.layers), 'layer')}, {tasks})"

    def tune(
        self, budget: Budget, observer: Observer | None = None
    ) -> tuple[Tuned, Facts, float | None]:
        """Tune and export the whole network. Returns the original's time too."""

        def epilogue_s(latency_us: float) -> float:
            comparing_s = 2 * _TURNS * (_TURN_S + 4e-6 * latency_us)
            return comparing_s + _WRITING_S + self.part.weights_bytes / _BYTES_A_SECOND

        options, rows, peer_us = self.options, [], None
        tuned = tune_parts([self.part], options, budget, self.log, True, observer, epilogue_s)
        export(options, tuned, self.file)
        if tuned.stopped != INTERRUPTED:
            peer_us, ours_us = self._compare(tuned)
            rows.append(("original", f"{figure(peer_us)} µs in {self.original.peer}"))
            rows.append(
                ("in turns", said := verdict("the network", ours_us, "the original", peer_us))
            )
            if peer_us < ours_us:
                logger.warning("%s. Keep the original, or tune for longer.", said.capitalize())
        facts = network.facts(self.title, options, tuned, budget, rows)
        last = "load it", f"network = tuner.load({str(options.out)!r})"
        return tuned, replace(facts, rows=[*facts.rows, last]), peer_us

    def _compare(self, tuned: Tuned) -> list[float]:
        """Each side's threads spin for a while after its turn, so the turns are long."""
        calls: list[Callable[..., object]] = [
            self.original.timed or self.original.run,
            tuned.assembly.networks[0],
        ]
        times = list[float](), list[float]()
        for _ in range(_TURNS):
            for call, own in zip(calls, times, strict=True):
                bound = functools.partial(call, *self.part.examples)
                sample_us(bound, _TURN_S / 2)
                own += samples_us(bound, _TURN_S / 2, 5)
        return [*map(median, times)]


def tune_in_memory(
    label: str,
    parts: list[Subgraph],
    options: Options,
    has_out: bool,
    budget: Budget,
    left: Sequence[str],
    resumes: bool,
    race: Callable[[Tuned], Sequence[str]] | None = None,
) -> Tuned:
    """For parts of a program, whose folder gets only records and a report. `left` is the rest.

    `race` times the tuned parts against the original, and says which of them are left to it too.
    """

    def epilogue_s(latency_us: float) -> float:
        return _WRITING_S + (_RACED_CALLS * 1e-6 * latency_us if race else 0)

    options = options if has_out else with_default_folder(options, label, parts)
    log = open_folder(options, parts)
    tuned = tune_parts(parts, options, budget, log, resumes, epilogue_s=epilogue_s)
    if race and tuned.stopped != INTERRUPTED:
        left = [*left, *race(tuned)]
    facts = network.facts(label, options, tuned, budget, network.listed("the rest", left))
    write_report(options.out, facts)
    if tuned.stopped == INTERRUPTED:
        raise KeyboardInterrupt
    return tuned
