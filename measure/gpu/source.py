"""A GPU program's source, as exact as the check of its problem requires."""

from dataclasses import replace

from measure.checks.verify import ERROR_LIMITS, Problem, error_limit
from nltsp.codegen.gpu.printer import module_text
from nltsp.codegen.triton.nvidia import source as in_triton
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.runtime.plan import Plan


def gpu_source(program: Nest, problem: Problem, target: Target) -> str:
    """The program's CUDA, HIP or Triton source, with the launches for the problem's own sizes."""

    def as_called(plan: Plan) -> Plan:
        return replace(plan.at(dict(problem.point)), inputs=problem.inputs, outputs=problem.outputs)

    if in_triton.is_triton(program):
        return in_triton.module_text([(program, ())], as_called, target)
    return module_text([(program, ())], as_called, target, tolerance_of(problem))


def tolerance_of(problem: Problem) -> float:
    limit = min(error_limit(tensor.dtype, problem.precision) for tensor in problem.outputs)
    return max(limit, ERROR_LIMITS["float32"])
