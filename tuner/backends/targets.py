"""From what a user calls a target to its description, and to the accelerators that it has."""

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from measure.device_kind import Accelerator
from measure.workers.carried import carry_code
from measure.workers.discovery import Devices
from measure.workers.remote import Workers
from nltsp.errors import InputError, check_number
from nltsp.ir.target import Target
from nltsp.scratch import scratch_folder
from tuner.backends.kinds import backend_of

logger = logging.getLogger(__name__)


def resolve_target(target: Any, threads: int | None = None) -> Target:
    """What `target` leaves open is detected on this machine, or else has its default."""
    kind, chip, threads = parse_target(target, threads)
    return backend_of(kind).target(chip, threads)


def resolve_fleet(target: Any, threads: int | None = None) -> list[Target]:
    """As `resolve_target`, for a target that may name several chips. The best is first."""
    kind, chips, threads = parse_target(target, threads)
    return backend_of(kind).fleet(chips, threads)


def parse_target(target: Any, threads: int | None = None) -> tuple[str, str | None, int | None]:
    """The kind, chip and threads of `kind` or `kind:chip`, or of a `tvm.target.Target`."""
    check_number("threads", threads, 1, whole=True)
    if isinstance(target, str):
        kind, _, typed = "".join(target.lower().split()).partition(":")
        backend, chip = backend_of(kind), typed or None
    elif hasattr(target, "kind") and hasattr(target, "attrs"):
        backend = backend_of(target.kind.name)
        chip, cores = backend.from_tvm(target)
        threads = threads or cores
    else:
        raise InputError(
            f"target must be a name such as 'cpu', or a tvm.target.Target, not {target!r}."
        )
    if threads is not None and not backend.has_threads:
        raise InputError(f"threads applies to the CPU only. Leave it out for {backend.kind}.")
    return backend.kind, chip, threads


def with_devices(asked: Any, target: Target, python: Any) -> tuple[Target, Devices | None]:
    """The accelerators of that Python, or of this one if it has any, and their target."""
    accelerator = backend_of(target.kind).accelerator
    if accelerator is None or (python is None and not _may_reach(accelerator)):
        return target, None
    try:
        found, devices = accelerator.find(python and str(python))
    except InputError as error:
        # A Python that the user has named, or that has the vendor's package, is meant to work.
        if python or accelerator.route.package:
            raise
        logger.warning("Nothing will be measured. %s Or name another with --device-python.", error)
        return target, None
    if str(asked).count(":") == 2 and found.chip == target.chip and found.cores != target.cores:
        raise InputError(
            f"the target has {target.cores} cores, and the devices have {found.cores}. "
            f"Use --target {found}, which detects them."
        )
    if ":" not in str(asked) or found.chip == target.chip:
        devices.check()
        return found, devices
    if python is None:
        return target, None
    noun = accelerator.noun
    raise InputError(f"the target is {target}, and the {noun}s are {found}. Use --target {found}.")


def _may_reach(accelerator: Accelerator) -> bool:
    """Whether this machine has such a device, and this Python any package that it needs."""
    if not (route := accelerator.route).is_present():
        return False
    if route.package and not importlib.util.find_spec(route.package):
        logger.warning(
            "This machine has an %s, but this Python has no %s, so nothing will be measured. "
            "Name one that has it with --device-python.",
            route.noun,
            route.package,
        )
        return False
    return True


@contextmanager
def open_workers(devices: Devices | None, timeout_s: float | None) -> Iterator[Workers | None]:
    if devices is None:
        yield None
        return
    with scratch_folder() as folder:
        carry_code(folder)
        with closing(Workers(devices, folder, timeout_s)) as workers:
            yield workers
