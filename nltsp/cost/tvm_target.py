"""Describe a machine of which only TVM's target is known, with typical numbers for the rest."""

import functools
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nltsp.ir.target import Memory, Target

# The multiprocessors of each architecture's data-centre part.
_MULTIPROCESSORS = {"sm_70": 80, "sm_75": 40, "sm_80": 108, "sm_86": 84, "sm_89": 142, "sm_90": 132}
_GPU_MEMORIES = Memory("L1", 128 << 10, 48), Memory("L2", 16 << 20, 10)
_CPU_MEMORIES = Memory("L1", 32 << 10, 32), Memory("L2", 1 << 20, 10)
_TYPICAL_CORES = 8
_GPUS = ("cuda", "nvptx", "rocm", "opencl", "vulkan", "metal")
# TVM's tuners store a failure as 1e10 seconds.
NEVER_US = 1e15


def settings_of(text: str) -> dict[str, Any]:
    """The settings of a target given as JSON, as a tag, or in the old form `cuda -arch=sm_80`."""
    if re.match(r"\s*(\{|\S+/)", text):
        import tvm

        return dict(tvm.target.Target(text.strip()).export())
    return {"kind": (text.split() or [""])[0]} | dict(re.findall(r"\s--?([\w-]+)=(\S+)", text))


def describe(settings: Mapping[str, Any]) -> Target:
    kind, cpu = str(settings["kind"]), str(settings.get("mcpu", ""))
    if kind in ("llvm", "c"):
        features = settings.get("mattr", "")
        features = features if isinstance(features, str) else ",".join(map(str, features))
        chip, width, registers = _instructions(cpu, str(settings.get("mtriple", "")), features)
        cores = int(settings.get("num-cores", 0))
        cores = cores if cores > 0 else _TYPICAL_CORES
        return Target("cpu", chip, cpu or "unknown", cores, width, registers, 3.0, _CPU_MEMORIES)
    if kind not in _GPUS:
        raise ValueError(f"its kind, {kind!r:.40}, is none of llvm, c, {', '.join(_GPUS)}")
    chip = str(settings.get("arch", cpu or kind))
    warp_bytes = 4 * max(int(settings.get("thread_warp_size", 32)), 1)
    numbers = _MULTIPROCESSORS.get(chip, 80), warp_bytes, 255, 1.4
    return Target("rocm" if kind == "rocm" else "cuda", chip, "unknown", *numbers, _GPU_MEMORIES)


@functools.cache
def _instructions(cpu: str, triple: str, features: str) -> tuple[str, int, int]:
    """The chip, the bytes in a vector, and the number of vector registers."""
    import tvm
    from tvm.target import codegen

    cpu, x86 = codegen.llvm_get_system_cpu() if cpu == "native" else cpu, "x86_64-unknown-linux-gnu"
    is_x86 = bool(cpu) and codegen.llvm_is_valid_cpu(cpu, x86)
    is_arm = (
        bool(cpu) and not is_x86 and codegen.llvm_is_valid_cpu(cpu, "aarch64-unknown-linux-gnu")
    )
    if is_arm or triple.startswith(("aarch64", "arm")):
        return "neon", 16, 32
    if cpu and not is_x86:
        logging.getLogger(__name__).warning("The CPU %.40r is unknown, and is taken for SSE4.", cpu)
    if is_x86:
        target = tvm.target.Target({"kind": "llvm", "mtriple": x86, "mcpu": cpu})
        features += "".join(f",+{name}" for name in codegen.llvm_get_cpu_features(target))
    if "+avx512f" in features:
        return "avx512", 64, 32
    return ("avx2", 32, 16) if "+avx" in features else ("sse4", 16, 16)


def times_us(seconds: Iterable[Any] | None) -> tuple[float, ...]:
    """A TVM tuner's times in microseconds, or none if they stand for a failure."""
    times = tuple(1e6 * float(each) for each in seconds or ())
    return times if all(0 < each < NEVER_US for each in times) else ()
