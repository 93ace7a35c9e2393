"""Tune the stretches of a split model, and export them with the parts that are left."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nltsp.errors import InputError
from nltsp.outcome import Outcome, Source, Status, Verified
from nltsp.scratch import scratch_folder
from tuner.artifacts.cpu.opening import open_network
from tuner.artifacts.manifest import digest
from tuner.artifacts.network_files import ChipNetwork
from tuner.importers.split import SplitModel
from tuner.importers.stretches import ModelStretch
from tuner.report import network
from tuner.report.chart import figure
from tuner.report.facts import Facts
from tuner.report.mixed import left_parts, mixed_rows
from tuner.report.results import INTERRUPTED
from tuner.report.terminal import counted, effort_json, verdict
from tuner.session.checks.verifier import FailedCheckError
from tuner.session.mixed import racing
from tuner.session.mixed.building import BuiltMix, MixBuilder
from tuner.session.network.folder import export, open_folder, with_default_folder
from tuner.session.network.identity import NetworkFile, label_of
from tuner.session.network.linked import Tuned, tune_parts
from tuner.session.network.part import Subgraph, for_target, workloads_of
from tuner.session.network.run import NetworkOutcome
from tuner.session.session import CHARTS_S, Session
from tuner.session.setup import Setup

logger = logging.getLogger(__name__)

_FAILED = "A tuned part failed its check, and is left to %s: %s"


@dataclass(frozen=True)
class MixedRun:
    """A model that has been split, with a part for each of its tuned `stretches`."""

    title: str
    setup: Setup
    model: SplitModel
    stretches: Sequence[ModelStretch]
    parts: Sequence[Subgraph]
    file: NetworkFile

    @staticmethod
    def of(path: Path, setup: Setup, model: SplitModel) -> "MixedRun":
        tuned = {at: each for at, each in enumerate(model.stretches) if each.is_tuned}
        parts, faults = dict[tuple[int, ...], Subgraph](), dict[int, str]()
        for (at, stretch), read in zip(
            tuned.items(), model.originals([*tuned.values()]), strict=True
        ):
            try:
                if isinstance(read, str):
                    raise InputError(read)
                part = Subgraph.of(for_target(read, setup.target), setup.precision)
                parts[stretch.nodes] = replace(part, graph=None)
            except InputError as error:
                faults[at] = " ".join(str(error).split())[:200]
        stretches = model.cutter.leaving(model.stretches, faults)
        kept = [parts[each.nodes] for each in stretches if each.is_tuned]
        # The cut may differ between runs, so the fingerprint is of the nodes and not the layers.
        about = [node.operator for node in model.cutter.nodes], model.tensors, str(model.ranges)
        layers = digest(repr((about, setup.precision)).encode())[:16]
        file = NetworkFile(path.resolve(), layers, model.source[:16])
        if setup.options.out is None:
            setup = with_default_folder(setup, label_of(path), kept, file)
        open_folder(setup, kept, file)
        return MixedRun(str(path), setup, model, stretches, kept, file)

    @property
    def about(self) -> str:
        layers, tasks = sum(len(part.layers) for part in self.parts), len(workloads_of(self.parts))
        counts = f"{counted(layers, 'layer')}, {counted(tasks, 'task')}"
        return f"{self.title} ({counts}, and parts in {self.model.peer})"

    def tune(self, session: Session) -> NetworkOutcome:
        def epilogue_s(times_us: Sequence[float]) -> float:
            return racing.LEAST_S + CHARTS_S + racing.CALLS * 1e-6 * times_us[0]

        try:
            tuned = tune_parts(session, self.parts, True, epilogue_s) if self.parts else None
        except FailedCheckError as error:
            logger.warning(_FAILED, self.model.peer, str(error))
            fewer = self._without(error.part)
        else:
            return self._exported(session, tuned)
        return fewer.tune(session)

    def _without(self, part: int) -> "MixedRun":
        """The run that leaves the stretch of this part to the framework."""
        tuned = [at for at, each in enumerate(self.stretches) if each.is_tuned]
        parts = {self.stretches[at].nodes: own for at, own in zip(tuned, self.parts, strict=True)}
        stretches = self.model.cutter.leaving(self.stretches, {tuned[part]: "it failed its check"})
        kept = [parts[each.nodes] for each in stretches if each.is_tuned]
        return replace(self, stretches=stretches, parts=kept)

    def _exported(self, session: Session, tuned: Tuned | None) -> NetworkOutcome:
        setup = session.setup
        keys = (each.nodes for each in self.stretches if each.is_tuned)
        networks = dict(zip(keys, tuned.assembly.networks if tuned else (), strict=True))
        with scratch_folder() as folder:
            session.on_stage(f"racing {self.model.peer}")
            builder = MixBuilder(self.model, folder, setup.target.cores)
            mix, times = racing.fastest(self.model, builder, self.stretches, networks)
            outcome = _outcome(times, tuned if mix.tuned else None)
            library = tuned.assembly.library if tuned and mix.tuned else b""
            built = [(each.plan, *each.kept.values()) for each in mix.tuned]
            rest = mix.without_spares().stored, mix.files
            chip = ChipNetwork(setup.target, outcome, library, built, *rest)  # type: ignore[arg-type]
            export(setup, self.parts, chip, self.file, session.ranker.model if tuned else None)
        facts, data = self._report(session, tuned, mix, times, outcome)
        is_interrupted = bool(tuned and tuned.result.stopped == INTERRUPTED)
        return NetworkOutcome(lambda: open_network(setup.out, None), facts, data, is_interrupted)

    def _report(
        self,
        session: Session,
        tuned: Tuned | None,
        mix: BuiltMix,
        times: racing.MixTimes | None,
        outcome: Outcome,
    ) -> tuple[Facts, dict[str, Any]]:
        setup, budget, peer = session.setup, session.budget, self.model.peer
        left = left_parts(
            self.model.cutter.nodes, mix.stretches, times.stretches_us if times else None
        )
        time_text = f"{figure(times.whole_us)} µs, measured on the examples" if times else "unknown"
        rows = [("time", time_text)]
        if times and mix.tuned:
            said = verdict("the network", times.whole_us, "the original", times.original_us)
            rows.append(("in turns", said))
        rows += mixed_rows(peer, left, len(mix.tuned), self.model.changed)
        if tuned and mix.tuned:
            result = replace(tuned.result, is_recalled=False)
            facts = network.facts(self.title, result, budget, rows, has_time=False)
            data = network.as_json(self.title, result, budget, None)
        else:
            facts = Facts(self.title, setup.target, rows, [], budget.started)
            data = {"workload": self.title, "target": str(setup.target), "layers": 0, "tasks": 0}
            data |= {"trials": 0, "seconds": round(budget.spent_s, 3), "max_error": None}
            data |= effort_json(tuned.result.effort, budget) if tuned else {}
        data |= {
            "source": outcome.source,
            "verified": outcome.verified,
            "latency_us": outcome.latency_us,
            "original_latency_us": times and round(times.original_us, 3),
            "kernel": data["kernel"] if mix.tuned else None,
            "left_to": peer,
            "left": left,
        }
        return facts, data


def _outcome(times: racing.MixTimes | None, tuned: Tuned | None) -> Outcome:
    """A mixed network's outcome. Only tuned stretches add error, as the rest is the original."""
    if times is None:
        return Outcome(Status.OK, Source.PREDICTED)
    error = tuned.result.outcome.max_error if tuned else 0.0
    return Outcome(Status.OK, Source.MEASURED, (round(times.whole_us, 3),), Verified.DEVICE, error)
