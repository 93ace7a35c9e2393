"""An expression that reuses its parts costs as much as it has distinct nodes."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from nltsp.codegen.sharing import shared
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.index import Index
from nltsp.ir.validate import algorithm_faults, nest_faults, stage_faults
from nltsp.ir.values.nodes import Apply, Buffer, Const, Select, apply
from nltsp.ir.values.queries import loads, occurrences, walk
from nltsp.ir.values.rewriting import substitute
from tests.support.programs import AVX2, space_of
from tuner.backends.targets import resolve_target
from tuner.graph.evaluate import evaluate
from tuner.workloads.in_torch import stage_by_stage
from tuner.workloads.spec import OPERATORS

X, (AXIS,) = Buffer.of("x", "float32", 8), axes(i=8)
ELEMENT, ZERO = X.at(AXIS.var), Const(0, "float32")


def chain(length, x=ELEMENT):
    for _ in range(length):
        x = apply("mul", x, apply("sigmoid", x))
    return x


def test_a_long_chain_is_walked_compared_rewritten_and_pickled():
    value = chain(3000)
    assert len(walk(value)) == len(occurrences(value)) == 6001 and loads(value) == [ELEMENT]
    assert value == chain(3000) != chain(3000, X.at(0)) and hash(value) == hash(chain(3000))
    assert substitute(value, {"i": Index()}) == chain(3000, X.at(0))
    copy = pickle.loads(pickle.dumps(value))
    assert copy == value and copy.args[0] is copy.args[1].args[0]
    assert len(repr(value)) < 100 * 6001


def test_numpy_and_torch_compute_a_long_chain():
    import torch

    stage, x = Stage.of("y", (AXIS,), chain(60)), np.linspace(-3, 30, 8, dtype="f4")
    right = torch.from_numpy(x)
    for _ in range(60):
        right = torch.nn.functional.silu(right)
    in_torch = stage_by_stage(Algorithm("direct", (X,), (stage.buffer,), (stage,)))
    for ours in (evaluate(stage, {"x": x}), in_torch(torch.from_numpy(x))()):
        np.testing.assert_allclose(ours, right, 1e-4)


def test_a_short_formula_counts_each_use_as_the_models_were_taught():
    assert occurrences(chain(2)).count(ELEMENT) == 4


def test_a_misspelt_operation_gets_a_suggestion():
    with pytest.raises(InputError, match=r"unknown operation 'sigmod'\. Did you mean 'sigmoid'"):
        apply("sigmod", Const(1, "float32"))


def test_constants_are_one_node_only_if_they_act_alike():
    assert Const(0.0, "float32") == ZERO != Const(-0.0, "float32")
    assert len({Const(float("nan"), "float32") for _ in range(2)}) == 1


def test_nothing_is_hoisted_out_of_one_side_of_a_selection():
    inner, guards = chain(1), (AXIS.var - 1,)
    square = apply("mul", inner, inner)
    assert shared(square, ()) == [inner] and shared(square, {inner}) == []
    assert shared(Select(guards, square, ZERO), ()) == []
    assert shared(Select(guards, square, apply("exp", inner)), ()) == [inner]
    assert shared(apply("add", Select(guards, square, ZERO), inner), ()) == [inner]


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (Apply("swish", (ELEMENT,), "float32"), "`swish` is not an operation"),
        (apply("add", ELEMENT), "`add` takes 2 operands, and gets 1"),
        (apply("add", Const(1, "int32"), ELEMENT), "and gets int32, float32"),
        (apply("exp", Const(1, "int32")), "`exp` takes floats"),
        (Apply("lt", (ELEMENT, ZERO), "float32"), "`lt` gives bool"),
        (Select((), ELEMENT, Const(0, "int32")), "selects between float32 and int32"),
        (X.at(0, 0), "x has 1 dimensions, and gets 2 indices"),
        (X.at(Index.of("j")), "nothing gives j a value"),
        (replace(X, name="z").at(0), "z is read before it is written"),
        (replace(X, dtype="int32").at(0), "x is float32, and is read as int32"),
    ],
)
def test_the_validator_names_a_fault(value, fault):
    stage = Stage.of("y", (AXIS,), value)
    (found,) = algorithm_faults(Algorithm("direct", (X,), (stage.buffer,), (stage,)))
    assert fault in found


def test_the_validator_finds_the_faults_of_a_nest():
    sketch = space_of("matmul").sketches[0]
    assert any("nothing gives" in fault for fault in nest_faults(sketch.nest))
    program = sketch.default.program
    assert "is read before" in next(nest_faults(replace(program, inputs=())))
    assert "is never written" in next(nest_faults(replace(program, body=())))
    assert not any(stage_faults(Stage.of("y", (AXIS,), chain(3000))))


@pytest.mark.parametrize("chip", ["", "cuda:sm_80", "ascend:910B3"])
def test_every_sketch_is_valid(chip):
    target = resolve_target(chip) if chip else AVX2
    for spec in [*OPERATORS, "matmul:dtype=float16,bias=1,act=gelu"]:
        try:
            sketches = space_of(spec, target).sketches
        except InputError as refusal:
            assert "Ascend kernels cannot" in str(refusal)
            continue
        for sketch in sketches:
            holes = [hole.name for hole in sketch.holes]
            faults = [*algorithm_faults(sketch.algorithm), *nest_faults(sketch.nest, holes)]
            assert not faults, (spec, sketch.name)
