"""Whether a rewrite is legal, right and faster: by the vendor's tools, or on an NPU."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tuner.training.calls import Call, PackedLaunch, PassCalls
from tuner.training.judging.checking import RewriteChecker, run
from tuner.training.judging.costs import Costs
from tuner.training.judging.native import native_of
from tuner.training.judging.on_npu import OnNpu
from tuner.training.judging.vendor_tools import VendorTools
from tuner.training.kernels.tiling import Tilings
from tuner.training.ops import Phase
from tuner.training.recording.update import RecordedUpdate
from tuner.training.rewrite import Rewrite
from tuner.training.writing.printing import Kernels


class KernelRefusedError(Exception):
    """A kernel that was kept has failed in its final launch, and will not pass again."""


class Judge:
    def __init__(
        self, tilings: Tilings, costs: Costs, device: VendorTools | OnNpu, seed: int
    ) -> None:
        self._tilings, self.costs, self._device = tilings, costs, device
        self._checker = RewriteChecker(
            tilings, device if isinstance(device, VendorTools) else None, seed
        )
        self._refused: dict[str, str] = {}

    def illegality(self, rewrites: Sequence[Rewrite]) -> str:
        """Tune the rewrites' kernels. Returns why the compiler refuses one, or ""."""
        kernels = [each for rewrite in rewrites for each in rewrite.lowered.kernels]
        self._tilings.tune(kernels, legally=True)
        reasons = (self._refused.get(k.fingerprint) or self._tilings.failure(k) for k in kernels)
        return next(filter(None, reasons), "")

    def times_us(self, rewrite: Rewrite, launches: int | None = None) -> tuple[float, float] | str:
        """The times of the eager operators and of the rewrite, or why the rewrite did not run.

        `launches` are those that it adds, if it shares some with others.
        """
        if isinstance(self._device, OnNpu):
            return self._device.times_us(rewrite, Kernels(self._tilings))
        fused = self.costs.of(rewrite.launches)
        fused = fused if launches is None else fused.in_launches(launches)
        return self.costs.of(rewrite.members).both_us, fused.both_us

    def update_times_us(self, update: RecordedUpdate, plan: PassCalls) -> tuple[float, float] | str:
        if isinstance(self._device, OnNpu):
            return self._device.race_update(update, plan, Kernels(self._tilings, update.numbers))
        eager, ours = self.costs.eager_update(update), self.costs.of(plan.calls[Phase.UPDATE])
        return eager.both_us, ours.both_us

    def wrongness(self, rewrite: Rewrite, numbers: Collection[int] = ()) -> str:
        complaint = self._checker.complaint(rewrite, numbers)
        if complaint or not isinstance(self._device, OnNpu):
            return complaint
        return self._device.complaint(rewrite, Kernels(self._tilings, numbers))

    def with_native(self, rewrite: Rewrite) -> Rewrite:
        """The rewrite with the vendor's operator, if one matches and is not measured slower."""
        kernels = Kernels(self._tilings)
        native = native_of(
            rewrite,
            lambda: self._checker.inputs(rewrite, positive=False),
            lambda inputs: run(rewrite, rewrite.ops, inputs, kernels),
        )
        theirs = replace(rewrite, native=native)
        if native and isinstance(self._device, OnNpu):
            times = [self._device.times_us(each, kernels) for each in (theirs, rewrite)]
            if isinstance(times[0], str) or self._device.complaint(theirs, kernels):
                return rewrite
            return theirs if isinstance(times[1], str) or times[0][1] <= times[1][1] else rewrite
        return theirs

    def launchable(self, plan: PassCalls, numbers: Collection[int] = ()) -> PassCalls:
        """The plan with failing packs cut in two. A lone kernel raises `KernelRefusedError`."""
        own = {phase: self._launchable(calls, plan, numbers) for phase, calls in plan.calls.items()}
        return replace(plan, calls=own)

    def _launchable(
        self, calls: Sequence[Call], plan: PassCalls, numbers: Collection[int]
    ) -> list[Call]:
        packs = [call for call in calls if isinstance(call, PackedLaunch)]
        refusals = dict(zip(packs, self._refusals(packs, plan, numbers), strict=True))
        found: list[Call] = []
        for call in calls:
            if not isinstance(call, PackedLaunch) or not refusals[call]:
                found.append(call)
            elif (half := len(call.kernels) // 2) == 0:
                self._refused[call.kernels[0].fingerprint] = refusals[call]
                raise KernelRefusedError(refusals[call])
            else:
                halves = PackedLaunch(call.kernels[:half]), PackedLaunch(call.kernels[half:])
                found += self._launchable(halves, plan, numbers)
        return found

    def _refusals(
        self, packs: Sequence[PackedLaunch], plan: PassCalls, numbers: Collection[int]
    ) -> list[str]:
        """Why the compiler refuses each pack or, on an NPU, why its values are wrong."""
        if isinstance(self._device, OnNpu):
            return self._device.pack_complaints(packs, plan, self._tilings, numbers)
        kernels = Kernels(self._tilings, numbers)
        own = [kernels.of(pack, plan.in_place)[0] for pack in packs]
        # A kernel that has one member, and takes no numbers, has been compiled as it is.
        new = {k.name: k for k in own if k.text or "number" in k.types}
        found = zip(new, self._device.pack_refusals([*new.values()]), strict=True)
        reasons = {name: refusal.reason for name, refusal in found if refusal}
        return [reasons.get(kernel.name, "") for kernel in own]
