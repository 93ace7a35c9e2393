"""What the rules for GPUs share: a stage as they see it, and the loops that they make."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from nltsp.ir.algorithm import Axis, Reducer
from nltsp.ir.chips.gpu import VECTOR_BYTES
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import BLOCKS, THREADS, For, LoopKind, Store
from nltsp.ir.sizes import size_of
from nltsp.ir.values.nodes import Buffer, Load, Value
from nltsp.ir.values.queries import loads
from nltsp.schedule.epilogue import FusedStage

# Axes by name, outermost first.
Sizes = Mapping[str, Index]


@dataclass(frozen=True)
class GpuStage:
    """A stage as the GPU's rules see it.

    `finish` gives the statement that stores its results, through any epilogue. `combine` is the
    name of the `reducer`, if that has a name.
    """

    name: str
    axes: Sizes
    reduce: Sizes
    value: Value
    combine: str | None
    reducer: Reducer
    guards: tuple[Index, ...]
    finish: Callable[[Value], Store]

    @staticmethod
    def of(fused: FusedStage) -> GpuStage:
        stage = fused.stage
        sizes = sizes_of(stage.axes), sizes_of(stage.reduce)
        combining = stage.operation, stage.reducer
        return GpuStage(stage.name, *sizes, stage.value, *combining, stage.guards, fused.store)

    @property
    def vector_sizes(self) -> list[int]:
        """In elements, up to a whole vector of the narrowest type that it moves."""
        store = self.finish(self.value)
        narrowest = min(each.dtype.item_bytes for each in (*store.writes, *loads(store.value)))
        return powers(1, VECTOR_BYTES // narrowest)


@dataclass(frozen=True)
class Loops:
    """Makes the loops and the private buffers of one stage."""

    stage: str

    def of(self, name: str, extent: Index | int, kind: LoopKind = LoopKind.UNROLL) -> For:
        return For(f"{self.stage}:{name}", Index.of(extent), kind)

    def blocks(self, name: str, extent: Index | int) -> For:
        return For(f"{self.stage}:{name}", Index.of(extent), LoopKind.THREAD, binding=BLOCKS)

    def threads(self, name: str, extent: Index | int) -> For:
        return For(f"{self.stage}:{name}", Index.of(extent), LoopKind.THREAD, binding=THREADS)

    def registers(self, name: str, dtype: DType, threads: list[For], *own: For) -> Load:
        """A new local buffer, at the present iteration of these loops."""
        buffer = Buffer(f"{self.stage}.{name}", dtype, (span(threads), span(own)), "local")
        return buffer.at(fused(*threads), fused(*own))


def sizes_of(axes: Iterable[Axis]) -> dict[str, Index]:
    return {axis.name: Index.of(axis.extent) for axis in axes}


def count_of(sizes: Sizes) -> int:
    """How many points the axes have, which may be a `Size`."""
    return size_of(product(sizes.values()))


def span(loops: Iterable[For]) -> Index:
    return product(loop.extent for loop in loops)


def fused(*loops: For) -> Index:
    """The index of the loops fused into one. They are given outermost first."""
    flat = Index()
    for loop in loops:
        flat = flat * loop.extent + Index.of(loop.var)
    return flat


def coordinates(flat: Index, sizes: Sizes) -> dict[str, Index]:
    """Each axis's index at a flat position. Past the last point, the outermost axis runs on."""
    found = dict.fromkeys(sizes, Index())
    long = [name for name, extent in sizes.items() if extent != Index.of(1)]
    for name in long[:0:-1]:
        flat, found[name] = flat // sizes[name], flat % sizes[name]
    return found | dict.fromkeys(long[:1], flat)


def within(flat: Index, sizes: Sizes) -> Index:
    """The guard that a flat position has not passed the last point."""
    return product(sizes.values()) - 1 - flat


def powers(least: int, most: int) -> list[int]:
    """The powers of two from `least` on, to the first that reaches `most`."""
    return [least << at for at in range((-(-most // least) - 1).bit_length() + 1)]
