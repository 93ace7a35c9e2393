"""The hardware of each node, and the choice of a group of identical nodes to measure on."""

import os
import platform
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

from measure.kinds import device_kind
from measure.workers.discovery import Devices
from nltsp.errors import InputError
from nltsp.ir.chips.cpu import system_file
from nltsp.ir.target import Target


@dataclass(frozen=True)
class HardwareRequest:
    """The hardware that the user asked for. `device` is a part of a group's description."""

    kind: str
    chip: str | None = None
    threads: int | None = None
    device: str | None = None
    python: str | None = None


@dataclass(frozen=True)
class NodeHardware:
    """The hardware of one node: `count` devices of the `target`, or the `reason` that it has none.

    `cores` names the node's CPUs in a way that shows whether two nodes share a machine.
    """

    host: str
    release: str
    machine: str
    cores: frozenset[str]
    target: Target | None = None
    count: int = 0
    devices: Devices | None = None
    reason: str = ""


def release() -> str:
    return f"nltsp {version('nltsp')}"


def own_cores() -> frozenset[str]:
    machine = system_file("/proc/sys/kernel/random/boot_id") or socket.gethostname()
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else [0]
    return frozenset(f"{machine}/{cpu}" for cpu in cpus)


def survey(request: HardwareRequest, count: int) -> NodeHardware:
    """The hardware of this node. Ray gives it `count` devices of the requested kind."""
    bare = NodeHardware(socket.gethostname(), release(), platform.machine(), own_cores())
    try:
        if not count:
            raise InputError(f"Ray gives it no {resource_of(request.kind)}.")
        target, devices = device_kind(request.kind).survey(
            request.chip, request.threads, request.python, count
        )
        # All of a node's CPUs are one device.
        return replace(bare, target=target, count=count if devices else 1, devices=devices)
    except InputError as error:
        return replace(bare, reason=str(error))


def resource_of(kind: str) -> str:
    """Ray's name for the resource that this kind of device is."""
    return device_kind(kind).noun


def described(target: Target) -> str:
    return device_kind(target.kind).described(target)


def chosen_group(
    nodes: Sequence[NodeHardware], request: HardwareRequest, chip: str | None
) -> NodeHardware | str:
    """A node of the chosen group, or a message that says why no group fits.

    The group that is like this machine is preferred, and after it the largest.
    """
    sizes, first = Counter[Target](), dict[Target, NodeHardware]()
    for node in nodes:
        if node.target:
            like = next((t for t in first if t.identity == node.target.identity), node.target)
            sizes[like] += node.count
            first.setdefault(like, node)
    wanted = " ".join((request.device or "").lower().split())
    fitting = [t for t in sizes if chip in (None, t.chip) and wanted in described(t).lower()]
    if fitting:
        is_here = device_kind(request.kind).is_here
        return first[max(fitting, key=lambda t: (is_here(t), sizes[t], t.cores, described(t)))]
    groups = "".join(f"\n  {count} × {described(target)}" for target, count in sizes.items())
    if groups:
        return f"none of its devices fits --target and --cluster-device. It has:{groups}"
    reasons = {node.reason: node.host for node in nodes}
    said = "".join(f"\n  {host}: {reason}" for reason, host in reasons.items())
    return f"none of its nodes can measure for {request.kind}. Add one with `ray start`.{said}"
