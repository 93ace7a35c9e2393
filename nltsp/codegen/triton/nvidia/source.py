"""Print a program for NVIDIA's GPUs as Triton source, with the plan of its launches.

Such a program has the option `warps`, which makes its tree a tree of blocks.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from nltsp.codegen.triton.nvidia.printer import PRECISION, NvidiaPrinter
from nltsp.ir.chips.gpu import figures_of
from nltsp.ir.nest import LoopKind, Nest, adjacent, regions
from nltsp.ir.sizes import dimension, size_name, size_of
from nltsp.ir.target import Target
from nltsp.runtime.gpu import tf32
from nltsp.runtime.gpu.launches import TRITON_IMPORTS, comment_of
from nltsp.runtime.plan import Call, Place, Plan
from nltsp.runtime.planning import branching, plan_of

# What a module needs ahead of its kernels. It imports torch only when a kernel is launched.
PREAMBLE = f'''import contextvars
{TRITON_IMPORTS}

{inspect.getsource(tf32.allows_tf32)}

def start_on_gpu(kernel, blocks, *arguments):
    """Launch a kernel on dense arrays that are aligned to 16 bytes, and then on its sizes."""
    import torch

    def for_descriptors(size, alignment, stream):
        return torch.empty(size, dtype=torch.int8, device=arguments[0].device)

    def start():
        triton.set_allocator(for_descriptors)
        kernel[(blocks,)](*arguments)

    contextvars.copy_context().run(start)  # The caller's own allocator stays.'''


class TritonProgram(NamedTuple):
    """The `source` of a program's kernels, which follows `PREAMBLE`, and the `plan` of its calls.

    A call is made by `start_on_gpu(kernel, call.blocks, *arrays, *call.sizes)`. It has no options:
    a kernel knows its own warps and stages, and asks torch at each launch if it may use TF32.
    """

    source: str
    plan: Plan


def is_triton(program: Nest) -> bool:
    """Whether a GPU's program is printed as Triton, and not as C."""
    return "warps" in dict(program.options)


def triton_program(program: Nest, target: Target, prefix: str = "nltsp") -> TritonProgram | None:
    """A filled program as Triton, or None if it is printed as C. Names start with `prefix`."""
    if not is_triton(program):
        return None
    options, chip = {name: int(n) for name, n in program.options}, figures_of(target.chip)
    setting = tf32.SETTINGS[options["tf32"] - 1] if options.get("tf32") else ""
    given = {"num_warps": str(options["warps"]), "num_stages": str(options["stages"])}
    if setting:
        given[PRECISION] = f'"tf32" if allows_tf32("{setting}") else "ieee"'
    lines = [f'    "{name}": lambda _: {value},' for name, value in given.items()]
    texts, calls = [], []
    for at, region in enumerate(regions(program.body)):
        printer, name = NvidiaPrinter(region, program), tf32.marked(f"{prefix}_{at}", setting)
        sizes = ", ".join(f'"{size_name(each)}"' for each in printer.sizes)
        jit = "@triton.jit" + (sizes and f"(do_not_specialize=[{sizes}])")
        text = printer.text(name, "\n".join(["@triton.heuristics({", *lines, "})", jit]))
        texts.append(text.replace("):\n", f", {PRECISION}: tl.constexpr):\n", bool(setting)))
        tiles = prod(size_of(loop.extent) for loop in adjacent(region, LoopKind.PARALLEL)[0])
        calls.append(
            Call(
                name,
                tuple(Place(buffer.name) for buffer in printer.arguments),
                sizes=tuple(map(dimension, printer.sizes)),
                blocks=tiles,
                threads=options["warps"] * chip.lanes,
                shared_bytes=chip.shared_kib << 10,  # the most: the compiler decides how much
            )
        )
    return TritonProgram("\n\n\n".join(texts), replace(plan_of(program), calls=tuple(calls)))


def module_text(
    branches: Sequence[tuple[Nest, tuple[int, ...]]],
    as_called: Callable[[Plan], Plan],
    target: Target,
    about: Sequence[str] = (),
) -> str:
    """The source of Triton programs, each of which runs where none of its margins is negative.

    `as_called` gives their plan the caller's arrays and sizes.
    """
    printed: dict[Nest, TritonProgram] = {}
    for at, program in enumerate(dict.fromkeys(program for program, _ in branches)):
        found = triton_program(program, target, f"nltsp_{at}")
        assert found
        printed[program] = found
    plan = as_called(branching(branches, {each: own.plan for each, own in printed.items()}))
    lines = "\n".join([*about, comment_of(plan, target.chip)]).splitlines()
    head = "\n".join(f"# {line}".rstrip() for line in lines)
    return "\n\n\n".join([f"{head}\n\n{PREAMBLE}", *(e.source for e in printed.values())]) + "\n"
