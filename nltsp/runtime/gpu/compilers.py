"""Compile a GPU's source with the vendor's compiler, and reject kernels that spill registers.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import os
import pkgutil
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nltsp.cpus import available_cpus
from nltsp.errors import NltspError, byte_size
from nltsp.outcome import Failure, Status
from nltsp.runtime.gpu.launches import chip_in, is_in_triton, plan_in
from nltsp.runtime.gpu.triton_home import HOW_TO_GET, TritonHome
from nltsp.scratch import scratch_folder

logger = logging.getLogger(__name__)

SOURCES = {"cuda": "kernel.cu", "rocm": "kernel.hip"}
ASSEMBLIES = {"cuda": "kernel.ptx", "rocm": "kernel.s"}
TRITON_SOURCE = "kernel_triton.py"
# No public compiler supports a DCU, so without DTK the source is compiled for the DCUs' ancestor.
DCUS, DCU_STAND_IN = ("gfx926", "gfx928"), "gfx906"
_TIMEOUT_S = 120.0
# CUDA's sine and cosine keep a stack frame, which they use only for very large arguments.
_TABLE_OF_THE_SINE = "__cudart_i2opi_f"
_TRITON_TYPES = {"bool": "i1", "bfloat16": "bf16"}
_TRITON_VARIABLES = {
    "TRITON_INTERPRET": "0",
    "TRITON_DUMP_PTXAS_LOG": "1",
    "TRITON_CACHE_DIR": "cache",
}
_HOMES = {
    "cuda": {"CUDA_HOME": "/usr/local/cuda", "CUDA_PATH": "/opt/cuda"},
    "rocm": {"ROCM_PATH": "/opt/rocm", "DTKROOT": "/opt/dtk"},
}
_MISSING = {
    "cuda": "No nvcc that can compile for {chip} is on the PATH or under CUDA_HOME. "
    "Install a CUDA toolkit that has that chip.",
    "rocm": "No clang++ that can compile for {chip} is on the PATH or under ROCM_PATH. "
    "Install ROCm, or run: apt install clang-19 lld-19 (20 for a gfx950)",
    "dcu": "No clang++ that can compile for {chip} is under DTKROOT. "
    "Install DTK, and set DTKROOT to its folder.",
}


class CompilerMissingError(NltspError):
    """No compiler for a GPU was found. The message says which one, and how to get it."""


@dataclass(frozen=True)
class GpuBinary:
    """A compiled source. `registers` is the most that one thread of any of its kernels uses.

    Triton makes a binary of each kernel, `NAME.bin`. `binary` then says how to launch them.
    """

    assembly: str
    binary: Path
    registers: int


@dataclass(frozen=True)
class GpuCompiler:
    """A vendor's compiler for one `chip`. If it `links`, it also makes the driver's binary.

    Triton's source goes to `triton`, or else to the one that this Python finds.
    """

    kind: str
    chip: str
    program: str
    links: bool
    triton: TritonHome | None = field(default=None, repr=False)

    @staticmethod
    def find(chip: str, links: bool) -> GpuCompiler:
        kind = "cuda" if chip.startswith("sm_") else "rocm"
        homes = [os.environ.get(name) or usual for name, usual in _HOMES[kind].items()]
        if kind == "cuda":
            names = ["nvcc", *(f"{home}/bin/nvcc" for home in homes)]
        else:
            names = [f"{home}/llvm/bin/clang++" for home in homes] + ["amdclang++"]
            names += [*(f"clang++-{version}" for version in range(30, 13, -1)), "clang++"]
        programs = [found for found in map(shutil.which, names) if found]
        chips = [chip, DCU_STAND_IN] if chip in DCUS and not links else [chip]
        for each in chips:
            for program in programs:
                if each in _chips_of(kind, program):
                    return GpuCompiler(kind, each, program, links)
        raise CompilerMissingError(
            _MISSING["dcu" if links and chip in DCUS else kind].format(chip=chip)
        )

    def build_all(self, sources: Sequence[str], folder: Path) -> Iterator[GpuBinary | Failure]:
        with ThreadPoolExecutor(available_cpus()) as pool:
            yield from pool.map(self.build, sources, [folder] * len(sources))

    def build(self, source: str, folder: Path) -> GpuBinary | Failure:
        """Compile a source into `folder`, unless the result is there already."""
        home = self._home(source, folder)
        if not home.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                (draft := Path(scratch, "built")).mkdir()
                make = self._by_triton if is_in_triton(source) else self._by_vendor
                if failure := make(source, draft):
                    return failure
                try:
                    draft.rename(home)
                except OSError:
                    if not home.exists():
                        raise
        assembly = (home / ASSEMBLIES[self.kind]).read_text(encoding="utf-8")
        report = (home / "report.txt").read_text(encoding="utf-8")
        report += assembly if self.kind == "rocm" else ""

        def most(*patterns: str) -> int:
            return max(int(n) for pattern in patterns for n in ["0", *re.findall(pattern, report)])

        registers = most(r"Used (\d+) registers", r"\.vgpr_count: +(\d+)", r"REG:(\d+)")
        spills = [r"(\d+) bytes spill", r"private_segment_fixed_size: +(\d+)"]
        if _TABLE_OF_THE_SINE not in assembly:
            spills += [r"(\d+) bytes stack frame", r"STACK:(\d+)"]
        if spilled := most(*spills):
            return Failure(
                Status.ILLEGAL,
                f"registers: needs {spilled} bytes more than its {registers} registers",
            )
        return GpuBinary(assembly, home / "kernel.bin", registers)

    def taken(self, source: str, folder: Path) -> dict[str, bytes]:
        """Remove a compiled source's files from `folder`, and return them by name."""
        home = self._home(source, folder)
        files = {path.name: path.read_bytes() for path in home.iterdir()}
        shutil.rmtree(home)
        return files

    def put(self, source: str, files: dict[str, bytes], folder: Path) -> None:
        """Write the files that `taken` gave into another `folder`, where `build` finds them."""
        (home := self._home(source, folder)).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (home / name).write_bytes(content)

    def _home(self, source: str, folder: Path) -> Path:
        # A device's worker must find what Triton has built, though it may have no Triton itself.
        maker = "" if is_in_triton(source) else self
        return folder / hashlib.sha256(f"{maker}{source}".encode()).hexdigest()[:24]

    def _by_triton(self, text: str, folder: Path) -> Failure | None:
        if (home := self.triton or TritonHome.find()) is None:
            return Failure(Status.BUILD_ERROR, f"there is no Triton to compile it. {HOW_TO_GET}.")
        plan = plan_in(text)
        pointers = {each.name: _pointer_in_triton(each.dtype) for each in plan.arrays}
        kernels = {
            call.kernel: [pointers[p.array] for p in call.arguments] + ["i32"] * len(call.sizes)
            for call in plan.calls
        }
        job = {"folder": home.folder, "source": TRITON_SOURCE, "kernels": kernels}
        job_text = json.dumps({**job, "capability": int(self.chip.removeprefix("sm_"))})
        (folder / TRITON_SOURCE).write_text(text, encoding="utf-8")
        program = pkgutil.get_data(
            "nltsp", "runtime/gpu/triton_build.py"
        )  # It may lie in a bundle.
        assert program
        words = [home.python, "-c", program.decode(), job_text]
        if failure := _run("Triton", words, folder, _TRITON_VARIABLES):
            return failure
        shutil.rmtree(folder / _TRITON_VARIABLES["TRITON_CACHE_DIR"], ignore_errors=True)
        launches = json.loads((folder / "kernel.bin").read_text(encoding="utf-8"))
        for call in plan.calls:
            if (needed := launches[call.kernel]["shared_bytes"]) > call.shared_bytes:
                sizes = f"needs {byte_size(needed)}, has {byte_size(call.shared_bytes)}"
                return Failure(Status.ILLEGAL, f"shared memory: {sizes}")
        return None

    def _by_vendor(self, text: str, folder: Path) -> Failure | None:
        source, assembly = SOURCES[self.kind], ASSEMBLIES[self.kind]
        (folder / source).write_text(text, encoding="utf-8")
        if self.kind == "cuda":
            # Most of nvcc's time goes to the C++ library's headers, and C++11's are the shorter.
            options = f"-arch={self.chip} -std=c++11 -cubin --keep -Xptxas -v -w"
            calls = [f"{options} {source} -o kernel.bin"]
        else:
            device = f"--cuda-device-only --offload-arch={self.chip} -nogpulib -nogpuinc"
            calls = [f"-x hip {device} -O3 -w -S {source} -o {assembly}"]
            if self.links:
                linking = f"--target=amdgcn-amd-amdhsa -mcpu={self.chip} -nogpulib -w"
                calls.append(f"{linking} {assembly} -o kernel.bin")
        for words in calls:
            if failure := _run(self.program, [self.program, *words.split()], folder, {}):
                return failure
        for path in set(folder.iterdir()):
            if path.name not in (source, assembly, "kernel.bin", "report.txt"):
                path.unlink()
        return None


_linking = functools.cache(functools.partial(GpuCompiler.find, links=True))


def for_the_device(source: str, folder: Path) -> GpuBinary | Failure:
    chip = chip_in(source)
    compiler = GpuCompiler("cuda", chip, "", True) if is_in_triton(source) else _linking(chip)
    return compiler.build(source, folder)


def assembly_of(source: str) -> str:
    """The source's assembly, or "" if no compiler here can make it."""
    with scratch_folder() as folder, suppress(CompilerMissingError):
        built = GpuCompiler.find(chip_in(source), links=False).build(source, folder)
        if isinstance(built, GpuBinary):
            return built.assembly
        logger.warning(
            "The compiler here rejects the kernel, so it has no assembly: %s", built.reason
        )
    return ""


def _pointer_in_triton(dtype: str) -> str:
    short = dtype.replace("float", "fp").replace("uint", "u").replace("int", "i")
    return "*" + _TRITON_TYPES.get(dtype, short)


def _run(
    name: str, words: Sequence[str], folder: Path, variables: Mapping[str, str]
) -> Failure | None:
    """Run a compiler in a folder, and keep what it says there as the report."""
    try:
        done = subprocess.run(
            words,
            cwd=folder,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            start_new_session=True,  # Otherwise Ctrl-C would fail the candidate.
        )
    except subprocess.TimeoutExpired:
        return Failure(Status.TIMEOUT, f"{name} took over {_TIMEOUT_S:g} s")
    except OSError as error:
        return Failure(Status.BUILD_ERROR, f"{name} cannot run: {error.strerror}")
    if done.returncode:
        said = (done.stderr + done.stdout).strip()[:1000]
        return Failure(Status.BUILD_ERROR, f"{name} failed: {said}")
    (folder / "report.txt").write_text(done.stdout + done.stderr, encoding="utf-8")
    return None


def _chips_of(kind: str, program: str) -> list[str]:
    of_clang = "--target=amdgcn-amd-amdhsa -nogpulib --print-supported-cpus"
    words = [program, *("--list-gpu-code" if kind == "cuda" else of_clang).split()]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError:
        return []
    return (done.stdout + done.stderr).split()
