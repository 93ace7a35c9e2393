"""Say what becomes of launches in triton-ascend, up to the compiler's last stage.

It reads the knobs of each case's configurations as JSON, and runs with the vendor's Triton on its
path. Only the driver is a stand-in: arguments, options and flags are the vendor's own work.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from nltsp.ir.chips.ascend import DEFAULT_CHIP
from scripts.bench.triton.kernels import cases


def verdict(kernel: Any, call: Any, knobs: dict[str, Any]) -> str:
    logs, run = [], subprocess.run

    def logged(*words: Any, **options: Any) -> Any:
        try:
            return run(*words, **options)
        except subprocess.CalledProcessError as error:
            logs.append((error.stdout + error.stderr).decode(errors="replace"))
            raise

    own = {name: value for name, value in knobs.items() if not name.startswith("num_")}
    try:
        with patch.object(subprocess, "run", logged):
            kernel.run(*call.args, grid=call.grid, warmup=True, **call.kwargs, **own)
    except Exception as error:  # With no device's kit, even a kernel that fits fails at the end.
        log = "".join(logs)
        if "External hivmc run fails" in log or "overflow, requires" in log:
            return "fits" if "External hivmc run fails" in log else "overflows"
        print(f"{own}: {(log or str(error))[:300]!r}", file=sys.stderr)
    return "fails"


def main() -> None:
    chip, tools = f"Ascend{DEFAULT_CHIP}", Path(triton.__file__).parents[1]
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("npu", chip, 0),
        )
    )
    # Triton loads its backends by their paths, so an import would give another copy.
    scope = backends["ascend"].compiler.add_stages.__globals__
    scope["NPUUtils"] = lambda: SimpleNamespace(get_arch=lambda: chip)
    os.environ["PATH"] = f"{tools / 'ascendnpuir' / 'bin'}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = os.environ["TRITON_DUMP_DIR"] = folder
        found = {
            name: [verdict(cases()[name].kernel, cases()[name].large(), knobs) for knobs in each]
            for name, each in json.load(sys.stdin).items()
        }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
