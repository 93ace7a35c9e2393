"""A program that compiles Triton kernels to cubins, in the present folder. It needs no GPU.

It runs under the Python that has Triton, and imports nothing of nltsp. Its argument is JSON, with
Triton's `folder`, the `source` file, the chip's `capability`, and the types of each of the
`kernels`' arguments. It prints the compiler's report.
"""

import importlib
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

_ALIGNED = [["tt.divisibility", 16]]


def main(folder: str, source: str, capability: int, kernels: dict[str, list[str]]) -> None:
    sys.path.insert(0, folder)
    sys.modules["torch"] = None  # type: ignore[assignment]
    triton = importlib.import_module("triton")
    # Nothing is cached from one run to the next, and this key takes a second to hash Triton itself.
    for name in ("triton.runtime.cache", "triton.compiler.compiler"):
        vars(importlib.import_module(name))["triton_key"] = str
    scope, launches, assemblies = runpy.run_path(source), {}, []
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    for name, types in kernels.items():
        kernel = _compiled(triton, scope[name], types, target)
        Path(f"{name}.bin").write_bytes(kernel.asm["cubin"])
        assemblies.append(assembly := kernel.asm["ptx"])
        parameters = re.findall(r"\.param ", assembly.partition(".entry ")[2].partition(")")[0])
        launches[name] = {
            "threads": 32 * kernel.metadata.num_warps,
            "shared_bytes": kernel.metadata.shared,
            "scratch_bytes": kernel.metadata.global_scratch_size,
            "added_pointers": len(parameters) - len(types),
        }
        sys.stdout.flush()
        # Older releases do not pass on what ptxas says.
        tool = triton.knobs.nvidia.cuobjdump.path
        subprocess.run([tool, "--dump-resource-usage", f"{name}.bin"], check=True)
    Path("kernel.ptx").write_text("\n".join(assemblies), encoding="utf-8")
    Path("kernel.bin").write_text(json.dumps(launches), encoding="utf-8")


def _compiled(triton: Any, kernel: Any, types: list[str], target: Any) -> Any:
    """A kernel's heuristics have its options. Its one constexpr, if any, is for TF32."""
    function = kernel.fn
    options = {name: kernel.values[name]({}) for name in ("num_warps", "num_stages")}
    constants = dict.fromkeys(function.arg_names[len(types) :], "tf32")
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    hints = {(at,): _ALIGNED for at, each in enumerate(types) if each.startswith("*")}
    source = triton.compiler.ASTSource(function, signature, constants, hints)
    return triton.compile(source, target, options)


if __name__ == "__main__":
    try:
        main(**json.loads(sys.argv[1]))
    except Exception as error:  # Its end has the cause, after Triton has quoted the source.
        sys.exit(f"{type(error).__name__}: {str(error.__cause__ or error)[-600:]}")
