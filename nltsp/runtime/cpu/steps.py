"""Many kernels in one library, called one after another. Running them needs only numpy."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.interface import Compiled, Interface
from nltsp.runtime.cpu.toolchain import Runtime

# The numbers of the arrays. The inputs follow, and then the outputs.
WEIGHTS, ARENA, FIRST_INPUT = range(3)


class Place(NamedTuple):
    array: int
    offset: int


@dataclass(frozen=True)
class Step:
    """One call of the library's kernel of this number."""

    label: str
    kernel: int
    arguments: tuple[Place, ...]


@dataclass(frozen=True)
class Plan:
    """The arena holds all that lives between the steps, and their scratch.

    `checks` has, by a message, the offset in the arena of an int32 that is zero after a right call.
    Each thread keeps up to `stack_bytes` of private buffers on its stack.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    arena_bytes: int
    checks: dict[str, int]
    stack_bytes: int = 0

    def peak_bytes(self, threads: int) -> int:
        """All that a call needs beside its inputs and the weights."""
        outputs_bytes = sum(tensor.size_bytes for tensor in self.outputs)
        return self.arena_bytes + outputs_bytes + threads * self.stack_bytes


def link(kernels: Sequence[Compiled], runtime: Runtime, library: Path) -> None:
    """Kernel N becomes `nltsp_run_N` and `nltsp_setup_N`. Each takes an array of its arguments."""
    pieces = {piece.path: piece for each in kernels for piece in each.setup + each.run}
    lines = [
        f"int {path.stem}({', '.join(['void *'] * len(piece.arguments))});"
        for path, piece in pieces.items()
    ]
    for number, each in enumerate(kernels):
        for name, names, called in (
            ("setup", each.interface.setup, each.setup),
            ("run", each.interface.run, each.run),
        ):
            lines.append(f"static void {name}_{number}(void **a) {{")
            for piece in called:
                given = ", ".join(f"a[{names.index(array)}]" for array in piece.arguments)
                lines.append(f"{piece.path.stem}({given});")
            entry = f"nltsp_enter({name}_{number}, a);"
            lines += ["}", f"void nltsp_{name}_{number}(void **a) {{ {entry} }}"]
    source = library.with_suffix(".c")
    source.write_text(Path(__file__).with_name("steps.c").read_text() + "\n".join(lines) + "\n")
    runtime.link([source, *pieces], library, standalone=True)


def pack(handle: Handle, kernel: int, arrays: Sequence[Array]) -> None:
    handle.function(f"nltsp_setup_{kernel}", 1)(_pointers([array.ctypes.data for array in arrays]))


def _pointers(addresses: Sequence[int]) -> Any:
    return (ctypes.c_void_p * len(addresses))(*addresses)


class _Walk:
    """What a call needs of `Steps`. A call that held those would be a reference cycle."""

    def __init__(self, handle: Handle, plan: Plan, weights: Array) -> None:
        self.handle, self._checks = handle, plan.checks
        self._weights, self._address = weights, weights.ctypes.data
        self._walk = handle.function("nltsp_steps", 3)
        table: list[int] = []
        for step in plan.steps:
            table += [handle.address(f"nltsp_run_{step.kernel}"), len(step.arguments)]
            table += [number for place in step.arguments for number in place]
        self._table = _pointers([*table, 0])
        names = [tensor.name for tensor in plan.inputs + plan.outputs]
        arena = Tensor("_" * (1 + max(map(len, names))), DType.UINT8, (plan.arena_bytes,))
        self.interface = Interface((), (arena.name, *names), (), (arena,))

    def run(self, arena: int, *arrays: int, ends_us: int = 0) -> None:
        self._walk(self._table, _pointers([self._address, arena, *arrays]), ends_us)
        for message, offset in self._checks.items():
            if ctypes.c_int32.from_address(arena + offset).value:
                raise InputError(f"{message}. Check the integers among the inputs.")


class Steps:
    """A plan, ready to run. `call` takes a user's arrays."""

    def __init__(self, handle: Handle, plan: Plan, weights: Array) -> None:
        self.plan, self.weights, self.threads = plan, weights, handle.threads
        walk = _Walk(handle, plan, weights)
        self.interface, self.run = walk.interface, walk.run
        self.call = Callee(walk, plan.inputs, plan.outputs).unbound()

    def times_us(self, inputs: Sequence[Array], runs: int) -> Array:
        """Of each step, in so many runs. One more before them warms what stays warm."""
        own = [tensor.empty() for tensor in self.interface.scratch + self.plan.outputs]
        addresses = [array.ctypes.data for array in (own[0], *inputs, *own[1:])]
        ends = np.zeros((runs + 1, len(self.plan.steps) + 1))
        for row in ends:
            self.run(*addresses, ends_us=row.ctypes.data)
        return np.diff(ends[1:])
