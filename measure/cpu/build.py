"""Compile a program into a shared library. This runs in a build worker.

Each top-level stage is an object file of its own, kept in a folder that the workers share. Most
candidates differ from an earlier one in a single stage, and only that one is compiled.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import tvm
from tvm import tirx

from nltsp.codegen.cpu import bfloat16, tir, tir_program
from nltsp.codegen.cpu.parallel import in_spans
from nltsp.codegen.tir_nodes import Tir
from nltsp.ir.chips.cpu import CHIPS
from nltsp.ir.nest import Node, regions
from nltsp.ir.program import Program, TirProgram
from nltsp.runtime.cpu.interface import Compiled, Interface, ObjectFile, arguments
from nltsp.runtime.cpu.toolchain import Runtime, entries

_OPT_LEVEL = 2  # Level 3 takes longer to build, and runs no faster.
# Up to here, unoptimised packing costs a trial less time than optimising it would.
_SMALL_SETUP_ELEMENTS = 1 << 20


class CpuBuilder:
    def __init__(self, chip: str, runtime: Runtime, folder: Path) -> None:
        self._cpu, self._runtime, self._folder = CHIPS[chip].llvm_cpu, runtime, folder

    def build(self, program: Program, library: Path, final: bool) -> Interface:
        """Write a library with `nltsp_run` and, if the program packs constants, `nltsp_setup`.

        One that is not `final` has the same `nltsp_run`, but is good for a trial only.
        """
        compiled, callers, arities = self.compile(program, final), [], {}
        interface = compiled.interface
        for name, names, pieces in (
            ("nltsp_setup", interface.setup, compiled.setup),
            ("nltsp_run", interface.run, compiled.run),
        ):
            if calls := [(piece.path.stem, piece.arguments) for piece in pieces]:
                callers.append(tir.c_caller(f"{name}_entered" if final else name, names, calls))
                arities[name] = len(names)
        self._write(callers, 0, Path("run.o"))
        objects = dict.fromkeys(piece.path for piece in compiled.setup + compiled.run)
        if final:
            Path("entries.c").write_text(entries(arities))
            objects[Path("entries.c")] = None
        self._runtime.link([Path("run.o"), *objects], library, standalone=final)
        return interface

    def compile(self, program: Program, final: bool = False) -> Compiled:
        if isinstance(program, TirProgram):
            path = self._path(program.function_json)
            function, interface = tir_program.lower(program, path.stem)
            self._keep(path, lambda: function, _OPT_LEVEL)
            return Compiled(interface, (), (ObjectFile(path, interface.run),))
        setup = tuple(self._stage(region, rough=not final) for region in regions(program.setup))
        run = tuple(self._stage(region, rough=False) for region in regions(program.body))
        return Compiled(Interface.of(program), setup, run)

    def _stage(self, region: tuple[Node, ...], rough: bool) -> ObjectFile:
        buffers = arguments(region)
        small = sum(int(buffer.size) for buffer in buffers) <= _SMALL_SETUP_ELEMENTS
        opt_level = 0 if rough and small else _OPT_LEVEL
        path = self._path(repr((region, opt_level)))
        self._keep(path, lambda: stage_function(path.stem, region), opt_level)
        return ObjectFile(path, tuple(buffer.name for buffer in buffers))

    def _path(self, definition: str) -> Path:
        return self._folder / f"stage_{hashlib.sha256(definition.encode()).hexdigest()[:24]}.o"

    def _keep(self, path: Path, function: Callable[[], Tir], opt_level: int) -> None:
        if not path.exists():
            self._write([function()], opt_level, Path("stage.o"))
            Path("stage.o").replace(path)

    def _write(self, functions: Sequence[Tir], opt_level: int, path: Path) -> None:
        settings = {"kind": "llvm", "mcpu": self._cpu, "opt-level": opt_level}
        if triple := self._runtime.toolchain.triple:
            settings["mtriple"] = triple
        generate(functions, tvm.target.Target(settings)).write_to_file(str(path))


def stage_function(name: str, region: tuple[Node, ...]) -> Tir:
    plain = bfloat16.legalise(region)
    return tir.c_function(name, plain, arguments(plain))


def generate(functions: Sequence[Tir], target: Tir) -> Tir:
    """LLVM's module. The functions are flat and allocated already, so few passes are needed."""
    module = tvm.IRModule({str(func.attrs["global_symbol"]): func for func in functions})
    for lowering in (
        tirx.transform.BindTarget(target),
        tirx.transform.VectorizeLoop(),
        tirx.transform.LowerIntrin(),
        tirx.transform.UnrollLoop(),
    ):
        module = lowering(module)
    module = tvm.IRModule({name: in_spans(func) for name, func in module.functions_items()})
    return tvm.get_global_func("target.build.llvm")(module, target)
