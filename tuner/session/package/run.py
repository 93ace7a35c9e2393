"""Choose what a package leaves to torch, check it, and find its time."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nltsp.errors import TuningError
from nltsp.ir.sizes import Point, value_at
from nltsp.outcome import Outcome, Source, Status, Verified
from nltsp.runtime.arrays import Array
from nltsp.runtime.package.contents import PackageContents
from tuner.graph.layers import Layer
from tuner.report.results import PackageResult
from tuner.session.kernel_task import KernelJob
from tuner.session.network.part import Subgraph
from tuner.session.package.building import BuiltPackage, PackageBuilder
from tuner.session.package.checking import (
    KernelFault,
    SizedCheck,
    check_kernels,
    check_layers,
    fault_of,
    for_a_stand_in,
)
from tuner.session.package.costs import LayerCosts
from tuner.session.package.hosts import Host, HostedNetwork, HostError, WideProducts, in_a_worker
from tuner.session.ranges.anchors import anchors_of
from tuner.session.setup import Setup

logger = logging.getLogger(__name__)

_MAX_POINTS = 3
# An interpreter is given up after so many times as long as it was expected to take.
_PATIENCE = 10

# Each task's time at one size, for all its layers together, by its SPEC.
_Times = Mapping[str, float]


class MadePackage(NamedTuple):
    contents: PackageContents
    result: PackageResult


@dataclass(frozen=True)
class _Sized:
    part: Subgraph
    point: Point

    @cached_property
    def layers(self) -> list[Layer]:
        return self.part.layers_at(self.point)

    @cached_property
    def examples(self) -> Sequence[Array]:
        """Inputs that the network takes. Finding them may run the original."""
        return self.part.at(self.point).examples


def make_package(
    setup: Setup, part: Subgraph, jobs: Sequence[KernelJob], check_s: float
) -> MadePackage:
    """The package of a part whose tasks are tuned. Each of its checks may take `check_s`."""
    with ExitStack() as stack, WideProducts():  # type: ignore[no-untyped-call]
        return _Maker(setup, part, jobs, stack).made(check_s)


class _Maker:
    def __init__(
        self, setup: Setup, part: Subgraph, jobs: Sequence[KernelJob], stack: ExitStack
    ) -> None:
        packager, specs = setup.backend.packager, {layer.task.spec for layer in part.layers}
        assert packager
        self._setup, self._part, self._stack = setup, part, stack
        self._jobs = {job.workload.spec: job for job in jobs if job.workload.spec in specs}
        tasks = {spec: job.workload for spec, job in self._jobs.items()}
        variants = {spec: job.variants for spec, job in self._jobs.items() if job.result}
        self._builder = PackageBuilder(tasks, variants, setup.target, packager)
        self._left = {spec: _cause(job) for spec, job in self._jobs.items() if not job.result}
        self._prices = packager.prices(setup.target)
        self._costs = LayerCosts(self._builder, self._prices)
        self._sizes = [_Sized(part, point) for point in _timed_points(part)]
        self._on_device = stack.enter_context(in_a_worker(setup.devices)) if setup.devices else None
        self._measures = bool(setup.devices and setup.devices.source is Source.MEASURED)

    @property
    def _ours(self) -> list[str]:
        return [spec for spec in self._jobs if spec not in self._left]

    def made(self, check_s: float) -> MadePackage:
        in_torch = self._builder.build(self._part, ())
        error, checks = check_layers(self._part, in_torch, self._setup.seed, check_s)
        if self._measures and self._setup.uses_torch:
            theirs = self._measured(in_torch)
            del in_torch
            self._leave_the_slower(self._measured_kernels(), theirs, "measured")
        elif self._prices:
            del in_torch
            how = "estimated with the launches" if self._part.ranges else "estimated in a graph"
            ours, theirs = (
                [self._estimated(s.layers, x) for s in self._sizes] for x in (True, False)
            )
            self._leave_the_slower(ours, theirs, how)
        package, whole_error, checked = self._checked(checks, check_s)
        return self._finished(package, error if whole_error is None else whole_error, checked)

    def _estimated(self, layers: Sequence[Layer], is_ours: bool) -> _Times:
        """With ranges, most calls come at sizes that have no graph."""
        times = defaultdict[str, float](float)
        for layer in layers:
            spec = layer.task.unsized.spec
            cost = self._costs.of(layer, is_ours and spec not in self._left)
            times[spec] += cost.of_a_layer_us(is_replayed=not self._part.ranges)
        return times

    def _measured(self, package: BuiltPackage) -> list[_Times]:
        assert self._on_device
        host, found = self._on_device(package), list[_Times]()
        for sized in self._sizes:
            layers, times = sized.layers, defaultdict[str, float](float)
            timed = {layer.kind: at for at, layer in enumerate(layers)}
            network = HostedNetwork(package, host, sized.point)
            *_, each_us = network.times_us(sized.examples, [*timed.values()])
            by_kind = dict(zip(timed, each_us, strict=True))
            for layer in layers:
                times[layer.task.unsized.spec] += by_kind[layer.kind]
            found.append(times)
        return found

    def _measured_kernels(self) -> list[_Times]:
        while True:
            try:
                return self._measured(self._builder.build(self._part, self._ours))
            except HostError as error:
                if (fault := fault_of(error, self._part, self._ours)) is None:
                    raise
                self._give_up(fault)

    def _leave_the_slower(self, ours: Sequence[_Times], theirs: Sequence[_Times], how: str) -> None:
        """Each size counts alike, however long a call takes there."""
        wholes = [sum(times.values()) or 1 for times in ours]
        for spec in self._ours:
            gaps = [(a[spec] - b[spec]) / us for a, b, us in zip(ours, theirs, wholes, strict=True)]
            if sum(gaps) > 0:
                at, count = int(np.argmax(gaps)), self._jobs[spec].layers
                times = f"{theirs[at][spec] / count:,.1f} µs against {ours[at][spec] / count:,.1f}"
                self._left[spec] = f"torch is faster ({times}, {how})"

    def _give_up(self, fault: KernelFault) -> None:
        self._left[fault.spec] = fault.reason
        label = self._jobs[fault.spec].workload.label
        logger.warning("%s is left to torch: %s. Please report this.", label, fault.reason)

    def _checked(
        self, checks: Sequence[SizedCheck], check_s: float
    ) -> tuple[BuiltPackage, float | None, Verified | str]:
        """The package, its error, and where its kernels ran in it, or else why they did not."""
        opened: Callable[[BuiltPackage], Host] | None = self._on_device
        where = Verified.DEVICE if self._measures else Verified.INTERPRETER
        while True:
            package = self._builder.build(self._part, ours := self._ours)
            if opened is None:
                found = for_a_stand_in(self._builder, ours, checks, check_s) if ours else ""
                if isinstance(found, str):
                    return package, None, found or "it has none"
                opened = self._stack.enter_context(
                    in_a_worker(found[0], _PATIENCE * max(check_s, 6))
                )
                checks = found[1]
            try:
                verdict = check_kernels(package, opened, checks, ours)
            except TuningError as error:
                has_failed = isinstance(error, HostError) and error.failure.status is Status.TIMEOUT
                if self._on_device or not (has_failed or "could not start" in str(error)):
                    raise
                name = self._builder.packager.stand_in_name
                return (
                    package,
                    None,
                    f"{name} {'took too long' if has_failed else 'does not start'}",
                )
            if not isinstance(verdict, KernelFault):
                return package, verdict, where
            self._give_up(verdict)

    def _finished(
        self, package: BuiltPackage, error: float, checked: Verified | str
    ) -> MadePackage:
        sized, ours = self._sizes[len(self._sizes) // 2], self._ours
        cost = self._costs.whole(sized.layers, ours)
        eager = self._costs.eager(self._part.original.at(sized.point), sized.layers)
        source, times_us, graph_us = Source.PREDICTED, tuple[float, ...](), None
        layers_us: Sequence[float] = ()
        if self._measures and self._on_device:
            network = HostedNetwork(package, self._on_device(package), sized.point)
            whole_us, is_graph, layers_us = network.times_us(
                sized.examples, range(len(sized.layers))
            )
            source, times_us, graph_us = (
                Source.MEASURED,
                (whole_us,),
                whole_us if is_graph else None,
            )
        elif self._prices:
            source, times_us, graph_us = Source.ESTIMATED, (cost.call_us,), cost.device_us
            each = (self._costs.of(k, k.task.unsized.spec in ours) for k in sized.layers)
            layers_us = [own.device_us for own in each]
        alone = (job.result.record.outcome.verified for s in ours if (job := self._jobs[s]).result)
        # Kernels that have not run together are as sure as the least sure of them.
        weakest = max(alone, key=[*Verified].index, default=Verified.INTERPRETER)
        verified = checked if isinstance(checked, Verified) else weakest
        rounded = tuple(float(f"{time_us:.5g}") for time_us in times_us)
        outcome = Outcome(Status.OK, source, rounded, verified, error)
        contents = replace(
            package.contents, manifest=replace(package.contents.manifest, outcome=outcome)
        )
        result = PackageResult(
            outcome=outcome,
            point=sized.point,
            ranges=str(self._part.ranges),
            left=self._left,
            not_run="" if isinstance(checked, Verified) else checked,
            stand_in=self._builder.packager.stand_in_name,
            kernel_launches=cost.kernels,
            operator_launches=cost.operators,
            layers_us=layers_us,
            graph_us=graph_us,
            eager_launches=eager.operators if eager else None,
            eager_us=eager.call_us if eager and source is Source.ESTIMATED else None,
            eager_graph_us=eager.device_us if eager and source is Source.ESTIMATED else None,
            peak_bytes=contents.plan.peak_bytes(0),
            weights_bytes=contents.weights.size,
        )
        return MadePackage(contents, result)


def _cause(job: KernelJob) -> str:
    """Why a task has no kernel, without the remedy, which is for an operator's user."""
    return str(job.error).partition(". Use ")[0]


def _timed_points(part: Subgraph) -> list[Point]:
    """The sizes at which kernels and torch are compared, with the least work first."""
    if not (ranges := part.ranges):
        return [{}]
    work, usable = np.ones(len(ranges.points)), np.ones(len(ranges.points), bool)
    for layer in {layer.kind: layer for layer in part.layers}.values():
        problem = layer.task.problem
        work += ranges.values(value_at(problem.flops, layer.sizes))
        for tensor in problem.inputs + problem.outputs:
            usable &= ranges.values(value_at(tensor.size, layer.sizes)) > 0
    return anchors_of(ranges, work, usable, _MAX_POINTS)
