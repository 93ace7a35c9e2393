"""The source that a worker on a device is given for a program."""

from measure.checks.verify import Problem
from measure.kinds import accelerator_of
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target


def source_of(program: Nest, problem: Problem, target: Target) -> str:
    return accelerator_of(target.kind).source(program, problem, target)
