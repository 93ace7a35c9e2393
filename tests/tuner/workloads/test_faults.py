"""The mistakes that are made in a new operator are named, before anything is built."""

import re

import numpy as np
import pytest

from nltsp.errors import TuningError
from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer, Const, apply
from nltsp.runtime.arrays import Tensor
from tuner.workloads.in_torch import InTorch
from tuner.workloads.reference import problem
from tuner.workloads.spec import OPERATORS, parse_spec
from tuner.workloads.workload import Operator

X, W = Buffer.of("x", DType.FLOAT32, 3, 5), Buffer.of("w", DType.FLOAT32, 5)
ROW, COLUMN = axes(m=3, n=5)
M, N = ROW.var, COLUMN.var


def scaled_rows(inputs, rows):
    return inputs[0][rows].astype(np.float64) * inputs[1]


@pytest.fixture
def scaled(monkeypatch):
    """Defines x * w as an operator, with any of its parts replaced, and returns its workload."""

    def parsed(element=None, rows=scaled_rows, given=(X, W), weights=("w",)):
        y = Stage.of("y", (ROW, COLUMN), apply("mul", element or X.at(M, N), W.at(N)))
        definition = (
            Algorithm("direct", (X, W), (y.buffer,), (y,), frozenset(weights)),
            problem([*map(Tensor.of, given)], Tensor.of(y.buffer), 15, rows),
            InTorch(("x", "w"), "x * w"),
        )
        operator = Operator("scaled", {}, lambda dtype: definition, "x [3,5], w [5]")
        monkeypatch.setitem(OPERATORS, "scaled", operator)
        return parse_spec("scaled")

    return parsed


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"element": X.at(N)}, "x has 2 dimensions, and gets 1 indices"),
        ({"element": X.at(N, M)}, "y reads x[n, m], where n runs from 0 to 4 in a dimension of 3"),
        ({"element": X.at(M, N - 1)}, "runs from -1 to 3 in a dimension of 5"),
        ({"element": X.at(M, "k")}, "nothing gives k a value"),
        ({"element": Const(2, DType.FLOAT64)}, "gets float64, float32"),
        ({"element": Buffer.of("z", X.dtype, 3).at(M)}, "z is read before it is written"),
        ({"given": (W, X)}, "its problem has w (5 of float32), x (15 of float32)"),
        ({"weights": ("x",)}, "its weights are not its last inputs"),
        ({"rows": lambda inputs, rows: rows}, "its reference is a lambda"),
    ],
)
def test_a_wrong_definition_is_refused_with_its_cause(mistake, message, scaled):
    assert scaled().spec == "scaled:dtype=float32"
    with pytest.raises(TuningError, match=f"scaled is defined wrongly: .*{re.escape(message)}"):
        scaled(**mistake)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([np.ones((3, 5))], "reference raised IndexError"),
        ([np.ones((3, 4)), np.ones(4)], "reference gave shape (3, 4), not (3, 5)"),
    ],
)
def test_a_reference_that_fails_is_named(inputs, message, scaled):
    with pytest.raises(ValueError, match=re.escape(message)):
        scaled().problem.reference(inputs)
