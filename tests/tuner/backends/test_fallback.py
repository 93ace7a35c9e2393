"""Functions that no rule of ours applies to, tuned in MetaSchedule's space."""

import functools

import numpy as np
import pytest
import tvm
from tvm import te, topi

import tuner
from nltsp import InputError, TuningError
from nltsp.ir.chips.cpu import cpu_target
from nltsp.outcome import Status
from tests.support.functions import function, script, tuned
from tests.support.programs import AVX2, cpu_device, outcomes, random_candidates
from tests.support.runs import normal, records
from tuner.backends.space import Space
from tuner.workloads.tir.prim_func import from_prim_func
from tuner.workloads.workload import Irregular

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")

EIGHT = 'a: T.Buffer(8, "int32"), b: T.Buffer(8, "int32")'


def embedding(mode, dtype="float32"):
    table, ids = te.placeholder((100, 64), dtype, "table"), te.placeholder((90,), "int32", "ids")
    w = te.placeholder((64, 48), dtype, "w")
    return te.create_prim_func([table, ids, w, topi.matmul(topi.take(table, ids, 0, mode=mode), w)])


def masked(x):
    return te.compute(x.shape, lambda i, j: x[i, (i * j) % 32] * x[i, j])


FUNCTIONS = {
    "clipped lookup and matmul": lambda: embedding("clip"),
    "long sums in half precision": lambda: function(
        lambda x, w: topi.matmul(masked(x), w), (4, 1024), (1024, 16), dtype="float16"
    ),
    "nearest pixels": lambda: function(
        lambda x: topi.image.resize2d(x, [0.0] * 4, (21, 21), method="nearest_neighbor"),
        (1, 2, 14, 14),
    ),
    "argmax": lambda: function(lambda x: topi.argmax(x, 1), (50, 96)),
    "cumulative sum": lambda: function(lambda x: topi.cumsum(x, 1), (12, 40)),
    **{
        f"a product of indices, in {dtype}": lambda dtype=dtype: function(
            masked, (9, 32), dtype=dtype
        )
        for dtype in ("bfloat16", "float16", "float64", "uint8", "int64")
    },
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep
def test_random_schedules_equal_the_reference(name):
    space = Space.of(from_prim_func(FUNCTIONS[name]()), cpu_target())
    assert isinstance(space.workload.algorithm, Irregular) and len(space.sketches) > 1
    candidates = random_candidates(space, np.random.default_rng(0), len(space.sketches))
    with cpu_device(space.workload, space.target) as device:
        found = outcomes(device, list({candidate.program for candidate in candidates}))
    assert {(outcome.status, outcome.reason) for outcome in found} == {(Status.OK, "")}


def test_a_lookup_needs_examples_and_then_tunes_resumes_and_loads():
    table, ids, w = normal(100, 64), np.arange(99, 9, -1, dtype="i4"), normal(64, 48)
    with pytest.raises(InputError, match=r"table is indexed by data.*inputs="):
        tuned(embedding("fast"))
    tuned(embedding("fast"), inputs=[table, ids, w], trials=5)
    kernel = tuned(embedding("fast"), inputs=[table, ids, w], trials=4)
    assert len({record.tree for record in records("run")}) == 9

    unaligned = np.empty(table.size + 1, "f4")[1:].reshape(table.shape)
    unaligned[...] = table
    np.testing.assert_allclose(tuner.load("run")(unaligned, ids, w), table[ids] @ w, atol=1e-4)
    arguments = [*map(tvm.runtime.tensor, (table, ids, w, np.zeros((90, 48), "f4")))]
    tvm.compile(kernel.mod, "llvm")(*arguments)
    np.testing.assert_allclose(arguments[-1].numpy(), table[ids] @ w, atol=1e-4)


def test_the_function_as_written_is_timed_first_and_many_stages_make_few_sketches():
    def layers(x, w):
        return functools.reduce(lambda y, _: topi.matmul(y, w), range(9), masked(x))

    space = Space.of(from_prim_func(function(layers, (8, 32), (32, 32))), AVX2)
    assert [sketch.name for sketch in space.sketches] == ["unscheduled", "metaschedule0"]


def test_the_model_is_shown_tiles_that_follow_the_decisions():
    sketch = Space.of(from_prim_func(embedding("clip")), AVX2).sketches[1]
    innermost = [at for at, hole in enumerate(sketch.holes) if hole.name.endswith(".3")][-1]
    population = np.repeat(sketch.default.population, 2, axis=0)
    population[:, innermost] = 8, 16
    sums = [
        next(s for s in tree.statements if s.arithmetic.multiplies)
        for tree in sketch.trees(population)
    ]
    trees = sketch.trees(population)
    assert [trees[at].loops[sums[at].path[-1]].extent for at in range(2)] == [8, 16]


@pytest.mark.parametrize(
    ("body", "given", "expected"),
    [
        ("for i in range(4):\n        b[i] = 2 * a[i]", 2, [2, 4, 6, 8, 5, 6, 7, 8]),
        (
            "for i in range(4):\n        b[2 * i] = a[i]\n        b[2 * i + 1] = 0",
            1,
            [1, 0, 2, 0, 3, 0, 4, 0],
        ),
        ("for i in range(8):\n        b[a[i] % 3] += 1", 2, [3, 5, 6, 4, 5, 6, 7, 8]),
        (
            "for i in range(8):\n        b[i] = 0\n        for j in range(i):\n"
            "            b[i] += a[j]",
            1,
            [0, 1, 3, 6, 10, 15, 21, 28],
        ),
    ],
    ids=["written in part", "filled by two stores", "updated in place", "a triangle"],
)
def test_plain_loops(body, given, expected):
    kernel, a = tuned(script(EIGHT, f"\n    {body}")), np.arange(1, 9, dtype="i4")
    for _ in range(2):
        assert kernel(*[a] * given, out=np.full(8, 9, "i4")).tolist() == expected
    assert a.tolist() == [*range(1, 9)]


def test_an_output_that_is_read_before_it_is_all_written_is_refused():
    body = "\n    b[0] = a[0]\n    for i in range(7):\n        b[i + 1] += b[i] + 1"
    with pytest.raises(TuningError, match="b depends on what an output held before the call"):
        tuned(script(EIGHT, body))


def test_what_cannot_be_tuned_is_refused_with_the_reason():
    with pytest.raises(InputError, match=r"calls .*tvm.contrib.sort.sort.*lies outside it"):
        tuned(function(topi.sort, (4, 8)))
    with pytest.raises(InputError, match=r"the loop j, up to a\[i\], has no fixed extent"):
        tuned(
            script(
                EIGHT,
                "\n    for i in range(8):\n        for j in range(a[i]):\n            b[i] = j",
            )
        )
    with pytest.raises(InputError, match=r"cannot be tuned for ascend: .*Use the CPU"):
        tuned(FUNCTIONS["argmax"](), target="ascend")
