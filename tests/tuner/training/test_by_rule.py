"""Training reads ATen's operators by the importers' rules, on strided views and unrounded."""

import itertools

import pytest
import torch
from torch.nn import functional

from tests.support.random_steps import Passes, Step
from tests.tuner.training.test_fused_values import HARD, passes_on, results_of
from tuner.importers.aten.operators import pointwise
from tuner.training.kernels.decomposer import Decomposer
from tuner.training.kernels.formulas import FORMULAS
from tuner.training.recording.recorder import Recorder, without_data


def obstacles(function, dtype):
    """Of each operator of the function's forward and backward pass."""
    free = itertools.count()
    with without_data():
        x = torch.empty(4, 8, dtype=dtype, requires_grad=dtype.is_floating_point)
        with Recorder(free) as recorder:
            recorder.declare(x)
            if (y := function(x)).requires_grad:
                torch.autograd.grad(y.sum(), x)
    decomposer = Decomposer(free)
    return [decomposer.obstacle(op) for op in recorder.ops]


FUNCTIONS = {
    **{name: getattr(functional, name) for name in ("silu", "mish", "hardswish", "leaky_relu")},
    "sign": torch.sign,
    "isnan": lambda x: x.masked_fill(x.isnan(), 1),
    "fmax": lambda x: x.fmax(x * -2),
    "power of 2": lambda x: 2**x,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_rule_gives_eagers_values_on_hard_inputs(function):
    assert not any(obstacles(function, torch.float32))
    passes = passes_on(lambda d: function(d.floats(16)), HARD)
    ours, right = results_of(passes)[0], passes.eager(torch.float32)[0]
    torch.testing.assert_close(ours, right, rtol=1e-5, atol=1e-37, equal_nan=True)


VIEWS = {
    "a reshape of a transpose": lambda d: functional.group_norm(
        d.floats(3, 5, 4, 6).permute(0, 3, 1, 2), 2, d.floats(12)[::2], d.floats(6)
    ),
    "a slice and a broadcast": lambda d: (d.floats(6, 9)[1::2, 2:].t() - d.floats(7, 1)).softmax(0),
    "a sum of repeats": lambda d: d.floats(5, 1).expand(5, 7).mean(1),
    "a copy and a fill": lambda d: d.floats(4, 3).clone().copy_(d.floats(3)) * d.floats(3).sum(),
}


@pytest.mark.parametrize("function", VIEWS.values(), ids=VIEWS)
def test_a_rule_reads_strided_views(function):
    passes = Passes(Step(function))
    passes.check(passes.calls())


def test_a_rule_does_not_round_to_half_precision_between_operators():
    passes = passes_on(lambda d: ((d.floats(2).bfloat16() + 256) - 256) * 1, [0.25, 0.5])
    assert results_of(passes)[0].tolist() == [0.25, 0.5]


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [
        (torch.floor, torch.float16, "takes more than those"),
        (torch.tan, torch.float32, "takes more than those"),
        (lambda x: x.cumsum(1), torch.float32, "scan"),
        (lambda x: x + 1, torch.int64, "integers"),
        (lambda x: x.amax(1), torch.int32, "integers"),
        (lambda x: (x > 0).sum(), torch.float32, "integers"),
        (lambda x: x < x.t()[:, :1].t(), torch.int64, "may not tell apart"),
    ],
)
def test_what_a_kernel_cannot_compute_stays_eager(function, dtype, reason):
    assert any(reason in each for each in obstacles(function, dtype))


def test_only_gelu_has_both_a_pointwise_rule_and_a_formula():
    assert FORMULAS.keys() & pointwise.RULES.keys() == {"gelu"}
