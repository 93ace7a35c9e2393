"""The targets of GPUs and NPUs."""

import re
from dataclasses import replace

from measure.workers.discovery import Devices
from nltsp.errors import InputError
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.chips.gpu import CHIPS, gpu_target, has_rules
from nltsp.ir.target import Target


def named_target(kind: str, chip: str | None) -> Target:
    """An Ascend chip may be followed by its number of cube cores, as in `910B3:10`."""
    if kind != "ascend":
        return gpu_target(kind, chip)
    name, _, cores = (chip or "").partition(":")
    if cores and not re.fullmatch("[1-9][0-9]{0,2}", cores):
        raise InputError(f"{cores!r:.20} is not a number of cube cores. Write it as in 910B3:20.")
    return _npu_target(name, int(cores or 0))


def _npu_target(name: str, cores: int) -> Target:
    target = ascend_target(name or None)
    return replace(target, cores=cores or target.cores)


def target_of(devices: Devices) -> Target:
    """Raises `InputError` if they have no rules, or no compiler here."""
    if devices.kind == "ascend":
        return _npu_target(devices.name, devices.cores)
    if not has_rules(devices.chip):
        raise InputError(
            f"The GPU here is a {devices.name} ({devices.chip}), for which there are no "
            f"rules. Use one of {', '.join(c for c in CHIPS if c[0] == devices.chip[0])}."
        )
    devices.compiler()
    return gpu_target(devices.kind, devices.chip, devices.name, devices.cores)
