"""Which consumers can be a stage's epilogue, and what the stage then stores."""

from dataclasses import replace

import pytest

from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.nest import stores
from nltsp.ir.validate import nest_faults
from nltsp.ir.values.nodes import Buffer, Gather, IndexValue, Several, apply
from nltsp.schedule.apply import schedule
from nltsp.schedule.epilogue import FusedStage, matching_point
from nltsp.schedule.steps import FuseConsumer
from tests.support.tuples import COLUMN, ELEMENT, ROW, X, number, of_stages

POWER = Stage.of("power", (ROW, COLUMN), apply("exp", ELEMENT))
A, B = Axis("a", COLUMN.extent), Axis("b", ROW.extent)
READ = POWER.buffer.at(B.var, A.var)
Y, Z = Buffer.of("y", "float32", 77, 7), Buffer.of("z", "float32", 77 * 14)
# It reads its producer transposed, and writes its second result to every other element.
BOTH = Stage(
    Y.at(A.var, B.var),
    (A, B),
    Several((apply("tanh", READ), apply("mul", READ, number(2)))),
    more_writes=(Z.at(A.var * 14 + B.var * 2),),
)


def test_an_epilogue_may_transpose_and_have_several_strided_results():
    store = FusedStage(POWER, (BOTH,)).store(POWER.value)
    assert store.writes == (Y.at(COLUMN.var, ROW.var), Z.at(COLUMN.var * 14 + ROW.var * 2))
    assert store.value.values == (apply("tanh", POWER.value), apply("mul", POWER.value, number(2)))


def test_the_step_stores_what_the_rules_see():
    nest = schedule(of_stages((X,), POWER, BOTH), (FuseConsumer("power", "y"),))
    ((loops, store),) = stores(nest.body)
    on_axes = store.substitute(
        {loop.var: axis.var for loop, axis in zip(loops, POWER.axes, strict=True)}
    )
    assert on_axes == FusedStage(POWER, (BOTH,)).store(POWER.value)
    assert not [*nest_faults(nest)]


ROW_OF_POWER = Gather(POWER.buffer.at(0, A.var), 0, IndexValue(B.var, "int64"))
NO_EPILOGUES = {
    "a reduction": Stage.of("y", (A,), READ, (B,)),
    "a broadcast": Stage.of("y", (Axis("c", 2), A, B), READ),
    "a slice": Stage.of("y", (replace(A, extent=70), B), READ),
    "a diagonal": Stage.of("y", (B,), POWER.buffer.at(B.var, B.var)),
    "two elements": Stage.of("y", (A, B), apply("sub", READ, POWER.buffer.at(0, A.var))),
    "a gather": Stage.of("y", (A, B), apply("add", READ, ROW_OF_POWER)),
    "a guard": replace(Stage.of("y", (A, B), READ), guards=(A.var - 1,)),
    "another buffer": Stage.of("y", (A, B), X.at(B.var, A.var)),
}


@pytest.mark.parametrize("consumer", NO_EPILOGUES.values(), ids=NO_EPILOGUES)
def test_a_consumer_must_read_each_element_once(consumer):
    assert matching_point(POWER.writes, consumer) is None
    with pytest.raises(ValueError, match=r"y cannot be an epilogue of power|is gathered from"):
        schedule(of_stages((X,), POWER, consumer), (FuseConsumer("power", "y"),))
