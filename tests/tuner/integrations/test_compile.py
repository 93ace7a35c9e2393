"""`torch.compile` gives what eager PyTorch gives, and leaves to it what it does better."""

import copy
import time
from math import inf
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nltsp.runtime.cpu.call import BoundPlan
from tests.support.compiling import compiled, kernel_calls
from tests.support.runs import records
from tuner.integrations.torch_compile import racing
from tuner.integrations.torch_compile.racing import loss

pytestmark = pytest.mark.usefixtures("builds")


@torch.library.custom_op("tests::softened", mutates_args=())
def softened(x: torch.Tensor) -> torch.Tensor:
    return torch.lgamma(x + 1)


softened.register_fake(torch.empty_like)


class WithAnUnknown(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(12, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x).relu_()
        return self.second(softened(hidden)) + hidden


@torch.no_grad()
@pytest.mark.parametrize(("options", "trials"), [({}, 0), ({"trials": 2}, 2), ({"time": 1}, inf)])
def test_it_searches_only_when_it_is_given_a_budget(options, trials, builds):
    module, x = nn.Linear(12, 8).eval(), torch.randn(4, 12)
    fast = torch.compile(module, backend="nltsp", options={"store": None} | options)
    assert_close(fast(x), module(x))
    assert kernel_calls(fast, x)[1] == 1 and [budget.trials for budget in builds] == [trials]


@torch.no_grad()
def test_a_terminal_is_shown_what_the_first_call_does(monkeypatch, capfd):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    compiled(nn.Linear(12, 8).eval())(torch.randn(4, 12))
    shown = capfd.readouterr().err
    assert "choosing a kernel for matmul" in shown and "checking the whole network" in shown


@torch.no_grad()
def test_what_cannot_be_tuned_is_left_to_pytorch_with_no_noise(caplog, capfd):
    module, x = WithAnUnknown().eval(), torch.randn(4, 12)
    fast = compiled(module, trials=2)
    assert_close(fast(x), module(x))
    with torch.profiler.profile() as profile:
        assert kernel_calls(fast, x)[1] == 2
    called = {event.name for event in profile.events()}
    assert "aten::lgamma" in called and not called & {"aten::addmm", "aten::relu_", "aten::t"}
    assert [each.message for each in caplog.records if each.levelname != "DEBUG"] == [
        "runs in eager PyTorch: tests.softened.default: the operator is not supported"
    ]
    assert "L[" not in (page := Path("run/report.html").read_text()) and "second" in page
    assert records("run") and not capfd.readouterr().out


@torch.no_grad()
def test_a_class_out_of_range_raises_and_the_default_device_does_not_matter():
    def encoded(classes):
        return nn.functional.one_hot(classes, 6) * 2

    fast, classes = compiled(encoded), torch.arange(6)
    with torch.device("meta"):
        result = fast(classes)
        assert kernel_calls(fast, classes)[1]
        with pytest.raises(RuntimeError, match="Class values must be"):
            fast(classes + 1)
    assert_close(result, encoded(classes))


@torch.no_grad()
def test_a_piece_that_loses_its_race_is_left_to_pytorch_and_named(monkeypatch, caplog):
    verdicts = iter(["", "it is slower"])
    monkeypatch.setattr(racing, "loss", lambda ours, eager: next(verdicts))
    module, x = WithAnUnknown().eval(), torch.randn(4, 12)
    fast = compiled(module)
    fast(x)
    y, calls = kernel_calls(fast, x)
    assert_close(y, module(x))
    assert calls == 1 and "runs in eager PyTorch: addmm, add: it is slower" in caplog.messages
    assert "addmm, add: it is slower" in Path("run/report.html").read_text()


def test_a_real_race_finds_a_slow_kernel(monkeypatch, caplog):
    run = BoundPlan.__call__
    monkeypatch.setattr(racing, "loss", loss)
    monkeypatch.setattr(BoundPlan, "__call__", lambda *a, **k: (time.sleep(0.02), run(*a, **k))[1])
    fast, x = compiled(lambda x: x * 2 + 1), torch.ones(8)
    fast(x)
    assert kernel_calls(fast, x)[1] == 0 and "mul, add: tuned, it takes" in caplog.text
    assert not loss(lambda: None, lambda: time.sleep(0.02))


def test_results_have_eagers_types_strides_and_views():
    def function(pixels):
        y = pixels.t() * 0.5
        return y, y[0], pixels < 2.5, pixels[1], y.as_strided((4,), (1,)) + 1

    fast, x = compiled(function), torch.arange(6).view(2, 3)
    fast(0 * x)
    results, calls = kernel_calls(fast, x)
    assert_close(results, function(x), check_stride=True)
    assert results[0].data_ptr() == results[1].data_ptr() and calls
    assert results[3].data_ptr() == x[1].data_ptr() and results[0]._base is None


@torch.no_grad()
@pytest.mark.parametrize(
    ("module", "x"),
    [
        (nn.Linear(8, 3), torch.arange(80.0).view(2, 5, 8)[:, :-1] / 80),
        pytest.param(
            nn.Conv2d(8, 8, 1),
            torch.arange(160.0).view(1, 4, 5, 8).permute(0, 3, 1, 2) / 160,
            marks=pytest.mark.slow,
        ),
        pytest.param(nn.Softmax(1), torch.arange(4.0).expand(3, 4), marks=pytest.mark.slow),
    ],
)
def test_inputs_may_have_any_strides(module, x):
    fast = compiled(module)
    fast(x)
    y, calls = kernel_calls(fast, x)
    assert_close(y, module(x), check_stride=True)
    assert calls == 1


@pytest.mark.scenario("Measuring alters data")
def test_the_call_that_tunes_answers_as_later_ones_and_changes_its_input_once():
    def function(x, total):
        scaled = x.mul_(3)
        return total + scaled.sum(), scaled

    fast = compiled(function)
    for _ in range(2):
        x, total = torch.arange(120.0), torch.zeros(1)
        (y, same), calls = kernel_calls(fast, x, total)
        assert y.item() == 3 * 7140 and not total.item() and calls
        assert same is x and torch.equal(x, 3 * torch.arange(120.0))


def overlapping(x, weight):
    y = x * 2
    y.as_strided((3, 3), (1, 1)).add_(1)
    return y.sin()


def clears_a_row(x, weight):
    y = x + weight
    weight[0].zero_()
    return y * weight


@pytest.mark.slow
@pytest.mark.parametrize("function", [overlapping, clears_a_row])
@torch.no_grad()
def test_a_write_through_a_view_reaches_what_it_does_in_eager(function):
    def results(function):
        x, weight = torch.arange(9.0).view(3, 3), nn.Parameter(torch.ones(3, 3))
        return function(x, weight), weight, x.resize_(20).shape

    assert_close(results(compiled(function)), results(function))


@pytest.mark.slow
def test_random_numbers_are_eagers():
    def function(x):
        return nn.functional.dropout(x * 2, 0.5) + torch.rand(20)

    fast, x = compiled(function), torch.ones(20)
    for seed in range(2):
        results = [
            (torch.manual_seed(seed), each(x), torch.rand(1))[1:] for each in (fast, function)
        ]
        assert_close(*results)


class Cached(nn.Module):
    """Attention with a static cache of keys and values, which counts its own positions."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.register_buffer("cache", torch.zeros(6, 8))
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.cache.index_copy_(0, self.length, self.project(x))
        self.length.add_(1)
        scores = (x @ self.cache.T).masked_fill(torch.arange(6) >= self.length, -torch.inf)
        return scores.softmax(1) @ self.cache


@torch.no_grad()
def test_a_static_cache_is_written_once_for_each_call(builds, caplog):
    module = Cached().eval()
    twin, fast = copy.deepcopy(module), compiled(module)
    for x in torch.randn(6, 1, 8):
        y, calls = kernel_calls(fast, x)
        assert_close((y, module.state_dict()), (twin(x), twin.state_dict()))
    assert calls == 2 and len(builds) == 1 and "eval()" not in caplog.text


@pytest.mark.slow
@torch.no_grad()
def test_a_batch_norm_in_training_updates_its_statistics_once_for_each_call():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    twin, fast = copy.deepcopy(module), compiled(module)
    for x in torch.randn(2, 8, 4):
        assert_close((fast(x), module.state_dict()), (twin(x), twin.state_dict()))


def test_bad_integers_raise_what_eager_raises(builds, capfd):
    def function(table, ids, divisors):
        return nn.functional.embedding(ids, table) * 2, ids // divisors

    fast, table, good = compiled(function), torch.randn(6, 4), torch.tensor([1, 5])
    for ids in ([1, 99], [-1, 0], [2**32 + 1, 0]):
        with pytest.raises(IndexError, match="index out of range in self") as raised:
            fast(table, torch.tensor(ids), good)
        assert raised.value.__context__ is None
        assert_close(fast(table, good, good), function(table, good, good))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(table, good, torch.tensor([1, 0]))
    assert kernel_calls(fast, table, good, good)[1] and len(builds) == 1
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"), [({"tim": 1}, "unknown option 'tim'"), ({"freeze": "no"}, "True or")]
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(nn.ReLU(), **options)(torch.ones(2))


@torch.no_grad()
def test_a_graph_that_has_won_its_race_is_not_raced_again_with_the_same_weights(cache, monkeypatch):
    races, module, x = [], nn.Linear(12, 8).eval(), torch.randn(4, 12)

    def raced(loss):
        torch.compiler.reset()
        races.clear()
        monkeypatch.setattr(racing, "loss", lambda *_: races.append(1) or loss)
        assert_close(compiled(module)(x.normal_()), module(x))
        return len(races)

    assert [raced("it is slower"), raced(""), raced("")] == [1, 1, 0]
    module.weight[0, 0] += 1
    assert raced("") == 1
