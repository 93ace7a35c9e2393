"""The Ascend chips of the A2 and A3 series. Cores, clocks and L2 are from CANN's files."""

from dataclasses import dataclass

from nltsp.errors import unknown
from nltsp.target import Memory, Target

# The one that most public measurements were taken on.
DEFAULT_CHIP = "910B4-1"
VECTOR_CORES_PER_CUBE = 2
# The cube multiplies 16 × 16 by 16 × 16 in a cycle.
FRACTAL = 16


@dataclass(frozen=True)
class Chip:
    """An A3 card has two of these, and each is a device. `memory_gb_per_s` is the nominal rate."""

    cube_cores: int
    clock_ghz: float
    l2_mib: int
    memory_gb_per_s: float = 1600


CHIPS = {
    "910B1": Chip(24, 1.85, 192),
    "910B2": Chip(24, 1.8, 192),
    "910B2C": Chip(24, 1.8, 192),
    "910B3": Chip(20, 1.8, 192),
    "910B4": Chip(20, 1.5, 96, 800),
    "910B4-1": Chip(20, 1.5, 168),
    "910_9362": Chip(20, 1.5, 168),
    "910_9372": Chip(20, 1.8, 192),
    "910_9381": Chip(24, 1.8, 192),
    "910_9382": Chip(24, 1.8, 192),
    "910_9391": Chip(24, 1.85, 192),
    "910_9392": Chip(24, 1.85, 192),
}
# A core's buffers, the same on all of them. The rates are those between a core and the L2.
L0, L1 = Memory("L0", 64 << 10, 171), Memory("L1", 512 << 10, 128)
L0C, UB = Memory("L0C", 128 << 10, 80), Memory("UB", 192 << 10, 64)


def cores_of(target: Target, on_cube: bool = False) -> int:
    """How many programs of a kernel run at once."""
    return target.cores * (1 if on_cube else VECTOR_CORES_PER_CUBE)


def ascend_target(chip: str | None = None) -> Target:
    name = (chip or DEFAULT_CHIP).upper().removeprefix("ASCEND")
    if name not in CHIPS:
        raise unknown("Ascend chip", name, CHIPS)
    cores, clock_ghz = CHIPS[name].cube_cores, CHIPS[name].clock_ghz
    return Target("ascend", name, f"Ascend{name}", cores, 256, 1, clock_ghz, (L0, L1, L0C, UB))
