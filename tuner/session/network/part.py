"""A network that is ready to tune. A program that we can take only in pieces has several."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from measure.checks.compare import Expected, max_error
from measure.checks.verify import ERROR_LIMITS
from nltsp.errors import InputError
from nltsp.runtime.arrays import Array, Tensor
from tuner.artifacts.manifest import digest
from tuner.graph.graph import Graph
from tuner.graph.layers import Layer, layers_of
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

    @staticmethod
    def of(original: Original, fuses_lookups: bool = True) -> Subgraph:
        graph, taken = replace(original.graph, fuses_lookups=fuses_lookups), set[str]()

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
        for tensor, right in zip(outputs.values(), expected, strict=True):
            if (tensor.dtype, tensor.shape) != (right.dtype.name, right.shape):
                raise InputError(
                    f"the output {tensor.name!r:.200} was imported as {tensor.dtype} "
                    f"{tensor.shape}, and the original gives {right.dtype} {right.shape}. Export "
                    "the network without the operator that makes it."
                )
        original = replace(original, graph=replace(graph, constants={}))
        layers = layers_of(graph)
        return Subgraph(layers, inputs, outputs, graph.checks, examples, expected, graph, original)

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


def workloads_of(parts: Sequence[Subgraph]) -> list[tuple[Workload, int]]:
    """The distinct tasks, each with how many layers it is, the most work first."""
    found = {layer.task.spec: layer.task for part in parts for layer in part.layers}
    counts = Counter(layer.task.spec for part in parts for layer in part.layers)
    pairs = [(workload, counts[spec]) for spec, workload in found.items()]
    return sorted(pairs, key=lambda pair: -pair[0].problem.flops * pair[1])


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
    return digest(" ".join(specs).encode())[:16]
