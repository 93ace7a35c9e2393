"""The network that corrects the prior, and its gradients.

It is written in numpy, because importing torch takes longer than ranking a whole network does.
"""

from collections.abc import Callable, Mapping

import numpy as np

from nltsp.cost.features import Features, feature_names
from nltsp.cost.models.model import Arrays
from nltsp.cost.models.ramps import Ramps
from nltsp.cost.paths import Floats, Mask
from nltsp.cost.priors.kernel_time import kernel_columns

WIDTH = 64
_LOOP_WIDTH, _INNER_LOOPS = 24, 4
# The first layers, which read ramps: those of the loops, of the statements and of the kernels.
FIRST_LAYERS = ("loop", "statement", "kernel.first")
_LAST_LAYERS = ("correction", "pipelined", "kernel.last")

# Given a loss's gradient by a result, it gives the gradient of each weight that had a part in it.
Backward = Callable[[Floats], Arrays]


class PriorCorrection:
    """The network that gives each statement two factors: for the prior's compute and memory times.

    It reads the sum of all the loops on a statement's path, its innermost few loops one by one, and
    a sum over the tree's other statements.

    The last layer starts at zero, so an untrained network ranks exactly as the prior does. A GPU's
    pipelined kernels have a last layer of their own, because what is learned from other programs
    does not hold for them. Those that multiply matrices also get one factor from their kernel's
    features, and a tree of blocks gets that alone.
    """

    def __init__(self, ramps: Mapping[str, Ramps], seed: int) -> None:
        self.ramps, self.weights, rng = ramps, Arrays(), np.random.default_rng(seed)
        of_loops, of_rows = feature_names()
        self._columns = {
            name: own.columns(of_loops if name == "loop" else of_rows)
            for name, own in ramps.items()
        }
        for name, inputs, outputs in (
            ("loop", len(ramps["loop"]), _LOOP_WIDTH),
            ("statement", len(ramps["statement"]), WIDTH),
            ("path", (1 + _INNER_LOOPS) * _LOOP_WIDTH, WIDTH),
            ("context", 2 * WIDTH, WIDTH),
            ("correction", WIDTH, 2),
            ("pipelined", WIDTH, 2),
            ("kernel.first", len(ramps["kernel.first"]), WIDTH),
            ("kernel.second", WIDTH, WIDTH),
            ("kernel.last", WIDTH, 1),
        ):
            reach = 0 if name in _LAST_LAYERS else inputs**-0.5
            drawn = rng.uniform(-reach, reach, (outputs, inputs + 1)).astype(np.float32)
            self.weights[f"{name}.weight"] = drawn[:, 1:].copy()
            if name not in ("path", *_LAST_LAYERS):
                self.weights[f"{name}.bias"] = drawn[:, 0].copy()

    @property
    def is_trained(self) -> bool:
        return any(self.weights[f"{name}.weight"].any() for name in _LAST_LAYERS)

    def __call__(self, features: Features, kept: Floats | None = None) -> tuple[Floats, Backward]:
        """The logarithms of the factors. `kept` scales the hidden units, for dropout."""
        multiplies, is_whole = kinds_of_rows(features.statements)
        logs, steps = np.zeros((len(is_whole), 2), np.float32), list[Backward]()
        if not is_whole.all():
            own, of_statements = self._of_statements(features, kept)
            logs += own * ~is_whole[:, None]
            steps.append(lambda slope: of_statements(slope * ~is_whole[:, None]))
        if multiplies.any():
            rows = features.statements[multiplies]
            own, of_kernels = self._of_kernels(rows, None if kept is None else kept[multiplies])
            logs[multiplies] += own
            steps.append(lambda slope: of_kernels(slope[multiplies].sum(1, keepdims=True)))
        return logs, lambda slope: {n: g for step in steps for n, g in step(slope).items()}

    def _of_statements(self, features: Features, kept: Floats | None) -> tuple[Floats, Backward]:
        of_loops = self._ramps("loop", features.loops)
        of_statements = self._ramps("statement", features.statements)
        # Each path's loops from the innermost out. A short path is filled up with a row of zeros.
        depth = features.depth
        back = np.arange(1, max(depth.max(), _INNER_LOOPS) + 1)[:, None]
        places = np.where(back <= depth, np.cumsum(depth) - back, len(of_loops))
        loops = np.zeros((len(of_loops) + 1, _LOOP_WIDTH), np.float32)
        np.maximum(self._linear("loop", of_loops), 0, out=loops[:-1])
        by_depth = loops.take(places, 0)
        path = np.hstack([by_depth.sum(0) / 3, *by_depth[:_INNER_LOOPS]])
        own = _relu(self._linear("path", path) + self._linear("statement", of_statements))
        own = own if kept is None else own * kept
        both = np.hstack([own, _others(own, features)])
        context = _relu(self._linear("context", both))
        hidden = own + context
        marks = column(features, "option.stages") + column(features, "kernel.whole")
        heads = {"correction": marks[:, None] <= 0, "pipelined": marks[:, None] > 0}
        heads = {name: rows for name, rows in heads.items() if rows.any()}

        def backward(slope: Floats) -> Arrays:
            found = Arrays()
            slope = np.sum(
                [self._back(n, hidden, slope * rows, found) for n, rows in heads.items()], 0
            )
            by_both = self._back("context", both, slope * (context > 0), found)
            slope += by_both[:, :WIDTH] + _others(by_both[:, WIDTH:], features)
            slope *= (own > 0) if kept is None else (own > 0) * kept
            found |= self._slopes("statement", of_statements, slope)
            total, *inner = np.hsplit(self._back("path", path, slope, found), 1 + _INNER_LOOPS)
            by_loops = np.empty_like(loops)
            by_loops[places] = total / 3
            by_loops[places[:_INNER_LOOPS]] += np.array(inner)
            return found | self._slopes("loop", of_loops, by_loops[:-1] * (loops[:-1] > 0))

        return np.sum([self._linear(n, hidden) * rows for n, rows in heads.items()], 0), backward

    def _of_kernels(self, rows: Floats, kept: Floats | None) -> tuple[Floats, Backward]:
        ramps = self._ramps("kernel.first", rows)
        first = _relu(self._linear("kernel.first", ramps))
        first = first if kept is None else first * kept
        second = _relu(self._linear("kernel.second", first))

        def backward(slope: Floats) -> Arrays:
            found = Arrays()
            slope = self._back("kernel.last", first + second, slope, found)
            slope += self._back("kernel.second", first, slope * (second > 0), found)
            slope *= (first > 0) if kept is None else (first > 0) * kept
            return found | self._slopes("kernel.first", ramps, slope)

        return self._linear("kernel.last", first + second), backward

    def _ramps(self, layer: str, rows: Floats) -> Floats:
        return self.ramps[layer].of(rows.take(self._columns[layer], axis=1))

    def _linear(self, layer: str, inputs: Floats) -> Floats:
        results: Floats = inputs @ self.weights[f"{layer}.weight"].T
        if (bias := self.weights.get(f"{layer}.bias")) is not None:
            results += bias
        return results

    def _slopes(self, layer: str, inputs: Floats, slope: Floats) -> Arrays:
        """The gradients of a layer's weights, given that of its results."""
        found = {f"{layer}.weight": slope.T @ inputs, f"{layer}.bias": slope.sum(0)}
        return {name: each for name, each in found.items() if name in self.weights}

    def _back(self, layer: str, inputs: Floats, slope: Floats, found: Arrays) -> Floats:
        """The gradient of a layer's inputs. Those of its weights are added to `found`."""
        found |= self._slopes(layer, inputs, slope)
        return np.asarray(slope @ self.weights[f"{layer}.weight"])


def _relu(values: Floats) -> Floats:
    return np.maximum(values, 0, out=values)


def _others(rows: Floats, features: Features) -> Floats:
    """For each statement, a scaled sum of its tree's other rows. This is its own transpose."""
    return (features.sum_by_tree(rows).take(features.owner, 0) - rows) / 4


def names_of_layers() -> dict[str, list[str]]:
    """The features that each first layer reads. Those of the last two share a table."""
    of_loops, of_rows = feature_names()
    names = of_loops, of_rows[: -len(kernel_columns())], kernel_columns()
    return dict(zip(FIRST_LAYERS, names, strict=True))


def kinds_of_rows(rows: Floats) -> tuple[Mask, Mask]:
    """The statements of pipelined products, and those that stand for a whole tree of blocks."""
    multiplies, of_blocks = (
        rows[:, feature_names()[1].index(name)] > 0
        for name in ("kernel.multiplies", "statement.of_blocks")
    )
    return multiplies, multiplies & of_blocks


def column(features: Features, name: str) -> Floats:
    return features.statements[:, feature_names()[1].index(name)]
