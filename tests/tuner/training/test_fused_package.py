"""An exported package in a user's script. Its parts stand in for its kernels, which is quicker."""

import copy
import importlib
import io
import random
import sys
import types

import pytest
import torch
from torch import nn

import tuner
from tuner.training import session
from tuner.training.judging.checking import OnTheCpu
from tuner.training.standalone import operators

pytestmark = pytest.mark.usefixtures("warm_workers", "cheap_launches")


def exported(made, folder, patch):
    """The package, and a record of each of its launches."""
    launched, rehearse, found = [], session.rehearse, []

    def noted(draft, step, kernels, model):
        found.append(OnTheCpu(kernels, lambda part, *_: launched.append(part)))
        return rehearse(draft, step, kernels, model)

    patch.setattr(session, "rehearse", noted)
    patch.setattr(session, "aligned", lambda *_: None)
    tuner.fuse_step(*made, out=folder, store=None, trials=1)
    patch.syspath_prepend(folder)
    patch.setenv("TRITON_INTERPRET", "1")
    for name in [name for name in sys.modules if name.startswith("fused_step")]:
        del sys.modules[name]
    kernels = types.ModuleType("fused_step.kernels")
    kernels.__getattr__ = found[0].__getattr__
    patch.setitem(sys.modules, kernels.__name__, kernels)
    return importlib.import_module("fused_step"), launched


class Small(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = nn.Linear(4, 4), nn.Linear(4, 4), 2.0
        self.second.weight, self.act = self.first.weight, torch.tanh
        self.config = types.SimpleNamespace(bias=0.5, unread=random.random(), device="cpu")
        self.extra = nn.Parameter(torch.randn(4))

    def forward(self, x, shift=None):
        y = self.act(torch.sigmoid(self.first(x) * self.gain + shift) + self.config.bias)
        y = y.to(self.config.device) * (self.power if self.training else 0)
        return nn.functional.linear(y, self.second.weight, self.second.bias + self.extra), y.exp()


def first_only(output):
    return output[0].sum()


@pytest.fixture(scope="module")
def small(ascend_tools, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        made = Small(), (torch.randn(3, 4), torch.randn(4)), first_only
        yield exported(made, tmp_path_factory.mktemp("small"), patch)


def test_only_what_was_recorded_is_fused_and_all_else_is_eager_with_the_reason(small):
    package, launched = small
    x, shift = torch.randn(3, 4), torch.randn(4)

    def assert_eager(reason, change=lambda model: None, args=(x, shift)):
        model = package.module(Small())
        change(model)
        launched.clear()
        with pytest.warns(UserWarning, match=reason):
            output = model(*args)
        assert not launched and torch.equal(output[0], Small.forward(model, *args)[0])

    model = package.module(Small())
    for output in model(x, shift), model(x.t().contiguous().t(), shift=shift):
        torch.testing.assert_close(output, Small.forward(model, x, shift))
    assert model.forward.calls == 2 and launched
    assert list(model.state_dict()) == list(Small().state_dict())
    assert_eager("shapes or types", args=(torch.randn(7, 4), shift))
    assert_eager("shapes or types", nn.Module.double, (x.double(), shift.double()))
    assert_eager("other arguments", args=(x, 1.0))
    assert_eager("training` is no longer True", nn.Module.eval)
    assert_eager("`config.bias` is no longer 0.5", lambda model: setattr(model.config, "bias", 1))
    assert_eager("`act` is no longer `tanh`", lambda model: setattr(model, "act", torch.relu))
    assert_eager("`power` is no longer 1", lambda model: setattr(model, "power", 2))
    assert_eager("`gain` is no longer 2.0", lambda model: setattr(model, "gain", 3.0))
    assert_eager("require gradients", lambda model: model.first.bias.requires_grad_(False))
    assert_eager("hooks", lambda model: model.first.register_forward_hook(lambda *_: None))
    assert_eager("tied", lambda model: setattr(model.second, "weight", nn.Parameter(torch.eye(4))))
    assert_eager("`first` is no longer a Linear", lambda model: setattr(model, "first", nn.Tanh()))
    with torch.autocast("cpu"):
        assert_eager("autocast")


def test_another_loss_is_noticed(small):
    package, x, shift = small[0], torch.randn(3, 4), torch.randn(4)
    with pytest.warns(UserWarning, match="`loss` is no longer the function that it was"):
        value = package.step(model := Small(), lambda output: output[0].sum() + 50)(x, shift)
    assert value == model(x, shift)[0].sum() + 50
    with pytest.raises(RuntimeError, match="uses output 1"):
        package.module(model)(x, shift)[1].sum().backward()


def test_a_copy_or_a_saved_module_has_its_own_weights_and_needs_no_package(small):
    model, x, shift = small[0].module(Small()), torch.randn(3, 4), torch.randn(4)
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.first.weight)
    assert torch.equal(twin(x, shift)[0], (twin.second.bias + twin.extra).expand(3, 4))
    torch.save(model, file := io.BytesIO())
    assert b"fused_step" not in file.getvalue()


def test_gradients_accumulate_and_a_changed_weight_is_noticed(small):
    model, x, shift = Small(), torch.randn(3, 4), torch.randn(4)
    step = small[0].step(model, first_only)
    (step(x, shift) + 2 * step(-x, shift)).backward()
    both = first_only(model(x, shift)) + 2 * first_only(model(-x, shift))
    (expected,) = torch.autograd.grad(both, model.first.weight)
    torch.testing.assert_close(model.first.weight.grad, expected)
    model.zero_grad()
    step(x, shift).backward()
    assert model.extra.grad.data_ptr() != model.second.bias.grad.data_ptr()
    small[0].optimizer(optimizer := torch.optim.AdamW(model.parameters())).step()
    value = step(x, shift)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()
    assert optimizer.fused_steps == 1


def test_each_optimizer_that_has_a_formula_follows_its_own(ascend_tools, tmp_path, monkeypatch):
    def made(kind, groups):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in groups))
        own = [
            {"params": layer.parameters(), **group}
            for layer, group in zip(model, groups, strict=True)
        ]
        return model, (torch.randn(3, 5),), operators.mean_square, kind(own, lr=0.05)

    decay = {"weight_decay": 0.2}
    for kind, *groups in [
        (
            torch.optim.Adam,
            {},
            decay | {"amsgrad": True, "maximize": True},
            decay | {"decoupled_weight_decay": True},
        ),
        (
            torch.optim.SGD,
            {},
            decay | {"momentum": 0.8, "nesterov": True},
            {"momentum": 0.5, "dampening": 0.3},
        ),
    ]:
        package, _ = exported(made(kind, groups), tmp_path / kind.__name__, monkeypatch)
        results = []
        for wrap in (lambda optimizer: optimizer), package.optimizer:
            model, (x,), loss, optimizer = made(kind, groups)
            schedule = torch.optim.lr_scheduler.OneCycleLR(
                optimizer, 0.1, 8, cycle_momentum=kind is torch.optim.Adam
            )
            wrap(optimizer)
            for _ in range(6):
                optimizer.zero_grad()
                loss(model(x)).backward()
                optimizer.step()
                schedule.step()
            results.append((model.state_dict(), optimizer.state_dict()["state"]))
        torch.testing.assert_close(*results)
        assert optimizer.fused_steps == 5
        optimizer.param_groups[0]["maximize"] = True
        with pytest.warns(UserWarning, match="options"):
            optimizer.step()
