"""The instruction sets that kernels are built for, and what a machine has."""

import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nltsp.cpus import available_cpus
from nltsp.errors import InputError, unknown
from nltsp.ir.target import Memory, Target

CPU_FILES = "/sys/devices/system/cpu/cpu"


@dataclass(frozen=True)
class CpuChip:
    """An instruction set that kernels are built for. `features` are in numpy's spelling."""

    llvm_cpu: str
    vector_bytes: int
    registers: int
    features: tuple[str, ...]


_AVX2 = ("AVX2", "FMA3", "F16C")
_AVX512 = ("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL")
# The best first.
CHIPS = {
    "avx512": CpuChip("x86-64-v4", 64, 32, _AVX2 + _AVX512),
    "avx2": CpuChip("x86-64-v3", 32, 16, _AVX2),
    "sse4": CpuChip("x86-64-v2", 16, 16, ("SSE42", "POPCNT")),
    "neon": CpuChip("generic", 16, 32, ("ASIMD",)),
}


@dataclass(frozen=True)
class Machine:
    """A processor, here or on a board. `features` are those of `CHIPS`' features that it has.

    `cpus` is how many threads may run at once, and `cores` is how many do by default.
    """

    model: str
    features: frozenset[str]
    cpus: int
    cores: int
    memories: tuple[Memory, ...]

    def target(self, chip: str | None, threads: int | None, where: str = "here") -> Target:
        """The machine's target: by default its best instructions, and a thread for each core."""
        runnable = [name for name in CHIPS if self.features.issuperset(CHIPS[name].features)]
        if not runnable:
            raise InputError(f"no CPU target fits {self.model}. Tune on x86-64 or 64-bit Arm.")
        chip = chip_named(chip) if chip else runnable[0]
        facts = CHIPS[chip]
        if lacking := [feature for feature in facts.features if feature not in self.features]:
            raise InputError(
                f"cpu:{chip} cannot be measured {where}: this CPU lacks {', '.join(lacking)}. "
                f"Use cpu:{runnable[0]}, or tune on a machine that has them."
            )
        if threads is not None and threads > self.cpus:
            raise InputError(
                f"threads={threads} is more than the {self.cpus} CPUs {where}. "
                f"Use 1 to {self.cpus}."
            )
        numbers = threads or self.cores, facts.vector_bytes, facts.registers, 3.0
        return Target("cpu", chip, self.model, *numbers, self.memories)


def chip_named(typed: str) -> str:
    """The chip that a user has typed, such as `avx-512`."""
    if (chip := typed.replace("-", "")) not in CHIPS:
        raise unknown("CPU chip", chip, CHIPS)
    return chip


def missing_features(chip: str) -> list[str]:
    """The features of a chip that this machine lacks."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    return [feature for feature in CHIPS[chip].features if not __cpu_features__.get(feature)]


def runnable_chips() -> list[str]:
    return [chip for chip in CHIPS if not missing_features(chip)]


def cpu_target(chip: str | None = None, threads: int | None = None) -> Target:
    """The target of this machine's CPU."""
    import psutil

    features = {f for name in CHIPS for f in {*CHIPS[name].features} - {*missing_features(name)}}
    model, cpus = model_of(system_file("/proc/cpuinfo")) or platform.machine(), available_cpus()
    cores = min(cpus, psutil.cpu_count(logical=False) or cpus)
    return Machine(model, frozenset(features), cpus, cores, caches(system_file, 0)).target(
        chip, threads
    )


def caches(read: Callable[[str], str], cpu: int) -> tuple[Memory, ...]:
    """A CPU's caches. `read` gives a system file's text, or "", and then typical sizes are used."""
    sizes = {"1": 32 << 10, "2": 512 << 10}
    for index in range(4):
        cache = f"{CPU_FILES}{cpu}/cache/index{index}"
        size = re.fullmatch(r"([1-9]\d*)K", read(f"{cache}/size"))
        if size and read(f"{cache}/type") != "Instruction":
            sizes[read(f"{cache}/level")] = int(size[1]) << 10
    return Memory("L1", sizes["1"], 32), Memory("L2", sizes["2"], 10)


def model_of(cpuinfo: str) -> str:
    """A name for the CPU's model, with numbers because VMs give several generations one name."""
    keys = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    found = [re.findall(rf"^{key}\s*: (.+?)\s*$", cpuinfo, re.MULTILINE) for key in keys]
    return " / ".join("+".join(dict.fromkeys(values)) for values in found if values)


def pinning(target: Target) -> dict[str, str]:
    """The environment that pins a kernel's threads, which makes its times steady.

    It is empty if there are cores to spare, because unpinned threads then find the idle ones.
    """
    return {"NLTSP_PIN_THREADS": "1"} if target.cores == available_cpus() else {}


def system_file(path: str | Path) -> str:
    """A file's text, or "" on a system that lacks the file."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def is_here(target: Target) -> bool:
    """Whether times that are measured on this machine are valid for the target."""
    fits = target.chip in runnable_chips() and target.cores <= available_cpus()
    return fits and cpu_target(target.chip, target.cores).identity == target.identity
