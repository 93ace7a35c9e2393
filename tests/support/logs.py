"""Other tuners' logs: small ones that are written here, and the public ones if they are at hand."""

import json
import os
from pathlib import Path

import pytest
import tvm
from tvm import s_tir, topi
from tvm.s_tir import meta_schedule

from nltsp.cost.tir_reader import read_tree
from nltsp.records.logs.reading import RecordCounts, read_records
from tests.support.functions import function
from tests.support.runs import ROOT

PUBLIC = Path(os.environ.get("NLTSP_PUBLIC_LOGS", ROOT.parent / "shared" / "public-logs"))
needs_public_logs = pytest.mark.skipif(
    not PUBLIC.exists(), reason="needs the public logs: set NLTSP_PUBLIC_LOGS"
)
FUNCTIONS = """
from os import system
from tvm import te, topi

def dense(m, n, k):
    x, w = te.placeholder((m, k), name="x"), te.placeholder((k, n), name="w")
    r = te.reduce_axis((0, k))
    return [x, w, te.compute((m, n), lambda i, j: te.sum(x[i, r] * w[r, j], r), name="y")]

def conv(shape, co):
    x, w = te.placeholder(shape, name="x"), te.placeholder((co, shape[1], 3, 3), name="w")
    return [x, w, topi.nn.relu(topi.nn.conv2d_nchw(x, w, 2, 1, 1))]
"""
DENSE = ["dense", 24, 32, 16]
FUSED_CONV = [
    ["SP", 3, 1, 8, [4], 1],
    ["SP", 3, 3, 8, [2], 1],
    ["RE", 3, [0, 1, 3, 6, 7, 8, 2, 4, 5]],
    ["FSP", 4, 1, 0, 1],
    ["FSP", 4, 3, 1, 1],
    ["RE", 4, [0, 1, 3, 2, 4, 5]],
    ["CA", 3, 4, 2],
    ["CA", 1, 3, 3],
    ["FU", 4, [0, 1, 2]],
    ["AN", 4, 0, 3],
    ["PR", 3, 0, "auto_unroll_max_step$64"],
]
ON_A_GPU = [
    ["CHW", 2, "local"],
    ["SP", 2, 0, 24, [2, 3, 2], 1],
    ["SP", 2, 4, 32, [1, 8, 2], 1],
    ["SP", 2, 8, 16, [4], 1],
    ["RE", 2, [0, 4, 1, 5, 2, 6, 8, 9, 3, 7]],
    ["FSP", 3, 0, 1, 3],
    ["FSP", 3, 4, 2, 3],
    ["RE", 3, [0, 4, 1, 5, 2, 6, 3, 7]],
    ["CA", 2, 3, 5],
    ["CHR", 1, "shared", [2]],
    ["CA", 2, 3, 6],
    *(
        step
        for at, axis in enumerate([5, 4, 6])
        for step in [["FU", 4, [at, at + 1]], ["AN", 4, at, axis]]
    ),
    ["FU", 2, [0, 1]],
    ["FFSP", 2, 0, [2, 1], 1, 1],
    ["AN", 2, 1, 6],
]

FACTORED = [["SP", 2, 2, 16, [4], 1], ["RF", 2, 3, 2], ["RE", 2, [0, 1, 3, 2]], ["SA", 2, 0, 8, 1]]


def functions():
    Path("functions.py").write_text(FUNCTIONS)
    return Path("functions.py")


def ansor_line(key, steps, seconds=0.001, error=0, target="llvm -keys=cpu -mcpu=haswell"):
    task = [json.dumps(key), target, [4, 64, 64, 0, 0, 0, 0, 0], "", 0, []]
    return json.dumps({"i": [task, [[], steps]], "r": [[seconds], error, 1, 1], "v": "v0.6"}) + "\n"


def tiled(rows):
    """Steps for `dense`."""
    splits = [["SP", 2, 0, 0, [rows], 1], ["SP", 2, 2, 0, [8], 1]]
    return [*splits, ["RE", 2, [0, 2, 4, 1, 3]], ["AN", 2, 0, 3], ["AN", 2, 4, 2]]


ANSOR_PROGRAMS = [(DENSE, tiled(5)), (DENSE, ON_A_GPU), (["conv", [1, 4, 16, 16], 8], FUSED_CONV)]


def database():
    """Today's TVM writes it. Returns the trees of the records that have a time."""
    Path("db").mkdir()
    store, trees = meta_schedule.database.JSONDatabase(work_dir="db"), []
    target = tvm.target.Target({"kind": "llvm", "mcpu": "skylake-avx512", "num-cores": 6})
    for rows, seconds in [(24, [0.002]), (24, [1e10]), (36, [0.001, 0.003]), (36, None)]:
        module = tvm.IRModule({"main": function(topi.matmul, (rows, 16), (16, 32))})
        schedule = s_tir.Schedule(module, seed=rows)
        (block,) = schedule.get_child_blocks(schedule.get_sblock("root"))
        schedule.transform_layout(block, ("read", 1), lambda k, j: (j // 8, k, j % 8))
        loop = schedule.get_loops(block)[0]
        schedule.parallel(schedule.split(loop, schedule.sample_perfect_tile(loop, 2))[0])
        tensors = meta_schedule.arg_info.ArgInfo.from_prim_func(module["main"])
        workload = store.commit_workload(module)
        store.commit_tuning_record(
            meta_schedule.database.TuningRecord(schedule.trace, workload, seconds, target, tensors)
        )
        trees.append(read_tree(schedule.mod))
    return trees[::2]


def read(*places, workloads=None):
    counts = RecordCounts()
    return list(read_records(map(Path, places), counts, workloads)), counts
