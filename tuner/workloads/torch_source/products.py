"""Print a sum of products as one of PyTorch's matrix products or convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Apply, Load, Value, uncast
from nltsp.ir.values.queries import loads, names
from tuner.workloads.torch_source.lines import TorchLines, TorchValue
from tuner.workloads.torch_source.values import TorchGrid

Axes = tuple[Axis, ...]
_MAX_SPATIAL = 3


@dataclass(frozen=True)
class _Slide:
    """A `window` that moves along the axis `along`, within one `dimension` of the data."""

    dimension: int
    along: Axis
    window: Axis
    stride: int
    dilation: int

    @property
    def covered(self) -> Axis:
        reach = (self.along.extent - 1) * self.stride + (self.window.extent - 1) * self.dilation
        return Axis(self.along.name, reach + 1)


@dataclass(frozen=True)
class TorchProduct:
    """A stage that sums `left * right`. Both move along the `batch`, and one along the rest."""

    stage: Stage
    left: Value
    right: Value
    batch: Axes
    rows: Axes
    columns: Axes

    @staticmethod
    def of(stage: Stage) -> TorchProduct | None:
        value = stage.value
        if stage.guards or stage.operation != "add" or not stage.reduce:
            return None
        if not (isinstance(value, Apply) and value.op == "mul"):
            return None
        # Devices multiply no matrices of integers, and float64 holds any sum of these.
        if not value.dtype.is_float and any(map(_is_wide, value.args)):
            return None
        left, right = value.args
        if _slides(right, stage) and not _slides(left, stage):
            left, right = right, left
        both = names(left) & names(right)
        if not both >= {axis.name for axis in stage.reduce}:
            return None
        batch = tuple(axis for axis in stage.axes if axis.name in both)
        columns = tuple(a for a in stage.axes if a.name in names(right) - both)
        rows = tuple(axis for axis in stage.axes if axis not in batch + columns)
        return TorchProduct(stage, left, right, batch, rows, columns) if rows + columns else None

    def takes_bias(self, bias: Value) -> bool:
        own = self.columns + self.batch if self._windows else () if self.batch else self.columns
        is_plain = isinstance(uncast(bias), Load) and bias.dtype.is_float
        return is_plain and bool(own) and names(bias) <= {axis.name for axis in own}

    def printed(self, out: TorchLines, bias: Value | None) -> TorchValue:
        """The sums, with the stage's axes. Products of half precision give that, as eager's do."""
        given = {*map(narrow_type, (self.left, self.right))}
        dtype = given.pop() if len(given) == 1 else self.stage.value.dtype
        dtype = dtype if dtype.is_float else DType.FLOAT64
        made, order = (self._convolution if self._windows else self._matrices)(out, dtype, bias)
        if not self.stage.value.dtype.is_float:  # The detour makes the sum wrap as it should.
            made = out.as_type(out.as_type(made, DType.INT64), self.stage.value.dtype)
        return TorchGrid(out, self.stage.axes).arranged(made, order)

    @property
    def _windows(self) -> list[_Slide]:
        found = _slides(self.left, self.stage)
        fits = all(each.along in self.rows for each in found) and len(found) <= _MAX_SPATIAL
        is_plain = self.stage.value.dtype.is_float and not varies(_count(self.batch))
        return found if fits and is_plain else []

    def _matrices(
        self, out: TorchLines, dtype: DType, bias: Value | None
    ) -> tuple[TorchValue, Axes]:
        batch, depth = [self.batch] if self.batch else [], self.stage.reduce
        operands = [
            merged(out, self.left, [*batch, self.rows, depth], dtype),
            merged(out, self.right, [*batch, depth, self.columns], dtype),
        ]
        if bias:
            bias = out.ahead_of_time(bias, self.columns, dtype)
            operands.insert(0, merged(out, bias, [self.columns], dtype))
        function = "bmm" if batch else "addmm" if bias else "mm"
        call = f"torch.{function}({', '.join(each.text for each in operands)})"
        shape = map(_count, [*batch, self.rows, self.columns])
        return out.bind(call, dtype, shape), self.batch + self.rows + self.columns

    def _convolution(
        self, out: TorchLines, dtype: DType, bias: Value | None
    ) -> tuple[TorchValue, Axes]:
        slides, load = self._windows, uncast(self.left)
        assert isinstance(load, Load)
        along, window = (tuple(s.along for s in slides), tuple(s.window for s in slides))
        images = tuple(axis for axis in self.rows if axis not in along)
        depth = tuple(axis for axis in self.stage.reduce if axis not in window)
        index, channels = [*load.index], self.batch + self.columns
        for each in slides:
            rest = index[each.dimension].substitute({each.along.name: 0, each.window.name: 0})
            index[each.dimension] = rest + each.along.var
        maps = [images, self.batch + depth, *((each.covered,) for each in slides)]
        order = channels + (window + depth if out.channels_last else depth + window)
        filters = out.ahead_of_time(self.right, order, dtype)
        operands = [
            merged(out, replace(load, index=tuple(index)), maps, dtype).text,
            merged(out, filters, [channels, depth, *((axis,) for axis in window)], dtype).text,
            merged(out, out.ahead_of_time(bias, channels, dtype), [channels], dtype).text
            if bias
            else "None",
        ]
        strides, dilations = [s.stride for s in slides], [s.dilation for s in slides]
        arguments = f"{', '.join(operands)}, {strides}, 0, {dilations}, {_count(self.batch)}"
        made = out.bind(f"torch.nn.functional.conv{len(slides)}d({arguments})", dtype)
        return made, images + channels + along


def merged(out: TorchLines, value: Value, groups: Sequence[Axes], dtype: DType) -> TorchValue:
    """The value as a tensor with one dimension for each group of axes."""
    grid = TorchGrid(out, [axis for group in groups for axis in group])
    return out.reshaped(grid.whole(value, dtype), map(_count, groups))


def _count(axes: Axes) -> int:
    return prod(axis.extent for axis in axes)


def narrow_type(value: Value) -> DType:
    """The type that a factor has before it is widened for the sum."""
    source = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
    return source.dtype if source.dtype.is_half and value.dtype is DType.FLOAT32 else value.dtype


def _is_wide(value: Value) -> bool:
    """Whether an integer factor may be more than a small number, less its zero point."""
    match uncast(value):
        case Apply("add" | "sub", args):
            return any(loads(each) and _is_wide(each) for each in args)
        case plain:
            return plain.dtype.bits > 16


def _slides(value: Value, stage: Stage) -> list[_Slide]:
    """The windows that slide over a factor, if it is a load in which each has its own dimension."""
    load, found = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value, []
    for at, index in enumerate(load.index if isinstance(load, Load) else ()):
        own, summed = ([a for a in x if a.name in index.loops] for x in (stage.axes, stage.reduce))
        if len(own) != 1 or len(summed) != 1 or not isinstance(load, Load):
            continue
        parts = [index.part({axis.name}).divided(axis.var) for axis in own + summed]
        is_plain = all(
            not step.names and step.offset > 0 and not rest.terms for step, rest in parts
        )
        elsewhere = frozenset().union(*(i.loops for i in load.index[:at] + load.index[at + 1 :]))
        is_group = all(own[0].name in names(each) for each in stage.value.operands)
        if is_plain and not is_group and elsewhere.isdisjoint(index.loops):
            found.append(_Slide(at, own[0], summed[0], *(step.offset for step, _ in parts)))
    return found
