"""`torch.compile` sees every change to a weight, and does not tune again for each."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.compiling import compiled, kernel_calls
from tuner.backends.targets import resolve_target
from tuner.integrations.torch_compile.weights.watch import WeightWatch

pytestmark = pytest.mark.usefixtures("builds")


def network():
    return nn.Sequential(nn.Linear(24, 64), nn.BatchNorm1d(64)).eval()


def by_fused_adam(module):
    module[0].weight.grad = torch.ones(64, 24)
    torch.optim.Adam([module[0].weight], lr=0.1, fused=True).step()


def by_data(module):
    module[0].weight.data[1:32].zero_()


def by_numpy(module):
    module[0].weight.detach().numpy()[17, 5] += 1


def by_loading(module):
    module.load_state_dict(network().state_dict())


def by_new_data(module):
    module[0].weight.data = torch.randn(64, 24)


def by_a_new_parameter(module):
    module[0].bias = nn.Parameter(torch.randn(64))


def by_a_buffers_data(module):
    module[1].running_mean.data[40] += 1


def by_a_new_buffer(module):
    module[1].running_var = torch.rand(64) + 2


OTHER_CHANGES = (
    *(by_fused_adam, by_numpy, by_loading, by_new_data),
    *(by_a_new_parameter, by_a_buffers_data, by_a_new_buffer),
)


@pytest.mark.parametrize(
    "change", [by_data, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_CHANGES)]
)
@torch.no_grad()
def test_a_change_is_seen_at_once_and_packed_when_it_lasts(change, builds):
    module, x = network(), torch.randn(8, 24)
    fast = compiled(module, trials=1)
    before = fast(x)
    assert kernel_calls(fast, x)[1] == 1
    change(module)
    assert not torch.allclose(module(x), before)
    for _ in range(2):
        assert_close(fast(x), module(x))
    y, calls = kernel_calls(fast, x)
    assert_close(y, module(x))
    assert calls == 1 and [budget.trials for budget in builds] == [1, 0]


def test_a_watch_sees_one_bit_anywhere_and_nothing_else():
    memory = torch.randint(256, (900_000,), dtype=torch.uint8)
    tensors = [memory[3:70], memory[100:100], memory[101:32_869], memory[40_000:890_001]]
    tensors += [torch.zeros(40, 30).t()[::2]]
    watch = WeightWatch(tensors, range(5), resolve_target("cpu"))
    for at in (0, 2, 3):
        for place in {0, -1, *torch.randint(len(tensors[at]), (50,)).tolist()}:
            tensors[at][place] ^= 1 << place % 8
            assert watch.changed(tensors) == at
            tensors[at][place] ^= 1 << place % 8
    memory[[2, 70, 100, 32_869, 890_001]] += 1
    assert watch.changed(tensors) is None
    tensors[4][-1, -1] = -0.0
    assert watch.changed(tensors) == 4
    tensors[4][-1, -1] = 0.0
    blocks = tensors[3][:8192].view(2, -1)
    blocks.copy_(blocks.flip(0))
    assert watch.changed(tensors) == 3


def test_tables_and_weights_that_are_read_once_need_no_new_build(builds):
    with torch.inference_mode():
        module = nn.Sequential(nn.Embedding(50, 128), nn.Linear(128, 160, bias=False))
        fast, ids = compiled(module), torch.tensor([7])
        fast(ids)
        for weight in module.parameters():
            weight[7, 3] += 1
            y, calls = kernel_calls(fast, ids)
            assert_close(y, module(ids))
            assert calls == len(builds) == 1


@pytest.mark.slow
@torch.no_grad()
def test_weights_that_change_at_each_step_are_not_packed_again(builds, caplog):
    module, x = network(), torch.randn(8, 24)
    fast = compiled(module)
    for _ in range(100):
        assert_close(fast(x), module(x))
        by_numpy(module)
    assert len(builds) == 1 and caplog.text.count("0.weight has changed") == 1
    for _ in range(130):
        fast(x)
    assert kernel_calls(fast, x)[1] == 1 and len(builds) == 2


@torch.no_grad()
def test_frozen_parameters_are_trusted_but_each_module_has_its_own(builds):
    modules, x = [network(), network()], torch.randn(8, 24)
    run = compiled(lambda module, x: module(x), freeze=True)
    for module in modules * 2:
        assert_close(run(module, x), module(x))
    assert [kernel_calls(run, module, x)[1] for module in modules] == [1, 1]
    before = run(module, x)
    by_numpy(module)
    assert torch.equal(run(module, x), before)
    storage = weakref.ref(module[0].weight.untyped_storage())
    del modules[:], module
    gc.collect()
    assert storage() is None


@pytest.mark.slow
@torch.no_grad()
def test_weights_that_winograd_would_harm_are_judged_when_they_come(builds):
    module, mask = nn.Conv2d(32, 32, 3, bias=False), (torch.rand(1, 32, 26, 26) < 0.002).float()
    fast = compiled(module)
    fast(mask)
    module.weight.data.fill_(1)
    for _ in range(3):
        y, calls = kernel_calls(fast, mask)
        assert torch.equal(y, module(mask))
    assert calls == 1 and len(builds) == 2


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.h = nn.Linear(6, 6), torch.zeros(8, 6)

    def forward(self, x):
        self.h = torch.tanh(self.cell(self.h) + x)
        return self.h


@torch.no_grad()
def test_a_state_that_is_replaced_at_each_call_is_tuned_once_and_not_kept(builds):
    module, twin, x, states = Recurrent(), Recurrent(), torch.randn(8, 6), []
    twin.load_state_dict(module.state_dict())
    fast = compiled(module)
    for _ in range(12):
        assert_close(fast(x), twin(x))
        states.append(weakref.ref(module.h.untyped_storage()))
    assert kernel_calls(fast, x)[1] == len(builds) == 1
    gc.collect()
    assert not any(state() for state in states)
