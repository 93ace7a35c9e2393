"""A network that is ready to tune. A program that we can take only in pieces has several."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from measure.checks.compare import Expected, max_error
from measure.checks.verify import ERROR_LIMITS
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import Point, nominal
from nltsp.ir.target import Target
from nltsp.ir.values.queries import walk
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.plan import Cache
from nltsp.runtime.ranges import NO_RANGES, Ranges
from nltsp.schedule.intrinsics import intrinsics_of
from nltsp.schedule.patterns import clamped, is_quantized
from tuner.artifacts.manifest import digest
from tuner.graph.graph import Graph, Opaque
from tuner.graph.layers import Layer, layers_of
from tuner.graph.passes.precision import lowered
from tuner.graph.quantized.pairs import paired
from tuner.importers.original import Original
from tuner.report.results import Arranged
from tuner.workloads.workload import Workload

# Rounding builds up from layer to layer.
_ERROR_LIMIT, OF_A_LAYERS_LIMIT = 1e-3, 4


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A network's layers, with the examples that check them.

    `inputs` and `outputs` have the user's tensor for the name of each of the layers' buffers.
    `expected` is what the original gives for the `examples`. `checks` are as in a graph.
    It keeps its `graph` for as long as that may be arranged anew. The `original` has none of the
    graph's constants, because the layers have their own.

    If it has `ranges`, its shapes depend on those. `at` gives it at one size, which can be run.
    `precision` is the type that its products were lowered to, if they were.
    """

    layers: Sequence[Layer]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    checks: Mapping[str, str]
    examples: Sequence[Array]
    expected: Sequence[Array]
    graph: Graph | None
    original: Original
    arranged: Arranged | None = None
    ranges: Ranges = NO_RANGES
    precision: DType | None = None

    @staticmethod
    def of(original: Original, precision: DType | None = None, spills: bool = True) -> Subgraph:
        graph, taken = original.graph, set[str]()
        narrow = lowered(graph, precision) if precision else None
        graph, precision = (narrow, precision) if narrow else (graph, None)

        def named(tensor: Tensor, name: str) -> Tensor:
            while name in taken:
                name += "_"
            taken.add(name)
            return replace(tensor, name=name)

        inputs, outputs = (
            {b.name: named(Tensor.of(b), name) for b, name in zip(buffers, names, strict=True)}
            for buffers, names in (
                (graph.inputs, original.input_names),
                (graph.outputs, original.output_names),
            )
        )
        examples, expected = original.examples_and_results()
        _check_shapes([tensor.at(original.point) for tensor in outputs.values()], expected)
        original.rest()
        original = replace(original, graph=replace(graph, constants={}))
        if graph.ranges:  # Examples of other sizes are cut from those that the original took.
            original = replace(original, examples=tuple(examples))
        ends = inputs, outputs, graph.checks, examples, expected
        layers = layers_of(graph, spills)
        return Subgraph(layers, *ends, graph, original, None, graph.ranges, precision)

    def at(self, point: Point, runs_original: bool = False) -> Subgraph:
        """The part at these sizes. It is sure to have `expected` results if it `runs_original`."""
        if not self.ranges:
            return self
        original = self.original.at(point)
        inputs, outputs = (
            {name: tensor.at(point) for name, tensor in some.items()}
            for some in (self.inputs, self.outputs)
        )
        examples, expected = original.examples, tuple[Array, ...]()
        # An index that suits the examples' own sizes may lie outside a table that is shorter here.
        rows = min(original.table_sizes - self.original.table_sizes, default=None)
        is_outside = (x.dtype.kind in "iu" and rows and x.max(initial=0) >= rows for x in examples)
        # Or a running count of the examples may pass a table of positions.
        scans = (node for node in original.graph.nodes if isinstance(node, Opaque))
        counts = self.checks and any(node.outputs[0].dtype.is_integer for node in scans)
        if runs_original or counts or any(is_outside):
            examples, expected = map(tuple, original.examples_and_results())
            _check_shapes([*outputs.values()], expected)
        ends = inputs, outputs, self.checks, examples, expected
        rest = None, original, self.arranged
        return Subgraph(self.layers_at(point), *ends, *rest, precision=self.precision)

    def layers_at(self, point: Point) -> list[Layer]:
        tasks, layers = dict[object, Layer](), list[Layer]()
        for layer in self.layers:
            if (key := (*layer.kind, *layer.offsets.items())) not in tasks:
                tasks[key] = layer.at(point)
            own = tasks[key]
            layers.append(replace(layer, task=own.task, offsets=own.offsets, sizes=own.sizes))
        return layers

    @property
    def caches(self) -> Sequence[Cache]:
        """Its caches, by the names of the layers' buffers."""
        return self.original.graph.caches

    @property
    def specs(self) -> Sequence[str]:
        """The tasks of its layers before any passes, which tell it from other networks."""
        return self.arranged.specs if self.arranged else [k.task.spec for k in self.layers]

    @property
    def weights_bytes(self) -> int:
        """The size of the weights before they are packed."""
        arrays = {id(array): array for layer in self.layers for array in layer.weights.values()}
        return sum(array.nbytes for array in arrays.values())

    @property
    def is_half(self) -> bool:
        """Whether any layer is in half precision."""
        return self._layers_limit > ERROR_LIMITS["float32"]

    @cached_property
    def is_quantized(self) -> bool:
        """Whether any layer rounds floats to bytes."""
        algorithms = {layer.task.spec: layer.task.algorithm for layer in self.layers}.values()
        return any(
            is_quantized(each.stages)
            and any(clamped(x) for s in each.stages for x in walk(s.value))
            for each in algorithms
            if isinstance(each, Algorithm)
        )

    @property
    def error_limit(self) -> float:
        return max(_ERROR_LIMIT, OF_A_LAYERS_LIMIT * self._layers_limit)

    @property
    def _layers_limit(self) -> float:
        problems = [layer.task.problem for layer in self.layers]
        dtypes = {p.precision for p in problems} | {t.dtype for p in problems for t in p.outputs}
        return max(ERROR_LIMITS.get(dtype, 0) for dtype in dtypes)

    def errors(self, results: Sequence[Array]) -> dict[str, float]:
        """The error of each result, by the name of its output."""
        return {
            tensor.name: max_error(result, Expected(right))
            for tensor, result, right in zip(
                self.outputs.values(), results, self.expected, strict=True
            )
        }


def for_target(original: Original, target: Target) -> Original:
    """The original, with weights on which the target's products of bytes cannot saturate."""
    if any(each.halves for each in intrinsics_of(target)[:1]):
        return replace(original, graph=paired(original.graph))
    return original


def _check_shapes(outputs: Sequence[Tensor], expected: Sequence[Array]) -> None:
    for tensor, right in zip(outputs, expected, strict=True):
        if (tensor.dtype, tensor.shape) != (right.dtype.name, right.shape):
            raise InputError(
                f"the output {tensor.name!r:.200} was imported as {tensor.dtype} "
                f"{tensor.shape}, and the original gives {right.dtype} {right.shape}. Export "
                "the network without the operator that makes it."
            )


def workloads_of(parts: Sequence[Subgraph]) -> list[tuple[Workload, int]]:
    """The distinct tasks, each with how many layers it is, the most work first."""
    found = {layer.task.spec: layer.task for part in parts for layer in part.layers}
    counts = Counter(layer.task.spec for part in parts for layer in part.layers)
    pairs = [(workload, counts[spec]) for spec, workload in found.items()]
    return sorted(pairs, key=lambda pair: -nominal(pair[0].problem.flops) * pair[1])


def layers_by_task(
    parts: Sequence[Subgraph], times_us: Sequence[float] = ()
) -> dict[str, list[tuple[int, str, float | None]]]:
    """The position, the name and any time of each layer, by the SPEC of its task."""
    found = defaultdict[str, list[tuple[int, str, float | None]]](list)
    for at, layer in enumerate(each for part in parts for each in part.layers):
        found[layer.task.spec].append((at, layer.label, times_us[at] if times_us else None))
    return found


def fingerprint(parts: Sequence[Subgraph]) -> str:
    """A digest of the layers' kinds and sizes, without the ids, which a weight can change."""
    specs = [spec.partition("id=")[0] for part in parts for spec in part.specs]
    specs += [str(part.ranges) for part in parts if part.ranges]
    return digest(" ".join(specs).encode())[:16]
