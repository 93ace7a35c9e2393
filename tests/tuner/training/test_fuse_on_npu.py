"""Fusing on a pretended NPU, whose GELU is the tanh form and whose compiler has faults."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import tuner
from nltsp import TuningError
from tests.support import steps
from tests.tuner.training.test_fuse import assert_trains_as_eager
from tuner.training import session
from tuner.training.judging.on_npu import OnNpu


@pytest.fixture
def fused(npu_machine, monkeypatch):
    def no_evidence(*_):
        raise TuningError("it is not asked")

    def fuse(*made, **faults):
        monkeypatch.setenv("STAND_IN_TRITON", json.dumps(faults))
        data = tuner.fuse_step(*made, out="run", store=None, trials=1, device_python=npu_machine)
        assert (data["source"], data["verified"], data["rehearsed"]) == ("measured", "device", True)
        attempts = [each for intent in data["intents"] for each in intent["attempts"]]
        return attempts, Path(data["package"], "kernels.py").read_text()

    monkeypatch.setattr(session, "aligned", no_evidence)
    return fuse


def small():
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.GELU(), nn.Tanh())
    return model, (torch.randn(1, 1, 5),), torch.sum, torch.optim.SGD(model.parameters(), 0.1, 0.9)


@pytest.mark.parametrize("fault", ["refuses", "loses"])
@pytest.mark.slow
def test_a_pack_that_fails_is_cut_and_a_right_gelu_is_kept(fault, fused):
    attempts, kernels = fused(*small(), **{fault: "(?s)part_.*part_"})
    assert all(each["kept"] for each in attempts if "parameter" in each["proposal"])
    assert any(each["kept"] and "gelu" in each["operators"] for each in attempts)
    assert "tl.erf" in kernels and "def part_" in kernels
    assert all(each.count("part_") == 1 for each in kernels.split("@triton.jit")[1:])


@pytest.mark.slow
def test_a_kernel_that_loses_stores_now_and_then_is_dropped(fused):
    attempts, kernels = fused(*small(), loses="tl.erf")
    assert "tl.erf" not in kernels and "def part_" in kernels
    assert any("launch 9 has elements that are unwritten" in each["reason"] for each in attempts)


@pytest.mark.slow
def test_a_kernel_that_fails_only_after_the_race_is_left_out(fused, monkeypatch, caplog):
    race, trial = session._race, OnNpu._write

    def race_and_spoil(*arguments):
        monkeypatch.setattr(OnNpu, "_write", spoilt)
        return race(*arguments)

    def spoilt(*arguments, **keywords):
        folder = trial(*arguments, **keywords)
        text = (folder / "kernels.py").read_text()
        if "def right" in (folder / "steps.py").read_text():
            (folder / "kernels.py").write_text(text.replace("tl.erf(", "tl.no_such_function("))
        return folder

    monkeypatch.setattr(session, "_race", race_and_spoil)
    _, kernels = fused(*small())
    assert "tl.erf" not in kernels and "def part_" in kernels
    assert "failed its last check" in caplog.text


@pytest.mark.slow
def test_the_package_trains_as_eager_does_on_the_npu(fused, npu_machine):
    fused(*steps.squashed())
    assert_trains_as_eager(npu_machine, f"{steps.__file__}:squashed", 2)


class Looking(nn.Module):
    def forward(self, q, k, v, padding):
        return nn.functional.dropout((q @ k.mT * 0.5 + padding).softmax(-1), 0.2) @ v


@pytest.mark.slow
def test_written_out_attention_is_timed_and_checked_there(fused):
    operands = (torch.randn(2, 2, 6, 4, requires_grad=True) for _ in range(3))
    attempts, _ = fused(Looking(), (*operands, torch.zeros(2, 1, 1, 6)), torch.sum)
    # Whether it gains depends on how the pretended device takes attention apart.
    assert "fusion_attention" in attempts[0]["proposal"] and attempts[0]["fused_us"] > 0
    assert attempts[0]["reason"] in ("", "it gains nothing")
