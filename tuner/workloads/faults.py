"""Find the mistakes in a named operator's definition, before they show as kernels that fail."""

import pickle
from collections.abc import Iterator

from measure.checks.verify import Problem
from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.index import Index
from nltsp.ir.validate import algorithm_faults
from nltsp.ir.values.nodes import Load, Select, operands_first


def definition_faults(algorithm: Algorithm, problem: Problem) -> Iterator[str]:
    """The faults of a definition, each as a clause. Only the first is sure to be a cause."""
    yield from algorithm_faults(algorithm)
    for stage in algorithm.stages:
        yield from _reads_outside(stage)
    buffers = [f"{b.name} ({b.size} of {b.dtype})" for b in algorithm.inputs + algorithm.outputs]
    tensors = [f"{t.name} ({t.size} of {t.dtype})" for t in problem.inputs + problem.outputs]
    if buffers != tensors:
        yield f"its algorithm has {', '.join(buffers)}, and its problem has {', '.join(tensors)}"
    are_weights = [buffer.name in algorithm.constants for buffer in algorithm.inputs]
    if are_weights != sorted(are_weights):
        yield "its weights are not its last inputs"
    try:
        pickle.dumps(problem.reference)
    except (pickle.PicklingError, AttributeError):
        yield "its reference is a lambda or a nested function, which cannot be sent to a worker"


def _reads_outside(stage: Stage) -> Iterator[str]:
    """The indices that leave their dimension. Those that a guard may protect are passed over."""
    extents = {axis.name: Index.of(axis.extent) for axis in stage.axes + stage.reduce}
    nodes = () if stage.guards else operands_first(stage.value, lambda n: isinstance(n, Select))
    for load in (node for node in nodes if isinstance(node, Load)):
        for index, length in zip(load.index, load.buffer.shape, strict=True):
            low, high = map(int, index.bounds(extents)) if index.is_affine else (0, 0)
            if low < 0 or high >= int(length):
                yield (
                    f"{stage.name} reads {load.buffer.name}{[*load.index]}, where {index} runs "
                    f"from {low} to {high} in a dimension of {length}"
                )
