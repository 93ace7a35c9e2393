"""What a program is computed on, described in numbers that rules and the model can use."""

import re
from dataclasses import dataclass

from nltsp.ir.chips.kinds import NEEDED_MEMORIES


@dataclass(frozen=True)
class Memory:
    """A cache or an on-chip buffer of one core, and how fast the next level out fills it."""

    name: str
    size_bytes: int
    fill_bytes_per_cycle: float


@dataclass(frozen=True)
class Target:
    """The hardware that a kernel is made for.

    `chip` selects the instructions, and `device` is the model of the part that runs them. `cores`
    is how many a kernel may use. `clock_ghz` is nominal, and only scales the prior. `features`
    names instructions that the device has beyond those that its `chip` implies.
    """

    kind: str
    chip: str
    device: str
    cores: int
    vector_bytes: int
    registers: int
    clock_ghz: float
    memories: tuple[Memory, ...]
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}:{self.chip}"

    def check(self) -> None:
        """Raise `ValueError` if a target that was read from a file cannot be a real one."""
        numbers = [self.cores, self.vector_bytes, self.registers, self.clock_ghz]
        numbers += [memory.fill_bytes_per_cycle for memory in self.memories]
        plausible = all(1e-3 <= number <= 1e6 for number in numbers)
        plausible &= all(memory.size_bytes > 0 for memory in self.memories)
        lacking = NEEDED_MEMORIES.get(self.kind, set()) - {memory.name for memory in self.memories}
        if not re.fullmatch("[a-z][a-z0-9_]{0,39}", self.kind):
            raise ValueError(f"its target's kind, {self.kind!r:.40}, is not a name in lower case")
        if not plausible or not 2 <= len(self.memories) <= 16 or lacking:
            raise ValueError("its target is inconsistent")

    @property
    def names_its_part(self) -> bool:
        """Whether `device` says more than `chip`.

        One chip may come in parts of different speeds.
        """
        return self.device != self.chip

    def memory(self, name: str) -> Memory:
        return next(memory for memory in self.memories if memory.name == name)

    @property
    def identity(self) -> tuple[str, str, str, int]:
        """What two targets must agree in for their times to be compared.

        `features` is left out, because it changes which programs there are, and not their times.
        """
        return self.kind, self.chip, self.device, self.cores
