"""The algorithms that are tried on a CPU, and the sketches of them all."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from nltsp.cache.entries import users_cache
from nltsp.cost.priors.cpu import COLD_BYTES_PER_CYCLE
from nltsp.cost.priors.kinds import prior_of
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.nest import Nest
from nltsp.ir.sizes import nominal, size_of
from nltsp.ir.target import Target
from nltsp.ir.values.queries import loads
from nltsp.runtime.planning import plan_of
from nltsp.schedule.intrinsics import intrinsics_of
from nltsp.schedule.patterns import factors, iterations
from nltsp.schedule.sketch import NestSketch, Sketch
from tuner.algorithms import gemm, winograd
from tuner.algorithms.attention.finding import attention_of
from tuner.algorithms.narrow import exact_winograd
from tuner.algorithms.narrow.blocks import BlockProduct
from tuner.algorithms.narrow.products import narrow_products
from tuner.algorithms.one_pass import one_pass
from tuner.algorithms.split_reduction import split_reductions
from tuner.backends.backend import RuleOptions
from tuner.backends.cpu import styles
from tuner.backends.cpu.templates import block_product
from tuner.backends.cpu.templates.attention import attention_sketches
from tuner.backends.sketches import Recipe

_LARGE_BYTES = 64 << 20
# With a smaller saving of products, the transforms cost more than Winograd gains.
_LEAST_SAVING = 1.5
# A size of tile is likely if a rough count of its cycles is within this factor of the least.
_MAY_WIN = 1.15


def recipes(
    direct: Algorithm, target: Target, options: RuleOptions, tensors_bytes: int
) -> list[Recipe]:
    """The recipes of all the sketches. Their list, and each sketch once derived, are cached."""
    cache, key = users_cache(), (direct.spelling, target, options.winograd, sorted(options.barred))
    made = functools.cache(lambda: [*_recipes(direct, target, options)])

    def derived(at: int) -> Sketch:
        sketch = made()[at].derive()
        return sketch.at({}) if isinstance(sketch, NestSketch) else sketch  # With its formula.

    listed = cache.kept(("sketches", key), lambda: [(r.name, r.is_likely) for r in made()])
    found = [
        Recipe(name, partial(cache.kept, ("sketch", key, at), partial(derived, at)), is_likely)
        for at, (name, is_likely) in enumerate(listed)
    ]
    if direct.dimensions or tensors_bytes < _LARGE_BYTES:
        return found
    sketches = _frugal([each.derive() for each in found], tensors_bytes)
    likely = {each.name for each in found if each.is_likely}
    return [replace(Recipe.of(each), is_likely=each.name in likely) for each in sketches]


def _recipes(direct: Algorithm, target: Target, options: RuleOptions) -> Iterator[Recipe]:
    if product := BlockProduct.of(direct):
        yield from map(Recipe.of, block_product.sketches(direct, product, target))
        return
    attention = attention_of(direct)
    if attention and (online := (*attention_sketches(direct, attention, target),)):
        yield from map(Recipe.of, online)
        return
    for algorithm in _algorithms(direct, target):
        yield from styles.recipes(algorithm, target)
    if options.winograd:
        every = *winograd.algorithms(direct), *_exact_winograd(direct, target)
        others = [algorithm for algorithm in every if algorithm.name not in options.barred]
        cycles = [_rough_cycles(algorithm, target) for algorithm in others]
        for algorithm, own in zip(others, cycles, strict=True):
            for recipe in styles.recipes(algorithm, target):
                may_win = own <= _MAY_WIN * min(cycles) or bool(direct.dimensions)
                yield replace(recipe, is_likely=recipe.is_likely and may_win)


def _rough_cycles(algorithm: Algorithm, target: Target) -> float:
    """One core's cycles for the products, for the other stages' results, and for cold weights."""
    constant, prior = algorithm.constant_buffers, prior_of(target.kind)
    stages = [stage for stage in algorithm.stages if stage.name not in constant]
    products = sum(
        nominal(iterations(stage)) / prior.multiply_adds(target, stage.buffer.dtype.item_bytes)
        for stage in stages
        if stage.reduce
    )
    written = sum(nominal(size_of(stage.buffer.size_bytes)) for stage in stages)
    read = {x.buffer for stage in stages for x in loads(stage.value) if x.buffer.name in constant}
    cold = sum(nominal(size_of(buffer.size_bytes)) for buffer in read) * algorithm.cold
    passes = written / prior.outer_memory(target).fill_bytes_per_cycle
    return max(products, cold / COLD_BYTES_PER_CYCLE) + passes


def _exact_winograd(direct: Algorithm, target: Target) -> Iterator[Algorithm]:
    """Winograd's algorithms for bytes. They multiply 16 bits, which may be slower than 8."""
    depths = [x.depth for x in intrinsics_of(target) if x.rows.is_integer and not x.halves]
    if min(depths, default=0) == 2:
        for algorithm in exact_winograd.algorithms(direct, _LEAST_SAVING * max(depths) / 2):
            yield from narrow_products(algorithm, target)


def _frugal(sketches: list[Sketch], tensors_bytes: int) -> tuple[Sketch, ...]:
    """The sketches, without those whose scratch would dwarf large tensors and so be slow."""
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
