"""Fuse a step within a session, from the model to its package."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from measure.ascend import tools
from nltsp.errors import TuningError
from nltsp.ir.chips.ascend import cores_of
from nltsp.outcome import Source, Verified
from nltsp.scratch import scratch_folder
from tuner.backends.targets import open_workers
from tuner.session.folder import make_logs
from tuner.session.session import Session
from tuner.session.setup import Setup
from tuner.training.advisor import Advisor
from tuner.training.attention.rewriting import with_fused_attention
from tuner.training.candidates import FusionCandidate
from tuner.training.evidence.aligned import Aligned, aligned
from tuner.training.judging.costs import Cost, Costs
from tuner.training.judging.judge import Judge, KernelRefusedError
from tuner.training.judging.on_npu import OnNpu
from tuner.training.judging.rehearsal import rehearse
from tuner.training.judging.vendor_tools import VendorTools
from tuner.training.kernels.decomposer import Decomposer
from tuner.training.kernels.tiling import Tilings
from tuner.training.loop import FusionContext, fuse_graph
from tuner.training.recording.capture import CapturedStep, capture
from tuner.training.recording.model import TrainingModel
from tuner.training.recording.update import RecordedUpdate, capture_update
from tuner.training.update_loop import fuse_update
from tuner.training.writing import package
from tuner.training.writing.package import FusedStep
from tuner.training.writing.printing import Kernels

logger = logging.getLogger(__name__)

_CHECKS = {
    Verified.DEVICE: "Its kernels were checked on an NPU.",
    Verified.INTERPRETER: "Its kernels were checked in the vendor's interpreter, and on no NPU.",
}


@dataclass(frozen=True)
class Findings:
    """What fusing the step with its loss has found. `costs` are eager's and ours.

    `per_tensor` is how many more launches eager has if its optimizer takes one tensor at a time.
    `products` are eager's matmuls and their like.
    `wall_us` has eager's time and ours, if an NPU ran both.
    """

    package: Path
    candidates: list[FusionCandidate]
    evidence: Aligned | None
    costs: tuple[Cost, Cost]
    per_tensor: int
    products: Cost
    wall_us: tuple[float, float] | None
    source: Source
    verified: Verified
    is_rehearsed: bool
    kernels: int


def fuse(
    model: TrainingModel,
    session: Session,
    advisor: Advisor | None,
    told: Callable[[FusionCandidate], None] = lambda candidate: None,
) -> Findings:
    setup = session.setup
    package.check_folder(setup.out, fingerprint := package.fingerprint_of(model.module))
    numbers = itertools.count()
    whole, module = capture(model, numbers)
    pairs = zip(whole.tensors[::-1], whole.graph.gradients[::-1], strict=False)
    update = capture_update(model.optimizer, [t for t, gradient in pairs if gradient], numbers)
    make_logs(setup, [])
    with _device(setup) as device:
        decomposer, tilings = Decomposer(numbers), Tilings(session, device)
        try:
            evidence = aligned(model, whole, module, decomposer)
        except TuningError as error:
            logger.warning("There is no evidence from the GPU compiler: %s", error)
            evidence = None
        costs = Costs(tilings, decomposer, timed=isinstance(device, VendorTools))
        costs.prepare([*whole.eager, *whole.graph.ops, *module.graph.ops, *update.eager])
        judge = Judge(tilings, costs, device, setup.seed)
        cores = cores_of(setup.target)
        advice = functools.cache(advisor.propose) if advisor else None
        context = FusionContext(
            decomposer, judge, cores, evidence.places if evidence else {}, advice, told
        )
        step, candidates, wall_us = _settled(model, whole, module, update, context, device, tilings)
    verified = Verified.DEVICE if device.source is Source.MEASURED else Verified.INTERPRETER
    kernels = Kernels(tilings, update.numbers)
    with package.drafting(setup.out, fingerprint) as draft:
        about = setup.target.device, _CHECKS[verified], fingerprint
        package.write_package(draft, step, kernels, *about)
        is_rehearsed = rehearse(draft, step, kernels, model)
    return Findings(
        (setup.out / package.NAME).absolute(),
        candidates,
        evidence,
        _costs(step, costs),
        len(update.eager) - update.launches,
        costs.eager(op for op in whole.eager if op.is_product),
        wall_us if device.source is Source.MEASURED else None,
        Source.PREDICTED if device.source is Source.INTERPRETED else device.source,
        verified,
        is_rehearsed,
        len(kernels.kernels),
    )


@contextmanager
def _device(setup: Setup) -> Iterator[VendorTools | OnNpu]:
    with (
        scratch_folder() as folder,
        open_workers(setup.devices, setup.options.timeout) as workers,
    ):
        if workers:
            yield OnNpu(workers, setup.target, folder)
            return
        try:
            found = tools.find()
        except tools.ToolsUnavailableError as error:
            raise TuningError(f"with no NPU, nothing can check a kernel. {error}") from error
        with closing(VendorTools(found, setup.target, folder, setup.options.timeout)) as device:
            yield device


def _settled(
    model: TrainingModel,
    whole: CapturedStep,
    module: CapturedStep,
    update: RecordedUpdate,
    context: FusionContext,
    device: VendorTools | OnNpu,
    tilings: Tilings,
) -> tuple[FusedStep, list[FusionCandidate], tuple[float, float] | None]:
    """The step, planned again until all its launches hold. Known verdicts make that quick."""
    judge, quietly = context.judge, replace(context, told=lambda candidate: None)
    graph, attentions = with_fused_attention(whole, context)
    modules_graph, _ = with_fused_attention(module, quietly)
    while True:
        try:
            update_plan, update_candidates = fuse_update(update, context)
            plan, candidates = fuse_graph(graph, context)
            candidates = attentions + candidates + update_candidates
            alone, _ = fuse_graph(modules_graph, quietly)  # All but its ends are known by now.
            plan, alone = judge.launchable(plan), judge.launchable(alone)
            step = FusedStep(model, (whole, plan), (module, alone), (update, update_plan))
            if not isinstance(device, OnNpu):
                return step, candidates, None
            wall_us = _race(step, device, tilings)
            device.doubt_packs()
            plans = (plan, ()), (alone, ()), (update_plan, update.numbers)
            if all(judge.launchable(p, numbers).calls == p.calls for p, numbers in plans if p):
                return step, candidates, wall_us
        except KernelRefusedError as error:
            logger.warning("A kernel failed its last check, and is left out: %s", error)
        context = quietly


def _race(step: FusedStep, device: OnNpu, tilings: Tilings) -> tuple[float, float]:
    """The whole step on the NPU. The module alone runs too, to show that each pack does."""
    found = []
    for traced, plan in (step.module, step.step):
        calls = [call for each in plan.calls.values() for call in each]
        found.append(
            device.race(traced.eager, calls, plan.layouts, Kernels(tilings), plan.in_place)
        )
    update, update_plan = step.update
    found.append(device.race_update(update, update_plan, Kernels(tilings, update.numbers)))
    if failure := next((each for each in found if isinstance(each, str)), None):
        raise TuningError(f"the fused step failed on the NPU, so no package is written: {failure}")
    return float(found[1][0]) + float(found[2][0]), float(found[1][1]) + float(found[2][1])


def _costs(step: FusedStep, costs: Costs) -> tuple[Cost, Cost]:
    (traced, plan), (update, update_plan) = step.step, step.update
    seed = Cost(1)  # Autograd fills in the loss's own gradient.
    eager_update = costs.eager_update(update)
    after = seed if update_plan else seed + eager_update
    for each in filter(None, (plan, update_plan)):
        after += costs.of(call for calls in each.calls.values() for call in calls)
        after = sum((Cost(1, 0, 2 * new.size_bytes) for _, new in each.copied_back), after)
    return seed + costs.eager(traced.eager) + eager_update, after
