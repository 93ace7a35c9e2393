"""A plan: the arrays that a program uses, and the calls that compute it, on any device.

An operator and a network are both plans. Whatever runs kernels, or writes code that does, reads
one. Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Tensor

# A scratch array of this name and an array's is one int32, which a call sets if an index from data
# lies outside that array, and clears if none does.
STRAY_PREFIX = "_strays_"


class Place(NamedTuple):
    """An address: so many bytes into the plan's array of this name."""

    array: str
    offset: int = 0


@dataclass(frozen=True)
class Call:
    """One call of a kernel, by its name in the library or the source. `label` is for reports.

    After its `arguments`, the kernel takes the `sizes` of these names, which only a run knows.
    An accelerator launches it as `blocks` of `threads`, each block with `shared_bytes` of shared
    memory, and hands the `options` to its compiler.
    """

    kernel: str
    arguments: tuple[Place, ...]
    label: str = ""
    sizes: tuple[str, ...] = ()
    blocks: int = 1
    threads: int = 1
    shared_bytes: int = 0
    options: tuple[tuple[str, bool | str], ...] = ()

    @staticmethod
    def on(kernel: str, arrays: Iterable[str]) -> Call:
        """A call that takes the whole arrays of these names."""
        return Call(kernel, tuple(map(Place, arrays)))

    def at(self, places: Mapping[str, Place]) -> Call:
        """The same call in a larger plan, where its arrays start at these places."""
        moved = (Place(places[n].array, places[n].offset + offset) for n, offset in self.arguments)
        return replace(self, arguments=tuple(moved))


@dataclass(frozen=True)
class Check:
    """An int32 in the scratch, which is zero after a right run. Otherwise the inputs are wrong."""

    place: Place
    fault: str
    remedy: str = "Check the integers among the inputs"

    @property
    def message(self) -> str:
        return f"{self.fault}. {self.remedy}."


@dataclass(frozen=True)
class Plan:
    """Dense arrays by their role, each with a name of its own, and the `calls` of one run.

    The caller gives the `inputs` and gets the `outputs`. The `weights` last from run to run, and
    runs only read them: the `setup` calls pack them from the constant inputs, or they come from a
    file. `scratch` keeps nothing between runs, and each caller has its own. A network's weights
    and its scratch, the arena, are one `block` each.

    Each thread of a CPU keeps up to `stack_bytes` of private buffers on its stack.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    calls: tuple[Call, ...]
    weights: tuple[Tensor, ...] = ()
    setup: tuple[Call, ...] = ()
    scratch: tuple[Tensor, ...] = ()
    checks: tuple[Check, ...] = ()
    stack_bytes: int = 0

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self.weights + self.scratch + self.inputs + self.outputs

    @property
    def own(self) -> tuple[Tensor, ...]:
        """The arrays that whoever runs the plan must allocate, because no caller sees them."""
        return self.weights + self.scratch

    def peak_bytes(self, threads: int) -> int:
        """All that a run needs beside its inputs and the weights."""
        return size_bytes(self.scratch + self.outputs) + threads * self.stack_bytes


def size_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size_bytes for tensor in tensors)


def arrays_of(calls: Iterable[Call]) -> tuple[str, ...]:
    """The names of the arrays that these calls take, in the order of their first use."""
    return tuple(dict.fromkeys(place.array for call in calls for place in call.arguments))


def block(name: str, length_bytes: int, beside: Iterable[Tensor]) -> Tensor:
    """An array of bytes in which others have their places. None `beside` it has its name."""
    taken = {tensor.name for tensor in beside}
    while name in taken:
        name += "_"
    return Tensor(name, DType.UINT8, (length_bytes,))


def stray_checks(scratch: Iterable[Tensor]) -> tuple[Check, ...]:
    """A check for each of these arrays that is named as a flag for stray indices."""
    return tuple(
        Check(
            Place(flag.name),
            f"an index in these inputs lies outside {flag.name.removeprefix(STRAY_PREFIX)}",
            "Keep it from 0 to below that array's size, or clamp it in the function",
        )
        for flag in scratch
        if flag.name.startswith(STRAY_PREFIX)
    )
