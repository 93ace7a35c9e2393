"""`Setup`: what a user's options come to on this machine. It has the target and the folders."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from measure.device import RemoteBackend
from measure.workers.discovery import Devices
from nltsp.cost.models.files import resolve
from nltsp.errors import InputError, unknown
from nltsp.files import store_folder, user_path
from nltsp.ir.dtype import DType
from nltsp.ir.target import Target
from nltsp.runtime.cpu.operands import given_examples
from nltsp.runtime.input_sizes import example_point
from nltsp.schedule.sketch import Sketch
from tuner.artifacts.cpu.chips import label_of, labelled
from tuner.backends.backend import Backend
from tuner.backends.kinds import backend_of
from tuner.backends.targets import parse_target, resolve_fleet, with_devices
from tuner.graph.memory.goal import Goal
from tuner.importers.examples import listed_for, read_examples
from tuner.search.budget import Budget
from tuner.session.options import Options
from tuner.workloads.spec import parse_spec
from tuner.workloads.workload import Workload

_OPERATOR_SECONDS, _NETWORK_SECONDS = 60.0, 300.0
_FOR_NETWORKS = "--objective memory and --max-memory are for a network on the CPU. Leave them out."
_NO_PRECISION = "--precision is for a network on the CPU. Leave it out"
_PRECISIONS = dict.fromkeys(["float32", "fp32"]) | dict.fromkeys(
    ["bfloat16", "bf16"], DType.BFLOAT16
)


class FleetMember(NamedTuple):
    """One of a fleet's older chips, with its own export and that export's latency on this CPU."""

    label: str
    folder: Path
    latency_us: float | None


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The `options` as they were given, and those that had to be looked up.

    For a fleet, `target` is the best chip's, and `others` are the rest, best first. Once those
    have been tuned, they are its `members`.
    """

    options: Options
    target: Target
    out: Path
    store: Path | None
    model: str | Path
    devices: Devices | None = None
    bundle: Path | None = None
    memory: Goal | None = None
    remote: RemoteBackend | None = None
    precision: DType | None = None
    others: tuple[Target, ...] = ()
    members: tuple[FleetMember, ...] = ()
    # A caller that launches the kernels by itself has no torch, and may not take every sketch.
    uses_torch: bool = True
    admits: Callable[[Sketch], bool] = lambda sketch: True

    @staticmethod
    def of(
        options: Options,
        label: str = "",
        remote: RemoteBackend | None = None,
        exports: bool = False,
    ) -> Setup:
        """Find the target and its devices. The default folder is named for the `label`.

        Only a run that `exports` can be for a fleet.
        """
        python, bundle, devices = options.device_python, options.bundle, None
        target, *others = (
            [remote.target] if remote else resolve_fleet(options.target, options.threads)
        )
        if others and not exports:
            raise InputError(f"this tunes for one chip, and exports nothing. Use {target}.")
        backend = backend_of(target.kind)
        for option, value in (("--device-python", python), ("--bundle", bundle)):
            if value is not None and (backend.accelerator is None or (python and bundle)):
                other = "--bundle" if backend.accelerator else f"the {target.kind.upper()} target"
                raise InputError(f"{option} does not go with {other}. Leave one of them out.")
        if (memory := Goal.of(options.objective, options.max_memory)) and backend.linker is None:
            raise InputError(_FOR_NETWORKS)
        if (precision := _precision(options.precision)) and backend.linker is None:
            raise InputError(f"{_NO_PRECISION}.")
        if bundle is None and remote is None:
            target, devices = with_devices(options.target, target, python)
        default_out = Path("runs", f"{label}-{target.kind}-{target.chip}")
        return Setup(
            options=options,
            target=target,
            out=user_path(default_out if options.out is None else options.out),
            store=store_folder(options.store),
            model=resolve(options.model),
            devices=devices,
            bundle=None if bundle is None else user_path(bundle),
            memory=memory,
            remote=remote,
            precision=precision,
            others=tuple(others),
        )

    def files_of_others(self, names: Iterable[str]) -> list[str]:
        """The names that these files have for a fleet's older chips."""
        return [labelled(name, label_of(target)) for name in names for target in self.others]

    @property
    def seed(self) -> int:
        return int(self.options.seed or 0)

    @property
    def backend(self) -> Backend:
        return backend_of(self.target.kind)

    @property
    def has_devices(self) -> bool:
        """Whether there are real devices to measure on, other than this machine's CPU."""
        return bool(self.devices or self.remote)


@contextmanager
def open_remote(options: Options) -> Iterator[RemoteBackend | None]:
    """The cluster or the boards that the options name, or None."""
    cluster, rpc, python = options.cluster, options.rpc, options.device_python
    if options.cluster_device is not None and cluster is None:
        raise InputError("--cluster-device chooses among a cluster's nodes. Add --cluster.")
    places = {"--cluster": cluster, "--rpc": rpc, "--bundle": options.bundle}
    if len(named := [option for option, value in places.items() if value is not None]) > 1:
        raise InputError(f"{named[0]} does not go with {named[1]}. Leave one of them out.")
    kind, chip, threads = parse_target(options.target, options.threads)
    if (cluster or rpc) and chip and ("," in chip or chip == "all"):
        raise InputError(f"{named[0]} tunes for one chip. Name one in --target, or none.")
    if cluster is not None:
        from measure.cluster.backend import open_cluster
        from measure.cluster.hardware import HardwareRequest

        named_python = str(python) if python else None
        request = HardwareRequest(kind, chip, threads, options.cluster_device, named_python)
        with open_cluster(cluster, request) as remote:
            yield remote
    elif rpc is not None:
        if python is not None and backend_of(kind).accelerator is None:
            raise InputError(
                "--rpc tunes a board's CPU, and does not go with --device-python. Leave it out."
            )
        yield backend_of(kind).boards(rpc, chip, threads)
    else:
        yield None


def budget_of(options: Options, is_network: bool) -> Budget:
    """The budget of a run that starts now."""
    time, trials = options.time, options.trials
    default_s = _NETWORK_SECONDS if is_network else _OPERATOR_SECONDS
    seconds = time or (default_s if trials is None else math.inf)
    is_default = time is None and trials is None
    return Budget(seconds, math.inf if trials is None else trials, is_default=is_default)


def network_file(workload: Any) -> Path | None:
    """The path of the network's file that a workload names, or None for an operator."""
    if isinstance(workload, os.PathLike):
        return user_path(workload)
    if not isinstance(workload, str):
        return None
    text = workload.strip()
    return user_path(text) if re.search(r"\.[a-z][a-z0-9]*$", text, re.IGNORECASE) else None


def read_operator(
    given: Any, options: Options, remote: RemoteBackend | None = None
) -> tuple[Workload, Setup]:
    """The workload of a SPEC or a PrimFunc, and the setup for tuning it."""
    workload = _workload(given, options)
    if options.inputs is not None:
        tensors = workload.problem.inputs
        inputs = listed_for([tensor.name for tensor in tensors], read_examples(options.inputs))
        point = example_point(tensors, workload.ranges, inputs)
        examples = given_examples([tensor.at(point) for tensor in tensors], inputs)
        workload = replace(workload, problem=replace(workload.problem, examples=examples))
    if (setup := Setup.of(options, workload.label, remote, exports=True)).memory:
        raise InputError(_FOR_NETWORKS)
    if setup.precision:
        raise InputError(f"{_NO_PRECISION}; an operator takes dtype={setup.precision}.")
    return workload, setup


def _workload(workload: Any, options: Options) -> Workload:
    kind, memory_bytes = parse_target(options.target)[0], psutil.virtual_memory().available
    if isinstance(workload, str):
        if options.input_shape:
            raise InputError(
                "--input-shape is for a network's file. Give an operator's sizes in its SPEC."
            )
        return parse_spec(workload, backend_of(kind).default_dtype, memory_bytes)
    if type(workload).__module__.partition(".")[0] != "tvm":
        what = getattr(workload, "__qualname__", type(workload).__name__)
        raise InputError(
            f"{what} cannot be sent to a worker as a workload. Pass a SPEC such as 'conv2d:h=28', "
            "or a PrimFunc; if this is a function that makes one, call it."
        )
    from tuner.importers.prim_func import read_prim_func

    return read_prim_func(workload, options.input_shape, memory_bytes, options.inputs is not None)


def _precision(given: object) -> DType | None:
    """The type to lower products to, or None. It may be given as one of torch's types."""
    name = str(given or "float32").strip().lower().removeprefix("torch.")
    if name not in _PRECISIONS:
        raise unknown("precision", name, ["float32", "bfloat16"])
    return _PRECISIONS[name]
