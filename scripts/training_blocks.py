"""The blocks whose training steps are fused in the benchmark and the tests.

Attention is written out, and each norm, GELU and SiLU is one operator. `nn.Linear` has its bias
added by the matmul. Every function here is a `make_model` for `python -m tuner.fuse`.
The `small` blocks are in float32, and so are the `mixed` ones, which have the real sizes and are
meant for autocast. The others are in bfloat16.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Made = tuple[nn.Module, tuple[Tensor, ...]]


def _heads(x: Tensor, heads: int) -> Tensor:
    return x.view(*x.shape[:-1], heads, -1).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float) -> Tensor:
    scores = q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(mask, float("-inf")) if mask.dtype == torch.bool else scores + mask
    weights = functional.dropout(scores.softmax(-1), dropout)
    return (weights @ v).transpose(1, 2).flatten(2)


def _future(tokens: int) -> Tensor:
    return torch.ones(tokens, tokens, dtype=torch.bool).triu(1)


class Gpt2Block(nn.Module):
    future: Tensor

    def __init__(self, tokens: int, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.register_buffer("future", _future(tokens))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (_heads(each, self.heads) for each in self.qkv(self.first(x)).chunk(3, -1))
        attended = self.out(_attend(q, k, v, self.future, self.dropout))
        x = x + functional.dropout(attended, self.dropout)
        hidden = functional.gelu(self.up(self.second(x)), approximate="tanh")
        return x + functional.dropout(self.down(hidden), self.dropout)


class LlamaBlock(nn.Module):
    future: Tensor
    cos: Tensor
    sin: Tensor

    def __init__(self, tokens: int, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        rates = 1e4 ** -torch.arange(0, 1, 2 * heads / width)
        angles = torch.outer(torch.arange(tokens), rates).repeat(1, 2)
        for name, value in (
            ("cos", angles.cos()),
            ("sin", angles.sin()),
            ("future", _future(tokens)),
        ):
            self.register_buffer(name, value)

    def _rotated(self, x: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        return x * self.cos + torch.cat((-x[..., half:], x[..., :half]), -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        normed = self.first(x)
        q, k, v = (_heads(each(normed), self.heads) for each in (self.q, self.k, self.v))
        x = x + self.out(_attend(self._rotated(q), self._rotated(k), v, self.future, 0.0))
        normed = self.second(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))  # type: ignore[no-any-return]


class BertLayer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.first, self.second = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, padding: Tensor) -> Any:
        q, k, v = (_heads(each(x), self.heads) for each in (self.q, self.k, self.v))
        attended = self.out(_attend(q, k, v, padding, self.dropout))
        x = self.first(x + functional.dropout(attended, self.dropout))
        hidden = self.down(functional.gelu(self.up(x)))
        return self.second(x + functional.dropout(hidden, self.dropout))


class ResNetBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
        )

    def forward(self, x: Tensor) -> Any:
        y = self.body(x)
        y += x
        return y.relu_()


def _made(module: nn.Module, size: str, *inputs: Tensor) -> Made:
    """A block and its inputs. The first input needs its gradient, as it does inside a network."""
    dtype = torch.float32 if size == "small" else torch.bfloat16
    first, *rest = (each.to(dtype) for each in inputs)
    return module.to(dtype), (first.requires_grad_(), *rest)


def gpt2(size: str = "real") -> Made:
    batch, tokens = {"real": (8, 1024), "single": (1, 256), "small": (3, 24)}[size]
    width, heads = (32, 2) if size == "small" else (768, 12)
    return _made(Gpt2Block(tokens, width, heads, 0.1), size, torch.randn(batch, tokens, width))


def llama(size: str = "real") -> Made:
    batch, tokens = {"real": (1, 2048), "single": (1, 256), "small": (3, 24)}[size]
    width, heads, hidden = (32, 2, 88) if size == "small" else (4096, 32, 11008)
    return _made(LlamaBlock(tokens, width, heads, hidden), size, torch.randn(batch, tokens, width))


def bert(size: str = "real") -> Made:
    batch, tokens = {"real": (16, 512), "single": (1, 256), "small": (3, 24)}[size]
    width, heads = (32, 2) if size == "small" else (768, 12)
    padding = -1e4 * (torch.arange(tokens) >= tokens - torch.arange(batch).view(-1, 1, 1, 1))
    return _made(BertLayer(width, heads, 0.1), size, torch.randn(batch, tokens, width), padding)


def resnet(size: str = "real") -> Made:
    shape = {"real": (32, 64, 56, 56), "single": (1, 64, 56, 56), "small": (3, 8, 7, 7)}[size]
    return _made(ResNetBlock(shape[1]), size, torch.randn(shape))


def _in_float32(make: Callable[[], Made]) -> Made:
    module, (first, *rest) = make()
    return module.float(), (first.detach().float().requires_grad_(), *map(Tensor.float, rest))


mixed_gpt2, mixed_llama, mixed_bert, mixed_resnet = (
    partial(_in_float32, each) for each in (gpt2, llama, bert, resnet)
)
small_gpt2, small_llama, small_bert, small_resnet = (
    partial(each, "small") for each in (gpt2, llama, bert, resnet)
)
single_gpt2, single_llama, single_bert, single_resnet = (
    partial(each, "single") for each in (gpt2, llama, bert, resnet)
)
