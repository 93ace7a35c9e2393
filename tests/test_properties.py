"""Over random workloads and decisions: the two ways to a tree agree, and kernels are right."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nltsp.cost.features import extract
from nltsp.cost.paths import paths_of_batch, paths_of_trees
from nltsp.ir.chips.ascend import ascend_target
from nltsp.ir.chips.cpu import cpu_target, runnable_chips
from scripts.data.sampling import population, random_spec_of
from tests.support import programs
from tests.support.generated import examples, generators, specs
from tests.support.gpus import target_of
from tests.support.programs import (
    AVX2,
    assert_kernels_are_right,
    assert_trees_agree,
    random_candidates,
    space_of,
)
from tuner.workloads.spec import OPERATORS

pytestmark = pytest.mark.usefixtures("warm_workers")

AVX512 = replace(AVX2, chip="avx512", vector_bytes=64, registers=32)


@pytest.mark.parametrize("target", [AVX2, AVX512, ascend_target()], ids=str)
@examples(10, with_all=50)
@given(st.data(), generators)
def test_the_tree_from_decisions_equals_the_tree_from_tir(target, data, rng):
    spec = data.draw(specs(["float16"]) if target.kind == "ascend" else specs())
    assert_trees_agree(space_of(spec, target), rng)


@pytest.mark.parametrize("chip", ["sm_80", "gfx90a"])
@examples(8, with_all=40)
@given(specs(["float32", "float16"]), generators)
def test_that_holds_for_gpus_too(chip, spec, rng):
    assert_trees_agree(space_of(spec, target_of(chip)), rng)


@examples(3, with_all=12)
@given(specs(), st.sampled_from(runnable_chips()), generators)
def test_the_kernel_equals_the_reference(compiler, spec, chip, rng):
    assert_kernels_are_right(space_of(spec, cpu_target(chip)), rng, 9)


@pytest.mark.parametrize("name", OPERATORS)
def test_both_hold_for_every_operator(name, compiler):
    rng = np.random.default_rng([1, *name.encode()])
    space = space_of(random_spec_of(name, rng), cpu_target(programs.random_chip(rng)))
    assert_trees_agree(space, rng)
    assert_kernels_are_right(space, rng, 7)


@pytest.mark.parametrize("is_few", [False, True])
@pytest.mark.parametrize("target", [AVX2, ascend_target()], ids=str)
@examples(4, with_all=20)
@given(st.data(), generators)
def test_features_are_the_same_from_a_batch_and_from_stored_trees(
    target, is_few, monkeypatch, data, rng
):
    if not is_few:
        monkeypatch.setattr("nltsp.cost.paths._FEW", 0)
    space = space_of(
        data.draw(specs(["float16" if target.kind == "ascend" else "float32"])), target
    )
    for sketch in space.sketches[:: max(len(space.sketches) // 4, 1)]:
        batch = sketch.trees(population(sketch, rng, 5))
        together = extract(paths_of_batch(batch), len(batch), target)
        stored = extract(
            paths_of_trees([batch[at] for at in range(len(batch))]), len(batch), target
        )
        for at in range(len(batch)):
            ours, theirs = together.take(np.array([at])), stored.take(np.array([at]))
            for name in ("loops", "statements", "prior_us"):
                np.testing.assert_allclose(
                    getattr(ours, name), getattr(theirs, name), rtol=1e-4, atol=1e-5
                )


def assert_keys_tell_trees_apart(candidates):
    pairs = {(candidate.key, candidate.tree) for candidate in candidates}
    assert len(pairs) == len({key for key, _ in pairs}) == len({tree for _, tree in pairs})


@examples(6, with_all=30)
@given(specs(), generators)
def test_keys_are_equal_just_where_trees_are(spec, rng):
    assert_keys_tell_trees_apart(random_candidates(space_of(spec), rng, 150))


def test_keys_tell_narrow_weights_from_widened_ones():
    defaults = [sketch.default for sketch in space_of("matmul:m=4,n=16,k=8,dtype=float16").sketches]
    assert {"floats", "floats_wide"} <= {each.sketch.family for each in defaults}
    assert_keys_tell_trees_apart(defaults)


def test_keys_tell_a_local_buffer_from_a_global_one():
    space = space_of("conv2d:h=7,w=3,ci=16,co=16,pad=0")
    assert_keys_tell_trees_apart(random_candidates(space, np.random.default_rng(0), 150))


@pytest.mark.parametrize(
    "spec", ["matmul:m=1,n=700,k=900", "conv2d:h=5,w=9,ci=200,co=190,dtype=bfloat16"]
)
@pytest.mark.sweep
def test_both_hold_where_weights_are_prefetched(spec, compiler):
    rng, small = np.random.default_rng(0), cpu_target()
    space = space_of(spec, replace(small, memories=AVX2.memories))
    assert_trees_agree(space, rng)
    assert_kernels_are_right(space, rng, 6)
    default = space.default
    plain = {name: 1 if name.endswith("prefetch") else v for name, v in default.decisions.items()}
    without = replace(default, values=tuple(plain.values()))
    assert ["(prefetching)" in str(c.tree) for c in (default, without)] == [True, False]
    assert default.key != without.key


def test_a_packed_vector_whose_first_lanes_lie_before_the_edge(compiler):
    space = space_of("conv2d_grad_input:h=13,w=6,ci=1,co=16,stride=3")
    packing = tuple(sketch for sketch in space.sketches if "packed_columns" in sketch.name)
    assert_kernels_are_right(replace(space, sketches=packing), np.random.default_rng(0), 2)
