"""The model in other tuners' hands."""

import json
import re

import numpy as np
import pytest
import tvm
from tvm import s_tir, topi
from tvm.s_tir import meta_schedule

import nltsp
from nltsp.codec import encode
from nltsp.cost.tir_reader import read_tree
from nltsp.cost.tvm_target import describe, settings_of
from tests.support.functions import function
from tests.support.runs import ROOT, python

TARGET = {"kind": "llvm", "mcpu": "haswell", "num-cores": 4}


def scheduled(rows, lanes=8):
    schedule = s_tir.Schedule(function(topi.matmul, (120, 64), (64, 64)))
    i, j, k = schedule.get_loops(schedule.get_child_blocks(schedule.get_sblock("root"))[0])
    (i0, i1), (j0, j1) = schedule.split(i, [None, rows]), schedule.split(j, [None, lanes])
    schedule.reorder(i0, j0, k, i1, j1)
    schedule.unroll(i1)
    schedule.vectorize(j1)
    return schedule


def score_changed(old, new):
    text = json.dumps(encode(read_tree(scheduled(4).mod)))
    return nltsp.Scorer(TARGET).score([json.loads(text.replace(old, new))])


@pytest.mark.parametrize(
    ("target", "expected"),
    [("nvidia/nvidia-a100", "cuda:sm_80"), ("llvm -mcpu=apple-m1", "cpu:neon")],
)
def test_a_target_is_known_by_its_tag_or_its_cpu(target, expected):
    assert str(describe(settings_of(target))) == expected


def test_every_form_of_a_program_and_of_a_target_scores_alike():
    schedule = scheduled(4)
    as_json = json.loads(json.dumps(encode(read_tree(schedule.mod))))
    forms = [schedule, schedule.mod, schedule.mod["main"], as_json, scheduled(4, lanes=1)]
    targets = (
        TARGET,
        tvm.target.Target(TARGET),
        str(tvm.target.Target(TARGET)),
        "llvm -mcpu=haswell -num-cores=4",
    )
    scores = np.array([nltsp.Scorer(target).score(forms) for target in targets])
    assert np.ptp(scores[:, :4]) < 1e-5 and scores[0, 0] > scores[0, 4]


def test_packing_weights_is_no_part_of_the_tree():
    schedule = scheduled(4)
    product = schedule.get_child_blocks(schedule.get_sblock("root"))[0]
    packing = schedule.cache_read(product, 1, "global")
    assert len(read_tree(schedule.mod).statements) == 2
    schedule.annotate(packing, "meta_schedule.layout_rewrite_preproc", True)
    assert len(read_tree(schedule.mod).statements) == 1


def test_it_learns_from_times_and_what_it_saves_starts_another():
    programs = [scheduled(rows) for rows in (1, 2, 3, 4, 5, 6)]
    scorer = nltsp.Scorer(TARGET, "untrained")
    assert scorer.score(programs).argmax() != 0
    for _ in range(6):
        scorer.update(programs, [10, 20, 30, 1e300, None, 0])
    scorer.save("mine.npz")
    assert nltsp.Scorer(TARGET, "mine.npz").score(programs).argmax() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nltsp.Scorer("abacus"), "is none of llvm"),
        (lambda: nltsp.Scorer(TARGET).score([{"loops": []}]), "lacks the field 'statements'"),
        (lambda: score_changed('"float32"', '"fp32"'), "'fp32' is none of bool"),
        (lambda: score_changed('"kind"', '"knd"'), "unknown field 'knd'"),
        (lambda: score_changed('"vector"', '"thread"'), "a binding such as"),
        (lambda: score_changed('"path": [', '"path": [0, '), "a stride for each loop"),
        (lambda: nltsp.Scorer(TARGET).save("."), "is not a model"),
        (lambda: nltsp.MetaScheduleModel(__file__), "not a usable model"),
        (lambda: nltsp.Scorer(TARGET, seed=-1), "seed=-1 is impossible"),
        (lambda: nltsp.Scorer(TARGET).score(["for i"]), "it is a str"),
        (lambda: nltsp.Scorer(TARGET).update([scheduled(2)], []), "Give one for each"),
    ],
)
def test_a_wrong_call(call, message):
    with pytest.raises(nltsp.InputError, match=message):
        call()


def test_the_plug_in_marks_down_what_is_slow_to_compile():
    schedules, target = [scheduled(2), scheduled(120)], tvm.target.Target(TARGET)
    # The public constructor first imports every tensor intrinsic, which takes a minute.
    context = meta_schedule._ffi_api.TuneContext(
        schedules[0].mod, target, None, None, "main", 1, 1, None
    )
    candidates = [meta_schedule.MeasureCandidate(each, []) for each in schedules]
    speeds = nltsp.MetaScheduleModel().predict(context, candidates)
    scores = nltsp.Scorer(TARGET).score(schedules)
    assert 0.02 < np.diff(scores - np.log(speeds) / 3) < 0.03


def test_the_manuals_own_loop_tree_is_scored():
    manual = (ROOT / "docs" / "model.md").read_text()
    names = {"nltsp": nltsp}
    exec(re.search(r"```python\n(tree = .*?)```", manual, re.DOTALL)[1], names)
    assert np.isfinite(names["scores"]).tolist() == [True]


@pytest.mark.slow
def test_stock_metaschedule_tunes_with_it_and_its_database_can_be_trained_on():
    source = f"""
import sys
sys.path.append({str(ROOT)!r})
import cloudpickle, nltsp
from scripts.bench.metaschedule import peer
from tvm.s_tir import meta_schedule as ms
from nltsp import evaluate
from tuner.workloads.spec import parse_spec

peer.skip_intrinsics()
cloudpickle.register_pickle_by_value(peer)
model = nltsp.MetaScheduleModel("untrained")
ms.tune_tir(
    peer.function(parse_spec("matmul:m=32,n=32,k=32")), peer.target(), "work", 8,
    num_trials_per_iter=4, cost_model=model, seed=1,
    strategy=ms.search_strategy.EvolutionarySearch(
        population_size=16, init_min_unmeasured=8, genetic_num_iters=1
    ),
    builder=ms.builder.LocalBuilder(
        max_workers=1, timeout_sec=120, initializer=peer.skip_intrinsics
    ),
)
model.save("mine.npz")
evaluate.main(["work", "--model", "mine.npz", "--json"])
"""
    figures = json.loads(python(source).splitlines()[-1])
    assert (figures["records"], figures["tasks"]) == (8, 1)
    assert np.load("mine.npz")["correction.weight"].any()
