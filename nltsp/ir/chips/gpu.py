"""The GPU architectures, each with the figures of its data-centre part."""

from dataclasses import dataclass

from nltsp.errors import unknown
from nltsp.ir.target import Memory, Target

DEFAULT_CHIPS = {"cuda": "sm_80", "rocm": "gfx90a"}
MAX_THREADS, MAX_REGISTERS, REGISTERS_OF_A_CORE = 1024, 255, 1 << 16
VECTOR_BYTES = 16  # the most that a thread moves at once


@dataclass(frozen=True)
class GpuChip:
    """The figures of a GPU architecture.

    `shared_kib` is the shared memory that one block may have, and a core holds `threads`. `halves`
    names the instruction that multiplies float16, with which a core does `products` multiply-adds
    in a cycle; or `group_products`, where four warps can multiply together, as by `wgmma`. A chip
    that `copies` can move global to shared memory without registers. The rates are nominal.
    """

    kind: str
    cores: int
    clock_ghz: float
    shared_kib: int
    l2_mib: int
    memory_gb_per_s: float
    threads: int
    halves: str
    products: int
    group_products: int = 0
    copies: bool = False

    @property
    def lanes(self) -> int:
        return 32 if self.kind == "cuda" else 64

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether its matrix instruction takes bfloat16. NVIDIA's gained that with `copies`."""
        return self.halves == "MFMA" or self.copies


CHIPS = {
    "sm_75": GpuChip("cuda", 40, 1.6, 64, 4, 320, 1024, "MMA", 512),
    "sm_80": GpuChip("cuda", 108, 1.4, 163, 40, 1900, 2048, "MMA", 1024, copies=True),
    "sm_86": GpuChip("cuda", 84, 1.7, 99, 6, 700, 1536, "MMA", 512, copies=True),
    "sm_87": GpuChip("cuda", 16, 1.3, 163, 4, 200, 1536, "MMA", 1024, copies=True),
    "sm_89": GpuChip("cuda", 142, 2.5, 99, 96, 860, 1536, "MMA", 512, copies=True),
    "sm_90": GpuChip("cuda", 132, 1.8, 227, 50, 3000, 2048, "MMA", 1300, 2048, copies=True),
    "sm_100": GpuChip("cuda", 148, 1.9, 227, 126, 8000, 2048, "MMA", 1024, 4096, copies=True),
    "sm_103": GpuChip("cuda", 148, 2.0, 227, 126, 8000, 2048, "MMA", 1024, 4096, copies=True),
    "sm_110": GpuChip("cuda", 20, 1.6, 227, 32, 270, 1536, "MMA", 1024, 4096, copies=True),
    "sm_120": GpuChip("cuda", 188, 2.4, 99, 128, 1600, 1536, "MMA", 512, copies=True),
    "sm_121": GpuChip("cuda", 48, 2.4, 99, 24, 270, 1536, "MMA", 512, copies=True),
    "gfx906": GpuChip("rocm", 60, 1.7, 64, 4, 1000, 2560, "DOT2", 128),
    "gfx908": GpuChip("rocm", 120, 1.5, 64, 8, 1200, 2560, "MFMA", 512),
    "gfx90a": GpuChip("rocm", 104, 1.7, 64, 8, 1600, 2048, "MFMA", 512),
    "gfx942": GpuChip("rocm", 304, 2.1, 64, 32, 5300, 2048, "MFMA", 1024),
    "gfx950": GpuChip("rocm", 256, 2.4, 160, 32, 8000, 2048, "MFMA", 2048),
    # DCUs. Their own matrix instructions are not public, so they get those of a gfx906.
    "gfx926": GpuChip("rocm", 120, 1.5, 64, 8, 1000, 2560, "DOT2", 128),
    "gfx928": GpuChip("rocm", 120, 1.5, 64, 8, 1000, 2560, "DOT2", 128),
}
# Every chip of NVIDIA's since sm_80 has had these instructions, and at least this shared memory.
_LATER_CUDA = GpuChip("cuda", 108, 1.7, 99, 32, 1600, 1536, "MMA", 512, copies=True)


def figures_of(chip: str) -> GpuChip:
    return CHIPS.get(chip, _LATER_CUDA)


def has_rules(chip: str) -> bool:
    """Whether kernels can be made for a chip.

    Unlisted AMD chips may differ in lanes and matrices.
    """
    return chip in CHIPS or (chip.startswith("sm_") and int(chip.removeprefix("sm_")) > 80)


def gpu_target(kind: str, chip: str | None = None, device: str = "", cores: int = 0) -> Target:
    """A GPU's target.

    An unlisted chip needs a real `device`, because a typed name may be a typo.
    """
    name = (chip or DEFAULT_CHIPS[kind]).replace("_", "").replace("sm", "sm_")
    name = name.removesuffix("a") if kind == "cuda" else name
    known = [each for each in CHIPS if CHIPS[each].kind == kind]
    if name not in known and not (device and has_rules(name)):
        raise unknown(f"{kind} chip", chip or "", known)
    figures = figures_of(name)
    memories = (
        Memory("L1", (128 if kind == "cuda" else 16) << 10, 48),
        Memory("L2", figures.l2_mib << 20, 10),
    )
    numbers = cores or figures.cores, 4 * figures.lanes, MAX_REGISTERS, figures.clock_ghz
    return Target(kind, name, device or name, *numbers, memories)
