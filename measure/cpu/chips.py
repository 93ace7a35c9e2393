"""The instruction sets that kernels are built for, and what this machine has."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from measure.cpus import available_cpus
from nltsp.errors import InputError, unknown
from nltsp.target import Memory, Target


@dataclass(frozen=True)
class Chip:
    """`features` are in numpy's spelling."""

    llvm_cpu: str
    vector_bytes: int
    registers: int
    features: tuple[str, ...]


_AVX2 = ("AVX2", "FMA3", "F16C")
_AVX512 = ("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL")
# The best first.
CHIPS = {
    "avx512": Chip("x86-64-v4", 64, 32, _AVX2 + _AVX512),
    "avx2": Chip("x86-64-v3", 32, 16, _AVX2),
    "sse4": Chip("x86-64-v2", 16, 16, ("SSE42", "POPCNT")),
    "neon": Chip("generic", 16, 32, ("ASIMD",)),
}


def missing_features(chip: str) -> list[str]:
    """What this machine lacks of a chip's instructions."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    return [feature for feature in CHIPS[chip].features if not __cpu_features__.get(feature)]


def runnable_chips() -> list[str]:
    return [chip for chip in CHIPS if not missing_features(chip)]


def cpu_target(chip: str | None = None, threads: int | None = None) -> Target:
    """This machine, with its best instructions and a thread for each core unless told otherwise."""
    import psutil

    runnable = runnable_chips()
    if not runnable:
        raise InputError(f"no CPU target fits {platform.machine()}. Tune on x86-64 or 64-bit Arm.")
    chip = chip or runnable[0]
    if chip not in CHIPS:
        raise unknown("CPU chip", chip, CHIPS)
    if chip not in runnable:
        raise InputError(
            f"cpu:{chip} cannot be measured here: this CPU lacks "
            f"{', '.join(missing_features(chip))}. "
            f"Use cpu:{runnable[0]}, or tune on a machine that has them."
        )
    cpus = available_cpus()
    if threads is not None and threads > cpus:
        raise InputError(
            f"threads={threads} is more than the {cpus} CPUs at hand. Use 1 to {cpus}."
        )
    cores = threads or min(cpus, psutil.cpu_count(logical=False) or cpus)
    width = CHIPS[chip].vector_bytes
    memories = (
        Memory("L1", _cache_bytes(1, 32 << 10), 32),
        Memory("L2", _cache_bytes(2, 512 << 10), 10),
    )
    return Target("cpu", chip, _model(), cores, width, CHIPS[chip].registers, 3.0, memories)


def pinning(target: Target) -> dict[str, str]:
    """Pinned threads time steadily. With cores to spare, a kernel finds the idle ones itself."""
    return {"OMP_PROC_BIND": "true"} if target.cores == available_cpus() else {}


def system_file(path: str | Path) -> str:
    """Its text, or nothing on a system that lacks it."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def _cache_bytes(level: int, typical: int) -> int:
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        data = (
            system_file(cache / "level") == str(level)
            and system_file(cache / "type") != "Instruction"
        )
        if data and (size := re.fullmatch(r"([1-9]\d*)K", system_file(cache / "size"))):
            return int(size[1]) << 10
    return typical


def _model() -> str:
    """A name for the part. Virtual machines often give one name to several generations."""
    info = system_file("/proc/cpuinfo")
    keys = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    found = [re.search(rf"^{key}\s*: (.+)$", info, re.MULTILINE) for key in keys]
    return " / ".join(match[1].strip() for match in found if match) or platform.machine()


def is_here(target: Target) -> bool:
    """Whether this machine's times are that target's."""
    fits = target.chip in runnable_chips() and target.cores <= available_cpus()
    return fits and cpu_target(target.chip, target.cores).identity == target.identity
