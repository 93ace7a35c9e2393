"""What a program is computed on, described in numbers that rules and the model can use."""

from dataclasses import dataclass

# Those that the prior looks up by name.
KINDS = ("cpu", "cuda", "rocm", "ascend")
_MEMORIES = {"ascend": {"L0", "L1", "L0C", "UB"}}


@dataclass(frozen=True)
class Memory:
    """A cache or an on-chip buffer of one core, and how fast the next level out fills it."""

    name: str
    size_bytes: int
    fill_bytes_per_cycle: float


@dataclass(frozen=True)
class Target:
    """`chip` selects the instructions; `device` is the model of the part that runs them.

    `cores` is how many a kernel may use. `clock_ghz` is nominal, and only scales the prior.
    """

    kind: str
    chip: str
    device: str
    cores: int
    vector_bytes: int
    registers: int
    clock_ghz: float
    memories: tuple[Memory, ...]

    def __str__(self) -> str:
        return f"{self.kind}:{self.chip}"

    def check(self) -> None:
        """Raise `ValueError` if a target that was read from a file cannot be a real one."""
        numbers = [self.cores, self.vector_bytes, self.registers, self.clock_ghz]
        numbers += [memory.fill_bytes_per_cycle for memory in self.memories]
        plausible = all(1e-3 <= number <= 1e6 for number in numbers)
        plausible &= all(memory.size_bytes > 0 for memory in self.memories)
        lacking = _MEMORIES.get(self.kind, set()) - {memory.name for memory in self.memories}
        if self.kind not in KINDS:
            raise ValueError(f"its target's kind, {self.kind!r:.40}, is none of {', '.join(KINDS)}")
        if not plausible or not 2 <= len(self.memories) <= 16 or lacking:
            raise ValueError("its target is inconsistent")

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("cuda", "rocm")

    def memory(self, name: str) -> Memory:
        return next(memory for memory in self.memories if memory.name == name)

    @property
    def identity(self) -> tuple[str, str, str, int]:
        """Times can be compared only between targets that agree in this."""
        return self.kind, self.chip, self.device, self.cores
