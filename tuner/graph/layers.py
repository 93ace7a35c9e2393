"""A graph as layers: calls of tasks. Layers that compute alike share one task, in any network."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

from measure.checks.verify import ERROR_LIMITS, Problem
from nltsp.ir import fingerprint
from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.index import Index
from nltsp.ir.sizes import Point, dimension, nominal, own_dimensions, value_at
from nltsp.ir.values.nodes import Apply, Buffer, Load
from nltsp.ir.values.queries import loads, may_trap, names, walk
from nltsp.runtime.arrays import Array, Tensor
from nltsp.schedule.patterns import factors, is_padded, is_quantized, iterations, operations
from tuner.algorithms.narrow.blocks import weights_in_blocks
from tuner.graph.graph import Graph, Opaque
from tuner.graph.passes.fusion import Group, groups_of, is_attention, is_heavy
from tuner.graph.passes.sequence import after_passes
from tuner.graph.passes.weights import folded
from tuner.graph.quantized.pairs import small_weights
from tuner.graph.reference import AlgorithmReference
from tuner.graph.spilling import LARGE_BYTES, WeightsFile
from tuner.graph.views import change_loads, change_tables, renamed
from tuner.workloads.workload import Irregular, Workload

# The algorithm of a copy or a fill between bands. It runs as plain loops, which become memcpy.
MOVE = "move"
_NOISE: Mapping[str, Array] = {}


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of a task in a network.

    Each of the task's arrays is one of the graph's `buffers`, by name, or one of the `weights`.
    `offsets` says how many bytes into its buffer an array starts. The bands of a layer share the
    same `weights` objects. `sizes` has the value of each of the task's dimensions.
    """

    label: str
    task: Workload
    buffers: Mapping[str, str]
    weights: Mapping[str, Array]
    offsets: Mapping[str, int] = field(default_factory=dict)
    sizes: Point = field(default_factory=dict)

    @property
    def kind(self) -> tuple[str | int, ...]:
        """What is equal for layers that call one task at the same sizes."""
        return self.task.spec, *self.sizes.values()

    def at(self, point: Point) -> "Layer":
        """The layer where the network's dimensions have these sizes."""
        sizes = {name: value_at(size, point) for name, size in self.sizes.items()}
        offsets = {name: value_at(offset, point) for name, offset in self.offsets.items()}
        return replace(self, task=self.task.at(sizes), offsets=offsets, sizes=sizes)


def layers_of(graph: Graph, spills: bool = True) -> list[Layer]:
    """The graph's layers. With `spills`, large weights go to a file, to free the graph's memory."""
    graph = after_passes(graph)
    is_large = sum(array.nbytes for array in graph.constants.values()) > LARGE_BYTES
    with ExitStack() as stack:
        file = WeightsFile(stack) if is_large and spills else None
        return [layer_of(group, graph, file=file) for group in groups_of(graph)]


def layer_of(
    group: Group | Opaque, graph: Graph, cold: bool = True, file: WeightsFile | None = None
) -> Layer:
    """The layer that computes a group.

    Its weights are `cold` unless it runs many times in a row. They go to any `file`.
    """
    if isinstance(group, Opaque):
        return _call(group, graph)
    stages, arrays = folded(group, graph.constants)
    arrays = {name: file.kept(array) for name, array in arrays.items()} if file else arrays
    stages = [renamed(stage, drop_units=True) for stage in stages]
    roles = [*map(_role, stages)]
    own = [f"{role}{roles[:at].count(role) or ''}" for at, role in enumerate(roles[:-1])] + ["y"]
    inner = dict(zip((stage.name for stage in stages), own, strict=True))
    given: dict[Buffer, Buffer] = {}

    def argument(buffer: Buffer) -> Buffer:
        letter = "w" if buffer.name in arrays else "x"
        count = sum(each.name[0] == letter for each in given.values())
        return given.setdefault(buffer, replace(buffer, name=f"{letter}{count or ''}"))

    def canonical(load: Load) -> Load:
        pairs = zip(load.index, load.buffer.shape, strict=True)
        long = [(index, extent) for index, extent in pairs if extent != Index.of(1)]
        buffer = replace(load.buffer, shape=tuple(extent for _, extent in long))
        if buffer.name in inner:
            buffer = replace(buffer, name=inner[buffer.name])
        else:
            buffer = argument(buffer)
        return buffer.at(*(index for index, _ in long))

    def in_layer(stage: Stage) -> Stage:
        value = change_loads(stage.value, canonical)
        value = change_tables(value, argument) if stage.tables else value
        return replace(stage, write=canonical(stage.write), value=value)

    stages = [*map(in_layer, stages)]
    weights = {new.name: arrays[old.name] for old, new in given.items() if old.name in arrays}
    buffers = {new.name: old.name for old, new in given.items() if old.name not in arrays}
    arguments = tuple(given.values()), (stages[-1].buffer,)
    algorithm = Algorithm("direct", *arguments, tuple(stages), frozenset(weights), cold=cold)
    if graph.finds_small:
        small = {name for stage in stages for name in small_weights(stage, weights)}
        algorithm = replace(algorithm, small=frozenset(small))
    algorithm, sizes = with_own_dimensions(algorithm)
    main = next((stage for stage in group if is_heavy(stage)), group[-1])
    buffers["y"] = group[-1].name
    # Noise for scales would saturate every result, and so hide any fault.
    task = task_of(algorithm, weights if is_quantized(stages) or algorithm.small else {})
    offsets = {"y": past_bytes} if (past_bytes := graph.past_bytes(group[-1].name)) else {}
    return Layer(graph.label(main.name), task, buffers, weights, offsets, sizes)


def with_own_dimensions(algorithm: Algorithm) -> tuple[Algorithm, Point]:
    """The algorithm over dimensions `n0`, `n1` and so on, and what each is in the network's terms.

    So layers whose maps differ in size, as after a pool, may still be one task.
    """
    found = own_dimensions(index for stage in algorithm.stages for index in stage.indices)
    sizes = {f"n{at}": size for at, size in enumerate(found.values())}
    own = {
        factor: Index.of(dimension(name)) - (Index.of(size) - Index((((factor,), 1),)))
        for factor, (name, size) in zip(found, sizes.items(), strict=True)
    }
    return algorithm.with_indices(lambda i: i.with_factors(own)) if own else algorithm, sizes


def _role(stage: Stage) -> str:
    if stage.tables:
        return "lookup"
    if not stage.reduce:
        return "pad" if is_padded(stage.value) else "map"
    if not is_heavy(stage):
        return "reduce"
    if not factors(stage):
        return "matmul" if weights_in_blocks(stage) else "pool"
    left, right = map(names, factors(stage))
    slides = any(len(index.names) > 1 for load in loads(stage.value) for index in load.index)
    if len(stage.reduce) == 1 and not (
        slides and left ^ right and nominal(stage.reduce[0].extent) < 16
    ):
        return "matmul"
    return "conv" if left - right and right - left else "depthwise"


def is_move(task: Workload) -> bool:
    return isinstance(task.algorithm, Algorithm) and task.algorithm.name == MOVE


def task_of(algorithm: Algorithm, weights: Mapping[str, Array] = _NOISE) -> Workload:
    """The task of a layer, whose kernels are checked with these `weights` or else with noise."""
    stages = algorithm.stages
    main = max(stages, key=lambda stage: (is_heavy(stage), bool(stage.reduce), bool(stage.tables)))
    values = [node for stage in stages for node in walk(stage.value) if isinstance(node, Apply)]
    problem = Problem(
        tuple(map(Tensor.of, algorithm.inputs)),
        tuple(map(Tensor.of, algorithm.outputs)),
        sum(2 * iterations(s) if weights_in_blocks(s) else operations(s) for s in stages) or 1,
        AlgorithmReference(algorithm),
        positive=any(may_trap(stage.value) for stage in stages),
        precision=max(
            {"float64", *(v.dtype for v in values)}, key=lambda t: ERROR_LIMITS.get(t, 0)
        ),
        cold=algorithm.cold,
        weights=tuple(weights.items()),
    )
    sizes = ",".join(f"{axis.name}={axis.extent}" for axis in main.axes + main.reduce)
    identity = fingerprint.of_stages(algorithm.inputs, stages)
    role = MOVE if algorithm.name == MOVE else _role(main)
    role = "attention" if is_attention(stages) else role
    spec = f"layer.{role}:{sizes},id={identity},dtype={main.buffer.dtype}".replace(":,", ":")
    spec += ",weights=small" if algorithm.small else ""
    shapes = ("×".join(str(axis.extent) for axis in axes) for axes in (main.axes, main.reduce))
    label = f"{role} {next(shapes) or 1}"
    if main.reduce:
        label += f" over {next(shapes)}"
    task = Workload.of(spec, label, algorithm, problem)
    return (
        replace(task, sized=partial(_task_at, algorithm, weights)) if algorithm.dimensions else task
    )


def _task_at(algorithm: Algorithm, weights: Mapping[str, Array], point: Point) -> Workload:
    """The task at one size. Its SPEC has the id of that for all sizes, and then the point."""
    fixed, identity = (
        task_of(algorithm.at(point), weights),
        fingerprint.of_stages(algorithm.inputs, algorithm.stages),
    )
    return replace(fixed, spec=re.sub("(?<=id=)[^,]*", identity, fixed.spec) + _spelt(point))


def _spelt(point: Point) -> str:
    return "".join(f",{name}={size}" for name, size in point.items())


def _call(call: Opaque, graph: Graph) -> Layer:
    names = call.dimensions
    function = _function_at(call.function, {n: dimension(f"n{at}") for at, n in enumerate(names)})
    sizes = {f"n{at}": dimension(name) for at, name in enumerate(names)}
    signature = function.signature
    pairs = [*zip(signature.inputs + signature.outputs, call.inputs + call.outputs, strict=True)]
    weights = {own.name: graph.constants[b.name] for own, b in pairs if b.name in graph.constants}
    buffers = {own.name: b.name for own, b in pairs if own.name not in weights}
    task = _opaque_task(function)
    task = replace(task, sized=partial(_opaque_at, task.spec, function)) if sizes else task
    return Layer(graph.label(call.outputs[0].name), task, buffers, weights, sizes=sizes)


def _function_at(function: Irregular, point: Point) -> Irregular:
    from nltsp.codegen.tir_sizes import function_at  # Only opaque functions need TVM.
    from tuner.graph.ops.loops import PlainLoops

    func, signature = function_at(function.func, point), function.signature.at(point)
    if isinstance(function, PlainLoops) and function.for_wide_vectors:
        wide = _function_at(function.for_wide_vectors, point)
        function = replace(function, for_wide_vectors=wide)
    return replace(function, func=func, signature=signature)


def _opaque_at(spec: str, function: Irregular, point: Point) -> Workload:
    return replace(_opaque_task(_function_at(function, point)), spec=spec + _spelt(point))


def _opaque_task(function: Irregular) -> Workload:
    from tuner.workloads.tir.unscheduled import UnscheduledReference

    signature = function.signature
    inputs, outputs = (
        tuple(map(Tensor.of, each)) for each in (signature.inputs, signature.outputs)
    )
    flops = prod(outputs[0].shape)
    problem = Problem(
        inputs, outputs, flops, UnscheduledReference.of(function.func, signature, flops, True)
    )
    spec = f"layer.opaque:id={fingerprint.of_data(function.func.script(show_meta=True))}"
    label = f"opaque {'×'.join(map(str, outputs[0].shape)) or 1}"
    return Workload(spec, label, function, problem, None)
