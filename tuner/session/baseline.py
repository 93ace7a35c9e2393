"""Time PyTorch's own operator on this CPU, to put a kernel's time in perspective."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from measure.checks.inputs import InputKind, fill
from measure.timing import in_turns
from tuner.artifacts.kernel import Kernel
from tuner.session.options import Request

_SECONDS = 0.4
# Past this, one call of PyTorch's could take a sizeable part of the budget.
_MAX_FLOPS = 10**11


@dataclass(frozen=True)
class Baseline:
    """`kernel_us` is the kernel's time in turns with PyTorch, if the kernel runs here."""

    latency_us: float
    dtype: str
    kernel_us: float | None


def seconds_needed(request: Request, best_us: float) -> float:
    problem = request.workload.problem
    work_s = 3e-6 * best_us + problem.flops / 5e10 + problem.size_bytes / 5e8
    return _SECONDS + work_s if _is_wanted(request) else 0.0


def _is_wanted(request: Request) -> bool:
    is_elsewhere = request.backend.peer or request.site
    return request.workload.problem.flops <= _MAX_FLOPS and not is_elsewhere


def measure_baseline(request: Request) -> Baseline | None:
    """This sets torch's thread count, so it is for commands only."""
    import torch

    workload = request.workload
    dtype = workload.problem.inputs[0].dtype
    if workload.in_torch is None or not _is_wanted(request) or dtype.is_integer:
        return None
    arrays, rng = [tensor.empty() for tensor in workload.problem.inputs], np.random.default_rng(0)
    for array in arrays:
        fill(array, InputKind.NOISE, rng)
    # On most CPUs PyTorch has only a very slow path for half precision.
    dtype = dtype.accumulator
    calls = [workload.in_torch(*(torch.from_numpy(array.astype(dtype)) for array in arrays))]
    if request.backend.has_threads:
        torch.set_num_threads(request.target.cores)
        free = len(arrays) - len(workload.algorithm.constants)
        run = Kernel(request.out).prepare(*arrays[free:])
        # Given tensors, the kernel uses PyTorch's threads, which spin on after its turn.
        given = [
            torch.tensor(array.astype(dtype), dtype=getattr(torch, array.dtype.name))
            for array in arrays[:free]
        ]
        calls.append(lambda: run(*given))
    calls[0]()
    rounds = in_turns(dict(enumerate(calls)), _SECONDS)
    theirs, *ours = (median(times[at] for times in rounds) for at in range(len(calls)))
    return Baseline(theirs, dtype, ours[0] if ours else None)
