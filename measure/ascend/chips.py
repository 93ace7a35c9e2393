"""The Ascend chips, and the description in the vendor's performance model that stands for each."""

from dataclasses import dataclass

from nltsp.errors import unknown
from nltsp.target import Memory, Target

# The one that the performance model has been checked against.
DEFAULT_CHIP = "910B4-1"
VECTOR_CORES_PER_CUBE = 2
CUBE_FLOPS_PER_CYCLE = 2 * 16**3


@dataclass(frozen=True)
class Description:
    """The model's own figures. Rates are in GiB/s: of the chip for `memory`, else of one core."""

    name: str
    cube_cores: int
    clock_ghz: float
    memory: float
    to_l1: float
    to_l0: float
    from_accumulator: float
    to_unified_buffer: float


_B1 = Description("910B1", 24, 1.85, 1638.4, 135, 294, 70, 35)
_B4 = Description("910B4", 20, 1.65, 1638.4, 82.45, 190.6, 46.66, 26.5)
_B4_1 = Description("910B4-1", 20, 1.65, 3276.8, 164.9, 381.2, 93.33, 53)
# Where the model has none of a chip's own, the one with as many cores and as much memory is taken.
CHIPS = {
    "910B1": _B1,
    "910B2": _B1,
    "910B2C": _B1,
    "910B3": _B4_1,
    "910B4": _B4,
    "910B4-1": _B4_1,
    **dict.fromkeys(["910_9362", "910_9372"], _B4_1),
    **dict.fromkeys(["910_9381", "910_9382", "910_9391", "910_9392"], _B1),
}


def cores_of(target: Target, on_cube: bool = False) -> int:
    """How many programs of a kernel run at once."""
    return target.cores * (1 if on_cube else VECTOR_CORES_PER_CUBE)


def bytes_per_us(gib_per_s: float) -> float:
    return gib_per_s * 2**30 / 1e6


def ascend_target(chip: str | None = None) -> Target:
    name = (chip or DEFAULT_CHIP).upper().removeprefix("ASCEND")
    if name not in CHIPS:
        raise unknown("Ascend chip", name, CHIPS)
    figures = CHIPS[name]
    memories = tuple(
        Memory(memory, kib << 10, round(bytes_per_us(rate) / figures.clock_ghz / 1e3, 1))
        for memory, kib, rate in [
            ("L0", 64, figures.to_l0),
            ("L1", 512, figures.to_l1),
            ("L0C", 128, figures.from_accumulator),
            ("UB", 192, figures.to_unified_buffer),
        ]
    )
    return Target(
        "ascend", name, f"Ascend{name}", figures.cube_cores, 256, 1, figures.clock_ghz, memories
    )
