"""The kinds of device that the harness can measure on."""

from collections.abc import Mapping

from measure.ascend.kind import AscendKind
from measure.cpu.kind import CpuKind
from measure.device_kind import Accelerator, DeviceKind
from measure.gpu.kind import GpuKind
from nltsp.errors import InputError

ACCELERATORS: Mapping[str, Accelerator] = {
    each.kind: each for each in (GpuKind("cuda"), GpuKind("rocm"), AscendKind("ascend"))
}
_KINDS: Mapping[str, DeviceKind] = {"cpu": CpuKind(), **ACCELERATORS}


def device_kind(kind: str) -> DeviceKind:
    if kind not in _KINDS:
        raise InputError(
            f"a cluster measures for {', '.join(_KINDS)}, and not for {kind}. Leave --cluster out."
        )
    return _KINDS[kind]


def accelerator_of(kind: str) -> Accelerator:
    return ACCELERATORS[kind]
