"""Run packages with no device: with every layer left to torch, or in a stand-in."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import example_point
from nltsp.runtime.package.contents import LAYERS, PackageContents
from nltsp.runtime.package.network import PackagedNetwork
from tuner.artifacts.package_files import PACKAGE
from tuner.backends.kinds import backend_of
from tuner.backends.roles import PackagedSource
from tuner.backends.targets import resolve_target
from tuner.graph.layers import layers_of
from tuner.session.package.building import BuiltPackage, PackageBuilder
from tuner.session.package.hosts import HostedNetwork, in_a_worker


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


@contextmanager
def in_a_stand_in(folder):
    """The package of a run as a function of arrays, in the interpreter or in OpenCL."""
    contents = PackageContents.read(Path(folder, PACKAGE))
    plan, names = contents.plan, contents.sources.keys() - {LAYERS}
    sources = [PackagedSource(Path(name).suffix, "", plan) for name in names]
    with in_a_worker(backend_of(contents.manifest.kind).packager.stand_in(sources)) as opened:
        package = BuiltPackage(contents, SimpleNamespace(at=lambda point: None))
        host = opened(package)
        yield lambda *inputs: HostedNetwork(
            package, host, example_point(plan.inputs, plan.ranges, inputs)
        )(*inputs)
