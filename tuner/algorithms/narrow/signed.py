"""Multiply unsigned bytes on a device whose products take only signed ones.

An unsigned operand is a signed one plus 128. So the product of the signed operands lacks 128 times
the other operand's sum, which is added afterwards. All of it is exact, and wraps as int32 does.
"""

from dataclasses import replace
from functools import partial, reduce
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import size_of
from nltsp.ir.values.nodes import Buffer, Const, IndexValue, Load, Select, Value, apply, cast
from nltsp.ir.values.queries import loads, names
from nltsp.schedule.patterns import factors, own_padding

_SUM, _MIDDLE = DType.INT32, 128


def signed(algorithm: Algorithm) -> Algorithm | None:
    """The algorithm with signed bytes in its one product, or None if it has no unsigned ones."""
    products = [stage for stage in algorithm.stages if factors(stage)]
    if len(products) != 1 or (stage := products[0]).guards or not stage.is_dense:
        return None
    operands = [loads(each)[0] for each in factors(stage)]
    is_unsigned = [load.dtype is DType.UINT8 for load in operands]
    if factors(stage) != tuple(cast(load, _SUM) for load in operands) or not any(is_unsigned):
        return None
    if not all(load.dtype.is_byte for load in operands) or len({x.buffer for x in operands}) < 2:
        return None
    before, after, dropped = list[Stage](), list[Value](), list[Stage | None]()
    for at, load in enumerate(operands):
        if is_unsigned[at]:
            dropped.append(padding := own_padding(algorithm, stage, load))
            before += _padded(padding) if padding else [_shifted(load.buffer)]
            operands[at] = Load(before[-1].buffer, load.index)
    for at, other in enumerate(reversed(operands)):
        if is_unsigned[at]:
            own = tuple(axis for axis in stage.axes if axis.name in names(other))
            before.append(Stage.of(f"{stage.name}_sums{at}", own, cast(other, _SUM), stage.reduce))
            after.append(apply("mul", before[-1].write, Const(_MIDDLE, _SUM)))
    if all(is_unsigned):
        depth = IndexValue(Index.of(prod(axis.extent for axis in stage.reduce)), _SUM)
        after.append(apply("mul", depth, Const(_MIDDLE**2, _SUM)))
    term = apply("mul", *(cast(load, _SUM) for load in operands))
    product = Stage.of(f"{stage.name}_signed", stage.axes, term, stage.reduce)
    whole = Stage(stage.write, stage.axes, reduce(partial(apply, "add"), [product.write, *after]))
    kept = algorithm.kept | {each.name for each in before if each.name.endswith("_shifted")}
    constants = {
        load.buffer.name
        for load, old in zip(operands, factors(stage), strict=True)
        if loads(old)[0].buffer.name in algorithm.constants
    }
    changed = algorithm.replacing(stage, *before, product, whole, name="signed")
    stages = tuple(each for each in changed.stages if each not in dropped)
    return replace(changed, stages=stages, kept=kept, constants=algorithm.constants | constants)


def _shifted(buffer: Buffer) -> Stage:
    axes = tuple(Axis(f"i{at}", size_of(extent)) for at, extent in enumerate(buffer.shape))
    element = cast(buffer.at(*(axis.var for axis in axes)), _SUM)
    value = cast(apply("sub", element, Const(_MIDDLE, _SUM)), DType.INT8)
    return Stage.of(f"{buffer.name}_shifted", axes, value)


def _padded(padding: Stage) -> list[Stage]:
    """The stages that shift what the padding reads, and pad that."""
    choice = padding.value
    assert isinstance(choice, Select) and isinstance(choice.then, Load)
    assert isinstance(choice.otherwise, Const)
    source, fill = _shifted(choice.then.buffer), choice.otherwise.number - _MIDDLE
    value = Select(choice.guards, Load(source.buffer, choice.then.index), Const(fill, DType.INT8))
    return [source, Stage.of(f"{padding.name}_signed", padding.axes, value)]
