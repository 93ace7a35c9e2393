"""The weights that are shipped, on the networks that they were not trained on."""

from pathlib import Path

import numpy as np
import pytest

import tuner
from nltsp.cost.models.files import PRETRAINED, open_model
from nltsp.records.logs.reading import RecordCounts, read_records
from nltsp.records.tasks import tasks_of
from scripts.data.sampling import population
from tests.support.gpus import gpu_space
from tests.support.runs import ROOT


def held_out(pattern):
    return tasks_of(read_records(sorted((ROOT / "datasets").glob(pattern)), RecordCounts()))


def tau(model, tasks):
    return model.tau([model.examples(task) for task in tasks])


@pytest.mark.parametrize(
    "pattern", ["cpu/held-out/zen3/resnet50", "cpu/held-out/zen5/bert_base", "ascend/held-out"]
)
def test_it_ranks_better_than_the_prior(pattern):
    tasks = held_out(pattern)
    pretrained, prior = (open_model(n, tasks[0].target, 0) for n in ("pretrained", "untrained"))
    assert tau(pretrained, tasks) > tau(prior, tasks) + 0.03


@pytest.mark.parametrize("name", ["pretrained", "untrained"])
def test_it_ranks_metaschedules_programs_too(name):
    tasks = held_out("metaschedule/held-out")
    assert tau(open_model(name, tasks[0].target, 0), tasks) > 0.3


def test_it_adapts_to_one_task_without_forgetting_the_others():
    task, *others = held_out("cpu/held-out/zen5/mobilenet_v2")
    model = open_model("pretrained", task.target, 0)
    before = tau(model, [task]), tau(model, others)
    seen = model.examples(task).take(np.arange(0, len(task), 2))
    for _ in range(20):
        model.adapt([seen])
    assert tau(model, [task]) > before[0] + 0.02 and tau(model, others) > before[1] - 0.04


def test_no_layer_is_on_both_sides_of_a_split():
    for kind in ("cpu", "metaschedule", "ascend"):
        training, held = (
            {path.name for path in (ROOT / "datasets" / kind / split).rglob("*.gz")}
            for split in ("training", "held-out")
        )
        assert training and held and not training & held


def test_a_runs_model_has_learned_its_trials_and_outlasts_an_export(compiler, warm_workers):
    tuner.autotune("matmul:m=24,n=32,k=16", trials=6, out="run", store=None)
    learned = Path("run/model.npz").read_bytes()
    weights = [np.load(p)["correction.weight"] for p in ("run/model.npz", PRETRAINED / "cpu.npz")]
    tuner.autotune("matmul:m=24,n=32,k=16", trials=0, out="run", store=None)
    assert (weights[0] != weights[1]).any() and Path("run/model.npz").read_bytes() == learned


@pytest.mark.parametrize(("spec", "is_pipelined"), [("matmul", True), ("depthwise_conv2d", False)])
def test_pipelined_kernels_learn_only_from_whole_kernels(spec, is_pipelined):
    space = gpu_space(spec)
    trees = space.sketches[0].trees(population(space.sketches[0], np.random.default_rng(0), 50))
    model, prior = (open_model(name, space.target, 0) for name in ("pretrained", "untrained"))
    of_the_prior = prior.score(trees, space.target)
    assert not np.allclose(model.score(trees, space.target), of_the_prior, atol=1e-4)
    state = model.state()
    model.restore(state | {"kernel.last.weight": 0 * state["kernel.last.weight"]})
    assert np.allclose(model.score(trees, space.target), of_the_prior, atol=1e-4) == is_pipelined
