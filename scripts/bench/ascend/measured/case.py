"""One measured time, and the programs whose estimates it is compared with."""

from dataclasses import dataclass, replace
from functools import cached_property

from measure.ascend.estimate import KernelWork, Rates, kernel_us, kernels_of
from nltsp.codegen.triton.source import launches
from nltsp.ir.chips.ascend import CHIPS, ascend_target
from nltsp.ir.nest import Nest


@dataclass
class Measurement:
    """One measured time, whose estimate is that of the fastest of `programs`.

    Measurements of one `shape` are its tilings. A `warm` one was timed in a loop, with all its data
    in the L2. Only other people's kernels have a `grid`, which may be larger than the number of
    cores.
    """

    operator: str
    shape: str
    chip: str
    measured_us: float
    programs: list[Nest]
    warm: bool = False
    grid: int = 0

    @cached_property
    def kernels(self) -> list[list[KernelWork]]:
        target = ascend_target(self.chip)
        found = [kernels_of(launches(each, target), CHIPS[self.chip]) for each in self.programs]
        if self.warm:
            return [[replace(k, read_bytes=0, written_bytes=0) for k in each] for each in found]
        return found

    def times_us(self, rates: Rates) -> list[float]:
        chip, dispatch_us = CHIPS[self.chip], rates.launch_us + self.grid * rates.program_us
        return [
            max(sum(kernel_us(k, chip, rates) for k in each), dispatch_us) for each in self.kernels
        ]

    def ratio(self, rates: Rates, more_us: float = 0) -> float:
        return (min(self.times_us(rates)) + more_us) / self.measured_us

    def at_best(self, rates: Rates) -> "Measurement":
        """This measurement with only its fastest program."""
        times_us = self.times_us(rates)
        return replace(self, programs=[self.programs[times_us.index(min(times_us))]])
