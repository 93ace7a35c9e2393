"""The estimate of an Ascend program's time, as the search uses it."""

from measure.ascend import estimate
from nltsp.codegen.triton.source import launches
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.schedule.sketch import Candidate, NestSketch


class AscendFormulas:
    def __init__(self) -> None:
        self.version = estimate.VERSION

    def time_us(self, candidate: Candidate, target: Target) -> float:
        sketch, program = candidate.sketch, candidate.program
        assert isinstance(sketch, NestSketch) and isinstance(program, Nest)
        kernels = launches(program, target)
        return estimate.time_us([each.at(sketch.point) for each in kernels], target.chip)
