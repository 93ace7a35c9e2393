"""ONNX's recurrent layers, as compiled kernels, beside ONNX Runtime."""

import numpy as np
import pytest

import tuner
from nltsp import InputError
from nltsp.ir.dtype import DType
from tests.support.graphs import Compiler
from tests.support.networks import model_of, saved
from tests.support.packages import in_torch
from tests.support.runs import normal
from tuner.graph.layers import layers_of
from tuner.graph.opaque import program_of
from tuner.graph.passes.precision import lowered
from tuner.importers.files import read_network
from tuner.workloads.workload import Irregular

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(kind, direction, hidden, batch, steps=6, has_rest=True, more=""):
    count, units = 1 + (direction == "bidirectional"), GATES[kind] * hidden
    states = ["h", "c"][: 1 + (kind == "LSTM")]
    inputs = "".join(f", float[{count},{batch},{hidden}] {s}" for s in states) * has_rest
    operands = f", b, , {', '.join(states)}" * has_rest
    results = ", ".join(["y", *(f"last_{s}" for s in states)])
    settings = f'hidden_size={hidden}, direction="{direction}"{more}'
    settings += ", linear_before_reset=1" * (kind == "GRU" and not more)
    outputs = results.replace(", ", ", float[] ")
    text = f"""(float[{steps},{batch},9] x{inputs}) => (float[] {outputs}) {{
        {results} = {kind}<{settings}>(x, w, r{operands})
    }}"""
    weights = {"w": (count, units, 9), "r": normal(count, units, hidden) / hidden**0.5}
    return saved(model_of(text, b=(count, 2 * units), **weights))


@pytest.mark.parametrize(
    "settings",
    [
        ("LSTM", "bidirectional", 70, 1),
        ("LSTM", "forward", 5, 4, 1, False),
        ("GRU", "reverse", 33, 2),
        ("GRU", "bidirectional", 80, 7),
        ("RNN", "bidirectional", 20, 3, 6, False),
    ],
)
def test_each_kind_on_the_cpu_and_in_torch(settings, compiler, tmp_path):
    original = read_network(layer(*settings), None, None, 0, 1)
    runs = Compiler(tmp_path)(original.graph), in_torch(original.graph, "cuda")
    for scale in (1, 100):
        inputs = [original.examples[0] * scale, *original.examples[1:]]
        for run in runs:
            for ours, right in zip(run(*inputs), original.run(*inputs), strict=True):
                np.testing.assert_allclose(ours, right, atol=1e-4, strict=True)


def test_any_length_and_batch_as_one_network_with_a_header(compiler, warm_workers, tmp_path):
    path, shapes = layer("LSTM", "bidirectional", 64, "batch", "steps"), "steps=1..50,batch=1..4"
    network = tuner.autotune(path, input_shape=shapes, trials=0, store=None, out="run")
    peer = read_network(path, shapes, None, 0, 1)
    assert (tmp_path / "run/nltsp.h").exists()
    for steps, batch in ((1, 1), (200, 2), (7, 11)):
        inputs = normal(steps, batch, 9), normal(2, batch, 64), -normal(2, batch, 64)
        for ours, right in zip(network(*inputs), peer.run(*inputs), strict=True):
            np.testing.assert_allclose(ours, right, atol=1e-4, strict=True)


def test_bfloat16_leaves_the_layers_product_exact():
    graph = read_network(layer("RNN", "forward", 20, 3), None, None, 0, 1).graph
    assert lowered(graph, DType.BFLOAT16) is None


def test_the_kernel_for_wide_vectors_takes_the_same_sizes():
    path = layer("GRU", "forward", 20, "batch", "steps")
    graph = read_network(path, "steps=1..9,batch=1..8", None, 0, 1).graph
    functions = (each.task.algorithm for each in layers_of(graph))
    (steps,) = (each for each in functions if isinstance(each, Irregular))
    assert program_of(steps, 64).signature == program_of(steps).signature
    assert program_of(steps, 64) != program_of(steps)


@pytest.mark.parametrize(
    ("kind", "more"),
    [("LSTM", ", clip=1.0"), ("RNN", ', activations=["Relu"]'), ("GRU", ", linear_before_reset=0")],
)
def test_an_unusual_one_is_not_read(kind, more):
    with pytest.raises(InputError, match=f"unusual {more[2:].partition('=')[0]}"):
        read_network(layer(kind, "forward", 4, 1, more=more), None, None, 0, 1)
