"""The doctor's checks of the devices, which it finds in the same way as the tuner."""

import sys
from pathlib import Path

from measure.doctor.check import Diagnosis
from measure.kinds import accelerator_of
from measure.workers.discovery import Devices
from nltsp.cpus import available_cpus
from nltsp.errors import InputError, byte_size
from nltsp.ir.chips.cpu import cpu_target
from nltsp.outcome import Source


def cpu() -> Diagnosis:
    try:
        target = cpu_target()
    except InputError as error:
        return Diagnosis("cpu", "no usable vector unit", str(error), needed=True)
    caches = ", ".join(f"{each.name} {byte_size(each.size_bytes)}" for each in target.memories)
    return Diagnosis(
        "cpu",
        f"{target.device}; {target}, {8 * target.vector_bytes}-bit vectors; "
        f"{target.cores} cores of {available_cpus()} usable CPUs; {caches}",
        needed=True,
    )


def accelerator(kind: str, python: str | None, code: Path) -> tuple[Diagnosis, str | None]:
    """The check of one kind of accelerator, and a GPU's chip. `code` holds the carried code."""
    sought = accelerator_of(kind)
    route = sought.route
    if not python and not route.is_present():
        remedy = (
            "Kernels can be made without one, but not timed. Timing needs a --bundle, or a "
            f"--device-python that has {route.needs}."
        )
        return Diagnosis(kind, f"no {route.noun}", remedy), None
    try:
        devices = Devices.find(python or sys.executable, kind, code)
    except InputError as error:
        return Diagnosis(kind, f"no usable {route.noun}", str(error)), None
    found = f"{devices.count} × {devices.name}"
    try:
        target = sought.target_of(devices)
    except InputError as error:
        return Diagnosis(kind, found, str(error)), None
    found += f"; {target}, {target.cores} cores; {devices.versions}"
    if devices.fault:
        return Diagnosis(kind, f"{found}; a tiny kernel fails", devices.fault), devices.chip or None
    if devices.source is not Source.MEASURED:
        return Diagnosis(kind, f"{found}; only interpreted", "Unset TRITON_INTERPRET."), None
    return Diagnosis(kind, f"{found}; a tiny kernel runs"), devices.chip or None


def opencl(code: Path) -> Diagnosis:
    try:
        return Diagnosis("opencl", Devices.find(sys.executable, "opencl", code).name)
    except InputError as error:
        return Diagnosis("opencl", "none", f"It checks GPU kernels where there is no GPU. {error}")
