"""How far trials of one and the same kernel differ on this machine, and what may cause that."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from measure.cpu.run import CLOSE_LOOK
from measure.doctor.check import Diagnosis
from measure.timing import sample_us, samples_us
from measure.workers.pool import Pool, WorkerSpec
from nltsp.cpus import available_cpus
from nltsp.errors import TuningError
from nltsp.ir.chips.cpu import cpu_target, pinning, system_file
from nltsp.outcome import Failure
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.toolchain import Runtime

_TRIALS, _WARM_UP_S, _LOAD_S = 50, 0.1, 0.25
_QUIET, _NOISY = 3, 10  # percent
_BUSY_CPUS = 0.25


class NoiseTimer:
    """Times a steady kernel.

    It runs in a worker, because the runtime reads from the environment whether to pin its threads.
    """

    def trials_us(self, library: str, threads: int) -> list[float]:
        handle = Handle(library)
        handle.threads, steady = threads, handle.function("nltsp_steady", 0)
        sample_us(steady, _WARM_UP_S)
        trials = [samples_us(steady, *CLOSE_LOOK) for _ in range(_TRIALS)]
        return [float(np.median(t)) for t in trials]


def timing(runtime: Runtime, folder: Path) -> tuple[list[Diagnosis], float]:
    """The timing's checks, and its noise in percent. Nothing else of ours may run meanwhile."""
    target, library = cpu_target(), folder / "steady.so"
    runtime.link([Path(__file__).with_name("steady.c")], library, standalone=True)
    causes = list(_causes())
    with closing(
        Pool(WorkerSpec(f"{__name__}:NoiseTimer", environment=pinning(target)), 1, folder)
    ) as pool:
        trials = pool.call("trials_us", str(library), target.cores, timeout_s=60)
    if isinstance(trials, Failure):
        raise TuningError(f"A small kernel could not be run: {trials.reason}")
    percent = noise_percent(trials)
    return [reading(percent, target.cores), *causes], percent


def noise_percent(trials_us: Sequence[float]) -> float:
    """The difference, in percent, that nine pairs of trials in ten stay within."""
    logs = np.log(trials_us)
    gaps = np.abs(logs[:, None] - logs)[np.triu_indices(len(logs), 1)]
    return round(100 * float(np.expm1(np.quantile(gaps, 0.9))), 1)


def reading(percent: float, threads: int) -> Diagnosis:
    found = f"{percent:g}% between trials of one kernel on {threads} threads. "
    if percent <= _QUIET:
        return Diagnosis("noise", found + "That is quiet: one trial tells close kernels apart.")
    if percent <= _NOISY:
        meaning = "The search cannot order kernels closer than that, but the final race can."
        return Diagnosis("noise", f"{found}That is usable. {meaning}")
    return Diagnosis(
        "noise",
        found + "That is noisy: kernels are still right, but the search may pass over the "
        "fastest, and times from different runs cannot be compared.",
        "Tune when the machine is idle, or with fewer --threads, or allow more --time.",
    )


def _causes() -> Iterator[Diagnosis]:
    shares = psutil.cpu_percent(_LOAD_S, percpu=True)
    ours = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(shares))
    busy = sum(shares[at] for at in ours if at < len(shares)) / 100
    remedy = "Stop it, or keep to idle CPUs with taskset." if busy > _BUSY_CPUS else ""
    yield Diagnosis("load", f"other work keeps {busy:.1f} of {len(ours)} CPUs busy", remedy)
    if available_cpus() < len(ours):
        yield Diagnosis(
            "quota",
            f"the time of {available_cpus()} CPUs, shared out over {len(ours)}",
            "A container is paused when its quota is spent. Give it whole CPUs (--cpuset-cpus).",
        )
    if governor := system_file(f"/sys/devices/system/cpu/cpu{min(ours)}/cpufreq/scaling_governor"):
        remedy = "It lets the clock vary. As root, run: cpupower frequency-set -g performance"
        yield Diagnosis("governor", governor, "" if governor == "performance" else remedy)
    if " hypervisor" in system_file("/proc/cpuinfo"):
        yield Diagnosis(
            "virtual machine", "yes, so neighbours that cannot be seen may move the clock"
        )
