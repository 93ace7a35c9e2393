"""Carry out `python -m tuner.tune`, once its arguments are parsed."""

import argparse
import json
import logging
import time
from pathlib import Path
from typing import Any

from rich.console import Console

from nltsp.errors import NltspError
from nltsp.terminal import WarningPrinter, console
from tuner.backends.roles import Installer
from tuner.backends.sites import with_site
from tuner.backends.space import Space
from tuner.report import terminal
from tuner.report.facts import Facts
from tuner.report.page import write_report
from tuner.search.budget import Budget
from tuner.session import baseline
from tuner.session.options import budget_of, network_file, request_of
from tuner.session.run import INTERRUPTED, goes_by_bundle, tune

# For the report, and for Python and torch to shut down.
_EXIT_S = 0.4
_OPTIONS = (
    "threads",
    "seed",
    "out",
    "store",
    "model",
    "winograd",
    "timeout",
    "device_python",
    "bundle",
    "cluster",
    "cluster_device",
    "rpc",
    "objective",
    "max_memory",
)


def run(arguments: argparse.Namespace, start: float) -> int:
    """`start` is when the command began, on the monotonic clock."""
    errors = console(stderr=True)
    logging.getLogger().addHandler(WarningPrinter(errors))
    path = network_file(arguments.workload)
    budget = budget_of(arguments.time, arguments.trials, is_network=bool(path))
    budget.start, given = start, {name: getattr(arguments, name) for name in _OPTIONS}
    with with_site(arguments.target, given) as options:
        if path:
            return _network(path, arguments, options, budget, errors)
        return _operator(arguments, options, budget, errors)


def _operator(
    arguments: argparse.Namespace, options: dict[str, Any], budget: Budget, errors: Console
) -> int:
    request = request_of(
        arguments.workload, arguments.target, None, arguments.input_shape, **options
    )
    errors.print(
        terminal.heading(request.workload.spec, request, by_bundle := goes_by_bundle(request))
    )
    installer = request.backend.installer
    if installer and arguments.install and not (request.has_devices or by_bundle):
        # A workload that the rules refuse is refused before anything is downloaded.
        Space.of(request.workload, request.target)
        budget.start += install_tools(installer, errors)
    # On a cold cache it builds Triton's launcher, which could take all of the budget.
    budget.start += request.devices.first_kernel_s if request.devices else 0
    with terminal.progress(errors) as observer:
        result = tune(
            request, budget, observer, lambda us: baseline.seconds_needed(request, us) + _EXIT_S
        )
    needed_s = baseline.seconds_needed(request, result.record.latency_us or 0)
    in_time = not result.interrupted and time.monotonic() + needed_s < budget.grace
    peer = baseline.measure_baseline(request) if in_time else None
    data = terminal.as_json(request, result, peer, time.monotonic() - budget.start)
    facts = terminal.facts(request, result, peer, budget)
    _conclude(arguments, request.out, facts, data, f"\n{result.record.tree}\n")
    return 130 if result.interrupted else 0


def _network(
    path: Path,
    arguments: argparse.Namespace,
    given: dict[str, Any],
    budget: Budget,
    errors: Console,
) -> int:
    # These import TVM, which an operator has no need of here.
    from tuner.report import network as shown
    from tuner.session.network.kernels import TaskKernel, tune_each
    from tuner.session.network.run import NetworkRun

    def told(task: TaskKernel) -> None:
        what = task.result.record.sketch if task.result else "no kernel"
        errors.print(f"{time.monotonic() - budget.start:5.1f} s  {task.workload.label}: {what}")

    network = NetworkRun.of(path, arguments.target, arguments.input_shape, None, **given)
    options, interrupted = network.options, False
    errors.print(terminal.heading(network.about, options))
    budget.start += options.devices.first_kernel_s if options.devices else 0
    if options.backend.linker:
        with terminal.progress(errors) as observer:
            tuned, facts, peer_us = network.tune(budget, observer)
        data, interrupted = (
            shown.as_json(facts, options, tuned, budget, peer_us),
            tuned.stopped == INTERRUPTED,
        )
    else:
        installer = options.backend.installer
        if installer and arguments.install and not options.has_devices:
            budget.start += install_tools(installer, errors)
        kernels = tune_each(network.part, network.file, options, budget, told)
        facts, data = shown.of_kernels(network.title, network.part, options, kernels, budget)
    _conclude(arguments, options.out, facts, data)
    return 130 if interrupted else 0


def _conclude(
    arguments: argparse.Namespace, out: Path, facts: Facts, data: dict[str, Any], above: str = ""
) -> None:
    report = write_report(out, facts)
    if arguments.json:
        print(json.dumps(data | {"report": report and str(report.absolute())}))
    else:
        console().print(f"{above}\n{terminal.table(facts.rows, report)}")


def install_tools(installer: Installer, errors: Console) -> float:
    """Returns the seconds that it took, which happen once and do not count toward `--time`."""
    start = time.monotonic()
    try:
        message = installer.announcement()
    except NltspError:
        return 0.0  # The run says why, when it looks for them.
    if message:
        errors.print(message)
        try:
            installer.install()
        except NltspError as error:
            errors.print(f"warning: {error}", style="yellow")
    return time.monotonic() - start
