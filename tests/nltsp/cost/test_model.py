from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from nltsp.cost.models.files import load_model, new_model, save_model
from nltsp.cost.models.ours import NltspModel
from nltsp.cost.models.stopping import EarlyStopping
from nltsp.cost.paths import paths_of_trees
from nltsp.errors import InputError
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.tasks import learn
from nltsp.schedule.sketch import Candidate
from scripts.data.sampling import population
from tests.support.programs import AVX2, random_candidates, space_of
from tests.support.records import record_of, timed
from tests.support.runs import SAMPLES, likes_three_rows, python
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.workloads.spec import parse_spec

SPACE = space_of("matmul:m=420,n=256,k=256")


def agreement(model):
    """The share of unseen pairs that it orders as the made-up device does."""
    sketch = SPACE.sketches[0]
    rows = population(sketch, np.random.default_rng(99), 80)
    times = np.array(
        [likes_three_rows(Candidate(sketch, tuple(row)).program) for row in rows.tolist()]
    )
    scores = model.score(sketch.trees(rows), AVX2)
    return (scores[:, None] > scores)[times[:, None] < times].mean()


@pytest.fixture(scope="module")
def trained():
    candidates = random_candidates(SPACE, np.random.default_rng(0), 80)
    records = [record_of(SPACE, c, timed(likes_three_rows(c.program))) for c in candidates]
    model = NltspModel(0)
    for _ in range(10):
        learn(model, records)
    return model


def test_the_prior_prefers_a_register_tile_that_keeps_the_fma_units_busy():
    sketch = SPACE.sketches[0]
    tiles = [
        {"out.rows": rows, "out.vectors": vectors} for rows, vectors in [(6, 2), (2, 2), (1, 1)]
    ]
    rows = np.array([list((sketch.default.decisions | tile).values()) for tile in tiles])
    full, small, single = NltspModel(0).score(sketch.trees(rows), AVX2)
    assert full > small + 0.3 > single + 0.6


def test_it_learns_what_the_prior_misses(trained):
    assert agreement(NltspModel(0)) < 0.65 and agreement(trained) > 0.85


def test_weights_survive_a_file(trained):
    save_model(trained, Path("model.npz"))
    assert agreement(load_model(Path("model.npz"), seed=1)) == agreement(trained)


@pytest.mark.parametrize(("name", "least"), [("model-1.npz", 0.85), ("model-1-xgboost.npz", 0.75)])
def test_the_samples_of_format_1_load(name, least):
    assert agreement(load_model(SAMPLES / name, seed=0)) > least


def test_a_feature_that_is_newer_than_a_model_gets_no_weight(trained):
    state = trained.state()
    known = state["loop.names"] != "loop.extent"
    for name in ("names", "low", "high", "usual", "weight"):
        state[f"loop.{name}"] = state[f"loop.{name}"][..., known]
    model = NltspModel(1)
    model.restore(state)
    weight, newer = model.state()["loop.weight"], model.state()["loop.names"] == "loop.extent"
    assert newer.any() and not weight[:, newer].any()
    assert (weight[:, ~newer] == state["loop.weight"]).all()


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: path.write_text("weights"), "not a zip file"),
        (lambda path: np.savez(path, format=2), "format 2; this nltsp reads up to 1. Upgrade"),
        (lambda path: np.savez(path, format=1, code=np.array([print])), "allow_pickle=False"),
        (lambda path: np.savez(path, format=1, w=np.array([np.nan])), "not finite"),
        (lambda path: np.savez(path, format=1, kind="nltsp"), "it lacks 'loop.names'"),
        (lambda path: np.savez(path, format=1, kind="paper"), "do not fit the network"),
    ],
)
def test_a_bad_model_file_is_refused(write, reason):
    write(Path("model.npz"))
    with pytest.raises(InputError, match=reason):
        load_model(Path("model.npz"), seed=0)


@pytest.mark.scenario("Failed or zero timings")
@pytest.mark.scenario("Cost model failure")
def test_training_survives_failures_zero_times_and_trees_of_every_shape():
    space = space_of("conv2d:h=12,w=12,ci=96,co=32")
    candidates = random_candidates(space, np.random.default_rng(0), 64)
    assert len({len(candidate.tree.statements) for candidate in candidates}) > 3
    odd = [timed(0.0), timed(), Outcome(Status.BUILD_ERROR, Source.MEASURED, (1e10,))]
    outcomes = odd + [timed(5.0 + at) for at in range(len(candidates) - 3)]
    records = [record_of(space, c, o) for c, o in zip(candidates, outcomes, strict=True)]
    model = NltspModel(0)
    for known in (records[:3], records[:4], records):
        learn(model, known)
    assert model.network.is_trained
    assert np.isfinite(
        model.score(space.default.sketch.trees(space.default.population), AVX2)
    ).all()


def test_the_papers_model_leaves_the_callers_torch_as_it_was_and_ignores_its_modes():
    records = [
        record_of(SPACE, c, timed(1.0 + c.values[0]))
        for c in random_candidates(SPACE, np.random.default_rng(0), 8)
    ]
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    with torch.inference_mode():
        before = (model := new_model("paper", 0)).state()
        learn(model, records)
    assert any((weight != before[name]).any() for name, weight in model.state().items())
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), state)
    assert np.float32(1e-38) / 100 > 0  # a denormal number


@pytest.mark.parametrize(
    ("taus", "kept", "due"),
    [
        ([0.695, 0.689, 0.69, 0.693], [1, 1, 1, 1], False),
        ([0.7, 0.68, 0.695, 0.68], [1, 0, 1, 0], False),
        ([0.7, 0.68, 0.67], [1, 0, 0], True),
        ([0.6, 0.595], [0, 0], True),
    ],
)
def test_training_outlasts_a_chance_peak_but_not_a_decline(taus, kept, due):
    stopping = EarlyStopping(start=0.6, patience=2, slack=0.01)
    assert [*map(stopping.keeps, taus)] == kept and stopping.due == due


@pytest.mark.parametrize(
    ("spec", "target"),
    [("conv2d:h=12,w=12,ci=96,co=32", "cpu:avx2"), ("matmul:dtype=float16", "cuda:sm_80")],
)
@pytest.mark.parametrize("adapting", [False, True])
def test_the_gradients_are_those_of_the_loss(spec, target, adapting):
    space, rng = Space.of(parse_spec(spec), resolve_target(target)), np.random.default_rng(0)
    trees = [each.tree for each in random_candidates(space, rng, 24)]
    model = NltspModel(0)
    features = model.features(paths_of_trees(trees), len(trees), space.target)
    times = 1 + rng.random(len(trees))
    for weight in model.weights.values():
        weight += rng.normal(0, 0.02, weight.shape)

    def loss():
        drawn = np.random.default_rng(1).random((len(features.owner), 64), np.float32)
        logs, _ = model.network(features, None if adapting else (drawn > 0.1) / np.float32(0.9))
        scores = torch.from_numpy(model.scores(features, logs)[0]).double()
        speed = torch.from_numpy(1 / times)
        wanted = torch.sigmoid(16 * (speed.log()[:, None] - speed.log()))
        weight = torch.maximum(speed[:, None], speed) ** 2
        losses = binary_cross_entropy_with_logits(16 * (scores[:, None] - scores), wanted, weight)
        return float(losses / weight.mean()) + (0 if adapting else 0.1 * (logs**2).mean())

    model._rng = np.random.default_rng(1)
    gradients = model.gradients(features, [times], adapting)
    assert ("kernel.first.weight" in gradients) == (target != "cpu:avx2")
    for name, gradient in gradients.items():
        size = np.linalg.norm(gradient)
        step, losses = 4e-4 * gradient / size, []
        for move in (step, -2 * step, step):
            model.weights[name] += move
            losses.append(loss())
        assert (losses[0] - losses[1]) / 8e-4 == pytest.approx(size, rel=0.05, abs=5e-3), name


def test_our_model_ranks_and_learns_without_torch():
    source = """
import sys, nltsp
from scripts.product_tree import product_tree
trees = [product_tree((512,) * 3, (m, 64, 32), warps=4, stages=2) for m in (16, 32, 64, 128)]
scorer = nltsp.Scorer("cuda:sm_80")
scorer.update(trees, [4, 3, 2, 1])
print(len(scorer.score(trees)), "torch" in sys.modules)
"""
    assert python(source) == "4 False"
