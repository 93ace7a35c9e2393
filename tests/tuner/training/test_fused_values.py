"""A fused step gives eager's values on hard inputs, and raises where eager does."""

import math
import os
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import tuner
from nltsp import InputError
from tests.support.random_steps import Passes, Step
from tests.tuner.training.test_fused_package import exported
from tuner.training.candidates import candidates_of
from tuner.training.kernels.fused_kernel import FusedKernel

NAN, INF = math.nan, math.inf
HARD = [NAN, INF, -INF, 0, 0, 1, 1, -1, 0.5, 1e-8, -1e-8, 30, -30, 100, -100, 1e4]


def passes_on(function, *values):
    """A function of a `Draw` is recorded on harmless tensors, which then take these values."""
    passes = Passes(step := Step(function))
    with torch.no_grad():
        for at, each in enumerate(values):
            getattr(step, f"t{at}").copy_(torch.as_tensor(each))
    return passes


def results_of(passes):
    calls = passes.calls()
    assert any(isinstance(call, FusedKernel) for call in calls)
    return passes.computed(calls)


FUNCTIONS = [torch.expm1, torch.log1p, torch.tanh, torch.relu, torch.sigmoid, functional.softplus]
FUNCTIONS += [functional.elu, lambda x: x.clamp(-1, 1), lambda x: x.maximum(x.flip(0))]
FUNCTIONS += [lambda x: x.view(8, 2).amax(1), lambda x: x.view(8, 2).amin(1)]
FUNCTIONS += [lambda x: x.view(8, 2).logsumexp(1), lambda x: torch.lerp(x, x * 0 + 1e-9, 1.0)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_nans_infinities_ties_and_small_values_are_eagers(function):
    passes = passes_on(lambda d: function(d.floats(16)), HARD)
    (ours, our_gradient), (right, gradient) = results_of(passes), passes.eager(torch.float32)
    torch.testing.assert_close(ours, right, rtol=1e-5, atol=1e-37, equal_nan=True)
    # At a NaN, eager's own gradient of ELU differs between its vector loop and its scalar tail.
    first = 1 if function is functional.elu else 0
    torch.testing.assert_close(our_gradient[first:], gradient[first:], equal_nan=True)


def test_norms_keep_their_digits_beside_an_offset_and_an_outlier():
    x = torch.randn(8, 2, 4096, generator=torch.Generator().manual_seed(0)) + 2000
    x[0, 1, 0], x[1, 0] = 0, 1000.1

    def norms(draw):
        x = draw.floats(8, 2, 4096)
        return [x[:, 1:].var((0, 2)), functional.layer_norm(x, [4096])]

    passes = passes_on(norms, x)
    (variance, rows, _), right = results_of(passes), passes.eager(torch.float64)
    torch.testing.assert_close(variance.double(), right[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(rows.double(), right[1], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("values", "test"),
    [
        (torch.tensor([0.1, 0.2]).half(), lambda x: x == 0.1),
        (torch.tensor([0.1, 0.2]).bfloat16(), lambda x: x > 0.1),
        (torch.tensor([255, 1], dtype=torch.uint8), lambda x: x == -1),
        (torch.tensor([2**40 + 1, 2**40]), lambda x: x == 2**40),
    ],
)
def test_a_comparison_is_made_in_its_operands_type(values, test):
    passes = Passes(Step(lambda d: d.floats(2) * test(d._held(lambda **_: values))))
    assert (results_of(passes)[0] != 0).tolist() == test(values).tolist()


def test_what_hangs_on_rounding_to_half_precision_stays_eager():
    def step(draw):
        x = draw.floats(4, 8)
        scores = (x - x.bfloat16()).bfloat16() * 3
        return x * (scores >= scores.topk(2)[0][:, -1:])

    passes = Passes(Step(step))
    found = candidates_of(passes.graph.ops, passes._decomposer, {})
    assert [each.ops[0].word for each in found if each.reason] == ["_to_copy", "topk", "ge"]


def asserted(draw):
    torch._assert_async((x := draw.floats(2)).sum() < 50)
    return x * 2


@pytest.mark.parametrize(
    ("function", "values", "message"),
    [
        (lambda d: functional.one_hot(d.integers(6, 2), 6) * d.floats(6), [1, 6], "num_classes"),
        (
            lambda d: functional.binary_cross_entropy(
                target=d.truths(2) * d.positives(2) / 2, input=d.floats(2).sigmoid()
            ),
            ([True, True], [1, 5]),
            "target should be between 0 and 1",
        ),
        (asserted, [1, 99], "nonzero value"),
    ],
)
def test_what_eager_refuses_is_refused(function, values, message):
    passes = passes_on(function, *values if isinstance(values, tuple) else [values])
    with pytest.raises(RuntimeError, match=message):
        results_of(passes)


class Scaled(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * float(self.gain())


def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), Scaled(lambda: os.getenv("GAIN", "1")))
    inputs = torch.randn(3, 4, requires_grad=True), torch.tensor([0, 5, 2])
    return model, inputs, functional.cross_entropy


@pytest.fixture(scope="module")
def package(ascend_tools, cheap_launches, warm_workers, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield exported(classifier(), tmp_path_factory.mktemp("classifier"), patch)[0]


def test_a_label_outside_the_classes_is_an_error_unless_it_is_ignored(package):
    model, (x, _), loss = classifier()
    step, ignoring = package.step(model, loss), torch.tensor([0, -100, 2])
    torch.testing.assert_close(step(x, ignoring), loss(model(x), ignoring))
    for label in (99, 6, -1, 2**32 + 1, 2**32 - 100):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            step(x, torch.tensor([0, label, 2]))
    assert step.calls == 6


def test_a_gradient_of_a_gradient_is_an_error(package):
    model, (x, labels), loss = classifier()
    value = package.step(model, loss)(x, labels)
    (slope,) = torch.autograd.grad(value, x, create_graph=True)
    torch.testing.assert_close(slope, *torch.autograd.grad(loss(model(x), labels), x))
    with pytest.raises(RuntimeError, match="no gradients of gradients"):
        torch.autograd.grad(value + slope.square().sum(), model[0].weight)


def test_a_change_in_the_environment_is_noticed(package, monkeypatch):
    model, inputs, loss = classifier()
    monkeypatch.setenv("GAIN", "1.01")
    with pytest.warns(UserWarning, match="`GAIN` is no longer what it was"):
        assert package.step(model, loss)(*inputs) == loss(model(inputs[0]), inputs[1])


@pytest.mark.parametrize(
    ("gain", "message"),
    [(lambda: time.time() % 1, "reads the clock"), (lambda: Path("g").read_text(), "opens a file")],
)
def test_a_step_that_reads_the_clock_or_a_file_is_refused(gain, message):
    Path("g").write_text("2")
    with pytest.raises(InputError, match=message):
        tuner.fuse_step(Scaled(gain), (torch.randn(3, requires_grad=True),), store=None)


class Penalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(4)

    def forward(self, x):
        y = self.norm(x).sum()
        return y + torch.autograd.grad(y, x, create_graph=True)[0]


def test_a_second_gradient_inside_the_step_is_not_dropped():
    with pytest.raises(InputError, match="create_graph=True"):
        tuner.fuse_step(Penalised(), (torch.randn(3, 4, requires_grad=True),), store=None)
