"""The cores' measured peak for an instruction, and the share of it that kernels reach."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

from nltsp.cpus import available_cpus
from nltsp.runtime.cpu.toolchain import Toolchain
from nltsp.schedule.intrinsics import INTRINSICS

_MADD = r"vpmaddwd %%{0}14, %%{0}15, %%{0}13; vpaddd %%{0}13, %%{0}\n, %%{0}\n"
_BYTES = r"vpmaddubsw %%{0}12, %%{0}15, %%{0}14; " + _MADD
_ASSEMBLY = {
    "vnni512": r"vpdpbusd %%zmm14, %%zmm15, %%zmm\n",
    "vnni256": r"%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\n",
    "vnniw512": r"vpdpwssd %%zmm14, %%zmm15, %%zmm\n",
    "vnniw256": r"%{vex%} vpdpwssd %%ymm14, %%ymm15, %%ymm\n",
    "dpbf16": r"vdpbf16ps %%zmm14, %%zmm15, %%zmm\n",
    "maddubs512": _BYTES.format("zmm"),
    "maddubs256": _BYTES.format("ymm"),
    "madd512": _MADD.format("zmm"),
    "madd256": _MADD.format("ymm"),
}


@functools.cache
def peak_gops(name: str) -> float | None:
    """Billions of operations a second with all cores at work, or None if it cannot be measured."""
    if name not in _ASSEMBLY:
        return None
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peak"), Path(__file__).with_suffix(".c")
        Toolchain.native().run(
            "-O2", f"-DBODY={json.dumps(_ASSEMBLY[name])}", source, "-o", program
        )
        runs = [subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(available_cpus())]
        rate = sum(float(run.communicate()[0]) for run in runs)
    return 2e-9 * rate * INTRINSICS[name].lanes * INTRINSICS[name].depth


def share(sketch: str, operations: float, time_us: float) -> str:
    """A kernel's instruction, and its share of that instruction's peak."""
    name = sketch.partition("/")[0].partition("_")[0]
    peak = peak_gops(name)
    return f"{operations / time_us / 1e3 / peak:.0%} of {name}" if peak else name
