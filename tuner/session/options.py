"""What a user asks for, checked. The command and the library both come through here."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from measure.device import RemoteBackend
from measure.workers.discovery import Devices
from nltsp.cost.models.files import resolve
from nltsp.errors import InputError, check_number
from nltsp.files import cache_folder, user_path
from nltsp.ir.target import Target
from nltsp.runtime.cpu.operands import given_examples
from tuner.backends.backend import Backend
from tuner.backends.kinds import backend_of
from tuner.backends.targets import parse_target, resolve_target, with_devices
from tuner.graph.memory.goal import Goal
from tuner.search.budget import Budget
from tuner.workloads.spec import parse_spec
from tuner.workloads.workload import Workload

_OPERATOR_SECONDS, _NETWORK_SECONDS = 60.0, 300.0
_FOR_NETWORKS = "--objective memory and --max-memory are for a network on the CPU. Leave them out."

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Options:
    """All but what is to be tuned."""

    target: Target
    out: Path
    store: Path | None
    model: str | Path
    seed: int
    winograd: bool
    timeout_s: float | None
    devices: Devices | None = None
    bundle: Path | None = None
    memory: Goal | None = None
    site: RemoteBackend | None = None

    @property
    def backend(self) -> Backend:
        return backend_of(self.target.kind)

    @property
    def has_devices(self) -> bool:
        """Whether there are real ones to measure on, other than this machine's CPU."""
        return bool(self.devices or self.site)

    def for_workload(self, workload: Workload) -> Request:
        return Request(workload=workload, **vars(self))


@dataclass(frozen=True, kw_only=True)
class Request(Options):
    workload: Workload


def request_of(
    workload: Any, target: Any, inputs: Sequence[Any] | None, input_shape: Any, **options: Any
) -> Request:
    if input_shape:
        raise InputError(
            "--input-shape is for a network's file. Give an operator's sizes in its SPEC."
        )
    task = _workload(workload, parse_target(target)[0], inputs is not None)
    if inputs is not None:
        examples = given_examples(task.problem.inputs, inputs)
        task = replace(task, problem=replace(task.problem, examples=examples))
    if (request := options_of(task.label, target, **options).for_workload(task)).memory:
        raise InputError(_FOR_NETWORKS)
    return request


def options_of(
    label: str,
    target: Any = "cpu",
    *,
    threads: int | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    store: PathLike | None = "default",
    model: PathLike | None = None,
    winograd: bool = True,
    timeout: float | None = None,
    device_python: PathLike | None = None,
    bundle: PathLike | None = None,
    objective: str = "latency",
    max_memory: int | str | None = None,
    site: RemoteBackend | None = None,
) -> Options:
    """Without `out`, the folder is named for the `label`."""
    check_number("seed", seed, 0, whole=True)
    check_number("timeout", timeout, 0.001, whole=False)
    machine, devices = site.target if site else resolve_target(target, threads), None
    backend = backend_of(machine.kind)
    for option, value in (("--device-python", device_python), ("--bundle", bundle)):
        if value is not None and (backend.accelerator is None or (device_python and bundle)):
            other = "--bundle" if backend.accelerator else f"the {machine.kind.upper()} target"
            raise InputError(f"{option} does not go with {other}. Leave one of them out.")
    if (memory := Goal.of(objective, max_memory)) and backend.linker is None:
        raise InputError(_FOR_NETWORKS)
    if bundle is None and site is None:
        machine, devices = with_devices(target, machine, device_python)
    folder = Path("runs", f"{label}-{machine.kind}-{machine.chip}") if out is None else Path(out)
    return Options(
        target=machine,
        out=user_path(folder),
        store=_store(store),
        model=resolve(model),
        seed=int(seed or 0),
        winograd=winograd,
        timeout_s=timeout,
        devices=devices,
        bundle=None if bundle is None else user_path(bundle),
        memory=memory,
        site=site,
    )


def network_file(workload: Any) -> Path | None:
    """The path, if that is what the workload is."""
    if isinstance(workload, os.PathLike):
        return user_path(workload)
    if not isinstance(workload, str):
        return None
    text = workload.strip()
    return user_path(text) if re.search(r"\.[a-z][a-z0-9]*$", text, re.IGNORECASE) else None


def budget_of(time: float | None, trials: int | None, is_network: bool = False) -> Budget:
    check_number("time", time, 0.001, whole=False)
    check_number("trials", trials, 0, whole=True)
    default_s = _NETWORK_SECONDS if is_network else _OPERATOR_SECONDS
    seconds = time or (default_s if trials is None else math.inf)
    is_default = time is None and trials is None
    return Budget(seconds, math.inf if trials is None else trials, is_default=is_default)


def _workload(workload: Any, kind: str, has_examples: bool) -> Workload:
    memory_bytes = psutil.virtual_memory().available
    if isinstance(workload, str):
        return parse_spec(workload, backend_of(kind).default_dtype, memory_bytes)
    if type(workload).__module__.partition(".")[0] != "tvm":
        what = getattr(workload, "__qualname__", type(workload).__name__)
        raise InputError(
            f"{what} cannot be sent to a worker as a workload. Pass a SPEC such as 'conv2d:h=28', "
            "or a PrimFunc; if this is a function that makes one, call it."
        )
    from tuner.workloads.tir.prim_func import from_prim_func

    return from_prim_func(workload, memory_bytes, has_examples)


def _store(store: PathLike | None) -> Path | None:
    if store is None or str(store).lower() == "none":
        return None
    return cache_folder() / "store" if store == "default" else user_path(store)
