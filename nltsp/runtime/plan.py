"""A plan: the arrays that a program uses, and the calls that compute it, on any device.

An operator and a network are both plans. Whatever runs kernels, or writes code that does, reads
one. Bundles carry this module, so it keeps to numpy and Python 3.10.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from nltsp.ir.dtype import DType
from nltsp.ir.sizes import Point, value_at
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.ranges import NO_RANGES, Ranges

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

    The kernel takes the `arguments`, and then the `sizes`, as integers. The call is made only at
    sizes where none of `when` is negative. `label` is for reports. An accelerator launches the
    kernel as `blocks` of `threads`, gives each block `shared_bytes` of shared memory, and passes
    the `options` to its compiler. In a package, `views` has the array at each argument, for the
    kernels that take tensors, and `layer` is the position of the layer that the call belongs to.
    """

    kernel: str
    arguments: tuple[Place, ...]
    label: str = ""
    sizes: tuple[int, ...] = ()
    blocks: int = 1
    threads: int = 1
    shared_bytes: int = 0
    options: tuple[tuple[str, bool | str], ...] = ()
    when: tuple[int, ...] = ()
    views: tuple[Tensor, ...] = ()
    layer: int = 0

    @staticmethod
    def on(kernel: str, arrays: Iterable[str]) -> Call:
        """A call that takes the whole arrays of these names."""
        return Call(kernel, tuple(map(Place, arrays)))

    def sized(self, point: Point) -> Call:
        """The same call, with these sizes filled in."""
        places = tuple(Place(array, value_at(offset, point)) for array, offset in self.arguments)
        sizes, when = (tuple(value_at(n, point) for n in some) for some in (self.sizes, self.when))
        blocks, views = value_at(self.blocks, point), tuple(view.at(point) for view in self.views)
        return replace(self, arguments=places, sizes=sizes, blocks=blocks, when=when, views=views)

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
class Cache:
    """An input that is the start of an output, along an `axis` of tokens.

    Calls see the `present` with that axis first, and find the `past` in it already.
    """

    past: str
    present: str
    axis: int


@dataclass(frozen=True)
class Plan:
    """The dense arrays of a program, each with a unique name, and the `calls` of one run.

    The caller gives the `inputs` and gets the `outputs`. The `weights` last from run to run, and
    runs only read them: the `setup` calls pack them from the constant inputs, or they come from a
    file. `scratch` keeps nothing between runs, and each calling thread has its own. A network has
    one `block` for all its weights, and one for all its scratch, which is called the arena.

    Each thread of a CPU keeps up to `stack_bytes` of private buffers on its stack.

    Any extent, offset or count may be a `Size`, of the dimensions in `ranges`. The shapes of a
    call's inputs give those.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    calls: tuple[Call, ...]
    weights: tuple[Tensor, ...] = ()
    setup: tuple[Call, ...] = ()
    scratch: tuple[Tensor, ...] = ()
    checks: tuple[Check, ...] = ()
    stack_bytes: int = 0
    ranges: Ranges = NO_RANGES
    caches: tuple[Cache, ...] = ()

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        return self.weights + self.scratch + self.inputs + self.outputs

    @property
    def own(self) -> tuple[Tensor, ...]:
        """The weights and the scratch, which the runtime allocates and the user never sees."""
        return self.weights + self.scratch

    def without_caches(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        names = {name for cache in self.caches for name in (cache.past, cache.present)}
        return [tensor for tensor in tensors if tensor.name not in names]

    def at(self, point: Point) -> Plan:
        """The plan with these sizes filled in, and only the calls that are made at them."""
        if not point:
            return self

        def is_made(call: Call) -> bool:
            return all(value_at(margin, point) >= 0 for margin in call.when)

        def sized(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(tensor.at(point) for tensor in tensors)

        def moved(check: Check) -> Check:
            array, offset = check.place
            return replace(check, place=Place(array, value_at(offset, point)))

        return replace(
            self,
            inputs=sized(self.inputs),
            outputs=sized(self.outputs),
            calls=tuple(replace(c, when=()).sized(point) for c in self.calls if is_made(c)),
            scratch=sized(self.scratch),
            checks=tuple(map(moved, self.checks)),
            stack_bytes=value_at(self.stack_bytes, point),
            ranges=NO_RANGES,
        )

    def peak_bytes(self, threads: int) -> int:
        """The most that a run within the ranges needs in addition to its inputs and the weights."""
        return self.ranges.largest(
            size_bytes(self.scratch + self.outputs) + threads * self.stack_bytes
        )


def size_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size_bytes for tensor in tensors)


def arrays_of(calls: Iterable[Call]) -> tuple[str, ...]:
    """The names of the arrays that these calls take, in the order of their first use."""
    return tuple(dict.fromkeys(place.array for call in calls for place in call.arguments))


def sizes_of(calls: Iterable[Call]) -> tuple[int, ...]:
    """The sizes that these calls take, in the order of their first use."""
    return tuple(dict.fromkeys(size for call in calls for size in call.sizes))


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
