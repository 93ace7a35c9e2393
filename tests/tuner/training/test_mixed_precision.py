"""A training script as it is: autocast, loss scaling and keywords."""

import itertools
import json
import subprocess
from collections import Counter, UserDict

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from tests.support import steps
from tests.support.runs import ROOT
from tests.tuner.training.test_fuse import BLOCKS, fused, quickly  # noqa: F401
from tests.tuner.training.test_fused_package import exported
from tuner.training.recording import autocast
from tuner.training.recording.capture import capture
from tuner.training.recording.model import TrainingModel

pytestmark = pytest.mark.usefixtures("warm_workers", "cheap_launches")


def assert_follows_eager(python, function, limit, module_steps=2):
    script = ROOT / "scripts/bench/ascend/fused_training.py"
    words = [python, script, "run", function, "20", str(module_steps)]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0 and "not fused" not in done.stderr, done.stderr
    found = json.loads(done.stdout)
    for way, count in ("step", 20), ("module", module_steps):
        assert found[way]["curve"] < limit and found[way]["gradients"] < 10 * limit, found
        assert found[way]["skipped"] == found[way]["skipped_by_eager"]
        updates = max(count - found[way]["skipped"] - 1, 0)
        assert (found[way]["fused_calls"], found[way]["fused_updates"]) == (count, updates)
    return found["step"]


@pytest.mark.parametrize(
    ("dtype", "limit"), [("float16", 2e-3), pytest.param("bfloat16", 1e-2, marks=pytest.mark.slow)]
)
def test_steps_under_autocast_follow_eagers_loss(npu_python, quickly, dtype, limit):  # noqa: F811
    data = quickly(*steps.tagger(), autocast=dtype)
    assert data["rehearsed"] and data["launches_after"] < data["launches_before"] / 2
    found = assert_follows_eager(npu_python, f"{steps.__file__}:tagger", limit, module_steps=8)
    assert found["fall"] < 0.5 and (0 < found["skipped"] < 8) == (dtype == "float16")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("block", ["gpt2", "llama", "bert", "resnet"])
def test_a_block_under_autocast_follows_eagers_loss(npu_python, block, dtype):
    function = f"{BLOCKS}:small_{block}"
    assert fused(function, "--autocast", dtype, "--trials", 1)["rehearsed"]
    assert_follows_eager(npu_python, function, 1e-2)


CALLS = [
    lambda h, f: functional.linear(f, f, f.mean(0)),
    lambda h, f: torch.einsum("ab,bc->ac", h, f),
    lambda h, f: functional.layer_norm(h, [4]),
    lambda h, f: h.softmax(-1),
    lambda h, f: h.log_softmax(-1, h.dtype),
    lambda h, f: h.sum(0),
    lambda h, f: h.sum(dtype=torch.float64),
    lambda h, f: h.long().sum(),
    lambda h, f: h.mean(),
    lambda h, f: h.square(),
    lambda h, f: h.norm(),
    lambda h, f: functional.gelu(h),
    lambda h, f: functional.mse_loss(h, h),
    lambda h, f: functional.cross_entropy(h, h.long().sum(0)),
    lambda h, f: torch.addcmul(h, h, f),
    lambda h, f: torch.addcmul(h, h, h),
    lambda h, f: f.double() @ f.double(),
    lambda h, f: h.trace(),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_types_are_those_of_a_gpus_autocast_and_the_cpus_own_comes_back(dtype):
    def types(device):
        with FakeTensorMode():
            h, f = (torch.empty(4, 4, dtype=t, device=device) for t in (dtype, torch.float32))
            return [call(h, f).dtype for call in CALLS]

    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        right = types("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
    with autocast.npu_autocast(dtype):
        assert types("cpu") == right
    assert not torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", dtype):
        x = torch.ones(2, 2)
        assert (x @ x).softmax(0).dtype == dtype


def test_a_weight_is_cast_once_and_gets_its_gradient_in_float32():
    model = TrainingModel.of(*steps.tagger(), autocast=torch.float16)
    graph = capture(model, itertools.count())[0].graph
    weights = {view.buffer for view in graph.inputs}
    casts = Counter(op.reads[0] for op in graph.ops if op.word == "_to_copy")
    assert [count for buffer, count in casts.items() if buffer in weights] == [1] * 4
    assert {view.dtype for view in graph.gradients if view} == {"float32"}


@pytest.fixture(scope="module")
def tagger(ascend_tools, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        with torch.autocast("cpu", torch.float16):  # The type comes from here.
            package, _ = exported(steps.tagger(), tmp_path_factory.mktemp("tagger"), patch)
        yield package


def test_a_call_is_fused_only_under_the_autocast_that_was_recorded(tagger):
    model, batch, *_ = steps.tagger()
    tagger.module(model)
    for dtype, enabled, now in (None, False, "off"), (torch.bfloat16, True, "on, with .*bfloat16"):
        with torch.autocast("cpu", dtype, enabled):
            with pytest.warns(UserWarning, match=f"autocast is {now}, .*float16") as told:
                losses = [model(**batch)["loss"] for _ in range(2)]
            assert len(told) == 1 and losses[1] == steps.Tagger.forward(model, **batch)["loss"]
    with torch.autocast("cpu", torch.float16):
        fused_loss = model(**batch)["loss"]
        # The first call is compared without gradients, which must leave no such cast behind.
        assert model.head(torch.ones(16)).requires_grad
        fused_loss.backward()  # Within the region, as some scripts have it.
    assert model.forward.calls == 1 and model.up.weight.grad.dtype == torch.float32


def test_keywords_go_in_any_order_and_by_position(tagger):
    model, batch, *_ = steps.tagger()
    step, (labels, gains, tokens) = tagger.step(model), batch.values()
    with torch.autocast("cpu", torch.float16):
        right = model(**batch)["loss"]
        for value in step(**UserDict(batch)), step(tokens, gains=gains, labels=labels):
            torch.testing.assert_close(value, right, rtol=2e-3, atol=0)
        with pytest.warns(UserWarning, match="other arguments"):
            step(tokens, gains=2.0, labels=labels)
    assert step.calls == 2


def test_a_gradient_overflows_at_the_scale_at_which_eagers_does(tagger):
    def overflows(step, scale):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            value = step(**batch)
        (value * scale).backward()
        return not all(each.grad.isfinite().all() for each in model.parameters())

    torch.manual_seed(0)
    model, batch, *_ = steps.tagger()
    ways = tagger.step(model), lambda **given: model(**given)["loss"]
    ours, right = ([overflows(each, 2.0**power) for power in range(12, 24)] for each in ways)
    assert ours == right and {*ours} == {False, True}


class Narrow(nn.Linear):
    device = "npu"

    def forward(self, x):
        with torch.autocast(self.device, torch.bfloat16):
            y = super().forward(x).tanh().sigmoid()
            with torch.autocast(self.device, enabled=False):
                return y, functional.linear(y.float(), self.weight)


def test_regions_inside_the_module_are_recorded_and_must_name_the_device(
    ascend_tools, tmp_path, monkeypatch
):
    def loss(output, goal):
        return (output[0] + output[1] - goal).square().mean()

    batch = {"goal": torch.randn(3, 4), "x": torch.randn(3, 4)}
    package, _ = exported((Narrow(4, 4), batch, loss), tmp_path, monkeypatch)
    model = Narrow(4, 4)
    model.device = "cpu"
    right, step = model(batch["x"]), package.step(model, loss)
    for value in step(**batch), step(batch["x"], batch["goal"]):
        torch.testing.assert_close(value, loss(right, batch["goal"]), rtol=0.02, atol=0)
    ours = package.module(model)(batch["x"])
    assert [each.dtype for each in ours] == [torch.bfloat16, torch.float32]
    assert (step.calls, model.forward.calls) == (2, 1)
    (model := package.module(Narrow(4, 4))).device = "cuda"
    with pytest.warns(UserWarning) as told:
        assert model(batch["x"])[0].dtype == torch.float32
    assert any("see that it names 'cpu'" in str(each.message) for each in told)
