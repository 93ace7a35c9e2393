"""Tune from Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.artifacts.kernel import Kernel
from tuner.artifacts.network import Network
from tuner.artifacts.network_files import LIBRARY
from tuner.backends.sites import with_site
from tuner.report import terminal
from tuner.report.page import write_report
from tuner.search.budget import Budget
from tuner.session.options import PathLike, budget_of, network_file, request_of
from tuner.session.run import INTERRUPTED, tune
from tuner.session.torch_modes import in_default_modes


def autotune(
    workload: Any,
    target: Any = "cpu",
    *,
    time: float | None = None,
    trials: int | None = None,
    threads: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    store: PathLike | None = "default",
    model: PathLike | None = None,
    winograd: bool = True,
    timeout: float | None = None,
    inputs: Sequence[Any] | None = None,
    device_python: PathLike | None = None,
    bundle: PathLike | None = None,
    cluster: str | None = None,
    cluster_device: str | None = None,
    rpc: str | None = None,
    input_shape: str | Mapping[str, Any] | None = None,
    objective: str = "latency",
    max_memory: int | str | None = None,
) -> Any:
    """Search for the fastest kernel, export it to the folder `out`, and return it.

    A network gives a `Network` on the CPU, and elsewhere a dict with a `Kernel` for each task.

    Args:
        workload: a SPEC such as `"conv2d:h=28,w=28"`, a static-shape TIR `PrimFunc`, or the path of
            an `.onnx` or `.pt2` file.
        target: `"cpu"`, `"cuda"`, `"rocm"` or `"ascend"`, with an optional `:chip`, or a
            `tvm.target.Target`.
        time: seconds for the whole call. With neither it nor `trials`, 60, or 300 for a network.
        trials: how many new candidates to measure.
        threads: how many the CPU kernel uses. By default, one for each core.
        seed: of the search, the model and the test inputs.
        out: where records and kernel go; by default under `runs/`. The same folder again resumes.
        store: the library of records across runs; by default in the user's cache. None for none.
        model: `"pretrained"` (the default), `"untrained"`, `"random"`, or a model file's path.
        winograd: False keeps plain summation.
        timeout: seconds after which one candidate is given up.
        inputs: an example of each input, where random ones will not do. They are only read.
        device_python: the Python that reaches the GPUs or NPUs, if it is not this one.
        bundle: a file to pack candidates into, for a device that this machine cannot reach.
        cluster: `"ray://HOST:PORT"` or `"auto"`: the Ray cluster to build and measure on.
        cluster_device: part of the name of the device to measure on, if the nodes differ.
        rpc: `"HOST:PORT/KEY"`: the TVM RPC tracker, and the key of the boards to measure on.
        input_shape: a network's symbolic sizes, as `{"x": (1, 3, 224, 224)}` or `{"batch": 1}`.
        objective: `"memory"` makes a network as small as can be, and not as fast.
        max_memory: the most for a network's `peak_bytes`, as a number or as `"8MiB"`.

    Raises:
        nltsp.InputError: for a wrong call or unreadable input.
        nltsp.TuningError: if no kernel could be had.
        KeyboardInterrupt: after Ctrl-C, once the best so far is saved in `out`.
    """
    path = network_file(workload)
    budget = budget_of(time, trials, is_network=bool(path))
    options: dict[str, Any] = {
        "threads": threads,
        "seed": seed,
        "out": out,
        "store": store,
        "model": model,
        "winograd": winograd,
        "timeout": timeout,
        "device_python": device_python,
        "bundle": bundle,
        "cluster": cluster,
        "cluster_device": cluster_device,
        "rpc": rpc,
        "objective": objective,
        "max_memory": max_memory,
    }
    with in_default_modes(), with_site(target, options) as options:
        if path:
            return _network(path, target, input_shape, inputs, budget, options)
        request = request_of(workload, target, inputs, input_shape, **options)
        result = tune(request, budget)
    write_report(request.out, terminal.facts(request, result, None, budget))
    if result.interrupted:
        raise KeyboardInterrupt
    winner, record = result.findings[-1].best[0]
    is_new = (record.sketch, record.decisions) == (result.record.sketch, result.record.decisions)
    winner = plain.candidate if (plain := result.findings[-1].plain) else winner
    return Kernel(request.out, winner.program if is_new else None, lazy=bool(request.site))


def _network(
    path: Path,
    target: Any,
    input_shape: Any,
    inputs: Sequence[Any] | None,
    budget: Budget,
    options: dict[str, Any],
) -> Network | dict[str, Kernel]:
    # These import TVM, which an operator has no need of here.
    from tuner.report.network import of_kernels
    from tuner.session.network.kernels import tune_each
    from tuner.session.network.run import NetworkRun

    run = NetworkRun.of(path, target, input_shape, inputs, **options)
    out = run.options.out
    if run.options.backend.linker is None:
        kernels = tune_each(run.part, run.file, run.options, budget)
        write_report(out, of_kernels(run.title, run.part, run.options, kernels, budget)[0])
        return {each.workload.spec: Kernel(each.folder) for each in kernels if each.result}
    tuned, facts, _ = run.tune(budget)
    write_report(out, facts)
    if tuned.stopped == INTERRUPTED:
        raise KeyboardInterrupt
    return Network(tuned.assembly.networks[0], tuned.outcome, out.absolute() / LIBRARY)
