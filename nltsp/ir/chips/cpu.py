"""The instruction sets that kernels are built for, and what a machine has."""

import platform
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nltsp.cpus import available_cpus
from nltsp.errors import InputError, unknown
from nltsp.ir.target import Memory, Target

CPU_FILES = "/sys/devices/system/cpu/cpu"
_CPUINFO = "/proc/cpuinfo"


class Extra(NamedTuple):
    """A feature that only some CPUs of a chip have, as Linux and LLVM spell it."""

    linux: str
    llvm: str


@dataclass(frozen=True)
class CpuChip:
    """An instruction set that kernels are built for. `features` are in numpy's spelling.

    `extras` are by the names that a target lists them under.
    """

    llvm_cpu: str
    vector_bytes: int
    registers: int
    features: tuple[str, ...]
    extras: Mapping[str, Extra] = field(default_factory=dict)


_AVX2 = ("AVX2", "FMA3", "F16C")
_AVX512 = ("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL")
_OF_AVX512 = {
    "vnni": Extra("avx512_vnni", "avx512vnni"),
    "bf16": Extra("avx512_bf16", "avx512bf16"),
}
_OF_NEON = {"dotprod": Extra("asimddp", "dotprod")} | {n: Extra(n, n) for n in ("i8mm", "bf16")}
# The best first.
CHIPS = {
    "avx512": CpuChip("x86-64-v4", 64, 32, _AVX2 + _AVX512, _OF_AVX512),
    "avx2": CpuChip("x86-64-v3", 32, 16, _AVX2, {"vnni": Extra("avx_vnni", "avxvnni")}),
    "sse4": CpuChip("x86-64-v2", 16, 16, ("SSE42", "POPCNT")),
    "neon": CpuChip("generic", 16, 32, ("ASIMD",), _OF_NEON),
}


@dataclass(frozen=True)
class Machine:
    """A processor, here or on a board. `features` has its chips' features and its extras.

    `cpus` is how many threads may run at once, and `cores` is how many do by default.
    """

    model: str
    features: frozenset[str]
    cpus: int
    cores: int
    memories: tuple[Memory, ...]

    def target(self, chip: str | None, threads: int | None, where: str = "here") -> Target:
        """The machine's target: by default its best instructions, and a thread for each core.

        A `chip` that is given has only the extras that follow it, as in `avx512+vnni`.
        """
        runnable = [name for name in CHIPS if self.features.issuperset(CHIPS[name].features)]
        if not runnable:
            raise InputError(f"no CPU target fits {self.model}. Tune on x86-64 or 64-bit Arm.")
        own = CHIPS[runnable[0]].extras.items()
        best = "+".join([runnable[0], *(name for name, e in own if e.linux in self.features)])
        chip, *extras = (asked := chip_named(chip) if chip else best).split("+")
        facts = CHIPS[chip]
        needed = [*facts.features, *(facts.extras[name].linux for name in extras)]
        if lacking := [feature for feature in needed if feature not in self.features]:
            raise InputError(
                f"cpu:{asked} cannot be measured {where}: this CPU lacks {', '.join(lacking)}. "
                f"Use cpu:{best}, or tune on a machine that has them."
            )
        if threads is not None and threads > self.cpus:
            raise InputError(
                f"threads={threads} is more than the {self.cpus} CPUs {where}. "
                f"Use 1 to {self.cpus}."
            )
        numbers = threads or self.cores, facts.vector_bytes, facts.registers, 3.0
        return Target("cpu", chip, self.model, *numbers, self.memories, tuple(extras))


def chip_named(typed: str) -> str:
    """The chip that a user has typed, such as `avx-512`, with any extras, such as `+vnni`."""
    chip, *extras = typed.replace("-", "").split("+")
    if chip not in CHIPS:
        raise unknown("CPU chip", chip, CHIPS)
    known = CHIPS[chip].extras
    for name in (name for name in extras if name not in known):
        raise InputError(
            f"cpu:{chip} has no feature {name!r:.40}. "
            + (f"Choose from: {', '.join(known)}." if known else f"Use cpu:{chip} alone.")
        )
    return "+".join([chip, *(name for name in known if name in extras)])


def host_flags() -> list[str]:
    """Everything that this CPU says it can do, or nothing where the system does not list that."""
    return _flags_in(system_file(_CPUINFO))


def _flags_in(cpuinfo: str) -> list[str]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)$", cpuinfo, re.MULTILINE)
    return listed[1].split() if listed else []


def extras_in(cpuinfo: str) -> frozenset[str]:
    """The extras that the text of /proc/cpuinfo lists, as it spells them."""
    known = {extra.linux for chip in CHIPS.values() for extra in chip.extras.values()}
    return frozenset(known.intersection(_flags_in(cpuinfo)))


def needs_mark(extra: str) -> str:
    """What ends the name of a kernel that uses an extra. So a library itself says what it needs."""
    return f"_needs_{extra}"


def missing_features(chip: str, extras: Iterable[str] = ()) -> list[str]:
    """The features of a chip, and those of these extras, that this machine lacks."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

    lacking = [feature for feature in CHIPS[chip].features if not __cpu_features__.get(feature)]
    flags = [CHIPS[chip].extras[name].linux for name in extras]
    return lacking + [flag for flag in flags if flag not in extras_in(system_file(_CPUINFO))]


def runnable_chips() -> list[str]:
    return [chip for chip in CHIPS if not missing_features(chip)]


def cpu_target(chip: str | None = None, threads: int | None = None) -> Target:
    """The target of this machine's CPU."""
    import psutil

    features = {f for name in CHIPS for f in {*CHIPS[name].features} - {*missing_features(name)}}
    features |= extras_in(cpuinfo := system_file(_CPUINFO))
    model, cpus = model_of(cpuinfo) or platform.machine(), available_cpus()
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
    fits = target.chip in runnable_chips() and not missing_features(target.chip, target.features)
    fits = fits and target.cores <= available_cpus()
    return fits and cpu_target(target.chip, target.cores).identity == target.identity
