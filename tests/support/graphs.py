"""Run a graph's layers with no search and no workers: in numpy, or as compiled kernels."""

import ctypes
from contextlib import chdir
from itertools import count

import numpy as np

from measure.cpu.build import CpuBuilder
from nltsp import InputError
from nltsp.ir.program import TirProgram
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.linking import objects_of
from nltsp.runtime.cpu.toolchain import Runtime
from nltsp.runtime.input_sizes import InputSizes
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.graph import opaque
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Opaque
from tuner.graph.layers import layers_of
from tuner.workloads.workload import Irregular


def _run(graph, layers, inputs, compute):
    pairs, point = zip(graph.inputs, inputs, strict=True), {}
    if graph.ranges:
        sizes = InputSizes([*map(Tensor.of, graph.inputs)], graph.ranges)
        point = sizes.point(sizes.of([x.shape for x in inputs]))
        layers = [layer.at(point) for layer in layers]
    arrays = {buffer.name: np.require(x, requirements="C") for buffer, x in pairs}
    for layer in layers:
        problem, own = layer.task.problem, dict(layer.weights)
        for tensor in problem.inputs:
            if tensor.name in layer.buffers:
                own[tensor.name] = arrays[layer.buffers[tensor.name]].reshape(tensor.shape)
        compute(layer, own)
        arrays |= {layer.buffers[tensor.name]: own[tensor.name] for tensor in problem.outputs}
    for name, message in graph.checks.items():
        if arrays[name].any():
            raise InputError(message)
    return [arrays[b.name].reshape(Tensor.of(b).at(point).shape) for b in graph.outputs]


def _evaluate(layer, own):
    algorithm = layer.task.algorithm
    if isinstance(algorithm, Irregular):
        signature = algorithm.signature
        own |= opaque.run(Opaque(algorithm, signature.inputs, signature.outputs), own)
    for stage in getattr(algorithm, "stages", ()):
        own[stage.name] = evaluate(stage, own)


def in_numpy(graph):
    """A function of the inputs. The layers are those that would be tuned, fused and folded."""
    layers = layers_of(graph)
    return lambda *inputs: _run(graph, layers, inputs, _evaluate)


def with_kernels(graph, kernel_of):
    """As `in_numpy`, but a layer for which `kernel_of` gives a function of its inputs runs that."""

    def compute(layer, own):
        if kernel := kernel_of(layer):
            (own["y"],) = kernel([own[tensor.name] for tensor in layer.task.problem.inputs])
        else:
            _evaluate(layer, own)

    layers = layers_of(graph)
    return lambda *inputs: _run(graph, layers, inputs, compute)


class Compiler:
    """Each layer gets its default schedule. A kernel is built once, in `folder`."""

    def __init__(self, folder, target=None):
        self._folder, self._target = folder, target or resolve_target("cpu", 1)
        self._runtime, self._numbers = Runtime.compile(folder), count()
        self._builder = CpuBuilder(self._target.chip, self._runtime, folder)
        self._loaded = ctypes.CDLL(str(self._runtime.library))
        self._kernels = {}

    def __call__(self, graph):
        """A function of the inputs."""
        layers = layers_of(graph)
        new = {k.task.spec: k.task for k in layers if k.task.spec not in self._kernels}
        self._build({spec: self._program(task) for spec, task in new.items()})

        def call(layer, own):
            self._call(layer.task.spec, layer.task.problem, own)

        return lambda *inputs: _run(graph, layers, inputs, call)

    def kernel(self, program, problem):
        """A function from a list of inputs to a list of outputs."""
        self._build({program: program})

        def run(inputs):
            own = {tensor.name: x for tensor, x in zip(problem.inputs, inputs, strict=True)}
            self._call(program, problem, own)
            return [own[tensor.name] for tensor in problem.outputs]

        return run

    def _build(self, programs):
        with chdir(self._folder):
            built = {key: self._builder.compile(each) for key, each in programs.items()}
        if built:
            objects = objects_of([*built.values()], self._folder)
            path = self._folder / f"{next(self._numbers)}.so"
            # Loaded globally, the runtime would take the parallel loops of TVM's own libraries.
            if any(isinstance(each, TirProgram) for each in programs.values()):
                self._runtime.link(objects, path, standalone=True)  # It may have a parallel loop.
            else:
                self._runtime.link([*objects, self._runtime.library], path, standalone=False)
            library = ctypes.CDLL(str(path))
            self._kernels |= {key: (library, each) for key, each in built.items()}

    def _program(self, task):
        if isinstance(task.algorithm, Irregular):
            return opaque.program_of(task.algorithm, self._target.vector_bytes)
        return Space.of(task, self._target, False).default.program

    def _call(self, key, problem, own):
        library, built = self._kernels[key]
        built = built.at(dict(problem.point))
        for tensor in problem.outputs + built.own:
            own[tensor.name] = tensor.empty()
        for call in built.setup + built.calls:
            arrays = (ctypes.c_void_p(own[name].ctypes.data) for name, _ in call.arguments)
            library[call.kernel](*arrays, *map(ctypes.c_int64, call.sizes))
