"""NLTSP as published, as a baseline. It sees the loops alone, and only the outermost twelve.

The paper names each loop's stage, and says how the loop was split. A tree has neither, so a
stage's role stands in for them.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from nltsp.cost.features import Features, rows_of
from nltsp.cost.models.model import Arrays
from nltsp.cost.models.neural import NeuralModel, TrainingSettings
from nltsp.cost.paths import Floats, Level, Paths
from nltsp.cost.torch_modes import in_default_modes
from nltsp.ir.nest import LoopKind
from nltsp.ir.target import Target
from nltsp.schedule.batch import Ints
from nltsp.schedule.tree import SCOPES

_MAX_DEPTH, _WIDTH = 12, 256
_MAX_THREADS = 4  # A step is too small to keep more threads busy.
_INPUTS = 7 + len(LoopKind) + len(Level) + len(SCOPES)


def _fused_extents(paths: Paths) -> Floats:
    """The extents with fused loops joined again: a fused loop's innermost part gets them all."""
    extent, every = paths.extent.copy(), np.arange(len(paths.owner))
    group = np.broadcast_to(np.where(paths.kind(LoopKind.PARALLEL), -1, paths.level), extent.shape)
    last = np.zeros_like(every)
    for depth in range(1, len(extent)):
        live = extent[depth] > 1
        (joins,) = np.nonzero(live & (group[depth] != 0) & (group[depth] == group[last, every]))
        extent[depth, joins] *= extent[last[joins], joins]
        extent[last[joins], joins], last[live] = 1, depth
    return extent


def _loops(paths: Paths) -> tuple[Floats, Ints]:
    """A row for each loop, and the number of loops on each path."""
    extent = _fused_extents(paths)
    columns = {
        "extent": np.log2(extent),
        "fused": extent != paths.extent,
        "unroll": np.log2(1 + paths.unroll),
        "reduces": paths.stride[0] == 0,
        "common": paths.common,
        "accumulates": paths.accumulates,
        "copies": ~paths.arithmetic.any(axis=0),
        **{kind.name: paths.kind(kind) for kind in LoopKind},
        **{f"level {level}": paths.level == level for level in Level},
        **{scope: paths.scope(scope)[0] for scope in SCOPES},
    }
    kept = (extent > 1) & ((extent > 1).cumsum(axis=0) <= _MAX_DEPTH)
    return rows_of(columns, kept), kept.sum(axis=0)


def _layers(*sizes: int) -> nn.Sequential:
    linear = map(nn.Linear, sizes, sizes[1:])
    return nn.Sequential(*(layer for each in linear for layer in (each, nn.ReLU())))


class PaperNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.loop = _layers(_INPUTS, 64, _WIDTH)
        self.from_loop, self.from_state = (nn.Linear(_WIDTH, 4 * _WIDTH) for _ in range(2))
        self.residual = nn.ModuleList(_layers(_WIDTH, _WIDTH) for _ in range(2))
        self.head = nn.Sequential(_layers(_WIDTH, _WIDTH, 64), nn.Linear(64, 1, bias=False))

    def forward(self, features: Features) -> Tensor:
        hidden, owner = torch.zeros(features.trees, _WIDTH), torch.from_numpy(features.owner)
        hidden = hidden.index_add(0, owner, self._read_paths(features))
        for block in self.residual:
            hidden = hidden + block(hidden)
        scores: Tensor = self.head(hidden)
        return scores.squeeze(1)

    def _read_paths(self, features: Features) -> Tensor:
        """An LSTM's last state on each path. Paths with a common prefix share its computation."""
        digests = features.loops @ np.random.default_rng(0).random(_INPUTS)
        _, examples, row = np.unique(digests, return_index=True, return_inverse=True)
        inputs = self.from_loop(self.loop(torch.from_numpy(features.loops[examples])))
        depth, first = features.depth, np.cumsum(features.depth) - features.depth
        states, cell = [torch.zeros(1, _WIDTH)], torch.zeros(1, _WIDTH)
        node, last = np.zeros_like(depth), np.zeros_like(depth)
        for level in range(depth.max()):
            live = depth > level
            steps = node[live] * len(examples) + row[first[live] + level]
            steps, node[live] = np.unique(steps, return_inverse=True)
            last[live] = sum(map(len, states)) + node[live]
            parent, loop = map(torch.from_numpy, np.divmod(steps, len(examples)))
            gates = inputs.index_select(0, loop)
            gates = gates + self.from_state(states[-1]).index_select(0, parent)
            admit, keep, new, show = gates.chunk(4, 1)
            cell = keep.sigmoid() * cell.index_select(0, parent) + admit.sigmoid() * new.tanh()
            states.append(show.sigmoid() * cell.tanh())
        return torch.cat(states).index_select(0, torch.from_numpy(last))


class PaperModel(NeuralModel):
    kind = "paper"
    settings = TrainingSettings(
        50, 2e-3, decay=0.8, period=10, weight_decay=1e-6, beta2=0.999, amsgrad=True
    )

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        # The caller's random numbers stay as they were.
        with torch.random.fork_rng(devices=[]), _own_settings():
            torch.default_generator.manual_seed(seed)
            self._network = PaperNetwork()
        self._use({name: w.detach().numpy() for name, w in self._network.named_parameters()})

    def predict(self, features: Features) -> Floats:
        with _own_settings(), torch.no_grad():
            return np.asarray(self._network(features).numpy())

    def gradients(self, features: Features, times: Sequence[Floats], adapting: bool) -> Arrays:
        with _own_settings(1 if adapting else min(torch.get_num_threads(), _MAX_THREADS)):
            scores = torch.split(self._network(features), [*map(len, times)])
            loss = torch.stack([*map(_loss, scores, map(torch.from_numpy, times))]).mean()
            found = torch.autograd.grad(loss, [*self._network.parameters()], allow_unused=True)
        return {n: g.numpy() for n, g in zip(self.weights, found, strict=True) if g is not None}

    def features(self, groups: Sequence[Paths], trees: int, target: Target) -> Features:
        loops, depth = map(np.concatenate, zip(*map(_loops, groups), strict=True))
        nothing = np.zeros((len(depth), 0), np.float32), np.ones(len(depth), np.float32)
        return Features(trees, loops, depth, *nothing, np.concatenate([p.owner for p in groups]))


def _loss(scores: Tensor, latency_us: Tensor) -> Tensor:
    """LambdaRank: a pair counts by what swapping it would do to the NDCG."""
    gain = 2 ** (latency_us.min() / latency_us) - 1
    discounts = 1 / torch.log2(torch.arange(len(scores)) + 2)
    ideal = (gain.sort(descending=True).values * discounts).sum()
    discount = discounts[scores.argsort(descending=True).argsort()]
    change = (gain[:, None] - gain).clamp(min=0) * (discount[:, None] - discount).abs() / ideal
    return (change * nn.functional.softplus(scores - scores[:, None])).sum()


@contextmanager
def _own_settings(threads: int = 1) -> Iterator[None]:
    """Run torch with our settings, whatever the caller has set, and restore the caller's after.

    We use one thread, because torch's idle threads spin, which spoils the timings that follow.
    Denormal numbers are flushed, because Intel's CPUs are slow at them.
    """
    theirs, dtype = torch.get_num_threads(), torch.get_default_dtype()
    flushed = not sys.float_info.min / 2
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad(), in_default_modes():
            yield
    finally:
        torch.set_num_threads(theirs)
        torch.set_default_dtype(dtype)
        torch.set_flush_denormal(flushed)
