"""A tree of blocks says all that the GPU's model needs, and counts as our own kernels do."""

import numpy as np
import pytest

import nltsp
from nltsp.codec import decode
from nltsp.cost.features import extract, feature_names
from nltsp.cost.models.files import open_model
from nltsp.cost.paths import paths_of_trees
from nltsp.cost.priors.kernel_work import kernels_in
from nltsp.ir.chips.gpu import CHIPS, gpu_target
from nltsp.schedule.sketch import Candidate
from nltsp.schedule.tree import Tree
from scripts.product_tree import main, product_tree
from tests.support.gpus import gpu_space
from tuner.backends.space import Space
from tuner.workloads.spec import parse_spec

SIZES = (4096, 2048, 1024)


def tree(*arguments, **options):
    return product_tree(SIZES, *arguments, **options)


def work_of(loop_tree, chip="sm_80"):
    loop_tree = decode(Tree, _as_lists(loop_tree)) if isinstance(loop_tree, dict) else loop_tree
    work, _ = kernels_in(paths_of_trees([loop_tree]), CHIPS[chip])
    return {name: each.item() for name, each in vars(work).items()}


def _as_lists(value):
    if isinstance(value, dict):
        return {name: _as_lists(each) for name, each in value.items()}
    return [*map(_as_lists, value)] if isinstance(value, tuple | list) else value


def own_tree(sketch_name="direct/tiled", spec="matmul:m=4096,n=2048,k=1024,dtype=float16"):
    space = Space.of(parse_spec(spec), gpu_target("cuda"))
    sketch = next(each for each in space.sketches if each.name == sketch_name)
    wanted = {"stages": 3, "copies": 2, "depth": 32, "row_tiles": 8, "column_tiles": 4}
    wanted |= {"row_warps": 2, "column_warps": 2}
    values = (wanted.get(hole.name.partition(".")[2], hole.default) for hole in sketch.holes)
    return Candidate(sketch, tuple(values)).tree


def test_a_blocks_work_is_counted():
    work = work_of(tree((128, 64, 32), 4, 3))
    assert (work["blocks"], work["turns"], work["results"]) == (32 * 32, 32, 128 * 64)
    assert work["matrix_cycles"] == 128 * 64 * 1024 / 1024
    assert work["copied_bytes"] == work["loaded_bytes"] == 2 * (128 + 64) * 1024
    assert work["stored_bytes"] == 2 * 128 * 64
    # Triton keeps two buffers for three stages, and three where warp groups multiply.
    assert work["shared_bytes"] == 2 * 2 * (128 + 64) * 32
    assert work_of(tree((128, 64, 32), 4, 3), "sm_90")["shared_bytes"] == 3 * 2 * (128 + 64) * 32


def test_our_own_tiled_kernel_has_the_counts_of_the_same_tree_of_blocks():
    ours, theirs = work_of(own_tree()), work_of(tree((128, 64, 32), 4, 3))
    names = "blocks warps stages turns results matrix_cycles depth_bytes fragment_bytes loads"
    for name in f"{names} loaded_bytes copied_bytes stored_bytes array_bytes across_bytes".split():
        assert (name, ours[name]) == (name, theirs[name])


def test_the_kernel_that_adds_the_parts_of_a_split_product_is_timed_on_its_own():
    split = own_tree("direct/split", "matmul:m=128,n=128,k=8192,dtype=float16")
    features = extract(paths_of_trees([split]), 1, gpu_target("cuda"))
    is_whole = features.statements[:, feature_names()[1].index("kernel.whole")] > 0
    assert is_whole[:6].all() and not is_whole[6:].any() and len(is_whole) > 6


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda -arch=sm_90", "rocm:gfx942"])
@pytest.mark.parametrize(
    "worse",
    [
        ((16, 16, 32), 4, 3),  # too little reuse
        ((128, 128, 32), 1, 3),  # spills
        ((128, 128, 256), 4, 5),  # does not fit
        ((128, 128, 32), 4, 1),  # waits for every load
    ],
)
def test_a_hand_made_tree_is_ranked_as_a_gpu_would(target, worse):
    good, bad = nltsp.Scorer(target).score([tree((128, 128, 32), 4, 3), tree(*worse)])
    assert good > bad


def test_a_scorer_learns_from_trees_of_blocks():
    choices = [((m, 64, 32), 4, stages) for m in (64, 128) for stages in (2, 3, 4, 5)]
    trees, scorer = [tree(*each) for each in choices], nltsp.Scorer("cuda:sm_80")
    times_us = np.exp(-scorer.score(trees)) * [2 if each[0][0] == 128 else 1 for each in choices]
    assert choices[scorer.score(trees).argmax()][0][0] == 128
    for _ in range(4):
        scorer.update(trees, times_us)
    assert choices[scorer.score(trees).argmax()][0][0] == 64


def test_the_example_runs(capsys):
    main()
    assert capsys.readouterr().out.startswith("tile (128, 128, ")


@pytest.mark.parametrize(
    ("option", "message"), [(("num_warps", 4), "is called warps here"), (("warps", 0), "one warp")]
)
def test_a_mistake_in_the_options_is_named(option, message):
    mistaken = tree((64, 64, 32), 4, 3) | {"options": [{"name": option[0], "value": option[1]}]}
    with pytest.raises(nltsp.InputError, match=message):
        nltsp.Scorer("cuda:sm_80").score([mistaken])


@pytest.mark.parametrize("spec", ["attention:b=8,dtype=float16", "matmul:bias=1,dtype=float16"])
def test_a_kernel_scores_the_same_among_few_and_among_many(spec):
    """Few trees are padded to one size, and an access that is only padding is not in memory."""
    space = gpu_space(spec, "sm_90")
    model, sketch = open_model("pretrained", space.target, 0), space.sketches[0]
    few, many = (sketch.trees(sketch.default.population.repeat(n, 0)) for n in (1, 700))
    assert model.score(few, space.target)[0] == pytest.approx(
        model.score(many, space.target)[0], abs=0.02
    )
