"""The CPUID or HWCAP bits of each feature that kernels may use. `cpu.c` reads the same words."""

import enum
from collections.abc import Iterable


class _CpuWord(enum.IntEnum):
    CPUID_1_C = 0
    CPUID_7_B = 1
    CPUID_7_C = 2
    CPUID_7_1_A = 3
    CPUID_EXTENDED_C = 4
    XCR_0 = 5
    CAPS = 6
    CAPS_2 = 7


# A word, and the bits in it that must be set.
Bits = tuple[int, int]


def _in(word: _CpuWord, **bits: int) -> dict[str, Bits]:
    return {name: (word, 1 << bit) for name, bit in bits.items()}


# These are the levels x86-64-v2 to v4. XCR0 says which registers the system saves for a thread.
_SSE4 = _in(_CpuWord.CPUID_1_C, SSSE3=9, SSE41=19, SSE42=20, POPCNT=23)
_AVX2 = (
    _SSE4
    | _in(_CpuWord.CPUID_1_C, FMA3=12, MOVBE=22, F16C=29)
    | _in(_CpuWord.CPUID_7_B, BMI=3, AVX2=5, BMI2=8)
    | _in(_CpuWord.CPUID_EXTENDED_C, LZCNT=5)
    | {"AVX": (_CpuWord.XCR_0, 0x06)}
)
_AVX512 = (
    _AVX2
    | _in(_CpuWord.CPUID_7_B, AVX512F=16, AVX512DQ=17, AVX512CD=28, AVX512BW=30, AVX512VL=31)
    | {"AVX512": (_CpuWord.XCR_0, 0xE0)}
)
_CHIPS = {"sse4": _SSE4, "avx2": _AVX2, "avx512": _AVX512, "neon": _in(_CpuWord.CAPS, ASIMD=1)}
# By Linux's names.
_EXTRAS = (
    _in(_CpuWord.CPUID_7_C, avx512_vnni=11)
    | _in(_CpuWord.CPUID_7_1_A, avx_vnni=4, avx512_bf16=5)
    | _in(_CpuWord.CAPS, asimddp=20)
    | _in(_CpuWord.CAPS_2, i8mm=13, bf16=14)
)


def bits_of(chip: str, extras: Iterable[str]) -> dict[str, Bits]:
    """The bits of each feature of a chip, and of the `extras`, which have Linux's names."""
    return _CHIPS[chip] | {name: _EXTRAS[name] for name in extras}
