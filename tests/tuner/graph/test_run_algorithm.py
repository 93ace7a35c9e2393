"""The evaluator writes into given arrays, at any strides and in chunks."""

from dataclasses import replace

import numpy as np
import pytest

from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer, apply, cast
from tuner.graph.evaluate import run_algorithm

BOTH = ROW, COLUMN = axes(m=7, n=5)


@pytest.mark.parametrize("chunk_elements", [1, 3, 12, 1000])
def test_an_update_in_place_reads_old_values_and_writes_by_strides(chunk_elements, monkeypatch):
    monkeypatch.setattr("tuner.graph.evaluate._CHUNK_ELEMENTS", chunk_elements)
    old = Buffer.of("old", DType.FLOAT32, 7, 5).at(ROW.var, COLUMN.var)
    total = Stage.of("total", (ROW,), old, (COLUMN,))
    new = Stage.of("new", BOTH, apply("sub", old, total.write))
    spaced = Buffer.of("spaced", DType.FLOAT32, 70).at(COLUMN.var * 14 + ROW.var * 2 + 1)
    stages = total, new, replace(new, write=spaced, value=old)
    algorithm = Algorithm("update", (old.buffer,), (new.buffer, spaced.buffer), stages)
    before = np.arange(35, dtype=np.float32).reshape(7, 5)
    state, copy = before.copy(), np.zeros((5, 7, 2), np.float32)
    run_algorithm(algorithm, {"old": state, "new": state, "spaced": copy})
    np.testing.assert_array_equal(state, before - before.sum(1, keepdims=True))
    np.testing.assert_array_equal(copy, np.stack([np.zeros((5, 7)), before.T], -1))


@pytest.mark.parametrize("stored", [np.float16, np.float32])
def test_half_precision_rounds_only_in_an_array_of_half_precision(stored):
    x = Buffer.of("x", DType.FLOAT16, 7)
    root = apply("sqrt", cast(x.at(ROW.var), DType.FLOAT32))
    y = Stage.of("y", (ROW,), cast(root, DType.FLOAT16))
    arrays = {"x": np.linspace(1, 2, 7).astype(stored), "y": np.zeros(7, stored)}
    run_algorithm(Algorithm("root", (x,), (y.buffer,), (y,)), arrays)
    right = np.sqrt(arrays["x"].astype(np.float32)).astype(stored)
    np.testing.assert_array_equal(arrays["y"], right)
