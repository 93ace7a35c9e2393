"""The Ascend chips of the A2 and A3 series. Cores, clocks and L2 are from CANN's files."""

import re
from dataclasses import dataclass

from nltsp.errors import InputError, unknown
from nltsp.ir.target import Memory, Target

# Most public measurements were taken on this chip.
DEFAULT_CHIP = "910B4-1"
VECTOR_CORES_PER_CUBE = 2
# The cube multiplies 16 × 16 by 16 × 16 in a cycle.
FRACTAL = 16


@dataclass(frozen=True)
class AscendChip:
    """The figures of an Ascend chip. `memory_gb_per_s` is the nominal rate.

    An A3 card has two chips, and each is a device of its own.
    """

    cube_cores: int
    clock_ghz: float
    l2_mib: int
    memory_gb_per_s: float = 1600


CHIPS = {
    "910B1": AscendChip(24, 1.85, 192),
    "910B2": AscendChip(24, 1.8, 192),
    "910B2C": AscendChip(24, 1.8, 192),
    "910B3": AscendChip(20, 1.8, 192),
    "910B4": AscendChip(20, 1.5, 96, 800),
    "910B4-1": AscendChip(20, 1.5, 168),
    "910_9362": AscendChip(20, 1.5, 168),
    "910_9372": AscendChip(20, 1.8, 192),
    "910_9381": AscendChip(24, 1.8, 192),
    "910_9382": AscendChip(24, 1.8, 192),
    "910_9391": AscendChip(24, 1.85, 192),
    "910_9392": AscendChip(24, 1.85, 192),
}
# A core's buffers, which are the same on every chip. The rates are between a core and the L2.
L0, L1 = Memory("L0", 64 << 10, 171), Memory("L1", 512 << 10, 128)
L0C, UB = Memory("L0C", 128 << 10, 80), Memory("UB", 192 << 10, 64)


def cube_slowness(item_bytes: int) -> float:
    """The cycles of a fractal's product. In float32 a step is half as deep and twice as long."""
    return {1: 0.5, 2: 1.0}.get(item_bytes, 4.0)


def cores_of(target: Target, on_cube: bool = False) -> int:
    """How many programs of a kernel run at once."""
    return target.cores * (1 if on_cube else VECTOR_CORES_PER_CUBE)


def _chip_name(typed: str) -> str:
    """A chip's listed name. The vendor's tools and papers write it with and without separators."""
    names = {re.sub("[-_]", "", name): name for name in CHIPS}
    bare = re.sub("^ASCEND|[-_]", "", typed.upper())
    if bare in names:
        return names[bare]
    if bare in ("910C", "A3"):
        a3 = ", ".join(name for name in CHIPS if "_" in name)
        raise InputError(f"{bare} is a family of chips. Name one of them: {a3}.")
    if re.fullmatch("310.*|910(A|PRO.|PREMIUM.)?|9(10)?95.*|950.*", bare):
        raise InputError(
            f"there are no rules for the Ascend {bare:.20}, which is not an A2 or A3 chip. "
            f"Choose from: {', '.join(CHIPS)}."
        )
    raise unknown("Ascend chip", bare, CHIPS)


def ascend_target(chip: str | None = None) -> Target:
    name = _chip_name(chip or DEFAULT_CHIP)
    cores, clock_ghz = CHIPS[name].cube_cores, CHIPS[name].clock_ghz
    return Target("ascend", name, f"Ascend{name}", cores, 256, 1, clock_ghz, (L0, L1, L0C, UB))
