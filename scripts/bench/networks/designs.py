"""Published networks whose graphs branch, and which `transformers` does not have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_CLASSES = 1000
Window = int | tuple[int, int]


class _Branches(nn.ModuleList):
    """Branches that each get the same input, and whose results are concatenated."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__(branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


def _conv(c_in: int, c_out: int, window: Window, **options: Any) -> nn.Conv2d:
    """A convolution that keeps the map's size, apart from its stride, unless given a `padding`."""
    sides = (window, window) if isinstance(window, int) else window
    options.setdefault("padding", tuple(side // 2 * options.get("dilation", 1) for side in sides))
    return nn.Conv2d(c_in, c_out, window, bias=False, **options)


def _unit(c_in: int, c_out: int, window: Window, **options: Any) -> nn.Sequential:
    return nn.Sequential(_conv(c_in, c_out, window, **options), nn.BatchNorm2d(c_out), nn.ReLU())


def _chain(channels: int, *steps: tuple[int, Window]) -> nn.Sequential:
    """A chain of units. Each step is a unit's output channels and its window."""
    widths = [channels, *(width for width, _ in steps)]
    return nn.Sequential(*(_unit(widths[i], *step) for i, step in enumerate(steps)))


def _classifier(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, _CLASSES))


_GROWTH = 32


def _preactivated(c_in: int, c_out: int, window: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(c_in), nn.ReLU(), _conv(c_in, c_out, window))


class _DenseBlock(nn.ModuleList):
    def __init__(self, channels: int, depth: int) -> None:
        super().__init__(
            _preactivated(channels + i * _GROWTH, 4 * _GROWTH, 1)
            + _preactivated(4 * _GROWTH, _GROWTH, 3)
            for i in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet121() -> nn.Module:
    """DenseNet-121, after Huang et al., 2017."""
    channels = 64
    layers = [_unit(3, channels, 7, stride=2), nn.MaxPool2d(3, 2, 1)]
    for i, depth in enumerate((6, 12, 24, 16)):
        if i:
            layers += [_preactivated(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        layers.append(_DenseBlock(channels, depth))
        channels += depth * _GROWTH
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(), _classifier(channels))


def _pooled(c_in: int, c_out: int) -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(3, 1, 1), _unit(c_in, c_out, 1))


def _halving(c_in: int, c_out: int) -> nn.Sequential:
    return _unit(c_in, c_out, 3, stride=2, padding=0)


def _mixed_35(channels: int, pooled: int) -> nn.Module:
    return _Branches(
        _unit(channels, 64, 1),
        _chain(channels, (48, 1), (64, 5)),
        _chain(channels, (64, 1), (96, 3), (96, 3)),
        _pooled(channels, pooled),
    )


def _mixed_17(inner: int) -> nn.Module:
    row, column = (inner, (1, 7)), (inner, (7, 1))
    return _Branches(
        _unit(768, 192, 1),
        _chain(768, (inner, 1), row, (192, (7, 1))),
        _chain(768, (inner, 1), column, row, column, (192, (1, 7))),
        _pooled(768, 192),
    )


def _mixed_8(channels: int) -> nn.Module:
    def forked(*steps: tuple[int, Window]) -> nn.Module:
        fork = _Branches(_unit(384, 384, (1, 3)), _unit(384, 384, (3, 1)))
        return _chain(channels, *steps).append(fork)

    return _Branches(
        _unit(channels, 320, 1),
        forked((384, 1)),
        forked((448, 1), (384, 3)),
        _pooled(channels, 192),
    )


def inception_v3() -> nn.Module:
    """Inception v3, after Szegedy et al., 2016, without the auxiliary head."""
    return nn.Sequential(
        _halving(3, 32),
        _unit(32, 32, 3, padding=0),
        _unit(32, 64, 3),
        nn.MaxPool2d(3, 2),
        _unit(64, 80, 1),
        _unit(80, 192, 3, padding=0),
        nn.MaxPool2d(3, 2),
        *(_mixed_35(*widths) for widths in ((192, 32), (256, 64), (288, 64))),
        _Branches(
            _halving(288, 384),
            _chain(288, (64, 1), (96, 3)) + _halving(96, 96),
            nn.MaxPool2d(3, 2),
        ),
        *map(_mixed_17, (128, 160, 160, 192)),
        _Branches(
            _unit(768, 192, 1) + _halving(192, 320),
            _chain(768, (192, 1), (192, (1, 7)), (192, (7, 1))) + _halving(192, 192),
            nn.MaxPool2d(3, 2),
        ),
        *map(_mixed_8, (1280, 2048)),
        _classifier(2048),
    )


# A cell's node is the sum of two operations, each on an earlier node. 0 and 1 are its inputs.
_NORMAL = (
    (("separable", 0), ("separable", 1)),
    (("separable", 0), ("separable", 1)),
    (("separable", 1), ("skip", 0)),
    (("skip", 0), ("dilated", 2)),
)
_REDUCTION = (
    (("pool", 0), ("pool", 1)),
    (("skip", 2), ("pool", 1)),
    (("pool", 0), ("skip", 2)),
    (("skip", 2), ("pool", 1)),
)


def _rectified(c_out: int, *layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), *layers, nn.BatchNorm2d(c_out))


def _operation(kind: str, channels: int) -> nn.Module:
    """One operation of a cell. In this genotype, only the pools have a stride."""

    def separable(dilation: int) -> nn.Sequential:
        depthwise = _conv(channels, channels, 3, groups=channels, dilation=dilation)
        return _rectified(channels, depthwise, _conv(channels, channels, 1))

    if kind == "separable":
        return separable(1) + separable(1)
    if kind == "dilated":
        return separable(2)
    return nn.MaxPool2d(3, 2, 1) if kind == "pool" else nn.Identity()


class _FactorizedReduction(nn.Module):
    """A halving of the map: half of the channels sample the even pixels, and half the odd."""

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.even, self.odd = (_conv(c_in, c_out // 2, 1, stride=2) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.even(x), self.odd(x[:, :, 1:, 1:])], 1)


class _Cell(nn.Module):
    """A DARTS cell. It takes the last two cells' results, and passes on the last and its own."""

    def __init__(self, c_in: Sequence[int], channels: int, reduces: bool, uneven: bool) -> None:
        super().__init__()
        older = _FactorizedReduction(c_in[0], channels) if uneven else _conv(c_in[0], channels, 1)
        self.older = _rectified(channels, older)
        self.newer = _rectified(channels, _conv(c_in[1], channels, 1))
        self.genotype = _REDUCTION if reduces else _NORMAL
        self.operations = nn.ModuleList(
            _operation(kind, channels) for node in self.genotype for kind, _ in node
        )

    def forward(self, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        nodes, operations = [self.older(inputs[0]), self.newer(inputs[1])], iter(self.operations)
        for node in self.genotype:
            left, right = (next(operations)(nodes[source]) for _, source in node)
            nodes.append(left + right)
        return inputs[1], torch.cat(nodes[2:], 1)


class Darts(nn.Module):
    """DARTS, after Liu et al., 2019: the second-order genotype, stacked for ImageNet."""

    def __init__(self, channels: int = 48, depth: int = 14) -> None:
        super().__init__()
        half = channels // 2
        self.first = nn.Sequential(
            _unit(3, half, 3, stride=2),
            _conv(half, channels, 3, stride=2),
            nn.BatchNorm2d(channels),
        )
        self.second = _rectified(channels, _conv(channels, channels, 3, stride=2))
        self.cells, widths, uneven = nn.Sequential(), [channels, channels], True
        for i in range(depth):
            reduces = i in (depth // 3, 2 * depth // 3)
            channels *= 2 if reduces else 1
            self.cells.append(_Cell(widths[-2:], channels, reduces, uneven))
            widths.append(len(_NORMAL) * channels)
            uneven = reduces
        self.classifier = _classifier(widths[-1])

    def forward(self, x: Tensor) -> Any:
        x = self.first(x)
        return self.classifier(self.cells((x, self.second(x)))[1])


def _twice(c_in: int, c_out: int) -> nn.Module:
    return _chain(c_in, (c_out, 3), (c_out, 3))


class _Level(nn.Module):
    """A level of the U, with those below it."""

    def __init__(self, c_in: int, channels: int, levels: int) -> None:
        super().__init__()
        wide = 2 * channels
        self.encoder = _twice(c_in, channels)
        self.below = nn.Sequential(
            nn.MaxPool2d(2),
            _Level(channels, wide, levels - 1) if levels > 1 else _twice(channels, wide),
            nn.ConvTranspose2d(wide, channels, 2, 2),
        )
        self.decoder = _twice(wide, channels)

    def forward(self, x: Tensor) -> Any:
        skip = self.encoder(x)
        return self.decoder(torch.cat([skip, self.below(skip)], 1))


def unet(channels: int = 32) -> nn.Module:
    """U-Net, after Ronneberger et al., 2015, with padding and batch norms."""
    return nn.Sequential(_Level(3, channels, levels=4), nn.Conv2d(channels, 1, 1))
