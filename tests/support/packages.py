"""A graph's layers as they run when they are left to torch."""

from types import SimpleNamespace

import numpy as np

from nltsp.runtime.arrays import Tensor
from nltsp.runtime.package.network import PackagedNetwork
from tuner.backends.kinds import backend_of
from tuner.backends.targets import resolve_target
from tuner.graph.layers import layers_of
from tuner.session.package.building import PackageBuilder


def package_in_torch(graph, target="cuda"):
    """The package of a graph that has no kernel."""
    layers, target = layers_of(graph), resolve_target(target)
    part = SimpleNamespace(
        layers=layers,
        inputs={b.name: Tensor.of(b) for b in graph.inputs},
        outputs={b.name: Tensor.of(b) for b in graph.outputs},
        checks=graph.checks,
        ranges=graph.ranges,
        arranged=None,
        caches=(),
    )
    tasks = {layer.task.spec: layer.task for layer in layers}
    return PackageBuilder(tasks, {}, target, backend_of(target.kind).packager).build(part, ())


def in_torch(graph, target="cuda"):
    """A function of numpy's arrays, as `in_numpy` gives."""
    network = PackagedNetwork(package_in_torch(graph, target).contents, "cpu")

    def run(*inputs):
        results = network(*inputs)
        return [*map(np.asarray, results if isinstance(results, tuple) else [results])]

    return run
