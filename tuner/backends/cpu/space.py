"""The algorithms that are tried on a CPU, and the sketches of them all."""

from dataclasses import replace

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.runtime.planning import plan_of
from nltsp.schedule.sketch import Sketch
from tuner.algorithms import gemm, winograd
from tuner.algorithms.one_pass import one_pass
from tuner.algorithms.split_reduction import split_reductions
from tuner.backends.cpu import rules

_LARGE_BYTES = 64 << 20


def sketches(
    direct: Algorithm, target: Target, use_winograd: bool, tensors_bytes: int
) -> tuple[Sketch, ...]:
    algorithms = _algorithms(direct, target)
    if use_winograd:
        algorithms += winograd.algorithms(direct)
    found = [sketch for algorithm in algorithms for sketch in rules.sketches(algorithm, target)]
    return tuple(found) if direct.dimensions else _frugal(found, tensors_bytes)


def _frugal(sketches: list[Sketch], tensors_bytes: int) -> tuple[Sketch, ...]:
    """The sketches, without those whose scratch would dwarf large tensors and so be slow."""
    if tensors_bytes < _LARGE_BYTES:
        return tuple(sketches)
    programs = [sketch.default.program for sketch in sketches]
    scratch = [plan_of(each).scratch if isinstance(each, Nest) else () for each in programs]
    sizes = [sum(tensor.size_bytes for tensor in each) for each in scratch]
    most = tensors_bytes + min(sizes)
    return tuple(sketch for sketch, size in zip(sketches, sizes, strict=True) if size <= most)


def _algorithms(direct: Algorithm, target: Target) -> list[Algorithm]:
    """The algorithms other than Winograd's. The likeliest is first, and gives the default."""
    found = [*filter(None, [split_reductions(direct, target)])]
    for plain in (*gemm.weights_last(direct), direct):
        merged = gemm.merged_rows(plain)
        # A plain matmul has every schedule that the unmerged form has, so it replaces that form.
        found += (
            [merged] if merged and merged.name.endswith("matmul") else filter(None, [plain, merged])
        )
    if once := one_pass(direct, target):
        found.append(replace(split_reductions(once, target) or once, name=once.name))
    return found
