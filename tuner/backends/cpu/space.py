"""The algorithms that are tried on a CPU, and the sketches of them all."""

from collections.abc import Iterator
from dataclasses import replace

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.runtime.planning import plan_of
from nltsp.schedule.intrinsics import intrinsics_of
from nltsp.schedule.patterns import factors
from nltsp.schedule.sketch import Sketch
from tuner.algorithms import gemm, winograd
from tuner.algorithms.attention.finding import attention_of
from tuner.algorithms.narrow import exact_winograd
from tuner.algorithms.narrow.blocks import BlockProduct
from tuner.algorithms.narrow.products import narrow_products
from tuner.algorithms.one_pass import one_pass
from tuner.algorithms.split_reduction import split_reductions
from tuner.backends.cpu import rules
from tuner.backends.cpu.templates import block_product
from tuner.backends.cpu.templates.attention import attention_sketches

_LARGE_BYTES = 64 << 20
# With a smaller saving of products, the transforms cost more than Winograd gains.
_LEAST_SAVING = 1.5


def sketches(
    direct: Algorithm, target: Target, use_winograd: bool, tensors_bytes: int
) -> tuple[Sketch, ...]:
    if product := BlockProduct.of(direct):
        return (*block_product.sketches(direct, product, target),)
    attention = attention_of(direct)
    if attention and (online := (*attention_sketches(direct, attention, target),)):
        return online
    algorithms = _algorithms(direct, target)
    if use_winograd:
        algorithms += [*winograd.algorithms(direct), *_exact_winograd(direct, target)]
    found = [sketch for algorithm in algorithms for sketch in rules.sketches(algorithm, target)]
    return tuple(found) if direct.dimensions else _frugal(found, tensors_bytes)


def _exact_winograd(direct: Algorithm, target: Target) -> Iterator[Algorithm]:
    """Winograd's algorithms for bytes. They multiply 16 bits, which may be slower than 8."""
    depths = [x.depth for x in intrinsics_of(target) if x.rows.is_integer and not x.halves]
    if min(depths, default=0) == 2:
        for algorithm in exact_winograd.algorithms(direct, _LEAST_SAVING * max(depths) / 2):
            yield from narrow_products(algorithm, target)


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
    narrow = [*narrow_products(direct, target)]
    for each in narrow:
        # An instruction's lanes run along the weights' axis.
        turned = [*gemm.weights_last(each)]
        found += _with_merged_rows(turned if turned and each.intrinsics else [*turned, each])
    # Multiplying bytes as int32 is several times slower than any of those.
    if not narrow or any(stage.value.dtype.is_float for stage in direct.stages if factors(stage)):
        found += _with_merged_rows([*gemm.weights_last(direct), direct])
    if once := one_pass(direct, target):
        found.append(replace(split_reductions(once, target) or once, name=once.name))
    return found


def _with_merged_rows(algorithms: list[Algorithm]) -> Iterator[Algorithm]:
    for plain in algorithms:
        merged = gemm.merged_rows(plain)
        # A plain matmul has every schedule that the unmerged form has, so it replaces that form.
        if not (merged and merged.name.endswith("matmul")):
            yield plain
        if merged:
            yield merged
