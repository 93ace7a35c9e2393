"""A trace that is read directly gives the tree of TVM's replay, down to the names of its loops."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import tvm
from tvm import s_tir, topi
from tvm.s_tir import meta_schedule

from nltsp.cost.tir_reader import read_tree
from nltsp.cost.tvm_target import times_us
from nltsp.lines import Line, lines_of
from nltsp.records.logs.metaschedule import Database
from tests.support.functions import function
from tests.support.logs import PUBLIC, needs_public_logs, read

# Neither has an instruction for which MetaSchedule needs a tensor intrinsic.
GPU = "nvidia/geforce-gtx-1080"
CPU = {"kind": "llvm", "mcpu": "haswell", "num-cores": 4}


def dense(a, b, c):
    return topi.nn.relu(topi.matmul(a, b) + c)


def conv(a, b):
    return topi.nn.relu(topi.nn.conv2d_nchw(a, b, 2, 1, 1))


def winograd(a, b):
    return topi.nn.relu(topi.nn.conv2d_winograd_nchw(a, b, 1, 1, 1, "float32", pre_computed=True))


def pool(a):
    return topi.nn.pool2d(a, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max")


def sampled(func, target, count, seed=1):
    """Schedules from MetaSchedule's own space, whether or not they fit on the device."""
    module, space = tvm.IRModule({"main": func}), meta_schedule.space_generator.PostOrderApply()
    # The public constructor first imports every tensor intrinsic, which takes a minute.
    context = meta_schedule._ffi_api.TuneContext(
        module, tvm.target.Target(target), space, None, "main", 1, seed, None
    )
    meta_schedule._ffi_api.TuneContextInitialize(context)
    sketches = context.generate_design_space()
    for at in range(count):
        schedule = s_tir.Schedule(module, seed=seed + at)
        undecided = s_tir.Trace(sketches[at % len(sketches)].trace.insts, {})
        undecided.apply_to_schedule(schedule, remove_postproc=True)
        schedule.enter_postproc()
        rewrites = [each for each in space.postprocs if "Rewrite" in type(each).__name__]
        if all(each.apply(schedule) for each in rewrites):
            yield schedule


def logged(func, target, schedules, folder="db"):
    """Write a database as TVM does. Returns its reader, and the traces as that finds them."""
    Path(folder).mkdir()
    store = meta_schedule.database.JSONDatabase(work_dir=folder)
    workload = store.commit_workload(tvm.IRModule({"main": func}))
    for each in schedules:
        record = each.trace, workload, [0.001], tvm.target.Target(target), []
        store.commit_tuning_record(meta_schedule.database.TuningRecord(*record))
    database = Database([Line(1, Path(store.path_workload).read_bytes())])
    lines = Path(store.path_tuning_record).read_text().splitlines()
    return database, [json.loads(line)[1][0] for line in lines]


def compare(database, traces):
    """Check each of the numbered traces that is read directly, and return how many those are."""
    trees = []
    for number, trace in traces:
        with suppress(Exception):
            trees.append((number, trace, database.read_directly(number, trace)))
    for number, trace, tree in trees:
        assert repr(tree) == repr(read_tree(database.replay(number, trace).mod))
    return len(trees)


@pytest.mark.parametrize(
    ("target", "define", "shapes"),
    [
        (GPU, dense, [(24, 20), (20, 36), (36,)]),
        (GPU, conv, [(1, 6, 15, 15), (12, 6, 3, 3)]),
        (GPU, winograd, [(1, 24, 14, 14), (6, 6, 24, 16)]),
        (GPU, pool, [(1, 6, 14, 14)]),
        (CPU, dense, [(24, 20), (20, 36), (36,)]),
    ],
)
def test_metaschedules_own_traces_are_read_directly(target, define, shapes):
    func = function(define, *shapes)
    database, traces = logged(func, target, sampled(func, target, 9))
    assert compare(database, [(0, trace) for trace in traces]) >= 3


@pytest.mark.parametrize("threads", [4, 12, 15, 24, 32])
def test_a_cache_at_a_loop_that_was_fused_and_split(threads):
    """TVM simplifies the cache's indices if one of 12 and `threads` divides the other."""
    schedule = s_tir.Schedule(func := function(topi.matmul, (8, 5), (5, 12)))
    block = schedule.get_sblock("T_matmul")
    _, inner = schedule.split(schedule.fuse(*schedule.get_loops(block)[:2]), [None, threads])
    schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), inner, True)
    database, (trace,) = logged(func, GPU, [schedule])
    assert compare(database, [(0, trace)]) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda schedule, loops: schedule.rfactor(loops[2], 0),
        lambda schedule, loops: schedule.fuse(*schedule.split(loops[0], [2, 4])),
        lambda schedule, loops: schedule.split(loops[0], [None, 2, 8]),
        lambda schedule, loops: schedule.cache_read(schedule.get_sblock("T_matmul"), 0, "shared"),
        lambda schedule, loops: schedule.annotate(loops[0], "nltsp.tensor", 1),
    ],
    ids=["unknown", "fused again", "a step past the end", "a cache that stays", "an annotation"],
)
def test_other_traces_are_replayed(change):
    schedule = s_tir.Schedule(func := function(topi.matmul, (8, 5), (5, 12)))
    change(schedule, schedule.get_loops(schedule.get_sblock("T_matmul")))
    database, (trace,) = logged(func, GPU, [schedule])
    assert compare(database, [(0, trace)]) == 0
    assert [record.tree for record in read("db")[0]] == [read_tree(schedule.mod)]


@needs_public_logs
def test_nearly_all_of_the_public_traces_for_a_gpu_are_read_directly():
    def lines(name):
        with (PUBLIC / "metaschedule" / "a100-resnet34" / name).open("rb") as file:
            return list(lines_of(file, 32 << 20))

    values = [line.value() for line in lines("database_tuning_record.json.gz")[::400]]
    traces = [(number, trace) for number, (trace, seconds, *_) in values if times_us(seconds)]
    assert compare(Database(lines("database_workload.json.gz")), traces) > 0.9 * len(traces) > 20
