"""What each kind of target says of a kernel with no device: whether it fits, and how fast it is."""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from measure.ascend import tools as vendor_tools
from measure.ascend import tree_work
from measure.ascend.vendor_workers import vendor_spec
from nltsp.cost.paths import Floats, paths_of_trees
from nltsp.cost.priors.kernel_work import kernels_in
from nltsp.cost.scorer import Scorer
from nltsp.cpus import available_cpus
from nltsp.errors import byte_size
from nltsp.ir.chips.gpu import CHIPS, MAX_THREADS, figures_of
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Status
from nltsp.schedule.tree import Tree
from tuner.triton.reading.frontend import installed_backends, is_interpreted
from tuner.triton.reading.frontends import (
    MAX_WORKERS,
    FrontEnd,
    LastingPool,
    OwnFrontEnd,
    WorkerFrontEnd,
)
from tuner.triton.reading.launch import KernelCall, KernelLaunch, UserKernel
from tuner.triton.reading.reader import bound
from tuner.triton.targets import BACKENDS

logger = logging.getLogger(__name__)

_MAX_GRID = 65535  # along a GPU's second and third axes


class TreeJudge(Protocol):
    def costs(self, trees: Sequence[Tree]) -> Floats:
        """The logarithm of each tree's time, up to a constant."""

    def misfits(self, launches: Sequence[KernelLaunch], trees: Sequence[Tree]) -> list[str | None]:
        """For each launch, the reason that it surely cannot run, or None."""


@functools.cache
def judge_of(target: Target, model: str | Path) -> TreeJudge:
    is_estimated = target.kind == "ascend" and model == "pretrained"
    return AscendJudge(target) if is_estimated else ModelJudge(target, model)


class AscendJudge:
    """Our estimate of an Ascend's times, as for our own kernels."""

    def __init__(self, target: Target) -> None:
        self._chip = target.chip

    def costs(self, trees: Sequence[Tree]) -> Floats:
        return np.log([tree_work.tree_time_us(tree, self._chip) for tree in trees])

    def misfits(self, launches: Sequence[KernelLaunch], trees: Sequence[Tree]) -> list[str | None]:
        return [*map(tree_work.sure_overflow, trees)]


class ModelJudge:
    """The cost model's scores, and a GPU's limits."""

    def __init__(self, target: Target, model: str | Path) -> None:
        self._target, self._scorer = target, Scorer(target, model)

    def costs(self, trees: Sequence[Tree]) -> Floats:
        return -self._scorer.score(trees)

    def misfits(self, launches: Sequence[KernelLaunch], trees: Sequence[Tree]) -> list[str | None]:
        if self._target.kind == "ascend":
            return AscendJudge(self._target).misfits(launches, trees)
        chip, reasons = figures_of(self._target.chip), list[str | None]()
        found = kernels_in(paths_of_trees(trees), chip)
        assert found
        for launch, warps, shared in zip(
            launches, found[0].warps, found[0].least_shared_bytes, strict=True
        ):
            reasons.append(None)
            if warps * chip.lanes > MAX_THREADS:
                reasons[-1] = f"it has {warps * chip.lanes:g} threads, of at most {MAX_THREADS}"
            elif chip.kind == "cuda" and max(launch.grid[1:]) > _MAX_GRID:
                reasons[-1] = f"its grid, {launch.grid}, is over {_MAX_GRID} along a later axis"
            elif self._target.chip in CHIPS and shared > chip.shared_kib << 10:
                reasons[-1] = (
                    f"it needs {byte_size(shared)} of shared memory, of {chip.shared_kib} KiB"
                )
        return reasons


class VendorVerdicts:
    """The verdicts of Ascend's own compiler, up to its last stage, which needs the device's kit."""

    def __init__(self, tools: vendor_tools.Tools, chip: str) -> None:
        self._frontend = _worker_frontend("ascend", tools)
        spec = vendor_spec(tools, "VendorCompiler", chip)
        self._compilers = LastingPool(spec, min(available_cpus(), MAX_WORKERS))
        self._known: dict[Hashable, Failure | None] = {}

    def of(self, call: KernelCall, launches: Sequence[KernelLaunch]) -> list[Failure | None]:
        """For each launch None if it compiles. An overflow has the status `ILLEGAL`."""
        keys, new = [], {}
        for launch in launches:
            binding = bound(call, launch, is_exact=True)
            options = {n: v for n, v in launch.options.items() if not n.startswith("num_")}
            keys.append((call.kernel.function, binding.key, binding.aligned, *options.items()))
            if keys[-1] not in self._known:
                new[keys[-1]] = (binding.signature, binding.aligned), options
        texts = self._frontend.first_irs(call.kernel.function, [each[0] for each in new.values()])
        made = dict(zip(new, texts, strict=True))
        self._known |= {key: text for key, text in made.items() if isinstance(text, Failure)}
        calls = {key: (text, new[key][1]) for key, text in made.items() if isinstance(text, str)}
        verdicts = self._compilers.results("overflow_of", [*calls.values()])
        for key, verdict in zip(calls, verdicts, strict=True):
            self._known[key] = (
                Failure(Status.ILLEGAL, verdict) if isinstance(verdict, str) else verdict
            )
        return [self._known[key] for key in keys]


@functools.cache
def vendor_verdicts(target: Target) -> VendorVerdicts | None:
    """The vendor's verdicts for an Ascend, if its tools are installed."""
    if target.kind != "ascend":
        return None
    try:
        return VendorVerdicts(vendor_tools.find(), target.chip)
    except vendor_tools.ToolsUnavailableError as error:
        logger.warning("Only the plainest overflows are dropped. %s", error)
        return None


def frontend_for(kernel: UserKernel, target: Target) -> FrontEnd:
    """The front end that reads a kernel: the target's own if there is one, or else any."""
    backends = installed_backends()
    if target.kind == "ascend" and "ascend" not in backends and vendor_verdicts(target):
        return _worker_frontend("ascend", vendor_tools.find())
    backend = BACKENDS[target.kind] if BACKENDS[target.kind] in backends else "".join(backends[:1])
    return (
        _worker_frontend(backend, None) if is_interpreted(kernel.function) else OwnFrontEnd(backend)
    )


_worker_frontend = functools.cache(WorkerFrontEnd)
