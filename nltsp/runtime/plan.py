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

# This prefix and an array's name make the name of an int32 flag in scratch. A call sets the flag if
# an index that comes from data is out of that array's bounds, and otherwise clears it.
STRAY_PREFIX = "_strays_"


class Place(NamedTuple):
    """An address in a plan: the name of an array, and an offset into it in bytes."""

    array: str
    offset: int = 0


@dataclass(frozen=True)
class Call:
    """One call of a kernel, which is named as in its library or source.

    The kernel takes the `arguments`, and then the `sizes` of these names, whose values are known
    only at run time. `label` is for reports. An accelerator launches the kernel as `blocks` of
    `threads`, gives each block `shared_bytes` of shared memory, and passes the `options` to its
    compiler.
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
        """The same call in a larger plan, where the call's arrays start at these places."""
        moved = (Place(places[n].array, places[n].offset + offset) for n, offset in self.arguments)
        return replace(self, arguments=tuple(moved))


@dataclass(frozen=True)
class Check:
    """A run-time check of the inputs: an int32 in scratch, which a run sets if they are bad."""

    place: Place
    fault: str
    remedy: str = "Check the integers among the inputs"

    @property
    def message(self) -> str:
        return f"{self.fault}. {self.remedy}."


@dataclass(frozen=True)
class Plan:
    """The dense arrays of a program, each with a unique name, and the `calls` of one run.

    The caller gives the `inputs` and gets the `outputs`. The `weights` last from run to run, and
    runs only read them: the `setup` calls pack them from the constant inputs, or they come from a
    file. `scratch` keeps nothing between runs, and each calling thread has its own. A network has
    one `block` for all its weights, and one for all its scratch, which is called the arena.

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
        """The weights and the scratch, which the runtime allocates and the user never sees."""
        return self.weights + self.scratch

    def peak_bytes(self, threads: int) -> int:
        """The memory that a run needs in addition to its inputs and the weights."""
        return size_bytes(self.scratch + self.outputs) + threads * self.stack_bytes


def size_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size_bytes for tensor in tensors)


def arrays_of(calls: Iterable[Call]) -> tuple[str, ...]:
    """The names of the arrays that these calls take, in the order of their first use."""
    return tuple(dict.fromkeys(place.array for call in calls for place in call.arguments))


def block(name: str, length_bytes: int, beside: Iterable[Tensor]) -> Tensor:
    """An array of bytes that holds other arrays, under a name that no array `beside` it has."""
    taken = {tensor.name for tensor in beside}
    while name in taken:
        name += "_"
    return Tensor(name, DType.UINT8, (length_bytes,))


def stray_checks(scratch: Iterable[Tensor]) -> tuple[Check, ...]:
    """A check for each scratch array that flags an index out of bounds: see `STRAY_PREFIX`."""
    return tuple(
        Check(
            Place(flag.name),
            f"an index in these inputs lies outside {flag.name.removeprefix(STRAY_PREFIX)}",
            "Keep it from 0 to below that array's size, or clamp it in the function",
        )
        for flag in scratch
        if flag.name.startswith(STRAY_PREFIX)
    )
