"""Tune from Python."""

from functools import partial
from pathlib import Path
from typing import Any

from measure.device import RemoteBackend
from nltsp.cost.torch_modes import in_default_modes
from nltsp.errors import naming_extras
from tuner.artifacts.kernel import Kernel
from tuner.artifacts.network import Network
from tuner.artifacts.package_files import PACKAGE, DeviceNetwork
from tuner.report import terminal
from tuner.report.page import write_report
from tuner.report.terminal import RunObserver
from tuner.search.budget import Budget
from tuner.session.fleet.members import with_members
from tuner.session.kernels import tune_operator
from tuner.session.options import Caller, Options, from_keywords, takes_options
from tuner.session.session import Session
from tuner.session.setup import budget_of, network_file, open_remote, read_operator


@takes_options(Caller.AUTOTUNE)
def autotune(workload: Any, target: Any = "cpu", **keywords: Any) -> Any:
    """Search for the fastest kernel, export it to the folder `out`, and return it.

    A network gives a `Network`. For an NPU or a GPU, that is also a dict of its tasks' kernels.

    The `workload` is a SPEC such as `"conv2d:h=28,w=28"`, a TIR `PrimFunc`, or the
    path of an `.onnx` or `.pt2` file. The `target` may also be a `tvm.target.Target`, `input_shape`
    a dict such as `{"x": (1, 3, 224, 224)}`, and `max_memory` a number of bytes.

    Raises:
        nltsp.InputError: for a wrong call or unreadable input.
        nltsp.TuningError: if no kernel could be had.
        KeyboardInterrupt: after Ctrl-C, once the best so far is saved in `out`.
    """
    options = from_keywords(Caller.AUTOTUNE, keywords | {"target": target})
    return _tuned(workload, options, budget_of(options, is_network=bool(network_file(workload))))


def tune_member(
    workload: Any, options: Options, budget: Budget, observer: RunObserver | None = None
) -> float | None:
    """Tune for one of a fleet's older chips, and give the time of the result."""
    latency_us: float | None = _tuned(workload, options, budget, observer).latency_us
    return latency_us


def _tuned(
    workload: Any, options: Options, budget: Budget, observer: RunObserver | None = None
) -> Any:
    with naming_extras(), in_default_modes(), open_remote(options) as remote:
        if path := network_file(workload):
            return _network(path, options, remote, budget, observer)
        operator, setup = read_operator(workload, options, remote)
        with with_members(setup, budget, operator, partial(tune_member, workload)) as (setup, own):
            result = tune_operator(Session(setup, own, observer), operator)
    write_report(setup.out, terminal.facts(result, None, budget))
    if result.interrupted:
        raise KeyboardInterrupt
    winner, record = result.findings[-1].best[0]
    is_new = (record.sketch, record.decisions) == (result.record.sketch, result.record.decisions)
    winner = plain.candidate if (plain := result.findings[-1].plain) else winner
    return Kernel(setup.out, winner.program if is_new else None, lazy=bool(remote))


def _network(
    path: Path,
    options: Options,
    remote: RemoteBackend | None,
    budget: Budget,
    observer: RunObserver | None,
) -> Network | dict[str, Kernel]:
    # It is slow to import, and an operator has no need of it.
    from tuner.session.mixed.reading import run_of
    from tuner.session.network.run import NetworkRun

    out = (run := run_of(path, options, remote)).setup.out
    if isinstance(run, NetworkRun) and run.setup.backend.linker is None:
        result, facts, _ = run.tune_each(Session(run.setup, budget))
        write_report(out, facts)
        kernels = {each.workload.spec: Kernel(each.out) for each in result.kernels if each.kernels}
        return DeviceNetwork(out / PACKAGE, kernels) if result.package else kernels
    with with_members(run.setup, budget, path, partial(tune_member, path)) as (setup, own):
        done = run.tune(Session(setup, own, observer))
    write_report(out, done.facts)
    if done.is_interrupted:
        raise KeyboardInterrupt
    return done.loaded()
