"""Time PyTorch's own operator on this CPU, to put a kernel's time in perspective."""

import importlib.util
import logging
import sys
from statistics import median

import numpy as np

from measure.checks.inputs import InputKind, fill
from measure.timing import in_turns
from tuner.artifacts.kernel import Kernel
from tuner.report.results import Baseline
from tuner.session.setup import Setup
from tuner.workloads.workload import Workload

logger = logging.getLogger(__name__)

_SECONDS, _IMPORT_S = 0.4, 1.5
# Past this, one call of PyTorch's could take a sizeable part of the budget.
_MAX_FLOPS = 10**11


def seconds_needed(setup: Setup, workload: Workload, best_us: float) -> float:
    problem = workload.problem
    work_s = 3e-6 * best_us + problem.flops / 5e10 + problem.size_bytes / 5e8
    work_s += 0 if "torch" in sys.modules else _IMPORT_S
    return _SECONDS + work_s if _is_wanted(setup, workload) else 0.0


def _is_wanted(setup: Setup, workload: Workload) -> bool:
    is_elsewhere = setup.backend.peer or setup.remote
    if is_elsewhere or workload.in_torch is None or workload.problem.inputs[0].dtype.is_integer:
        return False
    return workload.problem.flops <= _MAX_FLOPS and _has_torch()


def _has_torch() -> bool:
    return "torch" in sys.modules or importlib.util.find_spec("torch") is not None


def measure_baseline(setup: Setup, workload: Workload) -> Baseline | None:
    """Time PyTorch's operator. Only commands call this, because it sets torch's thread count."""
    if not (_is_wanted(setup, workload) and workload.in_torch):
        return None
    try:
        import torch.nn
    except (ImportError, OSError) as error:
        logger.warning("PyTorch is not timed, because it is unusable: %s", error)
        return None
    arrays, rng = [tensor.empty() for tensor in workload.problem.inputs], np.random.default_rng(0)
    for array in arrays:
        fill(array, InputKind.NOISE, rng)
    # On most CPUs PyTorch has only a very slow path for half precision.
    dtype = workload.problem.inputs[0].dtype.accumulator
    calls = [workload.in_torch(*(torch.from_numpy(array.astype(dtype)) for array in arrays))]
    if setup.backend.has_threads:
        torch.set_num_threads(setup.target.cores)
        free = len(arrays) - len(workload.algorithm.constants)
        run = Kernel(setup.out).prepare(*arrays[free:])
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
