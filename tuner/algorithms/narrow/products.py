"""Sums of products of bytes or half-precision floats, in the types that multiply fastest.

The operand that is broadcast is converted once, in a copy that also does any padding. Weights are
either widened ahead of time, or stay narrow in memory and are widened as they are loaded.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import is_sure, nominal, size_of, varies
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Apply, Const, Load, Select, Value, apply, cast
from nltsp.ir.values.queries import loads, names
from nltsp.ir.values.rewriting import rewrite, substitute
from nltsp.schedule.intrinsics import Intrinsic, intrinsics_of
from nltsp.schedule.patterns import factors, is_weight, long_axes, only_in, own_padding, stride
from tuner.algorithms.gemm import merged_axes

# float32 holds every whole number up to this one.
_EXACT = 1 << 24


def narrow_products(algorithm: Algorithm, target: Target) -> Iterator[Algorithm]:
    """The ways to compute the algorithm's largest such sum, the likeliest first."""
    found = filter(None, (_NarrowProduct.of(algorithm, stage) for stage in algorithm.stages))
    if (product := max(found, key=lambda each: each.count, default=None)) is None:
        return
    fitting = (each for each in intrinsics_of(target) if product.fits(each))
    if intrinsic := next(fitting, None):
        yield product.by(intrinsic, widens_weights=False)
        if product.has_weights and intrinsic.columns.bits > product.columns.dtype.bits:
            yield product.by(intrinsic, widens_weights=True)
    if product.stage.value.dtype.is_float:
        # Some CPUs have the instruction, and are no faster with it.
        yield product.in_floats(widens_weights=False)
        if product.has_weights and not intrinsic:
            yield product.in_floats(widens_weights=True)
    elif not intrinsic and product.is_exact_in_floats:
        yield product.in_floats(widens_weights=True)


@dataclass(frozen=True)
class _NarrowProduct:
    """A sum of products. `columns` are its weights, or else the operand along its last axis."""

    algorithm: Algorithm
    stage: Stage
    rows: Load
    columns: Load

    @staticmethod
    def of(algorithm: Algorithm, stage: Stage) -> "_NarrowProduct | None":
        last = {axis.name for axis in long_axes(stage.axes)[-1:]}
        operands = sorted(
            factors(stage),
            key=lambda x: (is_weight(x, algorithm.constant_buffers), last <= names(x)),
        )
        match operands:
            case Apply(args=(Load() as rows,)), Apply(args=(Load() as columns,)) if last:
                pass
            case _:
                return None
        types, sums = {rows.dtype, columns.dtype}, stage.value.dtype
        are_halves = sums is DType.FLOAT32 and all(dtype.is_half for dtype in types)
        is_narrow = are_halves or (
            sums is DType.INT32 and all(t.is_byte or t is DType.INT16 for t in types)
        )
        is_plain = (
            stage.is_dense and not stage.guards and not is_weight(rows, algorithm.constant_buffers)
        )
        return _NarrowProduct(algorithm, stage, rows, columns) if is_narrow and is_plain else None

    @property
    def count(self) -> int:
        return nominal(prod(axis.extent for axis in self.stage.axes + self.stage.reduce))

    @property
    def has_weights(self) -> bool:
        return is_weight(self.columns, self.algorithm.constant_buffers)

    @property
    def is_exact_in_floats(self) -> bool:
        terms = prod(axis.extent for axis in self.stage.reduce)
        most = prod(max(x.dtype.most, -x.dtype.least) for x in (self.rows, self.columns))
        return not varies(terms) and terms * most <= _EXACT

    def fits(self, intrinsic: Intrinsic) -> bool:
        long = long_axes(self.stage.axes)
        own = only_in(self.columns, self.rows, long)
        if not own or not (self.has_weights or own[-1] == long[-1]) or not self._depths(intrinsic):
            return False
        if intrinsic.halves and self.columns.buffer.name not in self.algorithm.small:
            return False
        if self.rows.dtype.is_float or intrinsic.rows.is_float:
            return self.rows.dtype == self.columns.dtype == intrinsic.rows
        holds_rows = intrinsic.rows.bits >= self.rows.dtype.bits
        return holds_rows and intrinsic.columns in (self.columns.dtype, DType.INT16)

    def by(self, intrinsic: Intrinsic, widens_weights: bool) -> Algorithm:
        """The algorithm whose last axis of the reduction is the depth of one instruction."""
        stage, depth = self.stage, intrinsic.depth

        def cost(axis: Axis) -> tuple[float, bool]:
            extent = depth * 64 if varies(axis.extent) else axis.extent
            return -extent % depth / extent, stride(self.rows, axis) != 1

        axis = min(self._depths(intrinsic), key=cost)
        steps, within = Axis(axis.name, -(-axis.extent // depth)), Axis(f"{axis.name}_dot", depth)
        whole = Axis(axis.name, steps.extent * depth)
        is_ready = intrinsic.rows == self.rows.dtype and stride(self.rows, axis) == 1
        copy, rows = (
            (None, self.rows) if is_ready and whole == axis else self._copy(intrinsic.rows, whole)
        )
        columns: Value = self.columns
        if whole != axis:
            columns = Select((axis.extent - 1 - axis.var,), columns, Const(0, columns.dtype))
        if widens_weights or not self.has_weights:
            columns = cast(columns, intrinsic.columns)
        each = apply("mul", cast(rows, intrinsic.sums), cast(columns, intrinsic.sums))
        value = substitute(each, {axis.name: steps.var * depth + within.var})
        reduce = (*(other for other in stage.reduce if other != axis), steps, within)
        stages = [replace(stage, value=value, reduce=reduce)]
        if shift := _shift(self.rows.dtype, intrinsic.rows):
            stages = self._unshifted(stages[0], shift)
        summed = next(each for each in stages if each.reduce == reduce)
        found = self._with(intrinsic.name + "_wide" * widens_weights, copy, stages)
        return replace(found, intrinsics=((summed.name, intrinsic.name),))

    def in_floats(self, widens_weights: bool) -> Algorithm:
        stage, (copy, rows) = self.stage, self._copy(DType.FLOAT32)
        columns = cast(self.columns, DType.FLOAT32)
        # A second cast says that the first one is made as the weights are packed.
        columns = Apply("cast", (columns,), DType.FLOAT32) if widens_weights else columns
        stages = [replace(stage, value=apply("mul", rows, columns))]
        if stage.value.dtype.is_integer:
            sums = Stage.of(f"{stage.name}_sums", stage.axes, stages[0].value, stage.reduce)
            stages = [sums, Stage(stage.write, stage.axes, cast(sums.write, stage.value.dtype))]
        found = self._with("floats_wide" if widens_weights else "floats", copy, stages)
        return _without_round_trips(found, stages[0], stage) if stages[1:] else found

    def _depths(self, intrinsic: Intrinsic) -> list[Axis]:
        """The axes of the reduction along which a copy of the rows can lie in memory."""

        def suits(axis: Axis) -> bool:
            own = [index for index in self.rows.index if axis.name in index.names]
            if not own or axis.name not in names(self.columns):
                return False
            if not self._slides:
                return True
            # Where an instruction reads past the axis, zeros cancel any integer but no infinity.
            is_safe = not intrinsic.rows.is_float or own == [axis.var]
            is_safe = is_safe or axis.extent % intrinsic.depth == 0
            return is_safe and len(own) == 1 and own[0].part({axis.name}) == axis.var

        return [axis for axis in long_axes(self.stage.reduce) if suits(axis)]

    @property
    def _slides(self) -> bool:
        """Whether the rows are read through a window that overlaps itself."""
        used = [a for a in self.stage.axes + self.stage.reduce if a.name in names(self.rows)]
        overlaps = nominal(prod(axis.extent for axis in used)) > nominal(self.rows.buffer.size)
        return bool(self._padding or overlaps) and self.rows.address.is_affine

    @property
    def _padding(self) -> Stage | None:
        padding = own_padding(self.algorithm, self.stage, self.rows)
        return padding if padding and not self.algorithm.is_output(padding) else None

    def _copy(self, dtype: DType, last: Axis | None = None) -> tuple[Stage, Load]:
        """A copy of the rows in this type, and the load from it.

        The axis `last` runs along memory, and has its new extent. Zeros fill what that adds.
        """
        stage, rows, name = self.stage, self.rows, f"{self.stage.name}_rows"
        every = {axis.name: axis for axis in stage.axes + stage.reduce}
        if self._slides:
            axes = [Axis(f"i{at}", size_of(n)) for at, n in enumerate(rows.buffer.shape)]
            source, places = rows.buffer.at(*(axis.var for axis in axes)), [*rows.index]
        else:
            axes = [axis for axis in every.values() if axis.name in names(rows)]
            source, places = rows, [axis.var for axis in axes]
        value = self._padding.inlined_into(source) if self._padding else source
        value = _converted(value, dtype)
        if last:
            at = next(at for at, index in enumerate(places) if last.name in index.names)
            own, ranges = axes.pop(at), {n: Index.of(a.extent) for n, a in every.items()}
            places.append(place := places.pop(at))
            end = size_of(place.bounds(ranges | {last.name: Index.of(last.extent)})[1] + 1)
            if is_sure(own.extent - end):
                axes.append(own)
            else:
                axes.append(Axis(own.name, end))
                value = _within(own.extent - 1 - own.var, value)
        copy = Stage.of(name, tuple(axes), value)
        shared = only_in(rows, self.columns, long_axes(stage.axes))
        if not self._slides and shared[1:] and axes[: len(shared)] == shared:
            # As one axis, a block of a matmul's rows is a rectangle of the copy.
            merged = merged_axes(copy, shared)
            if all(load.address.is_affine for load in loads(merged.value)):
                flat = Stage.of(name, tuple(shared), value).write.address
                copy = Stage.of(name, merged.axes, merged.value)
                places[: len(shared)] = [flat]
        return copy, copy.buffer.at(*places)

    def _unshifted(self, product: Stage, shift: int) -> list[Stage]:
        """The stages that take out of the sums what the shift of the rows has added."""
        stage, dtype = self.stage, product.value.dtype
        own = tuple(axis for axis in stage.axes if axis.name in names(self.columns))
        each = apply("mul", cast(self.columns, dtype), Const(shift, dtype))
        added = Stage.of(f"{stage.name}_added", own, each, stage.reduce)
        sums = Stage.of(f"{stage.name}_sums", stage.axes, product.value, product.reduce)
        return [added, sums, Stage(stage.write, stage.axes, apply("sub", sums.write, added.write))]

    def _with(self, name: str, copy: Stage | None, stages: list[Stage]) -> Algorithm:
        """The algorithm with these stages in place of the product."""
        found, padding = self.algorithm, self._padding
        name = name if found.name == "direct" else f"{name}_{found.name}"
        if copy:
            found = found.replacing(padding, name=name) if padding else found
            stages, kept = [copy, *stages], {copy.name}
        else:
            # A product can skip only padding that is zero.
            fill = padding and padding.value.operands[1]
            kept = {padding.name} if padding and fill != Const(0, self.rows.dtype) else set()
        return replace(found.replacing(self.stage, *stages, name=name), kept=found.kept | kept)


def _without_round_trips(algorithm: Algorithm, floats: Stage, integers: Stage) -> Algorithm:
    """Let stages that turn the integers back into floats read the floats."""

    def change(node: Value) -> Value:
        match node:
            case Apply("cast", (Load(integers.buffer, index),), DType.FLOAT32):
                return floats.buffer.at(*index)
        return node

    stages = [replace(stage, value=rewrite(stage.value, change)) for stage in algorithm.stages]
    if not algorithm.is_output(integers) and all(integers.name not in s.reads for s in stages):
        stages = [stage for stage in stages if stage.name != integers.name]
    return replace(algorithm, stages=tuple(stages))


def _shift(old: DType, new: DType) -> int:
    """What is added to bytes of one sign, to make them fit the other."""
    return int(new.least - old.least) if old.is_byte and new.is_byte else 0


def _converted(value: Value, dtype: DType) -> Value:
    if isinstance(value, Select):
        return Select(value.guards, *(_converted(side, dtype) for side in value.operands))
    shift = _shift(value.dtype, dtype)
    if isinstance(value, Const):
        return Const(value.number + shift, dtype)
    if shift:
        value = apply("add", cast(value, DType.INT16), Const(shift, DType.INT16))
    return cast(value, dtype)


def _within(guard: Index, value: Value) -> Value:
    """The value where the guard holds. Elsewhere it is zero, or for integers any padding's fill."""
    zero = Const(0, value.dtype)
    if isinstance(value, Select) and (value.dtype.is_integer or value.otherwise == zero):
        return Select((*value.guards, guard), value.then, value.otherwise)
    return Select((guard,), value, zero)
