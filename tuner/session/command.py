"""Carry out `python -m tuner.tune`, once its arguments are parsed."""

import json
import logging
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from measure.device import RemoteBackend
from nltsp.errors import NltspError
from nltsp.runtime.c.sources import EXAMPLE, HEADER
from nltsp.terminal import WarningPrinter, console
from tuner.artifacts.cpu.c_files import PLAN
from tuner.backends.space import Space
from tuner.report import terminal
from tuner.report.chart import figure
from tuner.report.facts import Facts
from tuner.report.network import listed
from tuner.report.page import write_report
from tuner.report.terminal import counted
from tuner.search.budget import Budget
from tuner.session import baseline
from tuner.session.api import tune_member
from tuner.session.bundles import goes_by_bundle
from tuner.session.fleet.members import with_members
from tuner.session.kernel_task import KernelJob
from tuner.session.kernels import tune_operator
from tuner.session.options import Options
from tuner.session.ranges.operator import at_anchors
from tuner.session.session import Session
from tuner.session.setup import Setup, budget_of, network_file, open_remote, read_operator

# For the report's text, and for Python and torch to shut down.
_EXIT_S = 0.4


def run(workload: str, options: Options, start: float) -> int:
    """Tune, and return the exit status. The command began at `start`, on the monotonic clock."""
    errors = console(stderr=True)
    logging.getLogger().addHandler(WarningPrinter(errors))
    path = network_file(workload)
    budget = budget_of(options, is_network=bool(path))
    budget.start = start
    with open_remote(options) as remote:
        if path:
            return _network(path, options, remote, budget, errors)
        return _operator(workload, options, remote, budget, errors)


def _operator(
    spec: str, options: Options, remote: RemoteBackend | None, budget: Budget, errors: Console
) -> int:
    def epilogue_s(best_us: float) -> float:
        return baseline.seconds_needed(setup, largest, best_us) + _EXIT_S

    workload, setup = read_operator(spec, options, remote)
    largest = at_anchors(workload, setup.backend)[-1]
    member = partial(_member, spec, errors)
    with with_members(setup, budget, workload, member) as (setup, budget):
        errors.print(_heading(workload.spec, setup, by_bundle := goes_by_bundle(setup)))
        if not by_bundle:
            if _may_install(setup):
                # A workload that the rules refuse is refused before anything is downloaded.
                Space.of(largest, setup.target)
            prepare_machine(setup, budget, errors)
        with terminal.progress(errors) as observer:
            result = tune_operator(Session(setup, budget, observer), workload, epilogue_s)
    needed_s = baseline.seconds_needed(setup, largest, result.record.latency_us or 0)
    in_time = not result.interrupted and time.monotonic() + needed_s < budget.grace
    peer = baseline.measure_baseline(setup, largest) if in_time else None
    data, facts = terminal.as_json(result, peer, budget), terminal.facts(result, peer, budget)
    _conclude(setup, facts, data, f"\n{result.record.tree}\n")
    return 130 if result.interrupted else 0


def _network(
    path: Path, options: Options, remote: RemoteBackend | None, budget: Budget, errors: Console
) -> int:
    # It is slow to import, and an operator has no need of it.
    from tuner.session.mixed.reading import run_of
    from tuner.session.network.run import NetworkRun

    def on_done(job: KernelJob) -> None:
        what = job.result.record.sketch if job.result else "no kernel"
        errors.print(f"{budget.spent_s:5.1f} s  {job.workload.label}: {what}")

    network = run_of(path, options, remote)
    member, is_interrupted = partial(_member, path, errors), False
    with with_members(network.setup, budget, path, member) as (setup, budget):
        by_bundle = goes_by_bundle(setup, [*setup.out.glob("tasks/*/")])
        errors.print(_heading(network.about, setup, by_bundle))
        if not by_bundle:
            prepare_machine(setup, budget, errors)
        with terminal.progress(errors) as observer:
            session = Session(setup, budget, observer)
            if isinstance(network, NetworkRun) and not setup.backend.linker:
                _, facts, data = network.tune_each(session, on_done)
            else:
                _, facts, data, is_interrupted = network.tune(session)
                last = "load it", f"network = tuner.load({str(setup.out)!r})"
                facts = replace(facts, rows=[*facts.rows, last])
    _conclude(setup, facts, data)
    return 130 if is_interrupted else 0


def _member(
    workload: str | Path, errors: Console, options: Options, budget: Budget
) -> float | None:
    errors.print(f"Tuning {workload} on {options.target}, for the fleet's older CPUs")
    with terminal.progress(errors) as observer:
        return tune_member(workload, options, budget, observer)


def _heading(what: str, setup: Setup, by_bundle: bool = False) -> str:
    target, backend = setup.target, setup.backend
    threads = f", {counted(target.cores, 'thread')}" if backend.has_threads else ""
    if setup.remote:
        return f"Tuning {what} on {target}{threads}, {setup.remote.about}"
    if backend.accelerator is None:
        return f"Tuning {what} on {target}{threads}"
    noun = backend.accelerator.noun
    if setup.devices:
        count, versions = counted(setup.devices.count, noun), setup.devices.versions
        return f"Tuning {what} on {target}, {count} ({versions})"
    how = "through a bundle" if by_bundle else f"with no {noun}, so no time is measured"
    return f"Tuning {what} for {target}, {how}"


def _conclude(setup: Setup, facts: Facts, data: dict[str, Any], above: str = "") -> None:
    fleet = {f"{setup.target.kind}:{each.label}": each.latency_us for each in setup.members}
    others = [f"{chip}: {figure(us)} µs here" if us else chip for chip, us in fleet.items()]
    rows = [*listed("also", others)]
    if (setup.out / PLAN).exists():
        rows += [("from C", f"{setup.out / HEADER}; {EXAMPLE} beside it says how to build")]
    facts, data = replace(facts, rows=[*facts.rows, *rows]), data | {"fleet": fleet}
    report = write_report(setup.out, facts)
    if setup.options.json:
        print(json.dumps(data | {"report": report and str(report.absolute())}))
    else:
        console().print(f"{above}\n{terminal.table(facts.rows, report)}")


def _may_install(setup: Setup) -> bool:
    return bool(setup.backend.installer and setup.options.install and not setup.has_devices)


def prepare_machine(setup: Setup, budget: Budget, errors: Console) -> None:
    """Install any missing tools. What a machine needs only once does not count toward `--time`."""
    if setup.devices:  # On a cold cache, its first kernel has built Triton's launcher.
        budget.start += setup.devices.first_kernel_s
    if not ((installer := setup.backend.installer) and _may_install(setup)):
        return
    start = time.monotonic()
    try:
        message = installer.announcement()
    except NltspError:
        return  # The run gives the reason, when it looks for the tools.
    if message:
        errors.print(message)
        try:
            installer.install()
        except NltspError as error:
            errors.print(f"warning: {error}", style="yellow")
    budget.start += time.monotonic() - start
