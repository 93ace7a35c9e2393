"""From primitives to fused kernels.

Each buffer that is wanted is written as a formula of the buffers that are there, with all between
them inlined. Its axes are split wherever a view needs that, and cut where two tensors are joined.
What cannot be inlined gets a buffer, and an earlier kernel. Formulas that share data are merged.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from math import prod

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.values.nodes import Value
from tuner.backends.ascend.fused.group import PROGRAM, strides
from tuner.training.kernels.fused_kernel import FusedKernel, element
from tuner.training.kernels.merging import KernelDraft, merged
from tuner.training.kernels.primitives import Operand, Primitive
from tuner.training.kernels.values import DEPTH, StageBuilder
from tuner.training.ops import View, views_in

# One core sums this many rows, or a run of this many elements, sooner than a second launch.
_FEW_ROWS, _SHORT_RUN = 64, 1 << 15
# With this many sums for each core, sharing out the sums themselves keeps all cores busy.
_SUMS_OF_A_CORE = 1024


@dataclass(frozen=True)
class Lowered:
    """Kernels that read only what earlier levels made. `layouts` has all that they write."""

    levels: list[list[FusedKernel]]
    layouts: dict[int, View]

    @property
    def kernels(self) -> list[FusedKernel]:
        return [kernel for level in self.levels for kernel in level]


def lower(
    primitives: Sequence[Primitive],
    wanted: Collection[int],
    cores: int,
    free: Iterator[int],
    sums_apart: bool = False,
) -> Lowered:
    """The kernels for the wanted buffers. With `sums_apart`, sums over rows get their own."""
    makers = {
        p.result.buffer: p for each in primitives for p in _with_partial_sum(each, cores, free)
    }
    stored = {buffer for buffer, each in makers.items() if each.kind == "partial"}
    while True:
        try:
            formulas = _formulas(makers, stored, wanted, sums_apart)
            break
        except _NeedsBufferError as needed:
            stored.add(needed.buffer)
    depths: dict[int, int] = {}
    for buffer in (each for each in makers if each in formulas):
        read = (depths.get(b, -1) for formula in formulas[buffer] for b in formula.reads)
        depths[buffer] = 1 + max(read, default=-1)
    levels = [
        merged([f for b in depths if depths[b] == depth for f in formulas[b]], cores, sums_apart)
        for depth in sorted(set(depths.values()))
    ]
    return Lowered(levels, {buffer: makers[buffer].result for buffer in depths})


def _with_partial_sum(primitive: Primitive, cores: int, free: Iterator[int]) -> list[Primitive]:
    """The primitive, or two if it is a sum with too few results to share among the cores."""
    if primitive.combine != "add":
        return [primitive]
    (x,), result = views_in(primitive.operands), primitive.result
    count, moving = x.size // result.size, [d for d, n in enumerate(x.shape) if n > 1]
    if min(moving, key=lambda d: x.strides[d] or x.size) in primitive.dims:
        if result.size >= cores or count <= _SHORT_RUN:
            return [primitive]
    elif count <= _FEW_ROWS or result.size >= cores * _SUMS_OF_A_CORE:
        return [primitive]
    shape, steps = (cores, *result.shape), (result.size, *result.strides)
    shares = View(next(free), DType.FLOAT32, shape, steps)
    total = replace(result, shape=(1, *result.shape), strides=steps)
    return [
        Primitive("partial", (x,), shares, primitive.dims),
        Primitive("reduce", (shares,), total, (0,), "add"),
    ]


def _formulas(
    makers: Mapping[int, Primitive], stored: set[int], wanted: Collection[int], sums_apart: bool
) -> dict[int, list[KernelDraft]]:
    found, waiting = dict[int, list[KernelDraft]](), list(wanted)
    inlined = {buffer: each for buffer, each in makers.items() if buffer not in stored}
    while waiting:
        if (buffer := waiting.pop()) in makers and buffer not in found:
            found[buffer] = list(_pieces(makers[buffer], inlined, wanted, sums_apart))
            waiting += [each for formula in found[buffer] for each in formula.reads]
    return found


def _pieces(
    root: Primitive, inlined: Mapping[int, Primitive], wanted: Collection[int], sums_apart: bool
) -> Iterator[KernelDraft]:
    shape = next(views_in(root.operands)).shape if root.kind == "partial" else root.result.shape
    extents = {f"a{at}": n for at, n in enumerate(shape) if n > 1}
    index = tuple(Index.of(f"a{at}" if n > 1 else 0) for at, n in enumerate(shape))
    waiting = [_Space(extents, index)]
    while waiting:
        try:
            yield _Inliner(waiting.pop(), root, inlined, wanted, sums_apart).formula()
        except _NeedsSpacesError as needed:
            waiting += needed.spaces[::-1]


class _NeedsBufferError(Exception):
    def __init__(self, buffer: int) -> None:
        self.buffer = buffer


class _NeedsSpacesError(Exception):
    """The formula must be built again, on each of these spaces."""

    def __init__(self, *spaces: _Space) -> None:
        self.spaces = spaces


@dataclass(frozen=True)
class _Space:
    """A formula's axes. `index` is the root's, and `inner` counts through the reduced axes."""

    extents: dict[str, int]
    index: tuple[Index, ...]
    inner: Index = field(default_factory=Index)

    def with_axis(self, name: str, value: Index, **extents: int) -> _Space:
        value = value.substitute({each: 0 for each, n in extents.items() if n == 1})
        kept = {each: n for each, n in self.extents.items() if each != name}
        index = tuple(each.substitute({name: value}) for each in self.index)
        new = {each: n for each, n in extents.items() if n > 1}
        return _Space(kept | new, index, self.inner.substitute({name: value}))

    def span(self, index: Index) -> int:
        return sum(step * (self.extents[name] - 1) for name, step in strides(index))


class _Inliner:
    def __init__(
        self,
        space: _Space,
        root: Primitive,
        inlined: Mapping[int, Primitive],
        wanted: Collection[int],
        sums_apart: bool,
    ) -> None:
        self._space, self._root, self._inlined, self._wanted = space, root, inlined, wanted
        self._builder = StageBuilder(space.extents)
        self._seen: dict[tuple[int, Index], Value] = {}
        self._is_partial, self._sums_apart = root.kind == "partial", sums_apart
        dims = root.dims if self._is_partial else ()
        self._summed = frozenset(name for dim in dims for name in space.index[dim].names)

    @property
    def _has_product(self) -> bool:
        return DEPTH in self._builder.extents

    def formula(self) -> KernelDraft:
        root, index, builder = self._root, self._space.index, self._builder
        if self._is_partial:
            value = self._value(root.operands[0], index)
            kept = (Index() if dim in root.dims else at for dim, at in enumerate(index))
            index = (Index.of(PROGRAM), *kept)
        else:
            value = self._computed(root, index)
        address = _address(root.result, index)
        result = builder.result(element(root.result, address), value, self._summed)
        return KernelDraft(builder.group([result]), (*self._seen, (root.result.buffer, address)))

    def _value(self, operand: Operand, index: Sequence[Index]) -> Value:
        if not isinstance(operand, View):
            return self._builder.number(operand)
        address = _address(operand, index)
        if (key := (operand.buffer, address)) not in self._seen:
            if maker := self._inlined.get(operand.buffer):
                self._seen[key] = self._inline(maker, address)
            else:
                self._seen[key] = self._builder.load(element(operand, address))
        return self._seen[key]

    def _inline(self, maker: Primitive, address: Index) -> Value:
        """The maker's value. A partial sum that cannot have it whole loads it, if it is wanted.

        Otherwise a buffer for something within it would split the kernel that stores it, too.
        """
        try:
            return self._computed(maker, self._index(maker.result, address))
        except _NeedsBufferError as needed:
            is_reduction = self._inlined.get(needed.buffer, maker).kind == "reduce"
            is_stored = maker.result.buffer in self._wanted and not self._sums_apart
            if (
                self._is_partial
                and is_reduction
                and is_stored
                and maker.result.size == self._domain().size
            ):
                raise _NeedsBufferError(maker.result.buffer) from None
            raise

    def _computed(self, primitive: Primitive, index: Sequence[Index]) -> Value:
        kind, builder = primitive.kind, self._builder
        if kind == "reduce":
            return self._reduced(primitive, index)
        if kind == "cat":
            return self._joined(primitive, index)
        if kind == "dot":
            return self._multiplied(primitive, index)
        args = [self._value(operand, index) for operand in primitive.operands]
        if kind == "iota":
            (at,), (start, step) = index, args
            return builder.apply("add", start, builder.apply("mul", builder.position(at), step))
        is_truth = all(isinstance(x, View) and x.dtype == DType.BOOL for x in primitive.operands)
        if kind == "copy" and primitive.result.dtype == DType.BOOL and not is_truth:
            return builder.apply("ne", args[0], builder.number(0))
        return builder.apply(kind, *args)

    def _reduced(self, primitive: Primitive, index: Sequence[Index]) -> Value:
        space, (x,), buffer = self._space, views_in(primitive.operands), primitive.result.buffer
        dims = sorted(primitive.dims, key=lambda dim: -x.strides[dim])
        run = View.dense(buffer, x.dtype, [x.shape[dim] for dim in dims])
        free = [name for name in space.extents if all(name not in each.names for each in index)]
        if self._is_partial and (self._sums_apart or self._summed <= set(free) or len(free) > 1):
            raise _NeedsBufferError(buffer)
        if not free and not space.inner.names and not self._is_partial:
            raise _NeedsSpacesError(
                _Space(space.extents | {"r": run.size}, space.index, Index.of("r"))
            )
        if self._has_product or prod(space.extents[name] for name in free) != run.size:
            raise _NeedsBufferError(buffer)
        if not space.inner.names:
            order = dict(strides(_address(self._domain(), space.index)))
            free.sort(key=lambda name: -order[name])
            flat = View.dense(0, "", [space.extents[name] for name in free])
            raise _NeedsSpacesError(replace(space, inner=_address(flat, [*map(Index.of, free)])))
        if set(free) != space.inner.names:
            raise _NeedsBufferError(buffer)
        inside = dict(zip(dims, self._index(run, space.inner), strict=True))
        value = self._value(x, [inside.get(dim, each) for dim, each in enumerate(index)])
        return self._builder.reduced(value, primitive.combine, space.inner.names)

    def _domain(self) -> View:
        return next(views_in(self._root.operands)) if self._is_partial else self._root.result

    def _joined(self, primitive: Primitive, index: Sequence[Index]) -> Value:
        (dim,), space, joined = primitive.dims, self._space, list(views_in(primitive.operands))
        at, ends = index[dim], accumulate(each.shape[dim] for each in joined)
        x, end = next((x, end) for x, end in zip(joined, ends, strict=True) if at.offset < end)
        if at.offset + space.span(at) < end:
            return self._value(x, [*index[:dim], at - (end - x.shape[dim]), *index[dim + 1 :]])
        name, step = max(strides(at), key=lambda pair: pair[1])
        if name in space.inner.names | self._summed:
            raise _NeedsBufferError(primitive.result.buffer)
        cut, axis = max((end - at.offset) // step, 1), Index.of(name)
        cut = min(cut, space.extents[name] - 1)
        rest = space.with_axis(name, axis + cut, **{name: space.extents[name] - cut})
        raise _NeedsSpacesError(space.with_axis(name, axis, **{name: cut}), rest)

    def _multiplied(self, primitive: Primitive, index: Sequence[Index]) -> Value:
        (a, b), (*batch, row, column), k = views_in(primitive.operands), index, Index.of(DEPTH)
        for view in (view for view in (a, b) if view.buffer in self._inlined):
            raise _NeedsBufferError(view.buffer)
        if self._is_partial:  # Its tiles are no matmul's, so it gets them from memory.
            raise _NeedsBufferError(self._domain().buffer)
        spans = {name for each in index for name in each.names} == self._space.extents.keys()
        is_alone = not (self._has_product or self._space.inner.names)
        if primitive is not self._root and not (spans and is_alone and row.names and column.names):
            raise _NeedsBufferError(primitive.result.buffer)
        self._builder.extents[DEPTH] = a.shape[-1]
        args = self._value(a, [*batch, row, k]), self._value(b, [*batch, k, column])
        return self._builder.reduced(self._builder.apply("mul", *args), "add", frozenset({DEPTH}))

    def _index(self, layout: View, address: Index) -> list[Index]:
        """The place of an address in a dense layout. Each axis must keep to one of its dims."""
        space, shape, steps = self._space, layout.shape, layout.strides
        dims = sorted((d for d, n in enumerate(shape) if n > 1), key=lambda dim: -steps[dim])
        index, rest = [Index()] * len(shape), address.offset
        for dim in dims:
            index[dim], rest = Index.of(rest // steps[dim]), rest % steps[dim]
        for name, stride in strides(address):
            dim = next(dim for dim in dims if steps[dim] <= stride)
            step, extent = stride // steps[dim], space.extents[name]
            overflows = step * (extent - 1) >= shape[dim]
            if stride % steps[dim] or (
                overflows and (shape[dim] % step or extent * step % shape[dim])
            ):
                raise _NeedsBufferError(layout.buffer)
            if overflows:
                fits, (outer, inner) = shape[dim] // step, (f"{name}o", f"{name}i")
                whole = Index.of(outer) * fits + Index.of(inner)
                raise _NeedsSpacesError(
                    space.with_axis(name, whole, **{outer: extent // fits, inner: fits})
                )
            index[dim] += Index.of(name) * step
        if any(each.offset + space.span(each) >= n for each, n in zip(index, shape, strict=True)):
            raise _NeedsBufferError(layout.buffer)
        return index


def _address(view: View, index: Sequence[Index]) -> Index:
    return sum(
        (at * step for at, step in zip(index, view.strides, strict=True)), Index.of(view.offset)
    )
