"""What a user asks for, checked. The command and the library both come through here."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from measure.arrays import Array
from measure.cpu.operands import Operand
from measure.remote import Devices
from nltsp.errors import InputError
from nltsp.files import cache_folder
from nltsp.models.files import resolve
from nltsp.target import Target
from tuner.budget import Budget
from tuner.targets import DEFAULT_DTYPES, resolve_target, with_devices
from tuner.workloads.spec import parse_spec
from tuner.workloads.workload import Workload

DEFAULT_SECONDS = 60.0

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Request:
    workload: Workload
    target: Target
    out: Path
    store: Path | None
    model: str | Path
    seed: int
    winograd: bool
    timeout_s: float | None
    devices: Devices | None = None
    bundle: Path | None = None

    @staticmethod
    def of(
        workload: Any,
        target: Any = "cpu",
        *,
        threads: int | None = None,
        seed: int = 0,
        out: PathLike | None = None,
        store: PathLike | None = "default",
        model: PathLike | None = None,
        winograd: bool = True,
        timeout: float | None = None,
        inputs: Sequence[Any] | None = None,
        device_python: PathLike | None = None,
        bundle: PathLike | None = None,
    ) -> Request:
        _check("threads", threads, 1, whole=True)
        _check("seed", seed, 0, whole=True)
        _check("timeout", timeout, 0.001, whole=False)
        machine = resolve_target(target, threads)
        task = _workload(workload, machine, inputs is not None)
        for option, value in (("--device-python", device_python), ("--bundle", bundle)):
            if value is not None and (machine.kind == "cpu" or (device_python and bundle)):
                other = "the CPU" if machine.kind == "cpu" else "--bundle"
                raise InputError(f"{option} does not go with {other}. Leave one of them out.")
        devices = None
        if machine.kind != "cpu" and bundle is None:
            machine, devices = with_devices(target, machine, device_python)
        if inputs is not None:
            task = replace(task, problem=replace(task.problem, examples=_examples(task, inputs)))
        folder = (
            Path("runs", f"{task.label}-{machine.kind}-{machine.chip}")
            if out is None
            else Path(out)
        )
        file = None if bundle is None else Path(bundle).expanduser()
        options = _store(store), resolve(model), int(seed or 0), winograd, timeout
        return Request(task, machine, folder.expanduser(), *options, devices, file)


def budget_of(time: float | None, trials: int | None) -> Budget:
    _check("time", time, 0.001, whole=False)
    _check("trials", trials, 0, whole=True)
    seconds = time or (DEFAULT_SECONDS if trials is None else math.inf)
    is_default = time is None and trials is None
    return Budget(seconds, math.inf if trials is None else trials, is_default=is_default)


def _check(name: str, value: Any, least: float, whole: bool) -> None:
    kind = numbers.Integral if whole else numbers.Real
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, kind) or not least <= float(value) < 2**63
    ):
        wanted = f"a whole number from {least} up" if whole else "a positive number of seconds"
        raise InputError(f"{name}={value!r} is impossible. Give {wanted}.")


def _workload(workload: Any, target: Target, has_examples: bool) -> Workload:
    memory_bytes = psutil.virtual_memory().available
    if isinstance(workload, str):
        return parse_spec(workload, DEFAULT_DTYPES[target.kind], memory_bytes)
    if type(workload).__module__.partition(".")[0] != "tvm":
        what = getattr(workload, "__qualname__", type(workload).__name__)
        raise InputError(
            f"{what} cannot be sent to a worker as a workload. Pass a SPEC such as 'conv2d:h=28', "
            "or a PrimFunc; if this is a function that makes one, call it."
        )
    from tuner.workloads.prim_func import from_prim_func

    return from_prim_func(workload, memory_bytes, has_examples)


def _examples(workload: Workload, inputs: Sequence[Any]) -> tuple[Array, ...]:
    wanted = workload.problem.inputs
    if not isinstance(inputs, list | tuple) or len(inputs) != len(wanted):
        names = ", ".join(tensor.name for tensor in wanted)
        raise InputError(f"inputs must be a list with an array for each of: {names}.")
    return tuple(Operand(t).dense(value) for t, value in zip(wanted, inputs, strict=True))


def _store(store: PathLike | None) -> Path | None:
    if store is None or str(store).lower() == "none":
        return None
    return cache_folder() / "store" if store == "default" else Path(store).expanduser()
