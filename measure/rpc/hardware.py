"""A board's hardware, read from the files that its Linux keeps."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from nltsp.ir.chips.cpu import CHIPS, CPU_FILES, Machine, caches, extras_in, model_of

_SYSTEM_ON_CHIP = "/sys/firmware/devicetree/base/compatible"
_OF_A_CPU = (
    "cpu_capacity,cpufreq/cpuinfo_max_freq,topology/thread_siblings_list,cache/*/{level,type,size}"
)
FILES = f"{{/proc/cpuinfo,/proc/self/status,{_SYSTEM_ON_CHIP},{CPU_FILES}[0-9]*/{{{_OF_A_CPU}}}}}"
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_NUMPY_SPELLINGS = {"FMA": "FMA3", "SSE4_2": "SSE42"}
# A core with less than this share of the fastest core's capacity is a little core. It is not used,
# because the others would wait for it.
_BIG = 0.6


@dataclass(frozen=True)
class BoardHardware:
    """A board's hardware. Times can be compared between boards whose hardware is equal."""

    machine: Machine
    big_cpus: tuple[int, ...]

    @staticmethod
    def of(architecture: str, files: Mapping[str, str]) -> "BoardHardware":
        def read(path: str) -> str:
            return files.get(path, "").strip()

        def numbers(name: str) -> dict[int, int]:
            texts = {cpu: read(f"{CPU_FILES}{cpu}/{name}") for cpu in cpus}
            return {cpu: int(text) if text.isdecimal() else 0 for cpu, text in texts.items()}

        cpus, info = _allowed(read("/proc/self/status")), read("/proc/cpuinfo")
        capacity = numbers("cpu_capacity")
        big = tuple(cpu for cpu in cpus if capacity[cpu] >= _BIG * max(capacity.values()))
        cores = {read(f"{CPU_FILES}{cpu}/topology/thread_siblings_list") or cpu for cpu in big}
        # Many makers put the same Arm core in chips of unlike speeds.
        megahertz = max(numbers("cpufreq/cpuinfo_max_freq").values()) // 1000
        names = [architecture, model_of(info), *read(_SYSTEM_ON_CHIP).split()[-1:]]
        model = " / ".join(filter(None, [*names, f"{megahertz} MHz" if megahertz else ""]))
        features = _features(architecture, info) | extras_in(info)
        return BoardHardware(
            Machine(model, features, len(cpus), len(cores), caches(read, big[0])), big
        )

    def __str__(self) -> str:
        return f"{self.machine.model}, CPUs: {self.machine.cpus}"


def architecture_of(program: bytes) -> str | None:
    """The architecture of an ELF program, or None if kernels are not built for it."""
    is_elf64 = program.startswith(b"\x7fELF\x02\x01")
    return _ELF_MACHINES.get(int.from_bytes(program[18:20], "little")) if is_elf64 else None


def _allowed(status: str) -> list[int]:
    listed = re.search(r"^Cpus_allowed_list:(.*)$", status, re.MULTILINE)
    spans = re.findall(r"(\d+)(?:-(\d+))?", listed[1] if listed else "") or [("0", "")]
    return [cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)]


def _features(architecture: str, cpuinfo: str) -> frozenset[str]:
    if architecture == "aarch64":
        return frozenset(CHIPS["neon"].features)  # Its calling convention needs them.
    flags = re.search(r"^flags\s*:(.*)$", cpuinfo, re.MULTILINE)
    found = {
        _NUMPY_SPELLINGS.get(flag, flag) for flag in (flags[1] if flags else "").upper().split()
    }
    return frozenset(feature for chip in CHIPS.values() for feature in found & {*chip.features})
