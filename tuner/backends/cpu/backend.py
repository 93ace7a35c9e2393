"""The CPU's backend: kernels are libraries, built through TVM and called with numpy alone."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.cpu import CHIPS, cpu_target, runnable_chips
from nltsp.ir.program import Program
from nltsp.ir.target import Target
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.library import Library, open_library
from nltsp.runtime.cpu.operands import Operand
from nltsp.runtime.input_sizes import shape_of
from tuner.algorithms import winograd
from tuner.backends.backend import Backend, RuleOptions
from tuner.backends.cpu.winograd.summation import Chooser, filters_of, is_harmless
from tuner.backends.exported import (
    LIBRARY,
    WINOGRAD_LIBRARY,
    Built,
    Export,
    Interface,
    LoadedKernel,
    SourceKernel,
    StoredKernel,
    Winners,
    Winograd,
)

if TYPE_CHECKING:
    from measure.checks.verify import Problem
    from measure.device import Device, DeviceGroup, DeviceSettings, RemoteBackend
    from nltsp.schedule.sketch import Sketch
    from tuner.backends.roles import Linker
    from tuner.backends.sketches import Recipe
    from tuner.workloads.workload import Irregular

# The LLVM feature that marks each of our chips.
_LLVM_FEATURES = {"avx512": "avx512bw", "avx2": "avx2", "sse4": "sse4.2", "neon": "neon"}


class CpuBackend(Backend):
    kernel_files, other_files = (LIBRARY,), (WINOGRAD_LIBRARY,)
    has_threads = True

    def target(self, chip: str | None, threads: int | None) -> Target:
        return cpu_target(chip, threads)

    def fleet(self, chips: str | None, threads: int | None) -> list[Target]:
        """`chips` has commas between them. `all` is every chip that this CPU can run."""
        typed = [each.removeprefix(f"{self.kind}:") for each in (chips or "").split(",") if each]
        named: Sequence[str | None] = typed if typed else [None]
        named = [None, *runnable_chips()] if typed == ["all"] else named
        targets = dict.fromkeys(self.target(chip, threads) for chip in named)
        return sorted(targets, key=lambda each: ([*CHIPS].index(each.chip), -len(each.features)))

    def from_tvm(self, target: Any) -> tuple[str | None, int | None]:
        from tvm.target.codegen import target_has_features

        chip = None
        if {"mcpu", "mattr"} & set(target.attrs):
            chip = next((c for c in CHIPS if target_has_features(_LLVM_FEATURES[c], target)), None)
            if chip is None:
                raise InputError(
                    f"{target} has none of the vector units {', '.join(CHIPS)}. Set a newer mcpu."
                )
            extras = CHIPS[chip].extras.items()
            chip = "+".join([chip, *(n for n, e in extras if target_has_features(e.llvm, target))])
        cores = int(target.attrs.get("num-cores", 0))
        return chip, cores if cores > 0 else None

    def sketches(
        self, algorithm: Algorithm, problem: Problem, target: Target, options: RuleOptions
    ) -> Iterable[Sketch]:
        return [each.derive() for each in self.recipes(algorithm, problem, target, options)]

    def recipes(
        self, algorithm: Algorithm, problem: Problem, target: Target, options: RuleOptions
    ) -> Iterable[Recipe]:
        from tuner.backends.cpu.space import recipes

        return recipes(algorithm, target, options, problem.size_bytes)

    def irregular_sketches(
        self, function: Irregular, problem: Problem, target: Target
    ) -> Iterable[Sketch]:
        from tuner.backends.cpu import fallback

        return fallback.sketches(function, problem.flops, target)

    def devices(
        self, problems: Sequence[Problem], target: Target, settings: DeviceSettings
    ) -> DeviceGroup:
        from measure.cpu.device import CpuDevices
        from measure.cpu.workers import CpuWorkers

        return CpuDevices(CpuWorkers(problems, target, settings))

    def boards(self, address: object, chip: str | None, threads: int | None) -> RemoteBackend:
        from measure.rpc.backend import BoardBackend

        return BoardBackend(address, chip, threads)

    @property
    def linker(self) -> Linker:
        from tuner.backends.cpu.linker import CpuLinker

        return CpuLinker()

    def built(self, device: Device[Any], program: Program) -> Built:
        from measure.device import Links

        assert isinstance(device, Links)
        library = device.library(program)
        return Built(library.content, library.plan)

    def export(self, winners: Winners) -> Export:
        """Where the winner sums by Winograd, the first file is the plain kernel's."""
        workload, plain = winners.workload, winners.plain

        def interface(built: Built | None) -> Interface:
            assert built and built.plan
            return Interface.of(workload.plan_from(built.plan))

        fast, direct = winners.linked or winners.best.built, workload.algorithm
        assert fast
        if plain is None:
            return Export({LIBRARY: fast.content}, interface(fast))
        filters = filters_of(direct) if isinstance(direct, Algorithm) else None
        assert plain.built and filters
        sha256 = hashlib.sha256(fast.content).hexdigest()
        files = {LIBRARY: plain.built.content, WINOGRAD_LIBRARY: fast.content}
        families = {each.record.sketch.partition("/")[0] for each, _ in winners.ranked(0)}
        used = tuple(
            name for name in winograd.NAMES.values() if name in families and workload.ranges
        )
        other = Winograd(sha256, interface(fast), filters, plain.record, used)
        return Export(files, interface(plain.built), other)

    def load(self, stored: StoredKernel) -> LoadedKernel:
        def opened(name: str, interface: Interface) -> Library:
            handle = open_library(stored.contents[name], stored.record.target, stored.threads)
            return Library(handle, interface.plan(stored.inputs, stored.outputs))

        if stored.interface is None:
            raise InputError(
                f"nothing in {stored.folder} says how to call {LIBRARY}. "
                "Tune again with that --out and --trials 0."
            )
        library, family = opened(LIBRARY, stored.interface), stored.record.sketch.partition("/")[0]
        callee = Callee(library)
        if other := stored.winograd:
            suits = functools.partial(is_harmless, other.algorithms or [family], other.filters)
            return Chooser(stored, opened(WINOGRAD_LIBRARY, other.interface), callee, suits)
        if family in winograd.NAMES.values():
            # It imports every workload.
            from tuner.backends.cpu.winograd.format_1 import with_a_stand_in

            return with_a_stand_in(stored, library)
        return (
            _WithoutWeights(stored, callee)
            if library.plan.ranges and not stored.constants
            else callee
        )


class _WithoutWeights(SourceKernel):
    """A kernel for a range of sizes, whose fixed inputs help to give each call its sizes."""

    def __init__(self, stored: StoredKernel, callee: Callee) -> None:
        super().__init__(stored)
        self._call = callee.unbound()

    def run(self, inputs: Sequence[Any], out: Any) -> Any:
        return self._call(*inputs, out=out)

    def kept(self, tensor: Tensor, value: Any) -> Any:
        return Operand(replace(tensor, shape=shape_of(value))).dense(value).copy()
