"""A user's own `PrimFunc` as a workload, with the unscheduled function as its reference."""

import hashlib
from dataclasses import replace
from functools import partial
from math import isqrt, prod

import tvm
from tvm import tirx

from measure.checks.inputs import LARGE_KINDS, ZERO_KINDS, InputKind
from measure.checks.verify import ERROR_LIMITS, KINDS, Problem
from nltsp.codegen.cpu.strays import clamped
from nltsp.codegen.tir_nodes import Tir, dtype_of, find, is_float, is_integer, reads_data, truncates
from nltsp.cost.tir_reader import read_tree
from nltsp.errors import InputError, byte_size
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.program import Signature
from nltsp.ir.sizes import Point, value_at
from nltsp.ir.values.queries import may_trap
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.ranges import NO_RANGES, Ranges
from nltsp.schedule.patterns import operations
from tuner.workloads.tir.indices import with_marked_indices
from tuner.workloads.tir.irregular import Survey
from tuner.workloads.tir.naming import naming_text
from tuner.workloads.tir.reader import check_parameters, constants, import_algorithm
from tuner.workloads.tir.statements import IrregularError
from tuner.workloads.tir.unscheduled import UnscheduledReference
from tuner.workloads.tir.wide_sums import with_wide_sums
from tuner.workloads.workload import (
    Irregular,
    Workload,
    held_buffers,
    needed_bytes,
    with_nothing_empty,
)


def from_prim_func(
    func: Tir,
    memory_bytes: int | None = None,
    has_examples: bool = False,
    ranges: Ranges = NO_RANGES,
) -> Workload:
    """The workload of a `PrimFunc`, or of an `IRModule` that holds exactly one.

    `ranges` has the dimensions that the function takes.
    """
    check_parameters(func := only_function(func).with_attr("global_symbol", "main"))
    definition: Algorithm | Irregular
    try:
        definition, signature = import_algorithm(func)
        identity = naming_text(definition)
        flops = sum(map(operations, definition.stages))
        positive = any(may_trap(stage.value) for stage in definition.stages)
        func = with_wide_sums(func)
    except IrregularError as reason:
        if ranges:
            fixed = ",".join(f"{each.name}={each.most}" for each in ranges.each)
            raise InputError(
                f"this PrimFunc cannot be tuned for a range of sizes, because {reason}. Only "
                "elementwise stages and reductions can. Give one size for each symbol, as with "
                f"input_shape='{fixed}'."
            ) from None
        tree, survey = read_tree(func), Survey(func)
        signature = survey.signature()
        identity, positive = func.script(show_meta=True), survey.divides_by_data()
        flops = sum(
            prod(tree.loops[at].extent for at in each.path) * sum(each.arithmetic)
            for each in tree.statements
        )
        if not has_examples and (indexed := survey.unbounded()):
            raise InputError(
                f"{indexed} is indexed by data, so random inputs could stray outside it. "
                "Pass inputs= with an example of each input."
            ) from None
        safe = with_marked_indices(with_wide_sums(func))
        definition = Irregular(safe, signature, str(reason), constants(func, signature))
        func = clamped(safe)
    if not signature.outputs:
        raise InputError(
            "this PrimFunc writes none of its parameters, so there is nothing to tune."
        )
    top = {each.name: each.most for each in ranges.each}
    held = definition.at(top) if ranges and isinstance(definition, Algorithm) else definition
    if memory_bytes is not None and (needed := needed_bytes(held)) > memory_bytes:
        largest = Tensor.of(max(held_buffers(held), key=lambda b: int(b.size)))
        raise InputError(
            f"{largest.name}={largest.shape}: the arrays need {byte_size(needed)}, and "
            f"{byte_size(memory_bytes)} of memory is free. Tune a smaller size."
        )
    problem = Problem(
        tuple(map(Tensor.of, signature.inputs)),
        tuple(map(Tensor.of, signature.outputs)),
        flops or 1,
        UnscheduledReference.of(func, signature, flops, isinstance(definition, Irregular)),
        positive=positive,
        precision=_precision(func),
        kinds=() if has_examples and isinstance(definition, Irregular) else _kinds(func),
        integer_bound=_integer_bound(func, signature.at(top), value_at(flops, top)),
        as_written=UnscheduledReference.as_written(func, signature, flops),
    )
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:16]
    names = f"prim_func:{fingerprint}", f"prim_func-{fingerprint[:8]}"
    if ranges and isinstance(definition, Algorithm):
        return _general(*names, definition, problem, ranges)
    return Workload.of(*names, definition, problem)


def only_function(func: Tir) -> Tir:
    """A `PrimFunc` itself, or the only one of a module."""
    if isinstance(func, tvm.IRModule) and len(func.functions) == 1:
        (func,) = func.functions.values()
    if not isinstance(func, tirx.PrimFunc):
        raise InputError(
            f"a {type(func).__name__} cannot be tuned. "
            "Pass one PrimFunc, such as te.create_prim_func makes."
        )
    return func


def _general(
    spec: str, label: str, algorithm: Algorithm, problem: Problem, ranges: Ranges
) -> Workload:
    """The workload for any sizes. It has the references of all sizes, which `_at` specialises."""
    # Weights are packed once, for one shape. If their shape varies, they are inputs like any other.
    if any(b.size.names for b in algorithm.inputs if b.name in algorithm.constants):
        algorithm = replace(algorithm, constants=frozenset())
    extents = [(t.name, extent) for t in problem.inputs for extent in t.shape]
    extents += [(s.name, axis.extent) for s in algorithm.stages for axis in s.axes + s.reduce]
    ranges = with_nothing_empty(ranges, problem.inputs, extents)
    ends = "".join(f"-{each.least}to{each.most}" for each in ranges.each)
    whole = Workload.of(f"{spec},{ranges}", label + ends, algorithm, problem)
    return replace(whole, sized=partial(_at, spec, label, algorithm, problem), ranges=ranges)


def _at(spec: str, label: str, algorithm: Algorithm, problem: Problem, point: Point) -> Workload:
    assert isinstance(problem.reference, UnscheduledReference)
    assert isinstance(problem.as_written, UnscheduledReference)
    fixed = replace(
        problem,
        inputs=tuple(tensor.at(point) for tensor in problem.inputs),
        outputs=tuple(tensor.at(point) for tensor in problem.outputs),
        flops=value_at(problem.flops, point),
        reference=problem.reference.at(point),
        as_written=problem.as_written.at(point),
    )
    sizes = "".join(f",{name}={size}" for name, size in point.items())
    return Workload.of(spec + sizes, label, algorithm.at(point), fixed)


def _kinds(func: Tir) -> tuple[InputKind, ...]:
    """The kinds of input on which the function is sure to be defined and to terminate."""
    if find(func.body, tirx.While) or any(reads_data(f.extent) for f in find(func.body, tirx.For)):
        return ()
    may_not_fit = truncates(func.body)
    quotients = [node for node in find(func.body, tirx.Div) if reads_data(node.b)]
    unfit = LARGE_KINDS + (ZERO_KINDS if quotients or find(func.body, tvm.ir.Call) else ())
    return tuple(kind for kind in KINDS if not (may_not_fit and kind in unfit))


def _integer_bound(func: Tir, signature: Signature, flops: int) -> int | None:
    """The largest integer that is safe as a test input, or None if any is.

    TIR leaves a wide integer's overflow and a long shift undefined, and a divisor may wrap to 0.
    """
    divisors = [n.b for n in find(func.body, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)]
    computed = [n for b in divisors if is_integer(b) for n in find(b, tirx.Add, tirx.Sub, tirx.Mul)]
    if any(map(reads_data, computed + [n.b for n in find(func.body, tirx.LShift, tirx.RShift)])):
        return 7
    is_wide = any(b.dtype in ("int32", "int64") for b in signature.inputs)
    if not is_wide or not any(map(reads_data, find(func.body, tirx.Add, tirx.Sub, tirx.Mul))):
        return None
    return max(isqrt(2**31 // (flops // max(int(signature.outputs[0].size), 1) + 1)), 7)


def _precision(func: Tir) -> str:
    """The narrowest float type that a result is rounded to."""
    rounded = find(func.body, tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Cast, tvm.ir.Call)
    floats = {str(dtype_of(node)) for node in rounded if is_float(node)}
    return max(floats, key=ERROR_LIMITS.__getitem__, default="float64")
