"""From `--input-shape` and the shapes that a file declares to the shapes to tune for."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nltsp.errors import InputError, unknown
from nltsp.ir.sizes import dimension
from nltsp.runtime.input_sizes import shape_of
from nltsp.runtime.ranges import Range, Ranges

_MAX_SIZE, _MAX_LENGTH = 2**31 - 1, 10_000
# By an input's name, its shape; by a dimension's, its size. The empty name is the only input's.
Shapes = Mapping[str, tuple[int | range, ...]]
# A dimension in a file is a size, a symbol, or an empty string if it has neither.
Declared = Mapping[str, Sequence[int | str]]


def parse_shapes(given: str | Sequence[str] | Mapping[str, Any] | None, lowest: int = 1) -> Shapes:
    """Parse `--input-shape`, or a dict of shapes.

    The forms are `x=1,3,224,224`, `x=1x3x224x224`, `batch=1,tokens=128` and `1,3,224,224`. Any size
    may be a range, such as `1..512`, which starts at `lowest` or above.
    """
    if isinstance(given, Mapping):
        pairs = [(str(name), _as_text(sizes)) for name, sizes in given.items()]
    else:
        text = given if isinstance(given, str) else " ".join(map(str, given or ()))
        if len(text) > _MAX_LENGTH:
            raise InputError(
                f"--input-shape is over {_MAX_LENGTH:,} characters long. Give each symbolic "
                "dimension by its name, as in batch=1..32."
            )
        text = _tight(_tight(unicodedata.normalize("NFKC", text), "="), "+")
        first, *rest = re.split(r"(?<![^\s,;=])([^\s,;=]+)=", text)
        pairs = [("", first)] if first.strip() else []
        pairs += zip(rest[::2], rest[1::2], strict=True)
    shapes: dict[str, tuple[int | range, ...]] = {}
    for name, sizes in pairs:
        joined = "..".join(part.strip() for part in re.split(r"\.{2,3}", sizes))
        shape = tuple(_size(w, lowest) for w in re.split(r"[\s,;xX×*()\[\]]+", joined) if w)
        if not (shape and all(shape)):
            named = f"{name}=" if name else ""
            raise InputError(
                f"--input-shape {named}{sizes.strip(' ,;'):.100} is impossible. Give "
                "positive whole numbers, as in x=1,3,224,224 for an input, or batch=1 for a "
                "dimension. Write a range from the least to the most, as in batch=1..32."
                + ("" if lowest else " For a size of 0, give a range from it, as in past=0..1.")
            )
        if shapes.setdefault(name, shape) != shape:
            raise InputError(f"--input-shape gives {name} twice, differently. Give it once.")
    return shapes


def _tight(text: str, sign: str) -> str:
    return sign.join(part.strip() for part in text.split(sign))


def _as_text(sizes: Any) -> str:
    if isinstance(sizes, range):
        return f"{sizes[0]}..{sizes[-1]}" if sizes else str(sizes)
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    is_one = isinstance(sizes, str) or not isinstance(sizes, Iterable)
    return str(sizes) if is_one else ", ".join(map(_as_text, sizes))


def _size(word: str, lowest: int) -> int | range:
    """A size or a range, or 0 if the word is neither."""
    if not (found := re.fullmatch(r"([0-9]{1,10})(?:\.\.([0-9]{1,10}))?", word)):
        return 0
    least, most = int(found[1]), int(found[2] or found[1])
    if not lowest <= least <= most <= _MAX_SIZE:
        return 0
    return least if least == most else range(least, most + 1)


def _shown(size: int | range | str) -> str:
    return f"{size[0]}..{size[-1]}" if isinstance(size, range) else str(size)


def axis_name(name: str, axis: int) -> str:
    """The name of a dimension that has none in its file, after an input that has it."""
    return f"{name}[{axis}]"


def input_shapes(
    declared: Declared, given: Shapes, examples: Sequence[Any] = ()
) -> tuple[dict[str, tuple[int, ...]], Ranges]:
    """The shape of each input, in which each dimension that has a range is a `Size`, and those.

    A dimension that is not `given` is tuned for its size in any `examples`, and takes others too.
    """
    symbols = {size for sizes in declared.values() for size in sizes if isinstance(size, str)}
    if "" in given and len(declared) != 1:
        raise InputError(f"--input-shape must name one of the inputs: {', '.join(declared)}.")
    spelt = {_tight(name, "+"): name for name in (*symbols, *declared)}
    given = {spelt.get(name, name) or next(iter(declared)): shape for name, shape in given.items()}
    bound: dict[str, int | range] = {}
    for name, shape in given.items():
        if name not in declared and name not in symbols:
            raise unknown("input or dimension", name, [*declared, *sorted(symbols - {""})])
        own = declared.get(name, [name])
        fits = len(own) == len(shape) and all(
            size == (bound.setdefault(each, size) if isinstance(each, str) else each)
            for each, size in zip(own, shape, strict=True)
            if each != ""
        )
        if not fits:
            shown = ", ".join(
                f"{e}={_shown(bound[e])}" if e in bound else str(e or "?") for e in own
            )
            raise InputError(
                f"--input-shape {name}={','.join(map(_shown, shape))} does not fit the network's "
                f"[{shown}]. Only symbolic dimensions can be chosen, each with one size or range."
            )
    for name in symbols - bound.keys():
        if all(terms := [_span(bound.get(term)) for term in _tight(name, "+").split("+")]):
            low, high = (sum(term[end] for term in terms) for end in (0, -1))
            bound[name] = low if low == high else range(low, high + 1)
    chosen = {
        name: given.get(name) or [bound.get(e, e) if isinstance(e, str) else e for e in own]
        for name, own in declared.items()
    }
    ranges, shapes = dict[str, Range](), dict[str, tuple[int, ...]]()
    seen = dict(zip(declared, map(shape_of, examples), strict=False))
    for name, sizes in chosen.items():
        shapes[name] = ()
        for at, (size, symbol) in enumerate(zip(sizes, declared[name], strict=True)):
            if isinstance(size, str) and at >= len(seen.get(name, ())):
                raise _missing(name, at, size, chosen)
            if isinstance(size, str):
                size = range(seen[name][at], max(seen[name][at], 1) + 1)
            if isinstance(size, range):
                each = Range.of(str(symbol or axis_name(name, at)), size)
                ranges[each.name], size = each, dimension(each.name) - each.shift
            shapes[name] += (size,)
    return shapes, Ranges(tuple(ranges.values()))


def _span(size: int | range | None) -> range:
    return range(size, size + 1) if isinstance(size, int) else size or range(0)


def _missing(
    name: str, at: int, symbol: str, chosen: Mapping[str, Sequence[int | range | str]]
) -> InputError:
    def usual(own: str, axis: int) -> str:
        sizes = chosen[own]
        if axis == 0:
            return "1..32"
        if len(sizes) > 3 and axis > 1 and all(isinstance(size, str) for size in sizes[-2:]):
            return "160..640"
        return "0..511" if re.fullmatch(r"(past|cache)[^+]*", str(sizes[axis])) else "1..512"

    words = dict[str, str]()
    for own, sizes in chosen.items():
        open_axes = {axis: size for axis, size in enumerate(sizes) if isinstance(size, str)}
        if all(re.fullmatch(r"[^\s,;=\[]+", size) for size in open_axes.values()):
            for axis, size in open_axes.items():
                words.setdefault(size, usual(own, axis))
        else:
            each = (usual(own, a) if a in open_axes else _shown(n) for a, n in enumerate(sizes))
            words[own] = ",".join(each)
    ranged = ",".join(f"{word}={sizes}" for word, sizes in words.items())
    return InputError(
        f"dimension {at} of the input {name!r} is symbolic ({symbol or 'unnamed'}). Say which "
        f"sizes to tune for, as with --input-shape {ranged:.400} (or one number for a fixed size), "
        "or give examples with --inputs."
    )
