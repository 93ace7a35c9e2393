"""Two other ways to lay a sum of products over its axes. Neither changes a buffer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.values.rewriting import reindexed, substitute, substitute_load
from nltsp.schedule.patterns import divides_indices, factors, is_weight, long_axes, only_in


def weights_last(algorithm: Algorithm) -> Iterator[Algorithm]:
    """Vectorise along the weights' axis even where the output is not contiguous in it, as in NCHW.

    The weights are packed and the data is broadcast, so only the final store is strided.
    """
    for stage in algorithm.stages:
        operands = sorted(factors(stage), key=lambda o: is_weight(o, algorithm.constants))
        if operands and is_weight(operands[1], algorithm.constants):
            long = long_axes(stage.axes)
            columns = only_in(operands[1], operands[0], long)
            if columns and columns[-1] != long[-1]:
                order = (*(axis for axis in stage.axes if axis != columns[-1]), columns[-1])
                name = _named(algorithm, "weights_last")
                yield algorithm.replacing(stage, replace(stage, axes=order), name=name)


def merged_rows(algorithm: Algorithm) -> Algorithm | None:
    """Implicit GEMM: all the axes along which only one operand moves become one axis of rows.

    A register tile may then span the lines and images of a small map. Where the rows lie evenly
    in memory, as in a 1×1 convolution, it is a plain matmul and is named so.
    """
    for stage in algorithm.stages:
        if (operands := factors(stage)) and not stage.guards:
            long = long_axes(stage.axes)
            for one, other in (operands, operands[::-1]):
                if len(rows := only_in(one, other, long)) > 1:
                    merged = merged_axes(stage, rows)
                    kind = "gemm" if divides_indices(merged) else "matmul"
                    if kind == "matmul" or long[-1] in only_in(other, one, long):
                        return algorithm.replacing(stage, merged, name=_named(algorithm, kind))
    return None


def _named(algorithm: Algorithm, kind: str) -> str:
    return kind if algorithm.name == "direct" else f"{algorithm.name}_{kind}"


def parts_of(name: str, axes: Sequence[Axis]) -> dict[str, Index]:
    """Each of the axes, in terms of one variable that counts through them all."""
    rest, values = Index.of(name), dict[str, Index]()
    for axis in axes[:0:-1]:
        rest, values[axis.name] = rest // axis.extent, rest % axis.extent
    return values | {axis.name: rest for axis in axes[:1]}


def merged_axes(stage: Stage, rows: list[Axis]) -> Stage:
    """The stage with one axis in place of these."""
    merged = Axis("_".join(axis.name for axis in rows), prod(axis.extent for axis in rows))
    values = parts_of(merged.name, rows)
    axes = tuple(
        merged if axis == rows[-1] else axis for axis in stage.axes if axis not in rows[:-1]
    )
    write, value = substitute_load(stage.write, values), substitute(stage.value, values)
    return replace(stage, write=write, axes=axes, value=reindexed(value, Index.recombined))
