"""Training steps to fuse. Each function is a `make_model`."""

import torch
from torch import nn
from torch.nn import functional


class Awkward(nn.Module):
    """Tied weights, dropout, batch-norm statistics, and whole and partial updates in place."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 16), nn.Linear(16, 11, bias=False)
        self.head.weight = self.embed.weight
        self.norm, self.mix, self.drop = nn.BatchNorm1d(16), nn.Linear(16, 16), nn.Dropout(0.3)
        self.register_buffer("average", torch.zeros(16))
        self.scale = 0.5

    def forward(self, tokens):
        x = self.drop(self.norm(self.embed(tokens)).relu_())
        y = self.mix(x)
        y[:, :4] *= 2
        y += x
        with torch.no_grad():
            self.average.mul_(0.9).add_(y.mean(0), alpha=0.1)
        return {"logits": self.head(y - self.average) * self.scale, "best": [y.argmax(-1), None]}


def awkward():
    model, tokens = Awkward(), torch.randint(11, (9,))
    targets = tokens.roll(1).masked_fill(torch.arange(9) == 2, -100)
    groups = [{"params": model.embed.parameters(), "weight_decay": 0.1}]
    groups.append({"params": [*model.norm.parameters(), *model.mix.parameters()]})
    return (
        model,
        (tokens, targets),
        lambda output, labels: functional.cross_entropy(output["logits"], labels),
        torch.optim.SGD(groups, lr=0.05, momentum=0.9),
    )


class Gated(nn.Module):
    """Its norm is written out, under a name that says nothing."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 32)
        self.thing = nn.Parameter(torch.randn(16))

    def forward(self, x):
        x = self.first(x) + x
        x = self.thing * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        gate, value = self.second(x).chunk(2, -1)
        return functional.silu(gate) * value + x


def gated():
    print("as users' code does")
    return Gated(), (torch.randn(5, 16),)


class Tagger(nn.Module):
    """It takes keywords, and has operators from each of autocast's lists."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 16), nn.LayerNorm(16)
        self.up, self.head = nn.Linear(16, 16), nn.Linear(16, 5)

    def forward(self, tokens, *, gains=None, labels=None):
        x = self.embed(tokens)
        x = x + self.up(functional.gelu(self.up(self.norm(x)))).softmax(-1) * gains
        logits = self.head(x)
        return {"logits": logits, "loss": functional.cross_entropy(logits, labels)}


def tagger():
    model, tokens = Tagger(), torch.randint(11, (12,))
    inputs = {"labels": tokens % 5, "gains": torch.rand(12, 1) + 1, "tokens": tokens}
    return model, inputs, None, torch.optim.AdamW(model.parameters(), 0.02)


def chain():
    model = nn.Sequential(nn.Conv1d(2, 3, 1, bias=False), nn.GELU(), nn.Tanh(), nn.Sigmoid())
    return model, (torch.randn(2, 2, 9),)


def squashed():
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.Sigmoid(), nn.Tanh())
    return model, (torch.randn(1, 1, 5),), torch.sum
