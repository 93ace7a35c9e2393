"""Tune parts of a program for an NPU or a GPU. The folder gets only records and a report."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nltsp.errors import NltspError, TuningError
from nltsp.runtime.package.network import PackagedNetwork
from tuner.report import network
from tuner.report.page import write_report
from tuner.report.terminal import RunObserver
from tuner.search.budget import Budget
from tuner.session.network.folder import with_a_folder
from tuner.session.network.part import Subgraph
from tuner.session.package.run import MadePackage, make_package
from tuner.session.package.tasks import check_seconds, result_of, tune_tasks
from tuner.session.session import Session
from tuner.session.setup import Setup


def packages_of(
    label: str,
    parts: list[Subgraph],
    setup: Setup,
    budget: Budget,
    left: Sequence[str],
    race: Callable[[Sequence[MadePackage]], Sequence[str]] = lambda made: (),
    observer: RunObserver | None = None,
) -> list[MadePackage]:
    """The package of each part. `left` lists what could not be tuned, and `race` what loses."""
    setup = with_a_folder(setup, label, parts)
    session = Session(setup, budget, observer)
    jobs = tune_tasks(session, parts, lambda job: None, has_file=False)
    made = [make_package(setup, part, jobs, check_seconds(session) / len(parts)) for part in parts]
    results = [result_of(session, p, jobs, m.result) for p, m in zip(parts, made, strict=True)]
    write_report(setup.out, network.of_pieces(label, results, budget, [*left, *race(made)]))
    return made


def package_in_memory(
    label: str,
    parts: list[Subgraph],
    setup: Setup,
    budget: Budget,
    left: Sequence[str],
    device: Any,
    race: Callable[[Sequence[Callable[..., Any]]], Sequence[str]],
    observer: RunObserver | None,
) -> None:
    """As `packages_of`, with a `race` that gets each part as a call on the `device`."""

    def call_of(part: Subgraph, made: MadePackage) -> Callable[..., Any]:
        try:
            loaded = PackagedNetwork(made.contents, device, resident=part.original.weights)
        except NltspError as error:
            raise TuningError(str(error)) from error
        return functools.partial(_results_of, loaded)

    def raced(made: Sequence[MadePackage]) -> Sequence[str]:
        return race([*map(call_of, parts, made)])

    packages_of(label, parts, setup, budget, left, raced, observer)


def _results_of(loaded: PackagedNetwork, *inputs: Any) -> Any:
    results = loaded.results(inputs)
    return results[0] if len(results) == 1 else tuple(results)
