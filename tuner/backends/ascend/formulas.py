"""The estimate of an Ascend program's time, as the search uses it."""

from measure.ascend import estimate
from nltsp.codegen.triton.source import launches
from nltsp.ir.nest import Nest
from nltsp.ir.program import Program
from nltsp.ir.target import Target


class AscendFormulas:
    def __init__(self) -> None:
        self.version = estimate.VERSION

    def time_us(self, program: Program, target: Target) -> float:
        assert isinstance(program, Nest)
        return estimate.time_us(launches(program, target), target.chip)
