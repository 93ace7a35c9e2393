"""Find the NPUs or GPUs that a Python can reach, and try one tiny kernel on the first.

A route's `Probe` has `devices`, `versions` and `first_kernel`. It runs alone, before any other
worker, so that a broken installation is named once. Bundles carry this module.
"""

from __future__ import annotations

import logging
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from measure.workers.carried import spec_under
from measure.workers.pool import Pool
from measure.workers.routes import ROUTES
from nltsp.errors import InputError, TuningError
from nltsp.outcome import Failure, Source, Status
from nltsp.runtime.gpu.triton_home import TritonHome

if TYPE_CHECKING:
    from nltsp.runtime.gpu.compilers import GpuCompiler

logger = logging.getLogger(__name__)

_PROBE_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class Devices:
    """The devices that a Python can reach, all of one `name`. Only GPUs have a `chip`.

    `cores` is 0 if unknown. `fault` says why the tiny kernel failed, and what to do about it.
    `triton` is one whose kernels have run on an NVIDIA GPU among these.
    """

    python: str
    kind: str
    name: str
    count: int
    source: Source
    chip: str = ""
    cores: int = 0
    versions: str = ""
    fault: str = ""
    first_kernel_s: float = 0.0
    triton: TritonHome | None = None

    @staticmethod
    def find(python: str, kind: str, code: Path) -> Devices:
        """Probe for devices of this kind under `python`. `code` holds the carried code."""
        spec = spec_under(python, ROUTES[kind].probe, code)
        try:
            with closing(Pool(spec, 1, code)) as probe:
                devices = _listed(probe, python, kind)
                return _tried(probe, devices) if ROUTES[kind].tries_a_kernel else devices
        except (OSError, TuningError) as error:
            raise InputError(
                f"{python} cannot run a worker: {error}. Name a Python 3.10 or later with numpy."
            ) from error

    def check(self) -> None:
        """Raises `InputError` if every candidate would fail."""
        if self.fault:
            raise InputError(
                f"{self.python} cannot run even a tiny kernel on its {self.name}, so no candidate "
                f"was tried: {self.fault} (It has {self.versions}.)"
            )

    def compiler(self) -> GpuCompiler | None:
        """The compiler that a GPU's source needs, or None if the workers compile for themselves."""
        if not self.chip:
            return None
        # This import needs numpy, and an NPU's bundle runs without numpy.
        from nltsp.runtime.gpu.compilers import CompilerMissingError, GpuCompiler

        try:
            return replace(GpuCompiler.find(self.chip, links=True), triton=self.triton)
        except CompilerMissingError as error:
            raise InputError(str(error)) from error


def _listed(probe: Pool, python: str, kind: str) -> Devices:
    route = ROUTES[kind]
    found = probe.call("devices", *route.probe_arguments, timeout_s=_PROBE_TIMEOUT_S)
    if isinstance(found, Failure):
        has = f" (It has {versions}.)" if (versions := _versions(probe)) else ""
        raise InputError(f"{python} can reach no {route.noun}: {_with_remedy(found, kind)}{has}")
    names, source, *figures = found
    if len(set(names)) != 1:
        raise InputError(
            f"{python} sees {' and '.join(sorted(set(names))) or 'no ' + route.noun}, and "
            f"needs {route.noun}s of one kind. {route.choosing}"
        )
    return Devices(python, kind, names[0], len(names), Source(source), *figures)


def _tried(probe: Pool, devices: Devices) -> Devices:
    """Try the tiny kernel. It may report the cores, which only a working installation can count."""
    devices, start = replace(devices, versions=_versions(probe)), time.monotonic()
    if isinstance(cores := probe.call("first_kernel", timeout_s=_PROBE_TIMEOUT_S), Failure):
        return replace(devices, fault=_with_remedy(cores, devices.kind))
    devices = replace(
        devices, cores=cores or devices.cores, first_kernel_s=time.monotonic() - start
    )
    return _with_triton(probe, devices) if ROUTES[devices.kind].tries_triton else devices


def _with_triton(probe: Pool, devices: Devices) -> Devices:
    """Try the Triton of the devices' Python, or else this one's. If it fails, C is still left."""
    found = probe.call("triton", TritonHome.find(), timeout_s=_PROBE_TIMEOUT_S)
    if isinstance(found, Failure):
        logger.warning("Only C will be tried, because a tiny Triton kernel fails: %s", found.reason)
    if not isinstance(found, TritonHome):
        return devices
    return replace(devices, triton=found, versions=f"{devices.versions}, Triton {found.version}")


def _versions(probe: Pool) -> str:
    found = probe.call("versions", timeout_s=_PROBE_TIMEOUT_S)
    return "" if isinstance(found, Failure) else ", ".join(map(" ".join, found.items()))


def _with_remedy(failure: Failure, kind: str) -> str:
    """A probe's failure as a message. A probe raises `InputError` where it knows the remedy."""
    if failure.reason.startswith("InputError: "):
        return failure.reason.removeprefix("InputError: ")
    said = failure.reason.removeprefix("TuningError: ").rstrip(".")
    said = f"no answer in {_PROBE_TIMEOUT_S:g} s" if failure.status is Status.TIMEOUT else said
    return f"{said}. It needs {ROUTES[kind].needs}."
