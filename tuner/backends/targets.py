"""From what a user calls a target to its description, and to the device that stands for it."""

import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from measure.accelerators import named_target, target_of
from measure.ascend import tools
from measure.ascend.device import EstimatedDevice
from measure.checks.verify import Problem
from measure.cpu.device import CpuDevice
from measure.cpu.workers import CpuWorkers
from measure.device import Device
from measure.gpu.device import CompiledDevice
from measure.predicted import PredictedDevice
from measure.workers.carried import carry_code
from measure.workers.discovery import Devices
from measure.workers.remote import Workers
from measure.workers.remote_device import RemoteDevice
from measure.workers.routes import ROUTES
from nltsp.errors import InputError, check_number, unknown
from nltsp.ir.chips.cpu import CHIPS, cpu_target
from nltsp.ir.target import Target
from nltsp.runtime.gpu.compilers import CompilerMissingError, GpuCompiler
from nltsp.scratch import scratch_folder

logger = logging.getLogger(__name__)

DEFAULT_DTYPES = {"cpu": "float32", "cuda": "float32", "rocm": "float32", "ascend": "float16"}
# The LLVM feature that marks each of our chips.
_LLVM_FEATURES = {"avx512": "avx512bw", "avx2": "avx2", "sse4": "sse4.2", "neon": "neon"}


def resolve_target(target: Any, threads: int | None = None) -> Target:
    """What `target` leaves open is detected on this machine, or else has its default."""
    kind, chip, threads = parse_target(target, threads)
    return cpu_target(chip, threads) if kind == "cpu" else named_target(kind, chip)


def parse_target(target: Any, threads: int | None = None) -> tuple[str, str | None, int | None]:
    """The kind, chip and threads of `kind` or `kind:chip`, or of a `tvm.target.Target`."""
    check_number("threads", threads, 1, whole=True)
    if not isinstance(target, str):
        return _from_tvm(target, threads)
    kind, _, chip = "".join(target.lower().split()).partition(":")
    if kind in ("cpu", "llvm"):
        return "cpu", chip.replace("-", "") or None, threads
    if kind not in DEFAULT_DTYPES:
        raise unknown("target", kind, DEFAULT_DTYPES)
    if threads is not None:
        raise InputError(f"threads applies to the CPU only. Leave it out for {kind}.")
    return kind, chip or None, None


def _from_tvm(target: Any, threads: int | None) -> tuple[str, str | None, int | None]:
    if not hasattr(target, "kind") or not hasattr(target, "attrs"):
        raise InputError(
            f"target must be a name such as 'cpu', or a tvm.target.Target, not {target!r}."
        )
    if target.kind.name != "llvm":
        chip = target.attrs.get("arch", target.attrs.get("mcpu", ""))
        return parse_target(f"{target.kind.name}:{chip}", threads)
    from tvm.target.codegen import target_has_features

    chip = None
    if {"mcpu", "mattr"} & set(target.attrs):
        chip = next((c for c in CHIPS if target_has_features(_LLVM_FEATURES[c], target)), None)
        if chip is None:
            raise InputError(
                f"{target} has none of the vector units {', '.join(CHIPS)}. Set a newer mcpu."
            )
    cores = int(target.attrs.get("num-cores", 0))
    return "cpu", chip, threads or (cores if cores > 0 else None)


def with_devices(asked: Any, target: Target, python: Any) -> tuple[Target, Devices | None]:
    """The NPUs or GPUs of that Python, or of this one if it has any, and their target."""
    present = ROUTES[target.kind].is_present()
    if python is None and not (
        present and (target.is_gpu or importlib.util.find_spec("torch_npu"))
    ):
        if present:
            logger.warning(
                "This machine has an NPU, but this Python has no torch_npu, so nothing will be "
                "measured. Name one that has it with --device-python."
            )
        return target, None
    try:
        with scratch_folder() as folder:
            carry_code(folder)
            devices = Devices.find(str(python or sys.executable), target.kind, folder)
        found = target_of(devices)
    except InputError as error:
        if python or not target.is_gpu:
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
    noun = ROUTES[target.kind].noun
    raise InputError(f"the target is {target}, and the {noun}s are {found}. Use --target {found}.")


@contextmanager
def open_workers(devices: Devices | None, timeout_s: float | None) -> Iterator[Workers | None]:
    if devices is None:
        yield None
        return
    with scratch_folder() as folder:
        carry_code(folder)
        with closing(Workers(devices, folder, timeout_s)) as workers:
            yield workers


def open_device(
    problem: Problem,
    target: Target,
    workers: Workers | None,
    folder: Path,
    seed: int,
    timeout_s: float | None,
) -> Device[Any]:
    """Its workers start at once, and keep their files in `folder`."""
    if target.kind == "cpu":
        return CpuDevice(CpuWorkers([problem], target, folder, seed, timeout_s))
    if workers:
        return RemoteDevice(problem, target, workers, folder, seed)
    try:
        if target.is_gpu:
            return CompiledDevice(
                problem, target, GpuCompiler.find(target.chip, False), folder, seed
            )
        return EstimatedDevice(problem, target, tools.find(), folder, seed, timeout_s)
    except (tools.ToolsUnavailableError, CompilerMissingError) as error:
        logger.warning(
            "The kernel will be ranked by the cost model only, and not verified. %s", error
        )
        return PredictedDevice(problem, target)
