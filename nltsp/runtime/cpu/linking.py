"""Link compiled programs into one library, in which each program is a plan of one call.

A compiled program is a plan whose kernels are object files. Each such file has one function, which
is named as the file is.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nltsp.runtime.cpu.toolchain import Runtime
from nltsp.runtime.plan import Call, Plan, arrays_of, sizes_of

RUN, SETUP = "nltsp_run", "nltsp_setup"


@dataclass(frozen=True)
class BuiltLibrary:
    """A shared library's bytes, and the plan by which to call it."""

    content: bytes
    plan: Plan


def linked(program: Plan, number: int = 0) -> Plan:
    """The plan of a compiled program once `link` has made it the library's program `number`."""

    def whole(name: str, calls: Sequence[Call]) -> tuple[Call, ...]:
        call = replace(Call.on(f"{name}_{number}", arrays_of(calls)), sizes=sizes_of(calls))
        return (call,) if calls else ()

    return replace(program, calls=whole(RUN, program.calls), setup=whole(SETUP, program.setup))


def objects_of(programs: Sequence[Plan], folder: Path) -> list[Path]:
    calls = (call for program in programs for call in program.setup + program.calls)
    return [*dict.fromkeys(folder / f"{call.kernel}.o" for call in calls)]


def link(programs: Sequence[Plan], folder: Path, runtime: Runtime, library: Path) -> None:
    """Write a standalone library from the object files in `folder`.

    Program N becomes `nltsp_run_N` and `nltsp_setup_N`, which take an array of their arguments. A
    library of one program also has `nltsp_run` and `nltsp_setup`, which take the arguments one by
    one. Any sizes follow the arrays, as integers of a pointer's width.
    """
    lines = ['#include "runtime.h"']
    for number, program in enumerate(programs):
        for name, calls in ((SETUP, program.setup), (RUN, program.calls)):
            if calls:
                lines += _function(f"{name}_{number}", calls)
            if calls and len(programs) == 1:
                lines.append(_one_by_one(name, len(arrays_of(calls) + sizes_of(calls))))
    with tempfile.TemporaryDirectory(dir=folder) as own:
        (source := Path(own, "calls.c")).write_text("\n".join(lines) + "\n")
        runtime.link([source, *objects_of(programs, folder)], library, standalone=True)


def _function(name: str, calls: Sequence[Call]) -> list[str]:
    """The C source of a function that makes these calls, given their arrays and sizes."""
    names, lines, body = arrays_of(calls), [], []
    for call in calls:
        given = [f"(char *)a[{names.index(array)}] + {offset}" for array, offset in call.arguments]
        given += [f"a[{len(names) + sizes_of(calls).index(size)}]" for size in call.sizes]
        lines.append(f"int {call.kernel}({', '.join(['void *'] * len(given))});")
        body.append(f"{call.kernel}({', '.join(given)});")
    lines += [f"static void {name}_entered(void **a) {{", *body, "}"]
    return [*lines, f"void {name}(void **a) {{ nltsp_enter({name}_entered, a); }}"]


def _one_by_one(name: str, arity: int) -> str:
    """The C source of a wrapper of `NAME_0`, which takes the arguments one by one."""
    own = [f"a{at}" for at in range(arity)]
    parameters = ", ".join(f"void *{each}" for each in own)
    return f"int {name}({parameters}) {{ {name}_0((void *[]){{{', '.join(own)}}}); return 0; }}"
