"""All of the doctor's checks, ordered so that one failure does not stop the others."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from measure.doctor.check import Diagnosis
from measure.doctor.versions import versions
from measure.workers.carried import carry_code
from nltsp.errors import NltspError
from nltsp.runtime.cpu.toolchain import Runtime


@dataclass(frozen=True)
class Examination:
    sections: dict[str, list[Diagnosis]]
    noise_percent: float | None = None

    @property
    def blocking(self) -> list[Diagnosis]:
        return [check for checks in self.sections.values() for check in checks if check.blocks]


def examine(python: str | None, folder: Path) -> Examination:
    """Run every check. `python` is the one that reaches the GPUs or NPUs, if it is not this one."""
    packages = versions()
    if any(check.blocks and check.name in ("numpy", "psutil") for check in packages):
        return Examination({"versions": packages})
    # The other checks need those two packages.
    from measure.doctor import compilers, devices
    from measure.kinds import ACCELERATORS

    carry_code(folder)
    with ThreadPoolExecutor() as pool:
        opencl = pool.submit(devices.opencl, folder)
        probes = pool.map(lambda kind: devices.accelerator(kind, python, folder), ACCELERATORS)
        cpu, (cc, runtime) = devices.cpu(), compilers.host(folder)
        accelerators, chips = zip(*probes, strict=True)
        tools = pool.map(compilers.for_accelerator, ACCELERATORS, chips)
        sections = {
            "devices": [cpu, *accelerators, opencl.result()],
            "compilers": [cc, *tools, compilers.for_boards()],
            "versions": packages,
        }
    sections["timing"], percent = _timing(None if cpu.blocks else runtime, folder)
    return Examination(sections, percent)


def _timing(runtime: Runtime | None, folder: Path) -> tuple[list[Diagnosis], float | None]:
    from measure.doctor.noise import timing

    if not runtime:
        return [Diagnosis("noise", "not measured", "Fix the errors above first.")], None
    try:
        return timing(runtime, folder)
    except NltspError as error:
        remedy = f"{error}. It needs a TMPDIR from which programs may run."
        return [Diagnosis("kernel", "does not run", remedy, needed=True)], None
