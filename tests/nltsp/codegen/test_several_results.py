"""Stages with several results, combining steps and gathers become kernels that are right."""

import numpy as np
import pytest

from nltsp.errors import InputError
from nltsp.ir.algorithm import Reducer, Stage
from nltsp.ir.chips.cpu import cpu_target
from nltsp.ir.expression import Several, apply
from nltsp.ir.validate import nest_faults
from nltsp.schedule import steps
from nltsp.schedule.apply import schedule
from tests.support import tuples
from tests.support.accelerators import Ascend, Gpu, assert_gives
from tests.support.programs import AVX2, assert_kernels_are_right, assert_trees_agree
from tuner.backends.space import Space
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
    expected = tuples.computed(algorithm, *inputs, wide=True)
    assert_gives(Gpu(opencl), algorithm, inputs, expected, rng, atol=1e-4)


def test_what_a_device_cannot_do_is_refused_by_name():
    with pytest.raises(InputError, match="y carries several values"):
        Ascend(None).programs(tuples.online_softmax())
    for device in (Ascend(None), Gpu(None)):
        with pytest.raises(InputError, match=r"int64|y is a lookup"):
            device.programs(tuples.lookup())


def test_a_table_stays_in_memory():
    with pytest.raises(ValueError, match="gathered from"):
        schedule(tuples.lookup(), (steps.Inline("table"),))
