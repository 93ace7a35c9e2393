"""`python -m tuner.fuse`, from a model to training with its package in the vendor's interpreter."""

import importlib
import itertools
import json
import random
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import tuner
from nltsp import InputError, TuningError
from nltsp.ir.operators import OPERATIONS
from tests.support import steps
from tests.support.chat_server import chat_server
from tests.support.runs import ROOT, command_here, environment, records
from tuner import fuse
from tuner.training import session
from tuner.training.judging.costs import KERNEL_CALL_US
from tuner.training.kernels.formulas import FORMULAS

pytestmark = pytest.mark.usefixtures("warm_workers", "cheap_launches")

BLOCKS = ROOT / "scripts" / "training_blocks.py"


def fused(*words):
    done = command_here(*words, "--target", "ascend", "--out", "run", "--json", main=fuse.main)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_trains_as_eager(python, function, count):
    script = ROOT / "scripts/bench/ascend/fused_training.py"
    done = subprocess.run(
        [python, script, "run", function, str(count)], capture_output=True, text=True
    )
    assert done.returncode == 0 and "not fused" not in done.stderr, done.stderr
    for way, calls in ("step", count), ("module", 2):
        found = json.loads(done.stdout)[way]
        assert max(found[key] for key in ("loss", "gradients", "curve", "buffers")) < 1e-4, found
        assert (found["fused_calls"], found["fused_updates"]) == (calls, calls - 1)


def attempts(data, word):
    return [a for intent in data["intents"] for a in intent["attempts"] if word in a["operators"]]


@pytest.fixture
def quickly(ascend_tools, monkeypatch):
    """In this process, with one trial for each kernel and without the GPU compiler."""

    def no_evidence(*_):
        raise TuningError("it is not asked")

    monkeypatch.setattr(session, "aligned", no_evidence)
    return lambda *made, **more: tuner.fuse_step(*made, out="run", store=None, trials=1, **more)


def test_dropout_tied_weights_statistics_and_updates_in_place_train_as_eager(npu_python):
    data = fused("tests.support.steps:awkward", "--trials", 2)
    assert (data["source"], data["verified"], data["rehearsed"]) == (
        "estimated",
        "interpreter",
        True,
    )
    assert data["launches_after"] < data["launches_before"] / 1.5
    assert data["bytes_after"] < data["bytes_before"]
    assert data["step_after_us"] < data["step_before_us"]
    reasons = {i["operators"]: i["reason"] for i in data["intents"] if i["outcome"] == "left"}
    assert "random numbers" in reasons["draw"] and "part of a tensor in place" in reasons["mul"]
    for word in ("batch_norm_backward", "nll_loss_forward", "masked"):
        assert any(attempt["kept"] for attempt in attempts(data, word))
    assert all(intent["evidence"] for intent in data["intents"] if "softmax" in intent["operators"])
    assert {record.workload[:5] for record in records("run")} == {"part:"}
    assert not any(
        "nltsp" in line
        for path in Path("run/fused_step").glob("*.py")
        for line in path.read_text().splitlines()
        if "import" in line
    )
    assert_trains_as_eager(npu_python, f"{steps.__file__}:awkward", 4)


@pytest.mark.slow
@pytest.mark.parametrize("block", ["gpt2", "llama", "bert", "resnet"])
def test_a_block_follows_eagers_loss_curve(npu_python, block):
    data = fused(function := f"{BLOCKS}:small_{block}", "--trials", 2)
    assert data["launches_after"] <= 1.2 * data["launches_inductor"]
    assert block == "resnet" or data["launches_before"] >= 3 * data["launches_after"]
    assert_trains_as_eager(npu_python, function, 20)


def test_the_vendors_operators_are_found_by_their_values_and_a_second_run_resumes(quickly):
    torch.manual_seed(0)
    data = quickly(*steps.gated())
    text = Path(data["package"], "steps.py").read_text()
    assert "torch.ops.npu.npu_add_rms_norm.default(" in text and ", 1e-06)" in text
    assert data["trials"] and quickly(*steps.gated())["trials"] == 0


def test_what_has_another_shape_on_an_npu_is_passed_on_as_it_comes(quickly):
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.MaxPool2d(2))
    data = quickly(
        model, (torch.randn(1, 1, 4, 4),), torch.sum, torch.optim.Adagrad(model.parameters())
    )
    text = Path(data["package"], "steps.py").read_text()
    assert data["rehearsed"] and " = made[1]\n" in text and "torch.int64" not in text
    assert "only for SGD, Adam and AdamW" in data["intents"][-1]["reason"]


@pytest.mark.parametrize(("rows", "is_kept"), [(2, False), (8192, True)])
def test_two_operators_become_a_kernel_only_if_that_repays_its_launch(
    rows, is_kept, quickly, monkeypatch
):
    monkeypatch.setattr("tuner.training.judging.costs.KERNEL_CALL_US", KERNEL_CALL_US)
    model = nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.Linear(512, 1, bias=False))
    data = quickly(model, (torch.randn(rows, 512),))
    assert any(attempt["kept"] for attempt in attempts(data, "tanh")) == is_kept


def test_a_wrong_rewrite_is_dropped_and_its_neighbours_are_kept(quickly, monkeypatch):
    right = FORMULAS["gelu_backward"]
    monkeypatch.setitem(FORMULAS, "gelu_backward", lambda *a, **k: right(*a, **k) * 1.01)
    erf = OPERATIONS["erf"]
    wrong = replace(erf.triton, form="tl.sigmoid({})")
    monkeypatch.setitem(OPERATIONS, "erf", replace(erf, triton=wrong))
    data = quickly(*steps.chain())
    assert not any(attempt["kept"] for attempt in attempts(data, "gelu"))
    reasons = [attempt["reason"] for attempt in attempts(data, "gelu")]
    assert any(
        each.startswith("in the interpreter, what its kernel writes is off") for each in reasons
    )
    assert any(attempt["kept"] for attempt in attempts(data, "sigmoid_backward"))
    assert "aten.gelu_backward.default(" in Path(data["package"], "steps.py").read_text()
    assert data["rehearsed"]
    monkeypatch.setitem(OPERATIONS, "erf", erf)
    reasons = [attempt["reason"] for attempt in attempts(quickly(*steps.chain()), "gelu_backward")]
    assert any(each.startswith("its float32[2,3,9] is off by") for each in reasons)


def test_the_advisors_groups_pass_the_same_checks_and_it_hears_why_they_failed(quickly):
    code = "__import__('pathlib').Path('executed').touch()"
    answers = itertools.cycle([code, '{"groups": [[0, 2]]}', '{"groups": [[0, 1], [2, 3, 4]]}'])

    def answer(request):
        return "{}" if "backward" in json.dumps(request["messages"]) else next(answers)

    with chat_server(answer) as server:
        data = quickly(*steps.chain(), advisor=server.url)
    forward = next(intent for intent in data["intents"] if intent["phase"] == "forward")
    told = [(a["proposal"], a["operators"], a["kept"]) for a in forward["attempts"]]
    assert told[2:] == [
        ("the advisor's group", "sigmoid, pow, mean", True),
        ("the advisor's group", "gelu, tanh", True),
    ]
    assert "computed outside it" in forward["attempts"][1]["reason"]
    assert "computed outside it" in json.dumps(server.requests[-1])
    backward = next(intent for intent in data["intents"] if intent["phase"] == "backward")
    assert [a["proposal"] for a in backward["attempts"] if a["kept"]] == ["one launch"]
    assert data["rehearsed"] and not Path("executed").exists()


def test_on_an_npu_the_same_command_runs_its_trials_there(npu_python, quickly):
    data = fused("tests.support.steps:chain", "--device-python", npu_python, "--trials", 1)
    # The stand-in's times are the interpreter's, and so are never shown.
    assert (data["source"], data["step_after_us"]) == ("predicted", None)
    assert {record.outcome.source for record in records("run")} == {"interpreted"}
    assert {a["reason"] for a in attempts(data, "")} <= {
        "",
        "it gains nothing",
        "another gains more",
    }
    assert data["rehearsed"] and data["target"] == "ascend:910B3"


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Calling(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function, self.state = function, types.SimpleNamespace(count=0, losses=[])

    def forward(self, x):
        return self.function(self.state, super().forward(x))


def counted(state, y):
    state.count += 1
    return y


def unsafe_in_autocast(_, y):
    with torch.autocast("npu"):
        return nn.functional.binary_cross_entropy(y.sigmoid(), y.detach())


def boxed(_, y):
    class Box:
        def __init__(self):
            self.loss = y.sum()

    return Box()


X = (torch.randn(2, 4),)


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ((lambda x: x, X), "no torch.nn.Module"),
        ((nn.Linear(4, 4), {"x": X}), "do not suit the module's `forward`"),
        ((nn.Linear(4, 4), 4), "the inputs are a int"),
        ((nn.Linear(5, 4), X), "See that it runs on the example inputs"),
        ((nn.Linear(4, 4), X, lambda y: y), "must give one number"),
        ((nn.Linear(4, 4), X, nn.MSELoss()), "Add its targets"),
        ((nn.Linear(4, 4), X, None, torch.optim.SGD), "Give an instance"),
        ((nn.Linear(4, 4).requires_grad_(False), X), "Unfreeze"),
        ((nn.Linear(4, 4, device="meta"), X), "Leave them on the CPU"),
        ((Counting(4, 4), X), "sets `calls` as it runs"),
        ((Calling(counted), X), "`state.count` is no longer 1"),
        ((Calling(lambda s, y: s.losses.append(y.sum()) or y), X), "sets `state.losses.0`"),
        ((Calling(lambda _, y: y * (random.random() < 2)), X), "Python's or numpy's generator"),
        ((Calling(unsafe_in_autocast), X), "an NPU refuses binary_cross_entropy"),
        ((Calling(boxed), X), "returns a Box, whose class a package could not find"),
        ((Calling(lambda _, y: y.argmax()), X), "Unfreeze"),
        ((Branching(4, 4), X), r"depends on the values in a tensor .*test_fuse.py, line \d+"),
    ],
)
def test_a_step_that_cannot_be_recorded_is_refused_with_a_remedy(made, message):
    with pytest.raises(InputError, match=message):
        tuner.fuse_step(*made, out="run", store=None)
    assert not Path("run").exists() and "calls" not in vars(made[0])


def test_it_runs_as_a_module():
    words = [sys.executable, "-m", "tuner.fuse"]
    done = subprocess.run(words, capture_output=True, text=True, env=environment())
    assert done.returncode == 2 and "the model is missing" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere.net:make_model"], "there is no module 'nowhere.net'"),
        (["nowhere.py:make_model"], "there is no file nowhere.py"),
        (["my net.py:make_modle"], "Did you mean 'make_model'"),
        (["my net.py:broken"], "my net.py, line 2: ZeroDivisionError"),
        (["my net.py"], "gave a int. Return a module and"),
        (["tests.support.steps:chain", "--autocast", "half"], "Give bfloat16 or float16"),
        (["my net.py", "--target", "cuda"], "for Ascend only"),
        (["my net.py", "--advisor-model", "m"], "needs --advisor"),
        (["tests.support.steps:chain", "--out", "."], "fused_step is not from a run of this"),
    ],
)
def test_a_wrong_call_exits_with_2(words, message, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my net.py").write_bytes(
        "\ufeffdef make_model(): return 1\r\ndef broken(): 1 / 0".encode()
    )
    Path("fused_step").mkdir()
    importlib.invalidate_caches()
    done = command_here(*words, "--no-install", main=fuse.main)
    assert done.returncode == 2 and message in done.stderr
