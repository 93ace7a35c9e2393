"""A kernel has no gradient, and says so when one is asked of it."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import tuner
from nltsp import NltspError
from nltsp.ir.chips.cpu import runnable_chips
from tests.support.runs import SAMPLES, normal

pytestmark = pytest.mark.skipif("sse4" not in runnable_chips(), reason="the samples are for x86-64")


def tensor(*shape, learns=True):
    return torch.tensor(normal(*shape), requires_grad=learns)


@pytest.fixture(scope="module")
def kernel():
    return tuner.load(SAMPLES / "kernel-1-cpu")


@pytest.mark.parametrize(
    "call",
    [
        lambda k: k(tensor(3, 5), normal(5, 6)),
        lambda k: k(tensor(3, 5, learns=False), tensor(5, 6)),
        lambda k: k.prepare(normal(5, 6))(tensor(3, 5)),
        lambda k: k.prepare(tensor(5, 6))(tensor(3, 5, learns=False)),
        lambda k: k(tensor(3, 5), normal(5, 6), out=torch.empty(3, 6)),
        lambda k: k(tensor(3, 5), normal(5, 6), out=torch.empty(2, 3, 6)[1]),
        lambda k: k(normal(3, 5), normal(5, 6), out=tensor(3, 6) + 1),
        lambda k: k(tensor(3, 5), normal(5, 6)).relu_(),
        lambda k: tuner.load(SAMPLES / "network-2")(tensor(4, 6)),
    ],
)
def test_a_backward_pass_through_a_result_raises(kernel, call):
    loss = (call(kernel) + tensor(1)).sum()
    with pytest.raises(NltspError, match="has no gradient"):
        loss.backward()


def test_a_forward_derivative_raises(kernel):
    x = tensor(3, 5, learns=False)
    with forward_ad.dual_level(), pytest.raises(NltspError, match="has no gradient"):
        kernel(forward_ad.make_dual(x, x), normal(5, 6))


def test_a_result_is_used_as_ever_where_no_gradient_is_asked_of_it(kernel):
    x, w, scale = tensor(3, 5), tensor(5, 6), torch.ones((), requires_grad=True)
    y, right = kernel(x, w), normal(3, 5) @ normal(5, 6)
    torch.save(y, file := io.BytesIO())
    for each in (y, y.numpy(), copy.deepcopy(y), torch.load(io.BytesIO(file.getvalue()))):
        np.testing.assert_allclose(each, right, atol=1e-5)
    with torch.no_grad():
        constant = kernel(x, w)
    for each in (y, constant, kernel(x.detach(), w.detach())):
        (gradient,) = torch.autograd.grad((each * scale).sum(), scale)
        assert gradient == pytest.approx(right.sum(), rel=1e-5)
    assert not constant.requires_grad and type(y + 1) is torch.Tensor
