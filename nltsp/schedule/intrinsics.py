"""The CPUs' dot-product instructions, as data. They all have one plain definition:

    for lane in range(lanes):
        for k in range(depth):
            sums[lane] += rows[k] * columns[lane, k]

Both operands are first widened to the type of the sums. Integer sums wrap, and nothing saturates.
The bfloat16 instructions take subnormal numbers for zeros, and Arm's rounds its sums to odd.
"""

from dataclasses import dataclass

from nltsp.ir.dtype import DType
from nltsp.ir.target import Target

# The greatest magnitude of which two products with unsigned bytes still fit in 16 bits.
SMALL = 64


@dataclass(frozen=True)
class Intrinsic:
    """An instruction that the `chip` has if it has the `feature`, or always if that is empty.

    `rows` is the type of the operand that all lanes share, and `columns` that of the other.
    `llvm` names LLVM's function. Unless that `accumulates`, an addition follows it.
    With `halves`, that function first sums pairs into 16 bits, and so it needs small weights.
    Its two steps may be statements of their own, so that many pairs are summed in 16 bits:
    `pairs[lane, k // 2] += rows[k] * columns[lane, k]`, and `sums[lane] += pairs[lane, k]`.
    An instruction for bytes of unlike signs takes them either way round.
    """

    name: str
    chip: str
    feature: str
    rows: DType
    columns: DType
    lanes: int
    llvm: str
    accumulates: bool = True
    halves: str = ""

    @property
    def sums(self) -> DType:
        return DType.FLOAT32 if self.rows.is_float else DType.INT32

    @property
    def depth(self) -> int:
        """How many products go into each lane."""
        return self.sums.bits // self.rows.bits


_U8, _I8, _I16, _BF16 = DType.UINT8, DType.INT8, DType.INT16, DType.BFLOAT16
_MADD_512, _MADD_256 = "x86.avx512.pmaddw.d.512", "x86.avx2.pmadd.wd"
_BYTES_512, _BYTES_256 = "x86.avx512.pmaddubs.w.512", "x86.avx2.pmadd.ub.sw"
# For each chip, the fastest first. x86's older instruction for bytes, pmaddubsw, saturates at 16
# bits. So without VNNI the bytes are widened, which is exact, unless the weights are small.
_ROWS = (
    Intrinsic("vnni512", "avx512", "vnni", _U8, _I8, 16, "x86.avx512.vpdpbusd.512"),
    Intrinsic("vnniw512", "avx512", "vnni", _I16, _I16, 16, "x86.avx512.vpdpwssd.512"),
    Intrinsic("maddubs512", "avx512", "", _U8, _I8, 16, _MADD_512, False, _BYTES_512),
    Intrinsic("madd512", "avx512", "", _I16, _I16, 16, _MADD_512, False),
    Intrinsic("dpbf16", "avx512", "bf16", _BF16, _BF16, 16, "x86.avx512bf16.dpbf16ps.512"),
    Intrinsic("vnni256", "avx2", "vnni", _U8, _I8, 8, "x86.avx512.vpdpbusd.256"),
    Intrinsic("vnniw256", "avx2", "vnni", _I16, _I16, 8, "x86.avx512.vpdpwssd.256"),
    Intrinsic("maddubs256", "avx2", "", _U8, _I8, 8, _MADD_256, False, _BYTES_256),
    Intrinsic("madd256", "avx2", "", _I16, _I16, 8, _MADD_256, False),
    Intrinsic("madd128", "sse4", "", _I16, _I16, 4, "x86.sse2.pmadd.wd", False),
    Intrinsic("usdot", "neon", "i8mm", _U8, _I8, 4, "aarch64.neon.usdot.v4i32.v16i8"),
    Intrinsic("sdot", "neon", "dotprod", _I8, _I8, 4, "aarch64.neon.sdot.v4i32.v16i8"),
    Intrinsic("bfdot", "neon", "bf16", _BF16, _BF16, 4, "aarch64.neon.bfdot.v4f32.v8bf16"),
)
INTRINSICS = {row.name: row for row in _ROWS}


def intrinsics_of(target: Target) -> list[Intrinsic]:
    """The instructions that the target has, the fastest first."""
    own = (each for each in INTRINSICS.values() if each.chip == target.chip)
    return [each for each in own if each.feature in ("", *target.features)]
