"""Compile a program into a shared library. This runs in a build worker.

Each top-level stage is an object file of its own, kept in a folder that the workers share. Most
candidates differ from an earlier one in a single stage, and only that one is compiled.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import tvm
from tvm import tirx

from nltsp.codegen.cpu import tir, tir_program
from nltsp.codegen.cpu.narrow import bfloat16, dots
from nltsp.codegen.cpu.parallel import in_spans
from nltsp.codegen.tir_nodes import Tir
from nltsp.ir.chips.cpu import CHIPS, needs_mark
from nltsp.ir.nest import Node, regions
from nltsp.ir.program import Program, TirProgram
from nltsp.ir.sizes import nominal
from nltsp.runtime.cpu.linking import link, linked, objects_of
from nltsp.runtime.cpu.toolchain import MAX_SPREAD, Runtime
from nltsp.runtime.plan import Call, Plan
from nltsp.runtime.planning import arguments, plan_of

_OPT_LEVEL = 2  # Level 3 takes longer to build, and runs no faster.
# Up to this size, a trial saves more time by not optimising its packing than the packing loses.
_SMALL_SETUP_ELEMENTS = 1 << 20


class CpuBuilder:
    def __init__(self, chip: str, runtime: Runtime, folder: Path) -> None:
        self._chip, self._runtime, self._folder = CHIPS[chip], runtime, folder

    def build(self, program: Program, library: Path, final: bool) -> Plan:
        """Write a library, and return the plan by which to call it.

        A library that is not `final` is good for a trial only. It holds nothing but the stages,
        because compiling the C function that calls them would add a third to the build's time.
        """
        plan = self.compile(program, final)
        if final or any(
            len(call.arguments + call.sizes) > MAX_SPREAD for call in plan.setup + plan.calls
        ):
            link([plan], self._folder, self._runtime, library)
            return linked(plan)
        self._runtime.link(objects_of([plan], self._folder), library, standalone=False)
        return plan

    def objects(self, program: Program) -> tuple[Plan, dict[str, bytes]]:
        """A program's plan, and its object files by their names."""
        plan = self.compile(program)
        return plan, {path.name: path.read_bytes() for path in objects_of([plan], self._folder)}

    def compile(self, program: Program, final: bool = False) -> Plan:
        """Compile each of the program's kernels to an object file, and return its plan."""
        if isinstance(program, TirProgram):
            name = _name(program.function_json)
            function, plan = tir_program.lower(program, name)
            self._keep(name, lambda: function, _OPT_LEVEL)
            return plan
        plan = plan_of(program)
        setup = zip(plan.setup, regions(program.setup), strict=True)
        calls = zip(plan.calls, regions(program.body), strict=True)
        return replace(
            plan,
            setup=tuple(self._stage(*pair, rough=not final) for pair in setup),
            calls=tuple(self._stage(*pair, rough=False) for pair in calls),
        )

    def _stage(self, call: Call, region: tuple[Node, ...], rough: bool) -> Call:
        small = sum(nominal(buffer.size) for buffer in arguments(region)) <= _SMALL_SETUP_ELEMENTS
        opt_level = 0 if rough and small else _OPT_LEVEL
        features = [each.feature for each in dots.intrinsics_in(region) if each.feature]
        name = _name(repr((region, opt_level))) + "".join(map(needs_mark, features))
        self._keep(name, lambda: stage_function(name, region), opt_level, features)
        return replace(call, kernel=name)

    def _keep(
        self, name: str, function: Callable[[], Tir], opt_level: int, features: Sequence[str] = ()
    ) -> None:
        """Compile the function to an object file of this name, unless that file exists."""
        if (path := self._folder / f"{name}.o").exists():
            return
        settings = {"kind": "llvm", "mcpu": self._chip.llvm_cpu, "opt-level": opt_level}
        settings["mattr"] = [f"+{self._chip.extras[each].llvm}" for each in features]
        if triple := self._runtime.toolchain.triple:
            settings["mtriple"] = triple
        generate([function()], tvm.target.Target(settings)).write_to_file("stage.o")
        Path("stage.o").replace(path)


def _name(definition: str) -> str:
    return f"stage_{hashlib.sha256(definition.encode()).hexdigest()[:24]}"


def stage_function(name: str, region: tuple[Node, ...], for_tvm: bool = False) -> Tir:
    plain = bfloat16.legalise(region)
    return tir.c_function(name, plain, arguments(plain), for_tvm)


def generate(functions: Sequence[Tir], target: Tir) -> Tir:
    """Compile TIR functions to an LLVM module.

    Few passes are needed, because the functions' buffers are already flat and allocated.
    """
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
