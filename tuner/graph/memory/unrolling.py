"""Write an arrangement out as layers: one for each band, with the copies and fills between them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.values.nodes import Buffer, Const, Value
from tuner.graph.graph import Graph, Opaque
from tuner.graph.layers import MOVE, Layer, layer_of, task_of, with_own_dimensions
from tuner.graph.memory.arrangement import Arrangement
from tuner.graph.memory.chains import BandWindow, Chain, Link
from tuner.graph.passes.bands import band_of

# In more bands than this, a layer mostly finds its weights in the caches.
_COLD_BANDS = 2


def unrolled(arrangement: Arrangement) -> list[Layer]:
    """The arrangement's layers. A buffer that a result overwrites is renamed after that result."""
    graph, layers, later = arrangement.graph, list[Layer](), dict[str, str]()
    for piece, spare in arrangement.pieces():
        layers += (
            _bands(piece, graph) if isinstance(piece, Chain) else [layer_of(piece.group, graph)]
        )
        if spare:
            later[spare] = layers[-1].buffers["y"]
    for name in reversed(later):
        later[name] = later.get(later[name], later[name])
    return [replace(k, buffers={o: later.get(n, n) for o, n in k.buffers.items()}) for k in layers]


def _bands(chain: Chain, graph: Graph) -> Iterator[Layer]:
    layers = [_band_layer(link, graph, chain.bands) for link in chain.links]
    last = chain.links[-1].result
    for band in range(chain.bands):
        # For each buffer: the name of what holds its window, and the grain where that starts.
        held: dict[str, tuple[str, int]] = {}
        for link, layer in zip(chain.links, layers, strict=True):
            label = f"{layer.label}, band {band + 1} of {chain.bands}"
            windows = {**link.reads, link.result.buffer.name: link.result}
            before, after = list[Layer](), list[Layer]()
            for name in (name for name in windows if name not in held):
                window, own = chain.inputs.get(name, windows[name]), f"{name}.{chain.start}.{band}"
                is_outer = name in chain.inputs or window is last
                if is_outer and window.lies_within(band):
                    held[name] = name, 0
                    continue
                held[name] = own, window.starts[band]
                moves = _copies(window, band, own, name in chain.inputs) if is_outer else []
                (before if name in chain.inputs else after).extend(
                    moves + _fills(window, band, own)
                )
            for each in (*before, _aimed(layer, windows, band, held), *after):
                yield replace(each, label=label)


def _band_layer(link: Link, graph: Graph, bands: int) -> Layer:
    group = link.unit.group
    assert not isinstance(group, Opaque)
    return layer_of(band_of(group, link.spans, link.rows), graph, cold=bands <= _COLD_BANDS)


def _aimed(
    layer: Layer, windows: Mapping[str, BandWindow], band: int, held: Mapping[str, tuple[str, int]]
) -> Layer:
    buffers, offsets = dict(layer.buffers), {}
    for own, name in layer.buffers.items():
        if window := windows.get(name):
            buffers[own], start = held[name]
            offsets[own] = _bytes(window, window.starts[band] - start)
    return replace(layer, buffers=buffers, offsets=offsets)


def _bytes(window: BandWindow, grains: int) -> int:
    return grains * window.span.grain * window.buffer.dtype.item_bytes


def _inside(window: BandWindow, band: int) -> tuple[int, int]:
    """The start and the end of the part of a band's window that lies inside its buffer."""
    start = window.starts[band]
    return min(max(-start, 0), window.length), max(min(window.slab - start, window.length), 0)


def _copies(window: BandWindow, band: int, name: str, inward: bool) -> list[Layer]:
    """The copy into or out of a band's window, or none if the window lies wholly in the padding."""
    low, high = _inside(window, band)
    if high <= low:
        return []
    whole = window.buffer.name, window.starts[band] + low, window.slab
    ends = whole, (name, low, window.length)
    return [_move(window, high - low, dict(zip("xy" if inward else "yx", ends, strict=True)))]


def _fills(window: BandWindow, band: int, name: str) -> list[Layer]:
    """The layers that fill the parts of a band's window that lie outside its buffer.

    Rows that nothing needs are filled too, because a kernel may be slow on arbitrary bits.
    """
    low, high = _inside(window, band)
    return [
        _move(window, end - start, {"y": (name, start, window.length)})
        for start, end in ((0, low), (high, window.length))
        if start < end
    ]


def _move(window: BandWindow, count: int, ends: Mapping[str, tuple[str, int, int]]) -> Layer:
    """A layer that copies or fills `count` grains of each slab.

    Each of the `ends` is a buffer's name, a first grain, and a pitch.
    """
    dtype, grain, several = window.buffer.dtype, window.span.grain, window.slabs != 1
    slab, element = loops = axes(slab=window.slabs, element=count * grain)
    at = {
        own: Buffer.of(own, dtype, ((window.slabs - 1) * pitch + count) * grain).at(
            slab.var * pitch * grain + element.var if several else element.var
        )
        for own, (_, _, pitch) in ends.items()
    }
    value: Value = at.get("x") or Const(window.fill or 0, dtype)
    inputs = (at["x"].buffer,) if "x" in at else ()
    algorithm = Algorithm(MOVE, inputs, (at["y"].buffer,), (Stage(at["y"], loops, value),))
    buffers = {own: name for own, (name, _, _) in ends.items()}
    offsets = {own: _bytes(window, first) for own, (_, first, _) in ends.items()}
    algorithm, sizes = with_own_dimensions(algorithm)
    return Layer("", task_of(algorithm), buffers, {}, offsets, sizes)
