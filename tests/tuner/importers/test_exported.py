"""A `.pt2` file computes what PyTorch does, on the inputs where compilers are known to differ."""

import os
import subprocess
import sys
from dataclasses import dataclass
from math import inf, nan
from pathlib import Path

import pytest
import torch
from torch import nn, tensor
from torch.nn import functional

import tuner
from nltsp import InputError
from nltsp.runtime.torch_arrays import array_of, tensor_of
from tests.support.graphs import Compiler
from tuner.graph.layers import layers_of
from tuner.importers.files import read_network


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture(scope="module")
def compiled(compiler, tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("kernels"))


def graph_of(function, *inputs):
    """It is saved with zeros, which show nothing."""
    harmless = tuple(map(torch.zeros_like, inputs))
    torch.export.save(torch.export.export(Calling(function).eval(), harmless), "net.pt2")
    with torch.autocast("cpu"):  # The caller's modes must not matter.
        return read_network(Path("net.pt2"), None, None, 0, 1).graph


def zeroed(t):
    t = t.clone()
    t[t > 10] = 0
    return t


def dense(rows, columns):
    layer = nn.Linear(rows, columns)
    nn.init.ones_(layer.weight)
    return layer


IDS, MAP = tensor([3, 7, -1, -1]), torch.full((1, 2, 56, 56), 25.0, dtype=torch.float16)
CASES = {
    "constants": (lambda ids: (ids == -1, ids == 3), IDS, [0, 0, 1, 1, 1, 0, 0, 0]),
    "group norm": (
        nn.GroupNorm(1, 1),
        torch.arange(80000.0, 80004).view(1, 1, 4),
        [-1.3416, -0.4472, 0.4472, 1.3416],
    ),
    "a constant row": (nn.LayerNorm(768), torch.full((1, 768), 1000.1), [0] * 768),
    "instance norm": (
        lambda x: functional.instance_norm(x)[0, 0, 0, :2],
        tensor([199.0, 201]).repeat(1, 1, 224, 112),
        [-1, 1],
    ),
    "half sums": (
        lambda x: (
            functional.adaptive_avg_pool2d(x, 1),
            x.mean(),
            (x * tensor([0, 1]).repeat(28)).var(),
        ),
        MAP,
        [25, 25, 25, 156.25],
    ),
    "cumsum": (lambda x: x.cumsum(0), tensor([250, 10, 1], dtype=torch.uint8), [250, 260, 261]),
    "cumsum of bools": (lambda x: x.cumsum(0), tensor([True, False, True]), [1, 1, 2]),
    "prod": (torch.prod, tensor([70000, 70000], dtype=torch.int32), [4900000000]),
    "any": (lambda x: x.any(1), tensor([[0, -3, 0]]), [1]),
    "near zero": (lambda x: (x.expm1(), x.log1p()), tensor([1e-8]), [1e-8, 1e-8]),
    "a NaN feature": (
        nn.Sequential(dense(2, 3), nn.ReLU(), dense(3, 1)),
        tensor([[nan, 1]]),
        [nan],
    ),
    "a NaN": (lambda x: (x.clamp(0, 1), x.amax(), x.sign()), tensor([nan, 2]), [nan, 1, nan, 0, 1]),
    "all masked": (
        lambda x: (x.argmax(-1), functional.max_pool1d(x, 3, 2, 1)),
        torch.full((1, 4), -inf),
        [0, -inf, -inf],
    ),
    "as_strided": (
        lambda t: torch.as_strided(t * 2, (4,), (1,)) + 1,
        tensor([[0.0, 1], [2, 3]]).T,
        [1, 3, 5, 7],
    ),
    "a rounded constant": (lambda x: x + tensor(2.5).round(), tensor([0.0]), [2]),
    "max with its index": (lambda x: tuple(x.max(1)), tensor([[1.0, 4, 4]]), [4, 1]),
    "a masked write": (zeroed, tensor([3.0, 11]), [3, 0]),
    "integers": (lambda x: (x // 13, x.clamp(min=0)), tensor([-14, 27]), [-2, 2, 0, 27]),
    "isfinite": (torch.isfinite, tensor([1, inf, nan]), [1, 0, 0]),
    "a large term": (
        lambda x: (x @ torch.eye(2) - tensor([1e6, 1e6])) / tensor([3.0, 3]),
        tensor([[1e6 + 1, 1e6 + 2]]),
        [1 / 3, 2 / 3],
    ),
    "a whole quotient": (lambda x: (x / tensor([41.0, 47])).floor(), tensor([41.0, 47]), [1, 1]),
    "bfloat16 layer norm": (
        nn.LayerNorm(2).bfloat16(),
        tensor([[200, 202]], dtype=torch.bfloat16),
        [-1, 1],
    ),
    "a scalar between stages": (lambda x: x / x.abs().max().exp(), torch.ones(2, 2), [0.36788] * 4),
}


@pytest.mark.parametrize("name", CASES)
def test_the_right_values(compiled, name):
    function, x, right = CASES[name]
    results = compiled(graph_of(function, x))(array_of(x))
    ours = torch.cat([tensor_of(each).double().flatten() for each in results])
    torch.testing.assert_close(ours, tensor(right).double(), rtol=2e-4, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "index"),
    [
        (functional.cross_entropy, 99),
        (functional.cross_entropy, -1),
        (lambda x, at: x.gather(1, at[:, None]), 6),
        (lambda x, at: functional.embedding(at, x), 2**32 + 1),
        (lambda x, at: x.index_add(0, at, x), -1),
        (lambda x, at: x * functional.one_hot(at, 6), 6),
        (lambda x, at: x[at], -3),
    ],
)
def test_an_index_out_of_range_is_an_error(compiled, function, index):
    x, inside = torch.randn(2, 6), tensor([1, 0])
    run = compiled(graph_of(function, x, inside))
    torch.testing.assert_close(tensor_of(*run(x.numpy(), inside.numpy())), function(x, inside))
    with pytest.raises(InputError, match="an index outside"):
        run(x.numpy(), tensor([1, index]).numpy())


def test_two_lookups_of_one_layer_are_both_checked(compiler):
    x, at = torch.randn(3, 3), tensor([0])
    torch.export.save(
        torch.export.export(Calling(lambda x, i, j: x[i, j]), (x, at, at + 1)), "n.pt2"
    )
    network = tuner.autotune("n.pt2", trials=0, store=None)
    for pair in ((at + 3, at), (at, at + 3)):
        with pytest.raises(InputError, match="an index outside"):
            network(x, *pair)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sort()[0] + x.median(), r"no kernel for aten.sort.*Nor are aten.median"),
        (lambda x: x + torch.rand_like(x), "it is random"),
        (lambda x: x + torch.randn(4), "it is random"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x.add_(1), "changes its input"),
        (lambda x: x * x[0].item(), "into a Python number"),
        (lambda x: functional.dropout(x), "until you call eval"),
        (torch.fft.fft, "complex64"),
    ],
)
def test_a_refusal_names_its_cause(function, message):
    with pytest.raises(InputError, match=message):
        graph_of(function, torch.ones(4))


def test_long_chains_are_built(compiled):
    def chain(x):
        for _ in range(30):
            x = functional.hardtanh(functional.gelu(torch.tanh(x * torch.sigmoid(x)))) + 0.5
        for _ in range(300):
            x = (x + 0.001) * 0.999
        return x

    x = torch.randn(40)
    graph = graph_of(chain, x)
    torch.testing.assert_close(tensor_of(*compiled(graph)(x.numpy())), chain(x))
    assert len(layers_of(graph)) < 60


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (4, 2), (1, 2), (5, 3), (2, 3)])
def test_a_transposed_convolution_spreads_a_nan_no_further(compiled, size, stride):
    layer, x = nn.ConvTranspose2d(3, 4, size, stride, size // 3, 1), torch.randn(2, 3, 5, 4)
    x[0, 1, 2, 2] = nan
    ours = tensor_of(*compiled(graph_of(layer, x))(x.numpy()))
    torch.testing.assert_close(ours, layer(x), equal_nan=True)


def test_the_saved_example_serves_where_noise_is_outside_the_domain(compiler):
    table, x = nn.Embedding(10, 4), torch.rand(4, 8) * 9 + 3000
    module = Calling(lambda x: (table((x - 3000).long()), torch.log(x - 2000)))
    torch.export.save(torch.export.export(module, (x,)), "net.pt2")
    torch.testing.assert_close(tuner.autotune("net.pt2", trials=0, store=None)(x), module(x))


def test_a_recurrent_layer(compiled):
    layer, x = nn.LSTM(3, 4, bidirectional=True), torch.randn(3, 2, 3)
    run = compiled(graph_of(nn.Sequential(layer), x))
    torch.testing.assert_close(tensor_of(run(x.numpy())[0]), layer(x)[0])


@dataclass
class Scores:
    best: torch.Tensor


def test_the_class_of_the_outputs_need_not_be_known():
    torch.export.register_dataclass(Scores, serialized_type_name="elsewhere.Scores")
    graph_of(lambda x: Scores(x + 1), torch.ones(2))
    code = """if True:
        from pathlib import Path
        from tuner.importers.files import read_network
        original = read_network(Path("net.pt2"), None, None, 0, 1)
        print(original.run(original.examples[0] * 0))"""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment)
    assert (done.stdout, done.stderr) == (b"[array([1., 1.], dtype=float32)]\n", b"")


@pytest.mark.usefixtures("compiler", "warm_workers")
def test_a_mean_that_pytorch_makes_nan_of_an_infinity_is_no_reason_to_refuse():
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    module = Calling(lambda x: torch.var_mean(x, 0))
    torch.export.save(torch.export.export(module, (x,)), "net.pt2")
    network = tuner.autotune("net.pt2", trials=0, out="run", store=None)
    torch.testing.assert_close(network(x), module(x))
