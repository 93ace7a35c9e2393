"""Trials on real NPUs. Each is a small package, which a worker imports. None has run on one."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from measure.checks.verify import ERROR_LIMITS
from measure.workers.remote import Workers
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Outcome, Status
from tuner.training.calls import Call, PackedLaunch, PassCalls, inputs_of
from tuner.training.kernels.fused_kernel import FusedKernel
from tuner.training.ops import Op, Phase, View, integer_bound
from tuner.training.recording.update import RecordedUpdate
from tuner.training.rewrite import Rewrite
from tuner.training.writing.package import write_code
from tuner.training.writing.printing import Function, Kernels, Programs


@dataclass(frozen=True)
class _One:
    target: Target
    nest: Nest

    def program(self, fused: FusedKernel) -> Nest:
        return self.nest


class OnNpu:
    def __init__(self, workers: Workers, target: Target, folder: Path) -> None:
        self._workers, self._target, self._folder = workers, target, folder
        self.source = workers.devices.source
        self._known: dict[tuple[str, str, str], Any] = {}
        self._packs: dict[Any, str] = {}

    def time(self, programs: Sequence[tuple[FusedKernel, Nest]]) -> Iterator[tuple[int, Outcome]]:
        """Time each tiling. Only the fastest is checked later, with the rest of its rewrite."""
        folders = []
        for fused, program in programs:
            own = {
                b: View.dense(b, each.dtype, [int(each.size)]) for b, each in fused.arrays.items()
            }
            kernels = Kernels(_One(self._target, program))
            folders.append(self._write({"fused": [PackedLaunch((fused,))]}, own, kernels))
        for at, result in self._workers.trials(folders, "kernel_times_us"):
            if isinstance(result, Failure):
                yield at, Outcome(result.status, self.source, reason=result.reason)
            else:
                times_us = tuple(float(f"{time_us:.5g}") for time_us in result)
                yield at, Outcome(Status.OK, self.source, times_us)

    def refusals(self, programs: Sequence[Nest]) -> list[Outcome | None]:
        return [None] * len(programs)

    def times_us(self, rewrite: Rewrite, kernels: Kernels) -> tuple[float, float] | str:
        key = "time", rewrite.key, str(rewrite.native)
        if key not in self._known:
            self._known[key] = self.race(
                rewrite.members, rewrite.launches, rewrite.layouts, kernels
            )
        return self._known[key]  # type: ignore[no-any-return]

    def race(
        self,
        eager: Sequence[Call],
        fused: Sequence[Call],
        layouts: Mapping[int, View],
        kernels: Kernels,
        in_place: Mapping[int, int] | None = None,
    ) -> tuple[float, float] | str:
        """The wall-clock times of the eager and the fused calls, or why one did not run.

        Checks of values are left out, because random inputs would fail them.
        """
        sides = {"eager": eager, "fused": fused}
        steps = {name: [call for call in calls if call.writes] for name, calls in sides.items()}
        folder = self._write(steps, layouts, kernels, in_place=in_place)
        result = self._trial(folder, "wall_times_us", kernels)
        return result.reason if isinstance(result, Failure) else (result[0], result[1])

    def race_update(
        self, update: RecordedUpdate, plan: PassCalls | None, kernels: Kernels
    ) -> tuple[float, float] | str:
        """`race` for the optimizer's update. Without a plan, both sides are eager's."""
        if not update.together and not plan:
            return 0.0, 0.0
        views = (view for op in update.together for view in (*op.operands, *op.made))
        layouts = {view.buffer: view for view in views} | (plan.layouts if plan else {})
        calls = plan.calls[Phase.UPDATE] if plan else update.together
        return self.race(update.together, calls, layouts, kernels, plan.in_place if plan else None)

    def complaint(self, rewrite: Rewrite, kernels: Kernels) -> str:
        """Why a rewrite is wrong on the NPU, or "". Each kernel is launched alone."""
        key = "check", rewrite.key, str(rewrite.native)
        if key not in self._known:
            steps: dict[str, Sequence[Call]] = {"right": rewrite.ops, "fused": rewrite.calls}
            folder = self._write(steps, rewrite.layouts, kernels, rewrite.wanted, wide=True)
            self._known[key] = _reason(self._trial(folder, "complaint", kernels))
        return str(self._known[key])

    def pack_complaints(
        self,
        packs: Sequence[PackedLaunch],
        plan: PassCalls,
        programs: Programs,
        numbers: Collection[int],
    ) -> list[str]:
        """Why each pack fails as the plan launches it, or "". Like packs are tried once."""
        keys, folders, most = [], {}, 0
        for pack in packs:
            kernel, _ = (kernels := Kernels(programs, numbers)).of(pack, plan.in_place)
            keys.append(
                key := (*(k.fingerprint for k in pack.kernels), kernel.places, kernel.types)
            )
            if key not in self._packs and key not in folders:
                steps = {
                    "right": [PackedLaunch((fused,)) for fused in pack.kernels],
                    "fused": [pack],
                }
                wanted = [*dict.fromkeys(pack.writes)]
                folders[key] = self._write(steps, plan.layouts, kernels, wanted, plan.in_place)
                most = max(most, len(kernels.kernels))
        for at, result in self._workers.trials([*folders.values()], "pack_complaint", most):
            self._packs[[*folders][at]] = _reason(result)
        return [self._packs[key] for key in keys]

    def doubt_packs(self) -> None:
        """Forget which packs have passed, so that they are tried again."""
        self._packs = {key: reason for key, reason in self._packs.items() if reason}

    def _trial(self, folder: Path, function: str, kernels: Kernels) -> Any:
        return dict(self._workers.trials([folder], function, len(kernels.kernels)))[0]

    def _write(
        self,
        steps: Mapping[str, Sequence[Call]],
        layouts: Mapping[int, View],
        kernels: Kernels,
        wanted: Sequence[int] = (),
        in_place: Mapping[int, int] | None = None,
        wide: bool = False,
    ) -> Path:
        """Write a trial's package. Only `fused` works `in_place`, and only `right` is `wide`."""
        texts, inputs, results = [], {}, [layouts[buffer] for buffer in wanted]
        written = {buffer for call in steps["fused"] for buffer in call.writes}
        taken = {new: old for new, old in (in_place or {}).items() if new in written}
        for name, calls in steps.items():
            own = [layouts[buffer] for buffer in (*inputs_of(calls), *taken.values())]
            inputs[name] = {v.buffer: (v.shape, v.strides, getattr(torch, v.dtype)) for v in own}
            function = Function(
                layouts, kernels, taken if name == "fused" else None, wide and name == "right"
            )
            texts.append(function.text(name, [*inputs[name]], calls, results, wanted))
        ops = [call for calls in steps.values() for call in calls if isinstance(call, Op)]
        touched = [buffer for own in inputs.values() for buffer in (*own, *wanted)]
        narrowest = max((ERROR_LIMITS.get(layouts[b].dtype, 0) for b in touched), default=0)
        constants = {
            "INPUTS": inputs,
            "NUMBERS": [*kernels.numbers],
            "OVERWRITTEN": [*taken.values()],
            "BOUND": integer_bound(ops),
            "LIMITS": [max(narrowest, 2 * ERROR_LIMITS["float32"])] * len(wanted),
        }
        texts += [
            f"{key} = {Function({}, kernels).value(value)}" for key, value in constants.items()
        ]
        folder = Path(tempfile.mkdtemp(prefix="trial_", dir=self._folder))
        write_code(folder, texts, kernels, "samples", "trial")
        return folder


def _reason(result: Any) -> str:
    return result.reason if isinstance(result, Failure) else str(result)
