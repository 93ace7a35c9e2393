"""A GPU program's source, as exact as the check of its problem requires."""

from collections.abc import Sequence

from measure.checks.verify import ERROR_LIMITS, Problem, error_limit
from nltsp.codegen.gpu.printer import module_text
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target


def gpu_source(program: Nest, problem: Problem, target: Target, about: Sequence[str] = ()) -> str:
    """The program's CUDA or HIP source. `about` are lines for a comment at the top."""
    limit = min(error_limit(tensor.dtype, problem.precision) for tensor in problem.outputs)
    tolerance = max(limit, ERROR_LIMITS["float32"])
    return module_text(program, problem.inputs, problem.outputs, target, tolerance, about)
