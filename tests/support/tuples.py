"""Small algorithms with several results, combining steps and gathers."""

from math import inf

from nltsp.ir.algorithm import Algorithm, Axis, Reducer, Stage, axes
from nltsp.ir.values.nodes import Buffer, Const, Gather, IndexValue, Scatter, Several, apply
from tuner.graph.evaluate import computed

ROW, COLUMN = axes(i=7, k=77)
X = Buffer.of("x", "float32", ROW.extent, COLUMN.extent)
ELEMENT = X.at(ROW.var, COLUMN.var)


def number(value):
    return Const(value, "float32")


def of_stages(inputs, *stages):
    return Algorithm("direct", inputs, tuple(write.buffer for write in stages[-1].writes), stages)


def outputs(algorithm, *inputs, wide=False):
    arrays = computed(algorithm, inputs, wide)
    return [arrays[buffer.name] for buffer in algorithm.outputs]


def sum_and_difference():
    power = apply("exp", ELEMENT)
    pair = Several((apply("add", power, ELEMENT), apply("sub", power, ELEMENT)))
    both = Stage.of("both", (ROW, COLUMN), pair)
    return of_stages((X,), both, Stage.of("y", (ROW,), apply("max", *both.writes), (COLUMN,)))


def two_sums():
    pair = Several((ELEMENT, apply("mul", ELEMENT, ELEMENT)))
    return of_stages((X,), Stage.of("y", (ROW,), pair, (COLUMN,)))


def online_softmax():
    """`softmax(x) @ v`. It carries the maximum so far, and two sums that are scaled by it."""

    def step(old, new):
        peak = apply("max", old[0], new[0])
        base = apply("select", apply("eq", peak, number(-inf)), number(0), peak)
        a, b = (apply("exp", apply("sub", state[0], base)) for state in (old, new))
        pairs = zip(old[1:], new[1:], strict=True)
        return peak, *(apply("add", apply("mul", x, a), apply("mul", y, b)) for x, y in pairs)

    start = [number(-inf), number(0), number(0)]
    reducer = Reducer.of(start, step, lambda state: [apply("div", state[2], state[1])])
    v = Buffer.of("v", "float32", COLUMN.extent)
    point = Several((ELEMENT, number(1), v.at(COLUMN.var)))
    return of_stages((X, v), Stage.of("y", (ROW,), point, (COLUMN,), reducer))


def lookup(count=5):
    """Rows of a table that a stage computes."""
    rows, which = Buffer.of("rows", "int64", count), Axis("n", count)
    table = Stage.of("table", (ROW, COLUMN), apply("add", ELEMENT, ELEMENT))
    found = Gather(table.buffer.at(0, COLUMN.var), 0, rows.at(which.var))
    return of_stages((X, rows), table, Stage.of("y", (which, COLUMN), found))


def cache_update(at_fixed_place=False):
    """Three new rows go into `x` in place, from a position on, and then its columns are summed."""
    new, start = Buffer.of("new", "float32", 3, COLUMN.extent), Buffer.of("start", "int64")
    step = Axis("t", 3)
    twice = Stage.of("twice", (step, COLUMN), apply("mul", new.at(step.var, COLUMN.var), number(2)))
    if at_fixed_place:
        place = X.at(step.var + 2, COLUMN.var)
        update = Stage(place, twice.axes, apply("add", place, twice.write), guards=(1 - step.var,))
    else:
        row = apply("add", start.at(), IndexValue(step.var, "int64"))
        update = Stage(X.at(0, COLUMN.var), twice.axes, Scatter(0, row, twice.write))
    return of_stages((X, new, start), twice, update, Stage.of("y", (COLUMN,), ELEMENT, (ROW,)))
