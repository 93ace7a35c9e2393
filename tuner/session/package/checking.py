"""Check a package against the original.

Its layers are always checked, on the CPU, with every one of them left to torch. The package with
its kernels is then checked on the device, or in an interpreter if that does not take too long.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee

from measure.workers.pool import WorkerSpec
from nltsp.errors import InputError, TuningError
from nltsp.ir.sizes import Point
from tuner.session.checks.check import Mismatch, judge_on
from tuner.session.checks.flow import ValueFlow
from tuner.session.checks.probes import EXAMPLES, CheckInput, CheckInputs
from tuner.session.network.part import Subgraph
from tuner.session.package.building import BuiltPackage, PackageBuilder
from tuner.session.package.hosts import Host, HostedNetwork, HostError, in_this_process

# The inputs of one size that the package with its kernels gets, on a device.
_INPUTS = 4
# A walk through the layers, which a check may need, runs the network again.
_RUNS = 2
# About how often a whole check runs the network or the original, and the time that it always has.
_RUNS_OF_ALL, _LEAST_S = 30, 20.0


@dataclass(frozen=True)
class SizedCheck:
    """The part at one `point`, with a few inputs that its layers have passed on."""

    point: Point
    view: Subgraph
    inputs: Sequence[CheckInput]


@dataclass(frozen=True)
class KernelFault:
    """A task whose kernel fails inside the network, though it has passed by itself."""

    spec: str
    reason: str


def check_layers(
    part: Subgraph, in_torch: BuiltPackage, seed: int, seconds: float
) -> tuple[float, list[SizedCheck]]:
    """Check a package that has no kernels. Gives its greatest error, and the checks to repeat.

    A size at which all the inputs of a check would take over so many `seconds` gets its example.
    """
    host, worst, checks = in_this_process(in_torch), 0.0, list[SizedCheck]()
    for point, about, remedy in _points(part):
        try:
            view = part.at(point, runs_original=True)
        except InputError as error:
            if remedy:
                raise InputError(f"{about} fails. {remedy}") from error
            raise
        network, start = HostedNetwork(in_torch, host, point), time.monotonic()
        probes = [CheckInput(EXAMPLES, None, view.examples, view.expected)]
        verdict = judge_on(view, network, probes, are_all=False)
        is_quick = _RUNS_OF_ALL * (time.monotonic() - start) <= max(seconds, _LEAST_S)
        if is_quick and not isinstance(verdict, Mismatch):
            every, first = tee(CheckInputs(view, ValueFlow(view.layers), network, seed))
            probes = [*islice(first, _INPUTS)]
            del first
            verdict = judge_on(view, network, every)
        if isinstance(verdict, Mismatch):
            other = f"{about} gives only NaN, or other results than ours. {remedy}"
            raise TuningError(other if remedy else verdict.message)
        # The example comes after a random input, because its integers may all be alike.
        checks.append(SizedCheck(point, view, [*probes[1:2], probes[0], *probes[2:]]))
        worst = max(worst, verdict)
    return worst, checks


def _points(part: Subgraph) -> Iterator[tuple[Point, str, str]]:
    """Small sizes, the examples', and those where a dimension is empty, with words for those."""
    small = part.ranges.small_points(2) if part.ranges else []
    distinct = {repr(point): point for point in [*small, part.original.point]}
    yield from ((point, "", "") for point in distinct.values())
    for each, point in part.ranges.empty_points().items():
        name, _ = each.given
        yield point, f"where {name} is 0, the original", f"Start the range of {name} at 1."


def for_a_stand_in(
    builder: PackageBuilder, ours: Collection[str], checks: Sequence[SizedCheck], seconds: float
) -> tuple[WorkerSpec, list[SizedCheck]] | str:
    """A worker for the kernels and the checks that fit the time, or why there are none."""
    packager, chosen = builder.packager, list[SizedCheck]()
    spec = packager.stand_in([kernel.source for each in ours for kernel in builder.kernels[each]])
    if isinstance(spec, str):
        return spec
    for check in checks:
        layers = (layer for layer in check.view.layers if layer.task.unsized.spec in ours)
        needed_s = _RUNS * sum(
            packager.stand_in_seconds(
                builder.kernel_at(k.task.unsized.spec, k.sizes).program, k.task, builder.target
            )
            for k in layers
        )
        if needed_s <= seconds:
            seconds -= needed_s
            chosen.append(SizedCheck(check.point, check.view, check.inputs[:1]))
    return (spec, chosen) if chosen else f"that would take too long in {packager.stand_in_name}"


def check_kernels(
    package: BuiltPackage,
    opened: Callable[[BuiltPackage], Host],
    checks: Sequence[SizedCheck],
    ours: Collection[str],
) -> float | KernelFault:
    """The greatest error of the package with its kernels, or the kernel that is to blame."""
    host, worst = opened(package), 0.0
    for check in checks:
        try:
            verdict = judge_on(
                check.view, HostedNetwork(package, host, check.point), check.inputs, False
            )
        except HostError as error:
            if fault := fault_of(error, check.view, ours):
                return fault
            raise
        if isinstance(verdict, Mismatch):
            if verdict.kernel is None or verdict.kernel not in ours:
                raise TuningError(verdict.message)
            return KernelFault(verdict.kernel, "its kernel gives a wrong result inside the network")
        worst = max(worst, verdict)
    return worst


def fault_of(error: HostError, part: Subgraph, ours: Collection[str]) -> KernelFault | None:
    if error.layer is None or (spec := part.layers[error.layer].task.unsized.spec) not in ours:
        return None
    cause = error.failure.reason.split(": ", 2)[-1]
    return KernelFault(spec, f"its kernel fails inside the network ({cause:.200})")
