"""A graph that Dynamo has made symbolic is tuned once, for all its sizes."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.compiling import compiled, kernel_calls


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_sizes_as_data_and_as_results(builds):
    def function(x, count):
        steps = torch.arange(x.shape[1]) * count
        return (x[:, 1:].sum(1) + x[:, -1]) / x.shape[0], x.t() + steps[:, None], x.shape[0] + 1

    fast = compiled(function, dynamic=True)
    fast(torch.randn(3, 7), 5)
    for rows in range(2, 14):
        given = torch.randn(rows, 70 - 5 * rows), rows + 3
        results, calls = kernel_calls(fast, *given)
        assert_close(results, function(*given), check_stride=True)
        assert calls == 1
    assert_close(fast(given[0], -4), function(given[0], -4))
    assert len(builds) == 1


@pytest.mark.slow
def test_a_network_of_images_in_channels_last(builds):
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Upsample(scale_factor=2),
        nn.GroupNorm(2, 8),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
    ).eval()
    fast = compiled(module, dynamic=True)
    for at, shape in enumerate([(2, 3, 20, 31), (4, 3, 9, 17), (5, 3, 150, 12)]):
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        result, calls = kernel_calls(fast, x)
        assert_close(result, module(x), rtol=1e-4, atol=1e-4, check_stride=True)
        assert calls == 1 or not at
    assert len(builds) == 1


@pytest.mark.slow
def test_generating_needs_no_tuning_for_a_new_length(builds):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99, eos_token_id=98)
    model = transformers.GPT2LMHeadModel(config).eval()
    settings = {"min_new_tokens": 20, "max_new_tokens": 20, "do_sample": False, "pad_token_id": 0}
    prompts = [torch.randint(1, 90, (1, length)) for length in (5, 9, 14)]
    right = [model.generate(prompt, **settings) for prompt in prompts]
    model.forward = compiled(model.forward)
    counts = []
    for prompt, tokens in zip(prompts, right, strict=True):
        assert model.generate(prompt, **settings).tolist() == tokens.tolist()
        counts.append(len(builds))
    assert counts[1] == counts[2] <= 4
    assert kernel_calls(lambda: model.generate(prompts[0], **settings))[1] >= 20


class Normed(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.LayerNorm(16, eps)

    def forward(self, x):
        return self.norm(self.linear(x))


def test_two_modules_that_differ_in_a_float_are_both_tuned(builds):
    x = torch.randn(4, 16) / 100
    for eps in (1e-5, 1e-3):
        fast = compiled(module := Normed(eps))
        fast(x)
        result, calls = kernel_calls(fast, x)
        assert_close(result, module(x), rtol=1e-4, atol=1e-4)
        assert calls == 1
