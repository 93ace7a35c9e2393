"""Written-out attention becomes the vendor's kernel, wherever that means the same."""

import itertools
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.tuner.training.test_fused_package import exported
from tuner.training.attention.rewriting import with_fused_attention
from tuner.training.judging.checking import RewriteChecker, values_of_views
from tuner.training.judging.costs import Cost
from tuner.training.ops import views_in
from tuner.training.recording.capture import capture
from tuner.training.recording.model import TrainingModel
from tuner.training.standalone import attending

pytestmark = pytest.mark.usefixtures("warm_workers", "cheap_launches")

INF, TOKENS = math.inf, 24
FUTURE = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
PADDING = torch.arange(TOKENS) >= torch.tensor([TOKENS, 17]).view(2, 1, 1, 1)
LEAST = torch.finfo(torch.float32).min


class Attending(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.qkv = function, nn.Linear(16, 48)
        self.bias = nn.Parameter(torch.randn(2, TOKENS, TOKENS))

    def forward(self, x, mask):
        q, k, v = self.qkv(x).view(2, TOKENS, 3, 2, 8).permute(2, 0, 3, 1, 4)
        return self.function(q, k, v, mask, self.bias).transpose(1, 2).flatten(2)


def shares(q, k, change=lambda scores: scores):
    return change(q @ k.transpose(-2, -1) / 8**0.5).softmax(-1)


def filled(value):
    return lambda q, k, v, mask, _: shares(q, k, lambda s: s.masked_fill(mask, value)) @ v


def added(q, k, v, mask, _):
    return shares(q, k, lambda scores: scores + mask) @ v


def dropped(q, k, v, mask, _):
    return functional.dropout(shares(q, k, lambda s: s.masked_fill(mask, -1e9)), 0.3) @ v


def chosen(q, k, v, mask, _):
    scores = torch.einsum("bhid,bhjd->bhij", q * 0.3, k) / torch.full([], 2.0)
    scores = torch.where(~FUTURE, scores, torch.full([], LEAST))
    scores += mask
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(3), v)


def flat(q, k, v, mask, _):
    q, k, v = (each.reshape(4, TOKENS, 8) for each in (q, k, v))
    return torch.bmm(torch.baddbmm(mask, q, k.mT).softmax(-1), v).view(2, 2, TOKENS, 8)


def twice(q, k, v, mask, bias):
    y = added(q, k, v, mask, bias).transpose(1, 2).contiguous().transpose(1, 2)
    return added(y, y, y, mask, bias)


def reused(q, k, v, mask, _):
    return (own := shares(q, k)) @ v + own.amax()


def hooked(q, k, v, mask, _):
    (scores := q @ k.mT).register_hook(lambda grad: grad * 1.1)
    return scores.softmax(-1) @ v


class Lenient:
    """A fusion context whose judge checks values, and takes any rewrite for faster."""

    def __init__(self, numbers):
        self.decomposer = self.judge = self.costs = self
        self.numbers, self.wrongness = numbers, RewriteChecker(None, None, 0).complaint
        self.told = self.prepare = lambda _: None
        self.times_us, self.of = lambda _: (2.0, 1.0), lambda _: Cost()


def rewritten(function, mask, autocast=None):
    torch.manual_seed(0)
    model, x, numbers = Attending(function), torch.randn(2, TOKENS, 16), itertools.count()
    step = capture(TrainingModel.of(model, (x, mask), autocast=autocast), numbers)[1]
    return step, *with_fused_attention(step, Lenient(numbers))


def computed(step, graph, mask):
    """The output and the gradients on this mask."""
    whole = replace(graph, inputs=[*graph.inputs, *graph.tangents])
    tangent = torch.linspace(-1, 1, graph.tangents[0].size).view(graph.tangents[0].shape)
    torch.manual_seed(1)
    inputs = [step.examples[0], mask, *step.tensors, tangent]
    return values_of_views([*views_in((graph.outputs, graph.gradients))], whole, graph.ops, inputs)


def others_like(mask):
    """Masks of the same shape: as it is, at random, and with a row or all of it hidden."""
    noise, row = torch.rand(mask.shape) < 0.3, torch.zeros(mask.shape, dtype=torch.bool)
    row[..., 0, :] = True
    if mask.dtype == torch.bool:
        return [mask, noise, mask | row, torch.ones_like(mask)]
    lows = [mask.masked_fill(each, low) for each in (noise, row) for low in (-INF, LEAST, -1e4, -2)]
    return [mask, torch.randn(mask.shape), *lows]


@pytest.mark.parametrize(
    ("function", "mask", "count"),
    [
        (filled(-INF), FUTURE, 1),
        (filled(LEAST), FUTURE | PADDING, 1),
        (dropped, PADDING, 1),
        (added, PADDING * -1e4, 1),
        (added, (FUTURE | PADDING) * LEAST, 1),
        (chosen, PADDING * LEAST, 1),
        (flat, torch.zeros(4, TOKENS, TOKENS), 1),
        (twice, FUTURE * LEAST, 2),
        (lambda q, k, v, *_: shares(q, k.detach()) @ v, FUTURE, 1),
        (lambda q, k, v, *_: shares(q.detach(), k.detach()) @ v, FUTURE, 1),
        (lambda q, k, v, *_: shares(q, k[:, :, :20]) @ v[:, :, :20].detach(), FUTURE, 1),
    ],
)
def test_it_is_one_operator_each_way_and_right_on_any_mask(function, mask, count):
    step, graph, candidates = rewritten(function, mask)
    assert [a.refusal for each in candidates for a in each.attempts] == [""] * count
    words = [op.word for op in graph.ops]
    assert words.count("masked_attention") == words.count("attention_backward") == count
    assert words.count("key_masks") <= 1 and not {"bmm", "baddbmm", "_softmax", "draw"} & {*words}
    for each in others_like(mask):
        ours, right = (computed(step, own, each) for own in (graph, step.graph))
        torch.testing.assert_close(ours, right, rtol=1e-3, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "mask", "reason"),
    [
        (filled(-100.0), FUTURE, "may leave a masked key a share"),
        (filled(-INF), ~FUTURE, "sees no key"),
        (added, torch.arange(TOKENS) * 3.0, "large bias"),
        (lambda q, k, v, _, bias: added(q, k, v, bias, _), FUTURE, "bias needs a gradient"),
        (reused, FUTURE, "used elsewhere"),
        (lambda q, k, v, *_: (q @ k.mT).softmax(-2) @ v, FUTURE, "not over the keys"),
        (lambda q, k, v, *_: shares(q, k).mT @ v, FUTURE, "transposed"),
        (lambda q, k, v, m, _: ((q @ k.mT + m) / 2).softmax(-1) @ v, FUTURE * 1.0, "before any"),
        (hooked, FUTURE, "is off by"),
    ],
)
def test_what_means_something_else_stays_written_out(function, mask, reason):
    step, graph, (candidate,) = rewritten(function, mask)
    assert reason in candidate.attempts[0].refusal and graph.ops == step.graph.ops


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("function", "mask"), [(filled(-INF), FUTURE), (added, PADDING * -1e4)])
def test_it_is_found_between_the_casts_of_autocast(function, mask, dtype):
    step, graph, (candidate,) = rewritten(function, mask, dtype)
    assert candidate.kept, candidate.attempts[0].refusal
    for ours, right in zip(
        *(computed(step, own, mask) for own in (graph, step.graph)), strict=True
    ):
        assert ours.dtype == right.dtype and (ours - right).norm() < 0.03 * right.norm()


def test_torchs_own_attention_is_told_when_a_calls_mask_is_causal(monkeypatch):
    class Own(nn.Module):
        def forward(self, x, mask):
            return attend(attend(x, x, x, mask), x, x, mask)

    attend, told = functional.scaled_dot_product_attention, []
    x, past = torch.randn(1, 1, 300, 4, requires_grad=True), torch.ones(300, 300).tril().bool()
    graph = capture(TrainingModel.of(Own(), (x, past)), itertools.count())[1].graph
    forward = [op for op in graph.ops if op.phase == "forward"]
    assert [op.word for op in forward] == ["is_causal", "attention", "attention"]
    monkeypatch.setattr(
        functional, attend.__name__, lambda *args: told.append(args[-1]) or attend(*args)
    )
    for mask in past, past.T:
        (ours,) = values_of_views(graph.outputs, graph, forward, [x, mask])
        torch.testing.assert_close(ours, Own()(x, mask))
    assert told == [True, True, False, False]


def as_documented(q, k, v, heads, layout, *, pse, atten_mask, scale, keep_prob, sparse_mode):
    """`npu_fusion_attention` by its documented formula, on the shapes that it takes."""
    assert all(each.is_contiguous() for each in (q, k, v)) and keep_prob == 1
    q, k, v = (each.transpose(1, 2) if layout == "BSND" else each for each in (q, k, v))
    batch, count, rows, keys = (scores := q @ k.mT).shape
    assert heads == count
    if pse is not None:
        assert pse.shape[:3] in [(batch, heads, rows), (batch, heads, 1), (1, heads, rows)]
        assert pse.dtype == q.dtype and pse.shape[3] == keys
        scores = scores + pse
    if sparse_mode == 2:
        assert torch.equal(atten_mask, torch.ones(2048, 2048).triu(1).bool())
        atten_mask = atten_mask[:rows, :keys]
    elif atten_mask is not None:
        assert atten_mask.shape[:2] in [(batch, heads), (batch, 1), (1, 1)]
        assert atten_mask.shape[2:] == (rows, keys) and not atten_mask.all(-1).any()
    scores = (
        scores * scale if atten_mask is None else (scores * scale).masked_fill(atten_mask, -INF)
    )
    y = scores.softmax(-1) @ v
    return y.transpose(1, 2).contiguous() if layout == "BSND" else y, None


@pytest.mark.parametrize("tokens_first", [False, True])
def test_the_vendors_operator_is_called_as_its_documents_ask(tokens_first):
    torch.manual_seed(0)
    future, shape = FUTURE[None, None], (2, 3, TOKENS, TOKENS)
    operands = torch.randn(3, 2, TOKENS, 3, 8).transpose(2, 3)
    operands = operands if tokens_first else operands.contiguous()
    for is_causal, *steps in [
        [False],
        [True, (future, "hide", -INF)],
        [True, (future * LEAST, "add", 0.0)],
        [True, (~future, "show", -INF), (PADDING * -1e4, "add", 0.0)],
        [False, (future, "hide", -INF), (PADDING * LEAST, "add", 0.0)],
        [False, (PADDING, "hide", LEAST), (torch.randn(1, 1, TOKENS, TOKENS), "add", 0.0)],
        [False, (torch.rand(1, 3, 1, TOKENS) < 0.3, "hide", -1e9)],
    ]:
        masks = attending.key_masks(steps, shape, torch.float32, 0.3)
        assert masks.fit and masks.is_causal == is_causal
        ours = attending.attended(as_documented, *operands, masks, 0.3, 0.0)
        right = attending.attended(None, *operands, replace(masks, fit=False), 0.3, 0.0)
        torch.testing.assert_close(ours, right)


@pytest.mark.slow
def test_a_package_has_it_and_draws_eagers_dropout(ascend_tools, tmp_path, monkeypatch):
    x = torch.randn(2, TOKENS, 16)
    package, _ = exported((Attending(dropped), (x, FUTURE)), tmp_path, monkeypatch)
    text = Path(package.steps.__file__).read_text()
    assert "operators.masked_attention(" in text and "bmm" not in text
    model, found = package.module(Attending(dropped)), []
    for call in model, lambda *args: Attending.forward(model, *args):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(call(x, FUTURE).square().sum(), model.qkv.weight))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert model.forward.calls == 1
