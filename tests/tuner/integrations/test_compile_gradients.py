"""Gradients through `torch.compile` are eager's, of any order."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, grad
from torch.testing import assert_close

from tests.support.compiling import compiled, kernel_calls

pytestmark = pytest.mark.usefixtures("builds")


def test_a_penalty_on_the_gradient_has_its_own_gradient():
    fast, x = compiled(lambda x: x**3), torch.tensor([2.0], requires_grad=True)
    fast(x)
    y, calls = kernel_calls(fast, x)
    (slope,) = grad(y, x, create_graph=True)
    (total,) = grad(y + slope, x, create_graph=True)
    assert calls == 1 and total.item() == 24 and grad(total, x)[0].item() == 18


class Staged(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.unused = nn.Linear(6, 5), nn.Linear(6, 5)

    def forward(self, x, scale, other):
        hidden = self.first(x * scale).tanh()
        with torch.no_grad():
            fixed = hidden * 2
        return (hidden**3 * fixed + x[:, :5]).sum(1), hidden, fixed, other * 2


def test_gradients_follow_eagers_paths_whatever_is_written_after_the_call():
    module = Staged()
    twin, start = copy.deepcopy(module), torch.randn(8, 6)
    fast = compiled(module)

    def gradients(function, own):
        x, z = start.clone().requires_grad_(), torch.ones(3, requires_grad=True)
        other = z.exp()
        function(x, x.sin(), other)
        (energy, hidden, fixed, apart), calls = kernel_calls(function, x, x.sin(), other)
        assert not fixed.requires_grad and calls == (function is fast)
        with torch.no_grad():
            own.first.bias.add_(1)
        other = other.detach().clone().zero_()
        (force,) = grad(energy.sum(), hidden, create_graph=True)
        (stiffness,) = grad(force.sum(), hidden, retain_graph=True)
        (energy.mul_(2).sum() + force.square().sum()).backward()
        assert z.grad is None
        apart.sum().backward()
        return force, stiffness, x.grad, z.grad, [p.grad for p in own.parameters()]

    assert_close(gradients(fast, module), gradients(twin, twin))


@pytest.mark.slow
def test_an_input_may_be_overwritten_before_its_gradient_is_asked_for():
    start = torch.randn(5, requires_grad=True)
    y = compiled(torch.exp)(x := start * 1)
    x.zero_()
    assert_close(grad(y.sum(), start)[0], start.exp())


def test_training_takes_eagers_steps_with_one_build(builds, caplog):
    module = nn.Sequential(nn.Embedding(40, 8), nn.Linear(8, 1))
    twin, ids = copy.deepcopy(module), torch.arange(3, 11)

    def losses(function):
        optimizer = torch.optim.Adam(function.parameters(), lr=0.02, fused=True)
        for _ in range(10):
            optimizer.zero_grad()
            (loss := function(ids).square().mean()).backward()
            optimizer.step()
            yield loss.item()

    ours = [*losses(compiled(module))]
    assert ours == pytest.approx([*losses(twin)], rel=1e-4) and ours[-1] < ours[0] / 2
    assert len(builds) == 1 and "its gradients are used" in caplog.text


def views(x):
    y = x * 3
    return y, y[0]


def overwrites(x):
    y = x * 3
    z = y.sin() * 1
    return z.add_(1), x.mul_(2)


def rewrites_a_result(x):
    y = x * 3
    z = y + 1
    y[0] = 0
    return z * y.clone(), y


def switches_gradients_on(x):
    with torch.enable_grad():
        return x * 3, x + 1


@pytest.mark.parametrize("function", [views, overwrites, rewrites_a_result, switches_gradients_on])
def test_aliases_and_writes_in_place_keep_their_gradients(function):
    def gradient(function):
        start = torch.arange(6.0).view(2, 3).requires_grad_()
        x = start * 1
        with torch.set_grad_enabled("switches" not in function.__name__):
            first, second = function(x)
        second.mul_(5)
        return grad(first.sum() + second.sum() + x.sum(), start)

    assert_close(gradient(compiled(function)), gradient(function))


def test_dropout_has_the_gradient_of_the_mask_that_it_drew():
    x = torch.ones(50, requires_grad=True)
    y = compiled(lambda x: nn.functional.dropout(x * 3))(x)
    assert_close(grad(y.sum(), x)[0], y)


def cubed(x):
    return (x**3).sum()


def in_forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1))).tangent


def with_autocast(function, x):
    with torch.autocast("cpu"):
        return function(x @ x)


@pytest.mark.slow
def test_transforms_and_autocast_give_eagers_results():
    x, fast = torch.randn(3, 3), compiled(cubed)
    fast(x)
    assert kernel_calls(fast, x)[1] == 1
    for use in (in_forward_mode, with_autocast, lambda f, x: torch.func.vmap(f)(x)):
        assert_close(use(fast, x), use(cubed, x))
    for transform in (torch.func.grad, torch.func.hessian):
        assert_close(compiled(transform(cubed))(x), transform(cubed)(x))
