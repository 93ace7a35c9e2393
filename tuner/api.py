"""Tune from Python."""

from collections.abc import Sequence
from typing import Any

from tuner.kernel import Kernel
from tuner.request import PathLike, Request, budget_of
from tuner.session import tune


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
) -> Kernel:
    """Search for the fastest kernel, export it to the folder `out`, and return it.

    Args:
        workload: a SPEC such as `"conv2d:h=28,w=28"`, or a static-shape TIR `PrimFunc`.
        target: `"cpu"`, `"cuda"`, `"rocm"` or `"ascend"`, with an optional `:chip`, or a
            `tvm.target.Target`.
        time: seconds for the whole call. With neither it nor `trials`, 60.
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

    Raises:
        nltsp.InputError: for a wrong call or unreadable input.
        nltsp.TuningError: if no kernel could be had.
        KeyboardInterrupt: after Ctrl-C, once the best so far is saved in `out`.
    """
    budget = budget_of(time, trials)
    request = Request.of(
        workload,
        target,
        threads=threads,
        seed=seed,
        out=out,
        store=store,
        model=model,
        winograd=winograd,
        timeout=timeout,
        inputs=inputs,
        device_python=device_python,
        bundle=bundle,
    )
    result = tune(request, budget)
    if result.interrupted:
        raise KeyboardInterrupt
    winner, record = result.findings[-1].best[0]
    is_new = (record.sketch, record.decisions) == (result.record.sketch, result.record.decisions)
    return Kernel(request.out, winner.program if is_new else None)
