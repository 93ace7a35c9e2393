"""A kernel in which each thread computes a few points on its own: a vector, in a few rows."""

from dataclasses import replace

from nltsp.ir.algorithm import identity
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For, LoopKind, Node, Store, wrap
from nltsp.ir.sizes import planned, size_of
from nltsp.ir.values.nodes import Value, apart, cast, together
from nltsp.ir.values.queries import load_occurrences
from nltsp.schedule.draft import Draft, even_sizes
from nltsp.schedule.sketch import Limit
from tuner.backends.gpu.work import GpuStage, Loops, coordinates, count_of, fused, powers, within

_MAX_ROWS = 8
_MAX_UNROLLED = 9  # steps of a reduction
_MAX_LOADED = 512  # elements in an unrolled body: more would not fit the registers


def kernel(draft: Draft, work: GpuStage) -> tuple[Node, ...]:
    make, name, axes = Loops(work.name), work.name, dict(work.axes)
    long = [axis for axis, extent in axes.items() if extent != Index.of(1)]
    total = count_of(axes)
    divided = size_of(axes[long[-1]]) if work.reduce and long else total
    widths = [size for size in work.vector_sizes if divided % size == 0]
    lane = make.of("i.2", draft.hole(name, "vector", widths, 4), LoopKind.VECTOR)
    thread = make.threads(
        "i.1", draft.hole(name, "threads", powers(64, min(planned(total), 256)), 128)
    )
    # Neighbouring rows of a window's output read much the same.
    tiled = long[-2:-1] if work.reduce else []
    heights = [even_sizes(planned(size_of(axes[axis])), _MAX_ROWS) for axis in tiled]
    row = make.of("row", draft.hole(name, "rows", heights[0], 1) if tiled else 1)
    axes |= {axis: axes[axis].ceil_div(row.extent) for axis in tiled}
    block = make.blocks("i.0", product(axes.values()).ceil_div(thread.extent * lane.extent))
    flat = fused(block, thread, lane)
    at = coordinates(flat, axes)
    at |= {axis: at[axis] * row.extent + fused(row) for axis in tiled}
    guards = within(flat, axes), *(work.axes[axis] - 1 - at[axis] for axis in tiled)

    def finish(own: Value) -> tuple[Node, ...]:
        store = work.finish(own).substitute(at)
        return wrap([thread, row, lane], replace(store, guards=guards + store.guards))

    if not work.reduce:
        return wrap([block], *finish(work.value))
    steps = _steps(make, work)
    unrolled = product(
        loop.extent for loop in (*steps, row, lane) if loop.kind is not LoopKind.SERIAL
    )
    loaded = unrolled * len(load_occurrences(work.value))
    draft.limits.append(
        Limit(
            "elements loaded at once",
            loaded,
            max(_MAX_LOADED, 9 * len(load_occurrences(work.value))),
            False,
        )
    )
    if work.combine:
        acc = make.registers("acc", work.value.dtype.accumulator, [thread], row, lane)
        first, state = Store(acc, identity(work.combine, acc.dtype)), cast(acc, work.value.dtype)
        update = Store(acc, cast(work.value, acc.dtype), work.guards, work.combine)
    else:
        starts = enumerate(work.reducer.start)
        held = [make.registers(f"acc{n}", each.dtype, [thread], row, lane) for n, each in starts]
        first, state = Store.of(held, together(work.reducer.start)), together(held)
        update = Store.of(held, work.reducer.merged(held, apart(work.value)), work.guards)
    update = update.substitute(
        at | {axis: fused(loop) for axis, loop in zip(work.reduce, steps, strict=True)}
    )
    return wrap(
        [block],
        *wrap([thread, row, lane], first),
        *wrap([thread, *steps, row, lane], replace(update, guards=guards + update.guards)),
        *finish(state),
    )


def _steps(make: Loops, work: GpuStage) -> list[For]:
    """A loop for each axis of the reduction. The innermost few steps are unrolled."""
    loops, count = list[For](), Index.of(1)
    for number, extent in reversed([*enumerate(work.reduce.values())]):
        count *= extent
        short = not count.names and int(count) <= _MAX_UNROLLED
        loops.insert(
            0, make.of(f"k.{number}", extent, LoopKind.UNROLL if short else LoopKind.SERIAL)
        )
    return loops
