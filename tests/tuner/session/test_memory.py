"""Tuning a network for memory, as users do."""

import re
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax

import tuner
from nltsp import InputError, TuningError
from nltsp.ir.sizes import value_at
from nltsp.records.log import RecordLog
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.planning import plan_of
from nltsp.schedule.sketch import Candidate
from scripts.data.sampling import drawn
from tests.support.networks import attention, model_of, part_of, saved
from tests.support.runs import normal, records, report_here
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.importers.onnx import evaluators
from tuner.importers.relax.lowering import bindings_of
from tuner.session.memory.rooms import MemoryLimit, MemoryLimits, scratch_bytes
from tuner.session.network.part import workloads_of
from tuner.session.winograd.repair import with_a_repair
from tuner.workloads.spec import parse_spec

pytestmark = pytest.mark.usefixtures("warm_workers")

X, MAP_BYTES = normal(1, 3, 128, 128), 128 * 128 * 64 * 4
OPTIONS = {"trials": 4, "out": "run", "store": None}


def stem(batch=1):
    body = f"(float[{batch},3,128,128] x) => (float[] y)"
    body += """ {
        a = Conv<pads=[2,2,2,2]>(x, w)
        b = Relu(a)
        y = MaxPool<kernel_shape=[5,5], strides=[4,4], pads=[2,2,2,2]>(b)
    }"""
    return saved(model_of(body, w=(64, 3, 5, 5)))


def assert_right(network, path):
    (right,) = evaluators.session(path, 1).run(None, {"x": X})
    np.testing.assert_allclose(network(X), right, atol=1e-4)


def test_the_command_makes_the_smallest_network_and_says_how(compiler):
    options = "--objective", "memory", "--trials", 6, "--store", "store", "--out", "run"
    done = report_here("--workload", path := stem(), *options)
    assert done["peak_bytes"] < MAP_BYTES / 2 and "bands" in done["passes"] and not done["untuned"]
    network = tuner.load("run")
    assert network.peak_bytes == done["peak_bytes"]
    assert_right(network, path)
    stored = [record for log in Path("store").rglob("*.jsonl") for record in RecordLog(log).read()]
    assert len(stored) == 6 and any(record.chosen for record in records("run"))


def test_when_nothing_fits_the_least_is_named_and_that_fits(compiler):
    with pytest.raises(TuningError, match="nothing fits in 100 KiB: the least") as refusal:
        tuner.autotune(path := stem(), max_memory="100KiB", **OPTIONS)
    least = int(re.search(r"\((\d+) bytes", str(refusal.value))[1])
    network = tuner.autotune(path, max_memory=least, **OPTIONS)
    assert 0.95 * least < network.peak_bytes <= least
    assert_right(network, path)


def test_with_both_options_speed_gives_way(compiler):
    network = tuner.autotune(path := stem(), objective="memory", max_memory="700KiB", **OPTIONS)
    assert network.peak_bytes <= 700 << 10
    assert_right(network, path)


def test_a_room_keeps_out_the_kernels_that_need_more():
    space = Space.of(
        parse_spec("conv2d:h=12,w=12,ci=16,co=16", "float32", 1 << 30), resolve_target("cpu")
    )
    room, rng = MemoryLimit(1000, 8000), np.random.default_rng(0)
    sketches = room.confined(space).sketches
    assert 0 < len(sketches) < len(space.sketches)
    for sketch in sketches:
        others = [tuple(int(rng.choice(h.choices)) for h in sketch.holes) for _ in range(3)]
        legal = [c for v in others if not (c := Candidate(sketch, v)).excess()]
        for candidate in (sketch.default, *legal):
            plan = plan_of(candidate.program)
            assert scratch_bytes(plan) <= 1000 and plan.stack_bytes <= 8000


def assert_right_at(network, path, *shapes):
    session = evaluators.session(path, 1)
    for x in (normal(*shape) for shape in shapes):
        np.testing.assert_allclose(network(x), session.run(None, {"x": x})[0], atol=1e-4)


def test_with_ranges_the_least_that_is_named_holds_at_the_top(compiler):
    options = OPTIONS | {"input_shape": "b=1..2,n=40..200", "objective": "memory", "trials": 0}
    with pytest.raises(TuningError, match="nothing fits") as refusal:
        tuner.autotune(path := saved(attention()), max_memory="100KiB", **options)
    least = int(re.search(r"\((\d+) bytes", str(refusal.value))[1])
    tuner.autotune(path, max_memory=least, **options)
    network, scores_bytes = tuner.load("run"), 2 * 4 * 200 * 200 * 4
    assert 0.9 * least < network.peak_bytes <= least < scores_bytes
    assert_right_at(network, path, (1, 1, 32), (2, 200, 32), (3, 17, 32), (1, 333, 32))


@pytest.mark.slow
def test_any_batch_runs_in_bands_of_rows(compiler):
    options = OPTIONS | {"input_shape": "b=1..3", "objective": "memory"}
    network = tuner.autotune(path := stem("b"), **options)
    assert network.peak_bytes < 3 * MAP_BYTES / 2
    assert_right_at(network, path, *((b, 3, 128, 128) for b in (1, 3, 4)))


def small_network():
    body = """(float[b,16,h,w] x) => (float[] y) {
        a = Conv<pads=[1,1,1,1]>(x, f) r = Relu(a)
        y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)
    }"""
    return saved(model_of(body, f=(32, 16, 3, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("goal", [{"objective": "memory"}, {"max_memory": "1MiB"}])
@pytest.mark.parametrize("sizes", ["b=1..4,h=32,w=32", "b=1..2,h=8..40,w=8..40"])
def test_a_search_over_ranges_keeps_to_its_goal(compiler, goal, sizes):
    options = OPTIONS | goal | {"trials": 30, "input_shape": sizes}
    network = tuner.autotune(path := small_network(), **options)
    assert network.peak_bytes <= 1 << 20
    sides = [(32, 32)] * 3 if "h=32" in sizes else [(1, 2), (40, 40), (23, 57)]
    assert_right_at(network, path, *((b, 16, *n) for b, n in zip((1, 2, 5), sides, strict=True)))


@pytest.mark.parametrize("has_images", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_limit_holds_at_every_size_wherever_its_task_is_measured(has_images):
    target, rng = resolve_target("cpu", 2), np.random.default_rng(0)
    given = (small_network(), "b=1..2,h=8..70,w=8..70") if has_images else None
    part = part_of(*given or (saved(attention()), "b=1..2,n=1..300"))
    rooms = MemoryLimits([part], target)
    limits, view = rooms.within(rooms.least_bytes + 50_000), part.at(part.ranges.points[0])
    for task, _ in workloads_of([view]):
        limit = limits[task.general.spec]
        sizes = next(k.sizes for k in part.layers if k.task.spec == task.general.spec)
        for candidate in drawn(limit.confined(with_a_repair(Space.of(task, target))), 12, rng):
            plan = plan_of(candidate.program)
            needs = scratch_bytes(plan), plan.stack_bytes
            assert limit.holds(
                MemoryLimit(*(part.ranges.largest(value_at(n, sizes)) for n in needs))
            )


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        ("matmul", {"objective": "memory"}, "for a network on the CPU"),
        (None, {"max_memory": "1MiB", "target": "cuda"}, "for a network on the CPU"),
        (None, {"objective": "memroy"}, "Did you mean 'memory'"),
    ],
)
def test_a_wrong_goal_is_refused(workload, options, message):
    with pytest.raises(InputError, match=message):
        tuner.autotune(workload or stem(), **OPTIONS | options)
    assert not Path("run").exists()


@pytest.mark.sweep
@pytest.mark.parametrize("threads", [1, 2])
def test_the_pass_gives_a_module_that_keeps_to_the_plan(compiler, threads):
    builder, nn = relax.BlockBuilder(), relax.op.nn
    x, rows = (
        relax.Var("x", relax.TensorType(X.shape, "float32")),
        relax.Var("rows", relax.TensorType((2,), "int64")),
    )
    with builder.function("main", [x, rows]):
        with builder.dataflow():
            wide = nn.relu(nn.conv2d(x, relax.const(normal(64, 3, 5, 5) / 4), padding=2))
            looked_up = relax.op.take(relax.const(normal(5, 4)), rows, 0, "clip")
            results = builder.emit_output((nn.max_pool2d(wide, 5, 4, 2), looked_up))
        builder.emit_func_output(results)
    tuning = tuner.TunePass(objective="memory", threads=threads, **OPTIONS)
    tuned = tuning(builder.get())
    (call,) = (b.value for b in bindings_of(tuned["main"]) if isinstance(b.value, tvm.ir.Call))
    tensors = [
        Tensor("", str(each.dtype.dtype), tuple(map(int, each.shape.values)))
        for each in call.ty.fields
    ]
    assert sum(each.size_bytes for each in tensors) <= tuning.peak_bytes < MAP_BYTES / 2
    tvm.compile(tuned, "llvm").export_library("net.so")
    main = relax.VirtualMachine(tvm.runtime.load_module("./net.so"), tvm.cpu())["main"]
    y, found = main(*map(tvm.runtime.tensor, (X, np.array([4, 1]))))
    assert_right(lambda _: y.numpy(), stem())
    np.testing.assert_array_equal(found.numpy(), normal(5, 4)[[4, 1]])
