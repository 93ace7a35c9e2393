"""Sketches for the parts of a fused training step. Their nests are written directly.

A block has the axis that runs along memory as its columns, and another as its rows. Reductions see
whole rows where those fit, and otherwise each takes a pass of its own over the row. Where sums run
across rows, or all rows need the same weights, each program keeps to one share of the rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from math import inf, prod

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.ascend import cores_of
from nltsp.ir.dtype import DType
from nltsp.ir.expression import (
    Apply,
    Buffer,
    Const,
    IndexValue,
    Load,
    Value,
    loads,
    occurrences,
)
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, wrap
from nltsp.ir.target import Target
from nltsp.schedule.draft import Draft, divisors, even_sizes
from nltsp.schedule.sketch import Candidate, NestSketch
from tuner.backends.ascend.buffers import cube_limits, part_limit
from tuner.backends.ascend.rules import column_sizes, cube_sides
from tuner.training.kernels.part import (
    DEPTH,
    PROGRAM,
    REDUCING,
    FusedKernel,
    PartAccess,
    share_of,
    strides,
)

_STAGE, _FLOAT = "part", DType.FLOAT32
_MAX_ROWS, _MAX_COLUMNS = 256, 1 << 15
_IDENTITIES = {"add": 0.0, "max": -inf, "min": inf}
# A statement is for people to read, too.
_MAX_NODES = 9
_NEARLY = 1.5
_LEAST_RUN_BYTES, _LARGE_BYTES = 128, 1 << 20
# What a person starts from: a block that fills the cube's accumulators.
_ACCUMULATORS, _CUBE_SIDE = 128 * 256, 256


def part_sketches(
    part: FusedKernel, target: Target, most_bytes: int | None = None
) -> list[NestSketch]:
    """The likeliest first. A product that does not suit the cube has none.

    `most_bytes` limits `unified_bytes`. By default that is the buffer's size. But the count is
    cautious, so the compiler is left to judge a least tiling that nearly fits.
    """
    size_bytes, found = most_bytes or target.memory("UB").size_bytes, list[NestSketch]()
    if _cuts_runs_short(part):
        return []
    for block in _cube_blocks(part) if part.depth else _vector_blocks(part):
        own = [_NestWriter(part, target, block, False).sketch(size_bytes)] * (
            part.inner <= set(block)
        )
        if part.inner and not part.summed and all(each.default.excess() for each in own):
            own.append(_NestWriter(part, target, block, True).sketch(size_bytes))
        found += own
    least = min((unified_bytes(sketch.default) for sketch in found), default=0)
    if not most_bytes and size_bytes < least <= _NEARLY * size_bytes:
        return part_sketches(part, target, least)
    return sorted(found, key=lambda sketch: bool(sketch.default.excess()))


def unified_bytes(candidate: Candidate) -> int:
    """What it needs of the unified buffer, by our own count."""
    assert isinstance(candidate.sketch, NestSketch)
    return int(candidate.sketch.limits[-1].needed.substitute(candidate.decisions))


def buffers_of(part: FusedKernel) -> dict[int, Buffer]:
    """Flat, and only as long as the part needs. Truth is a byte."""
    extents, found = {n: Index.of(e) for n, e in part.extents.items()}, dict[int, Buffer]()
    for access in part.accesses:
        size = int(access.address.bounds(extents)[1]) + 1
        size = max(size, int(found[access.buffer].size)) if access.buffer in found else size
        name = f"{'y' if access.buffer in part.made else 'x'}{access.buffer}"
        found[access.buffer] = Buffer.of(name, DType(access.dtype.replace("bool", "int8")), size)
    return found


def _along_memory(part: FusedKernel) -> Counter[str]:
    """For each axis, the bytes of the accesses in which it has the least stride."""
    found = Counter[str]()
    for access in part.accesses:
        steps = {name: step for name, step in strides(access.address) if name != PROGRAM}
        if steps and DEPTH not in steps:
            found[min(steps, key=steps.__getitem__)] += part.size_bytes(access)
    return found


def _cuts_runs_short(part: FusedKernel) -> bool:
    """Whether the programs' shares would cut a large operand's runs in memory to a few bytes."""
    if not part.summed:
        return False
    share = share_of(part.extents[part.shared], part.programs)
    return any(
        (part.shared, 1) in strides(access.address)
        and share * DType(access.dtype).item_bytes < _LEAST_RUN_BYTES
        and part.size_bytes(access) >= _LARGE_BYTES
        for access in part.accesses
    )


def _vector_blocks(part: FusedKernel) -> list[tuple[str, ...]]:
    """Rows and columns, or only columns."""
    if not part.axes:
        return [()]
    weights, extents = _along_memory(part), part.extents
    column = max(reversed(dict(part.axes)), key=weights.__getitem__)
    if part.summed and part.inner:
        return [(part.shared, *part.inner)]
    if part.summed and column != part.shared:
        return [(part.shared, column)]
    others = sorted((name for name, _ in part.axes if name != column), key=lambda n: -extents[n])
    inner = [name for name in others if name in part.inner]
    crossing = [name for name in others if weights[name] * 8 > weights[column]]
    return [(row, column) for row in (inner[:1] or crossing[:1] or others[:2])] or [(column,)]


def _cube_blocks(part: FusedKernel) -> list[tuple[str, ...]]:
    (dot,) = (term for term in part.terms if term.kind == "dot")
    a, b = (dict(strides(access.address)) for at in dot.args if (access := part.terms[at].access))
    sides = [
        min(own.keys() - other.keys(), key=own.__getitem__, default="")
        for own, other in ((a, b), (b, a))
    ]
    if not (all(sides) and DEPTH in a and DEPTH in b) or any(
        1 not in (own[side], own[DEPTH]) for own, side in zip((a, b), sides, strict=True)
    ):
        return []
    return [tuple(sorted(sides, key=_along_memory(part).__getitem__))]


class _NestWriter:
    """With `in_passes`, the inner axes are tiled like any other."""

    def __init__(
        self, part: FusedKernel, target: Target, block: tuple[str, ...], in_passes: bool
    ) -> None:
        self._part, self._target, self._block, self._in_passes = part, target, block, in_passes
        self._buffers, self._cores = buffers_of(part), cores_of(target)
        ends = [tuple(self._buffers[b] for b in sorted(each)) for each in (part.reads, part.made)]
        self._draft = Draft(Algorithm("fused", ends[0], ends[1], ()), ())
        self._shared = part.shared if part.summed else self._hoisting()
        self._serial = part.inner if in_passes else (part.summed | {self._shared}) - part.inner
        self._serial &= dict(part.axes).keys()
        self._tiles = {name: self._tile(name) for name in (*block, *[DEPTH] * bool(part.depth))}
        self._uses = Counter(
            [*(a for t in part.terms for a in t.args), *(w.term for w in part.writes)]
        )
        self._outside: list[Node] = []
        self._inside: list[Node] = []
        self._held: dict[int, Value] = {}

    def sketch(self, most_bytes: int) -> NestSketch:
        part, algorithm = self._part, self._draft.algorithm
        for level in range(max(self._levels(), default=0) + 1):
            self._pass(level)
        outer = [self._loop(n, LoopKind.PARALLEL) for n, _ in part.axes if n not in self._serial]
        programs = For(f"{_STAGE}:{PROGRAM}", Index.of(self._programs), LoopKind.PARALLEL)
        body = wrap(outer + [programs] * bool(self._shared), *self._outside)
        nest = Nest(algorithm.inputs, algorithm.outputs, (), body)
        word = "cube" if part.depth else "passes" if self._in_passes else "rows"
        limits = [
            *cube_limits(nest, self._target),
            replace(part_limit(nest, self._target), available=most_bytes),
        ]
        name = self._draft.name(word, *self._block[:-1])
        return _with_a_default(NestSketch(name, self._draft.holes, algorithm, nest, tuple(limits)))

    @property
    def _programs(self) -> int:
        return self._part.programs or self._cores

    def _hoisting(self) -> str:
        part, row = self._part, self._block[0] if len(self._block) == 2 else ""
        if not row or len(part.axes) > 2 or part.depth or self._in_passes or row in part.inner:
            return ""
        repeated = any(access.address.names == {self._block[1]} for access in part.loads)
        return row if repeated and part.extents[row] >= 4 * self._cores else ""

    def _tile(self, name: str) -> Index:
        part, extent = self._part, self._part.extents[name]
        is_column = name == self._block[-1]
        role = "depth" if name == DEPTH else "columns" if is_column else "rows"
        if part.depth:
            rows = _ACCUMULATORS // min(part.extents[self._block[-1]], _CUBE_SIDE)
            default = rows if role == "rows" else _CUBE_SIDE
            return self._draft.hole(_STAGE, role, cube_sides(extent, role != "rows"), default)
        if name in part.inner and not self._in_passes:
            return Index.of(extent)
        if name == self._shared:
            most = _MAX_COLUMNS if is_column else _MAX_ROWS
            sizes = divisors(share_of(extent, self._programs), most)
        else:
            sizes = column_sizes(extent) if is_column else even_sizes(extent, _MAX_ROWS)
        # The largest that leaves work for every core, until `_with_a_default` makes it fit.
        tasks = prod(n for each, n in part.axes if each not in (*self._block, *part.inner))
        is_split = not is_column or len(self._block) == 1 or part.inner == {self._block[0]}
        is_free = name != self._shared and name not in part.inner and is_split
        return self._draft.hole(
            _STAGE, role, sizes, extent * tasks // self._cores if is_free else extent
        )

    def _loop(self, name: str, kind: LoopKind) -> For:
        extent = self._part.extents[name]
        extent = share_of(extent, self._programs) if name == self._shared else extent
        return For(f"{_STAGE}:{name}.0", Index.of(extent).ceil_div(self._tiles.get(name, 1)), kind)

    def _position(self, name: str) -> Index:
        if name == PROGRAM:
            return Index.of(f"{_STAGE}:{PROGRAM}")
        at = Index.of(f"{_STAGE}:{name}.0")
        if name in self._tiles:
            at = at * self._tiles[name] + _lane(name)
        if name == self._shared:
            at += self._position(PROGRAM) * share_of(self._part.extents[name], self._programs)
        return at

    def _placed(self, index: Index) -> Index:
        return index.substitute({name: self._position(name) for name in index.names})

    def _levels(self) -> list[int]:
        """For each term, how many passes must be over."""
        found: list[int] = []
        for term in self._part.terms:
            waits = self._in_passes and term.kind in REDUCING
            found.append(max((found[at] for at in term.args), default=0) + waits)
        return found

    def _pass(self, level: int) -> None:
        part, levels, after = self._part, self._levels(), list[Node]()
        for at, term in enumerate(part.terms):
            if self._in_passes and term.kind in REDUCING and levels[at] == level + 1:
                self._held[at] = self._reduced(f"v{at}", term.args[0], part.inner, term.kind, True)
        for number, write in enumerate(part.writes):
            names = write.access.address.names
            if write.partial:
                total = self._reduced(f"sum{number}", write.term, part.summed, "sum", True)
                after += self._store(self._element(write.access), total, names)
            elif levels[write.term] == level:
                value = self._value(write.term, names)
                self._scope(names).extend(self._store(self._element(write.access), value, names))
        steps = [self._loop(name, LoopKind.SERIAL) for name, _ in part.axes if name in self._serial]
        self._outside += [*(wrap(steps, *self._inside) if self._inside else ()), *after]
        self._held = {at: v for at, v in self._held.items() if not part.along[at] & self._serial}
        self._inside = []

    def _scope(self, names: frozenset[str]) -> list[Node]:
        return self._inside if names & self._serial else self._outside

    def _value(self, at: int, within: frozenset[str]) -> Value:
        """A term is a variable, unless only one statement needs it, and along the same axes."""
        term, names = self._part.terms[at], self._part.along[at]
        if at in self._held or term.kind == "number":
            return self._held.get(at) or Const(term.number, _FLOAT)
        if term.kind in REDUCING:
            self._held[at] = self._reduced(
                f"v{at}", term.args[0], self._part.inner, term.kind, False
            )
        elif term.kind == "dot":
            self._held[at] = self._product(at)
        else:
            value: Value = Apply(term.kind, tuple(self._value(a, names) for a in term.args), _FLOAT)
            if not term.args:
                value = (
                    self._element(term.access)
                    if term.access
                    else IndexValue(self._placed(term.index), _FLOAT)
                )
            elif self._uses[at] == 1 and names == within and len(occurrences(value)) < _MAX_NODES:
                return value
            self._held[at] = held = self._variable(f"v{at}", names)
            self._scope(names).extend(self._store(held, value, names))
        return self._held[at]

    def _reduced(
        self, name: str, at: int, over: frozenset[str], kind: str, is_carried: bool
    ) -> Load:
        own, combine = self._part.along[at], REDUCING[kind]
        names = own | over
        value, total = self._value(at, names), self._variable(name, names - over)
        for missing in (each for each in self._block if each in names - own):
            # What is the same all along an axis still counts once for each of its elements.
            zeros = Apply("mul", (IndexValue(_lane(missing), _FLOAT), Const(0.0, _FLOAT)), _FLOAT)
            value = Apply("add", (value, zeros), _FLOAT)
        start = self._store(total, Const(_IDENTITIES[combine], _FLOAT), names - over)
        (self._outside if is_carried else self._scope(names)).extend(start)
        step = Store(total, value, self._guards(over), combine)
        self._scope(names).extend(wrap(self._lanes(names), step))
        return total

    def _product(self, at: int) -> Load:
        part, (row, column) = self._part, self._block
        total, steps, staged = self._variable(f"v{at}", part.along[at]), list[Node](), []
        for arg in part.terms[at].args:
            access, names = part.terms[arg].access, part.along[arg]
            assert access
            dims = [name for name in (row, DEPTH, column) if name in names]
            shape = tuple(self._tiles[name] for name in dims)
            staged.append(
                Buffer(f"v{arg}", DType(access.dtype), shape, "shared").at(*map(_lane, dims))
            )
            steps += self._store(staged[-1], self._element(access), names)
        step = Store(total, Apply("mul", tuple(staged), _FLOAT), combine="add")
        steps += wrap(self._lanes(frozenset(self._tiles)), step)
        self._outside += self._store(total, Const(0.0, _FLOAT), part.along[at])
        self._outside += wrap([self._loop(DEPTH, LoopKind.SERIAL)], *steps)
        return total

    def _store(self, write: Load, value: Value, names: frozenset[str]) -> tuple[Node, ...]:
        outside = any(each.buffer.scope == "global" for each in (write, *loads(value)))
        return wrap(self._lanes(names), Store(write, value, self._guards(names) * outside))

    def _guards(self, names: Iterable[str]) -> tuple[Index, ...]:
        tiled = sorted(name for name in names if name in self._tiles)
        return tuple(self._part.extents[name] - 1 - self._position(name) for name in tiled)

    def _lanes(self, names: frozenset[str]) -> list[For]:
        kind = LoopKind.TENSOR if self._part.depth else LoopKind.VECTOR
        order = [*self._block[:1], DEPTH, *self._block[1:]]
        return [For(f"{_STAGE}:{n}.1", self._tiles[n], kind) for n in order if n in names]

    def _variable(self, name: str, names: frozenset[str]) -> Load:
        dims = [each for each in self._block if each in names]
        shape = tuple(self._tiles[each] for each in dims)
        return Buffer(name, _FLOAT, shape, "local").at(*map(_lane, dims))

    def _element(self, access: PartAccess) -> Load:
        return self._buffers[access.buffer].at(self._placed(access.address))


def _lane(name: str) -> Index:
    return Index.of(f"{_STAGE}:{name}.1")


def _with_a_default(sketch: NestSketch) -> NestSketch:
    """Depth is given up first, then rows and then columns, for as long as that helps."""
    for role in ("depth", "rows", "columns"):
        for at, hole in ((at, h) for at, h in enumerate(sketch.holes) if h.name.endswith(role)):
            for size in sorted(
                (size for size in hole.choices if size < hole.default), reverse=True
            ):
                if (excess := sketch.default.excess()) and (role != "depth" or "L1" in excess):
                    holes = (
                        *sketch.holes[:at],
                        replace(hole, default=size),
                        *sketch.holes[at + 1 :],
                    )
                    sketch = replace(sketch, holes=holes)
    return sketch
