"""Stages with several results, combining steps and gathers become kernels that are right."""

from dataclasses import replace

import numpy as np
import pytest
import tvm

from nltsp.codegen.cpu.tir import module
from nltsp.errors import InputError
from nltsp.ir.algorithm import Axis, Reducer, Stage
from nltsp.ir.chips.cpu import cpu_target
from nltsp.ir.validate import algorithm_faults, nest_faults
from nltsp.ir.values.nodes import Buffer, IndexValue, Select, Several, apply
from nltsp.schedule import steps
from nltsp.schedule.apply import schedule
from tests.support import tuples
from tests.support.accelerators import Ascend, Gpu, assert_gives
from tests.support.programs import (
    AVX2,
    assert_kernels_are_right,
    assert_trees_agree,
    random_candidates,
)
from tuner.backends.space import Space
from tuner.graph.evaluate import computed
from tuner.graph.layers import task_of

pytestmark = pytest.mark.usefixtures("warm_workers")


def complex_product():
    """Each part of its step reads what the other writes."""

    def step(old, new):
        (ac, ad), (bc, bd) = ([apply("mul", x, y) for y in new] for x in old)
        return apply("sub", ac, bd), apply("add", ad, bc)

    reducer = Reducer.of([tuples.number(1), tuples.number(0)], step)
    point = Several(tuple(apply(op, tuples.ELEMENT) for op in ("cos", "sin")))
    return tuples.of_stages(
        (tuples.X,), Stage.of("y", (tuples.ROW,), point, (tuples.COLUMN,), reducer)
    )


TUPLES = [tuples.sum_and_difference, tuples.two_sums, tuples.online_softmax, complex_product]


@pytest.mark.parametrize("make", [*TUPLES, tuples.lookup])
def test_cpu_kernels_equal_the_evaluator(make, compiler):
    space = Space.of(task_of(make()), cpu_target())
    for sketch in space.sketches:
        assert not [*nest_faults(sketch.default.program)]
    assert_kernels_are_right(space, np.random.default_rng(0), 4)


@pytest.mark.parametrize("make", TUPLES)
def test_the_tree_from_decisions_equals_the_tree_from_tir(make):
    assert_trees_agree(Space.of(task_of(make()), AVX2), np.random.default_rng(0))


@pytest.mark.parametrize("make", TUPLES)
def test_gpu_kernels_equal_the_evaluator(make, opencl):
    algorithm, rng = make(), np.random.default_rng(0)
    inputs = [rng.standard_normal([*map(int, b.shape)]).astype("f4") for b in algorithm.inputs]
    expected = tuples.outputs(algorithm, *inputs, wide=True)
    assert_gives(Gpu(opencl), algorithm, inputs, expected, rng, atol=1e-4)


def test_what_a_device_cannot_do_is_refused_by_name():
    with pytest.raises(InputError, match="y: Ascend kernels cannot compute several values"):
        Ascend(None).programs(tuples.online_softmax())
    for device in (Ascend(None), Gpu(None)):
        in_place = tuples.cache_update(at_fixed_place=True)
        with pytest.raises(InputError, match=r"x(: .* update an input| is updated) in place"):
            device.programs(replace(in_place, inputs=in_place.inputs[:2]))


def test_a_table_stays_in_memory():
    with pytest.raises(ValueError, match="gathered from"):
        schedule(tuples.lookup(), (steps.Inline("table"),))


@pytest.mark.parametrize("at_fixed_place", [False, True])
def test_a_cpu_kernel_updates_its_input_in_place(at_fixed_place):
    algorithm, rng = tuples.cache_update(at_fixed_place), np.random.default_rng(0)
    shapes = [[*map(int, buffer.shape)] for buffer in algorithm.inputs + algorithm.outputs]
    space = Space.of(task_of(algorithm), AVX2)
    for candidate in random_candidates(space, rng, 2):
        kernel = tvm.compile(module(candidate.program, shapes, expands=True), "llvm").jit()
        for start in (1, 5, -3, 2**40):
            inputs = [*(rng.standard_normal(shape, "f4") for shape in shapes[:2]), np.array(start)]
            right = computed(algorithm, inputs)
            kernel(*(given := [*map(tvm.runtime.tensor, [*inputs, np.empty(shapes[-1], "f4")])]))
            np.testing.assert_array_equal(given[0].numpy(), right["x"])
            np.testing.assert_allclose(given[-1].numpy(), right["y"], atol=1e-5)


def _updates_that_read_the_old_element():
    row, column, element = tuples.ROW, tuples.COLUMN, tuples.ELEMENT
    tap, twice = Axis("t", 3), apply("add", element, element)
    padded = Select((40 - column.var,), twice, tuples.number(0))
    term = apply("add", element, IndexValue(tap.var, "float32"))
    pair = Several((twice, apply("exp", element)))
    other = Buffer.of("other", "float32", row.extent, column.extent).at(row.var, column.var)
    return {
        "padded": Stage(element, (row, column), padded),
        "summed": Stage(element, (row, column), term, (tap,)),
        "with another result": Stage(element, (row, column), pair, more_writes=(other,)),
    }


@pytest.mark.parametrize("name", _updates_that_read_the_old_element())
def test_an_update_reads_each_element_before_it_is_overwritten(name):
    update, rng = _updates_that_read_the_old_element()[name], np.random.default_rng(0)
    total = Stage.of("y", (tuples.COLUMN,), update.writes[-1], (tuples.ROW,))
    algorithm = tuples.of_stages((tuples.X,), update, total)
    assert not [*algorithm_faults(algorithm)]
    x, y = rng.standard_normal((7, 77), "f4"), np.empty(77, "f4")
    right = computed(algorithm, [x])
    for candidate in random_candidates(Space.of(task_of(algorithm), AVX2), rng, 2):
        kernel = tvm.compile(module(candidate.program, [x.shape, y.shape], expands=True), "llvm")
        kernel.jit()(*(given := [*map(tvm.runtime.tensor, (x, y))]))
        np.testing.assert_allclose(given[0].numpy(), right["x"], atol=1e-5)
        np.testing.assert_allclose(given[1].numpy(), right["y"], atol=1e-4)
