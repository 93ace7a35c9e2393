"""The source that a worker on a device is given for a program."""

from measure.checks.verify import Problem
from nltsp.codegen.gpu import printer as for_gpus
from nltsp.codegen.triton import source as for_ascend
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target


def source_of(program: Nest, problem: Problem, target: Target) -> str:
    if target.is_gpu:
        return for_gpus.module_text(program, problem, target)
    return for_ascend.module_text([program], problem, target)
