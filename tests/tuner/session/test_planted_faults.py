"""The product's own check catches each planted fault, and passes the same networks without."""

from functools import cache

import numpy as np
import pytest
import torch
from torch.nn import functional

import tuner
from measure.cpu.builders import Builders
from nltsp import TuningError
from nltsp.ir.values.nodes import Const, apply
from tests.support import planted
from tests.support.planted import compared, in_graph, in_program, number, operation, through
from tests.support.runs import normal
from tuner.graph.layers import layers_of

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")


def weights(*shape):
    return torch.from_numpy(normal(*shape) / 4)


def floats(*shape, dtype=torch.float32):
    return weights(*shape).to(dtype)


def zeros(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype)


W, V, FILTERS, TABLE = weights(37, 16), weights(16, 10), weights(4, 3, 3, 3), weights(300, 8)
IS_MASKED = torch.arange(16) > 2
# Each has harmless examples, as a user's has.
NETWORKS = {
    "conv": (lambda x: functional.conv2d(x, FILTERS, padding=1), floats(1, 3, 7, 7)),
    "pool": (lambda x: functional.max_pool2d(x, 3, 2, 1), floats(1, 8, 6, 6)),
    "rows": (lambda x: functional.pad(x.expand(4, 16), (0, 0, 0, 4)), floats(16)),
    "dense": (lambda x: x @ W, floats(5, 37)),
    "two layers": (lambda x: (x @ W).relu() @ V, floats(5, 37)),
    "classifier": (lambda x: ((x @ W).tanh() @ V).argmax(1), floats(1, 37)),
    "masked": (lambda x: (x * 3 + 0.25).masked_fill(IS_MASKED, -1e9), floats(4, 16)),
    "norm": (lambda x: functional.layer_norm(x, (24,)), floats(8, 24)),
    "softmax": (lambda x: x.softmax(1), floats(8, 24)),
    "peak": (lambda x: x.amax(1), floats(16, 8)),
    "argmax": (lambda x: x.argmax(1), floats(16, 24)),
    "half mean": (lambda x: x.mean((1, 2)), floats(2, 56, 56, dtype=torch.float16).abs()),
    "round": (torch.round, floats(64)),
    "threshold": (lambda x: x >= 1, floats(64)),
    "logarithms": (lambda x: (x.log() * 3).sum(), floats(64)),
    "lookup": (lambda ids: functional.embedding(ids, TABLE), zeros(12)),
    "integers": (lambda a: a * 3 + 1, zeros(64)),
    "quotient": (lambda a: a // 13, zeros(64)),
    "no numbers": (lambda x: ((-1 - x * x) @ W.abs() @ V.abs()).log(), floats(5, 37)),
    "pixels": (lambda a: a.float() / 255, zeros(64, dtype=torch.uint8)),
}

IN_LOWERING = {
    "padding one too wide": ("conv", in_graph(planted.padding_one_too_wide)),
    "a maximum that drops NaN": ("two layers", in_graph(planted.max_that_drops_nan)),
    "a small term beside a mask": ("masked", in_graph(number(0.25, 0.3))),
    "variance from the mean of squares": (
        "norm",
        in_graph(operation("mul", planted.mean_of_squares)),
    ),
    "an index checked in 32 bits": ("lookup", in_graph(through("int32", "int64"))),
    "halves rounded away from zero": ("round", in_graph(planted.rounding_away_from_zero)),
    "weights 1% off before an argmax": ("classifier", planted.constants(lambda w: w * 1.01)),
    "a wrong factor where noise gives NaN": ("logarithms", in_graph(number(3, 2))),
    "a pool padded with zeros": ("pool", in_graph(number(-np.inf, 0))),
    "a pool padded with a finite number": ("pool", in_graph(planted.finite_identity)),
    "no epsilon": ("norm", in_graph(number(1e-5, 0))),
    "a softmax that is not shifted": ("softmax", in_graph(operation("exp", planted.unshifted_exp))),
    "the last of equal maxima": ("argmax", planted.last_of_ties),
    "a strict comparison": ("threshold", in_graph(operation("ge", lambda *a: compared("gt", *a)))),
    "a total that passes through half": ("half mean", in_graph(through("float16", "float32"))),
    "64-bit integers in 32": ("integers", in_graph(through("int32", "int64"))),
    "unsigned bytes read as signed": (
        "pixels",
        in_graph(operation("cast", lambda x: planted.cast(planted.cast(x, "int8"), "float32"))),
    ),
    "a table's last row lost": (
        "lookup",
        planted.constants(lambda table: np.concatenate([table[:-1], table[-2:-1]])),
    ),
}
IN_CODE_GENERATION = {
    "a missed tail": ("dense", planted.unwritten_last_element),
    "a dropped guard": ("rows", in_program(planted.dropped_guard)),
    "a sum one term short": ("dense", planted.short_loop(37)),
    "a narrow accumulator": ("dense", planted.sums_in("bfloat16")),
    "an accumulator that is not cleared": ("dense", planted.totals_that_start_at(0.02)),
    "a finite identity": ("peak", in_program(planted.finite_identity)),
    "a maximum that drops NaN": ("two layers", in_program(planted.max_that_drops_nan)),
    "halves rounded away from zero": ("round", in_program(planted.rounding_away_from_zero)),
    "swapped operands": ("norm", in_program(operation("sub", lambda a, b: apply("sub", b, a)))),
    "integers loaded in 32 bits": ("quotient", in_program(through("int32", "int64"))),
    "an exponential that saturates early": (
        "softmax",
        in_program(operation("exp", lambda x: apply("exp", apply("max", x, Const(-6, x.dtype))))),
    ),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def path_of(name):
        function, example = NETWORKS[name]
        module = type("Network", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
        path = tmp_path_factory.mktemp("planted") / "net.pt2"
        torch.export.save(torch.export.export(module, (example,)), path)
        return path

    return path_of


def tuned(path):
    return tuner.autotune(path, trials=0, out="run", store=None, threads=1)


def complaint(path):
    with pytest.raises(TuningError, match="the tuned network") as caught:
        tuned(path)
    return str(caught.value)


@pytest.mark.sweep
@pytest.mark.parametrize("fault", IN_LOWERING)
def test_a_fault_in_lowering_is_caught(fault, exported, monkeypatch):
    network, plant = IN_LOWERING[fault]
    monkeypatch.setattr(
        "tuner.session.network.part.layers_of", lambda graph, _: layers_of(plant(graph))
    )
    assert "its kernel" not in complaint(exported(network))


@pytest.mark.sweep
@pytest.mark.parametrize("fault", IN_CODE_GENERATION)
def test_a_fault_in_code_generation_is_caught(fault, exported, monkeypatch):
    """Only the network's library has it, so that no task's own trial can be what finds it."""
    (network, plant), compiled = IN_CODE_GENERATION[fault], Builders.compiled
    monkeypatch.setattr(
        Builders, "compiled", lambda self, each: compiled(self, [*map(plant, each)])
    )
    assert "its kernel is wrong" in complaint(exported(network))


@pytest.mark.slow
@pytest.mark.parametrize("network", [name for name in NETWORKS if name != "no numbers"])
def test_without_a_fault_each_network_passes(network, exported):
    function, example = NETWORKS[network]
    torch.testing.assert_close(tuned(exported(network))(example), function(example), equal_nan=True)


def test_the_first_layer_that_differs_is_named(exported, monkeypatch):
    plant = planted.constants(lambda w: w * 1.01 if w.shape == V.shape else w)
    monkeypatch.setattr(
        "tuner.session.network.part.layers_of", lambda graph, _: layers_of(plant(graph))
    )
    said = complaint(exported("two layers"))
    assert "over 16, layer 2 of 2): the operator was imported wrongly" in said


def test_a_network_that_gives_only_nan_is_no_pass(exported):
    with pytest.raises(TuningError, match="all NaN on every input"):
        tuned(exported("no numbers"))
