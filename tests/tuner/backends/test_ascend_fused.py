"""The sketches of fused training kernels take any algorithm of the right form."""

from dataclasses import replace

import pytest

from nltsp.codegen.triton.source import launch_of
from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer, Const, Select, apply, cast
from tuner.algorithms.split_k import split
from tuner.backends.ascend.fused.sketches import fused_sketches
from tuner.workloads.spec import parse_spec

TARGET = ascend_target()
ROW, COLUMN = BOTH = axes(m=80, n=64)
X = Buffer.of("x", DType.FLOAT16, 80, 64)
WIDE = cast(X.at(ROW.var, COLUMN.var), DType.FLOAT32)
SQUARES = Stage.of("squares", (ROW,), apply("mul", WIDE, WIDE), (COLUMN,))


def algorithm_of(value, *before):
    result = Stage.of("y", BOTH, cast(value, DType.FLOAT16))
    return Algorithm("norm", (X,), (result.buffer,), (*before, result))


def test_a_norm_over_matrices_is_one_kernel_that_loads_its_input_once():
    norm = algorithm_of(apply("mul", WIDE, apply("rsqrt", SQUARES.write)), SQUARES)
    (sketch,) = fused_sketches(norm, TARGET)
    program = sketch.default.program
    text = launch_of(program.body, program, TARGET, "norm").text
    assert [text.count(f"tl.{word}(") for word in ("load", "sum", "rsqrt", "store")] == [1] * 4


COLUMNS = Stage.of("columns", (COLUMN,), WIDE, (ROW,))
HALF = replace(SQUARES, reduce=axes(n=32))
OTHER_FORMS = {
    "another row's total": (SQUARES.buffer.at(0), SQUARES),
    "sums both ways": (apply("add", SQUARES.write, COLUMNS.write), SQUARES, COLUMNS),
    "one name for two extents": (HALF.write, HALF),
    "padding": (Select((COLUMN.var - 1,), WIDE, Const(0, DType.FLOAT32)),),
    "a remainder": (X.at(ROW.var, COLUMN.var % 8),),
    "backwards": (X.at(ROW.var, 63 - COLUMN.var),),
}


@pytest.mark.parametrize("form", OTHER_FORMS.values(), ids=OTHER_FORMS)
def test_stages_that_are_not_one_loop_nest_have_no_sketch(form):
    assert not fused_sketches(algorithm_of(*form), TARGET)


def test_an_update_in_place_or_a_size_that_varies_has_no_sketch():
    root = algorithm_of(apply("sqrt", WIDE))
    (stage,) = root.stages
    update = replace(root, outputs=(), stages=(replace(stage, write=X.at(ROW.var, COLUMN.var)),))
    assert fused_sketches(root, TARGET)
    assert not fused_sketches(update, TARGET)
    assert not fused_sketches(parse_spec("softmax:m=1..8").algorithm, TARGET)


def partial_row_sums(rows, share):
    """Each of 40 programs sums its `share` of every row, and so reads that much at a time."""
    x, (row, column) = Buffer.of("x", DType.FLOAT32, rows, 40 * share), axes(m=rows, n=40 * share)
    whole = Stage.of("y", (row,), x.at(row.var, column.var), (column,))
    program, step = axes(p=40, n=share)
    partial, _ = split(whole, column, (program, step), "sums", (program, row))
    return Algorithm("sums", (x,), (partial.buffer,), (partial,))


def test_reading_a_large_operand_a_few_bytes_at_a_time_has_no_sketch():
    assert not fused_sketches(partial_row_sums(rows=4096, share=8), TARGET)
    assert fused_sketches(partial_row_sums(rows=4096, share=32), TARGET)
    assert fused_sketches(partial_row_sums(rows=64, share=8), TARGET)
