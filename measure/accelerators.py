"""The targets of GPUs and NPUs."""

from measure.ascend.chips import ascend_target
from measure.discovery import Devices
from measure.gpu.chips import CHIPS, gpu_target, has_rules
from nltsp.errors import InputError
from nltsp.target import Target


def named_target(kind: str, chip: str | None) -> Target:
    return ascend_target(chip) if kind == "ascend" else gpu_target(kind, chip)


def target_of(devices: Devices) -> Target:
    """Raises `InputError` if they have no rules, or no compiler here."""
    if devices.kind == "ascend":
        return ascend_target(devices.name)
    if not has_rules(devices.chip):
        raise InputError(
            f"The GPU here is a {devices.name} ({devices.chip}), for which there are no "
            f"rules. Use one of {', '.join(c for c in CHIPS if c[0] == devices.chip[0])}."
        )
    devices.compiler()
    return gpu_target(devices.kind, devices.chip, devices.name, devices.cores)
