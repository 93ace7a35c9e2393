"""The search space of a workload on a target: the sketches that the rules derive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from measure.ascend import estimate
from nltsp.codegen.triton.source import launches
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.runtime.cpu.interface import Interface
from nltsp.schedule.sketch import Candidate, Sketch
from tuner.algorithms import gemm, winograd
from tuner.algorithms.split_reduction import split_reductions
from tuner.backends.ascend import rules
from tuner.backends.cpu import rules as cpu
from tuner.backends.gpu.sketches import sketches as gpu_sketches
from tuner.backends.sketches import Sketches
from tuner.workloads.workload import Irregular, Workload

_LARGE_BYTES = 64 << 20


@dataclass(frozen=True)
class Space(Sketches):
    workload: Workload
    target: Target
    sketches: tuple[Sketch, ...]

    @staticmethod
    def of(
        workload: Workload, target: Target, use_winograd: bool = True, on_device: bool = True
    ) -> Space:
        if isinstance(workload.algorithm, Irregular):
            return Space(
                workload, target, _fallback(workload.algorithm, workload.problem.flops, target)
            )
        if target.kind == "ascend":
            return Space(
                workload, target, (*rules.sketches(workload.algorithm, target, on_device),)
            )
        if workload.problem.varying:
            raise InputError(
                f"a range of sizes can be tuned for Ascend only, not for {target}. Give one size."
            )
        if target.kind != "cpu":
            return Space(workload, target, (*gpu_sketches(workload.algorithm, target, on_device),))
        algorithms = _cpu_algorithms(workload.algorithm, target, use_winograd)
        found = [sketch for algorithm in algorithms for sketch in cpu.sketches(algorithm, target)]
        return Space(workload, target, _frugal(found, workload.problem.size_bytes))

    @property
    def spec(self) -> str:
        return self.workload.spec

    def by_estimate(self, guesses: Sequence[Candidate] = ()) -> list[Candidate]:
        """These and each sketch's default, the fastest first. Only Ascend has an estimate."""
        if self.target.kind != "ascend":
            return []
        every = {each.key: each for each in (*guesses, *(s.default for s in self.sketches))}
        timed = [
            (estimate.time_us(launches(each.program, self.target), self.target.chip), each)
            for each in every.values()
            if not each.excess() and isinstance(each.program, Nest)
        ]
        return [each for _, each in sorted(timed, key=lambda pair: pair[0])]


def _fallback(function: Irregular, flops: int, target: Target) -> tuple[Sketch, ...]:
    if target.kind != "cpu":
        raise InputError(
            f"this PrimFunc cannot be tuned for {target.kind}: {function.reason}. Use the CPU."
        )
    from tuner.backends.cpu import fallback

    return tuple(fallback.sketches(function, flops, target))


def _frugal(sketches: list[Sketch], tensors_bytes: int) -> tuple[Sketch, ...]:
    """Less any whose scratch would dwarf large tensors: it would be slow, and need the memory."""
    if tensors_bytes < _LARGE_BYTES:
        return tuple(sketches)
    programs = [sketch.default.program for sketch in sketches]
    scratch = [Interface.of(each).scratch if isinstance(each, Nest) else () for each in programs]
    sizes = [sum(tensor.size_bytes for tensor in each) for each in scratch]
    most = tensors_bytes + min(sizes)
    return tuple(sketch for sketch, size in zip(sketches, sizes, strict=True) if size <= most)


def _cpu_algorithms(direct: Algorithm, target: Target, use_winograd: bool) -> list[Algorithm]:
    """The likeliest first, for the default schedule is the first one's."""
    found = [*filter(None, [split_reductions(direct, target)])]
    for plain in (*gemm.weights_last(direct), direct):
        merged = gemm.merged_rows(plain)
        # As a plain matmul it can do all that it could before.
        found += (
            [merged] if merged and merged.name.endswith("matmul") else filter(None, [plain, merged])
        )
    return found + [*winograd.algorithms(direct)] * use_winograd
