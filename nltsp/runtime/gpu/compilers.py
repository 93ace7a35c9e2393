"""Compile a GPU's source with the vendor's compiler, and reject kernels that spill registers.

Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nltsp.cpus import available_cpus
from nltsp.errors import NltspError
from nltsp.outcome import Failure, Status
from nltsp.runtime.gpu.launches import chip_in
from nltsp.scratch import scratch_folder

logger = logging.getLogger(__name__)

SOURCES = {"cuda": "kernel.cu", "rocm": "kernel.hip"}
ASSEMBLIES = {"cuda": "kernel.ptx", "rocm": "kernel.s"}
# No public compiler supports a DCU, so without DTK the source is compiled for the DCUs' ancestor.
DCUS, DCU_STAND_IN = ("gfx926", "gfx928"), "gfx906"
_TIMEOUT_S = 120.0
# CUDA's sine and cosine keep a stack frame, which they use only for very large arguments.
_TABLE_OF_THE_SINE = "__cudart_i2opi_f"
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
    """A compiled source. `registers` is the most that one thread of any of its kernels uses."""

    assembly: str
    binary: Path
    registers: int


@dataclass(frozen=True)
class GpuCompiler:
    """A vendor's compiler for one `chip`. If it `links`, it also makes the driver's binary."""

    kind: str
    chip: str
    program: str
    links: bool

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
                (draft / SOURCES[self.kind]).write_text(source, encoding="utf-8")
                if failure := self._compile(draft):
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

        registers = most(r"Used (\d+) registers", r"\.vgpr_count: +(\d+)")
        spills = [r"(\d+) bytes spill", r"private_segment_fixed_size: +(\d+)"]
        if _TABLE_OF_THE_SINE not in assembly:
            spills.append(r"(\d+) bytes stack frame")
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
        return folder / hashlib.sha256(f"{self}{source}".encode()).hexdigest()[:24]

    def _compile(self, folder: Path) -> Failure | None:
        source, assembly = SOURCES[self.kind], ASSEMBLIES[self.kind]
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
            try:
                done = subprocess.run(
                    [self.program, *words.split()],
                    cwd=folder,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=_TIMEOUT_S,
                    start_new_session=True,  # Otherwise Ctrl-C would fail the candidate.
                )
            except subprocess.TimeoutExpired:
                return Failure(Status.TIMEOUT, f"{self.program} took over {_TIMEOUT_S:g} s")
            except OSError as error:
                return Failure(Status.BUILD_ERROR, f"{self.program} cannot run: {error.strerror}")
            if done.returncode:
                said = (done.stdout + done.stderr).strip()[:1000]
                return Failure(Status.BUILD_ERROR, f"{self.program} failed: {said}")
        (folder / "report.txt").write_text(done.stdout + done.stderr, encoding="utf-8")
        for path in set(folder.iterdir()):
            if path.name not in (source, assembly, "kernel.bin", "report.txt"):
                path.unlink()
        return None


_linking = functools.cache(functools.partial(GpuCompiler.find, links=True))


def for_the_device(source: str, folder: Path) -> GpuBinary | Failure:
    return _linking(chip_in(source)).build(source, folder)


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


def _chips_of(kind: str, program: str) -> list[str]:
    of_clang = "--target=amdgcn-amd-amdhsa -nogpulib --print-supported-cpus"
    words = [program, *("--list-gpu-code" if kind == "cuda" else of_clang).split()]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError:
        return []
    return (done.stdout + done.stderr).split()
