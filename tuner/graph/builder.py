"""Build a graph node by node. What follows from constants alone is computed on the way."""

from collections.abc import Iterable
from itertools import count

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.validate import stage_faults
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Array
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Graph, Node, written
from tuner.graph.views import copy_of, shape_of


class UnsupportedError(Exception):
    """An operator cannot be read. The message is the reason, as a clause."""

    def refusal(self, what: str) -> InputError:
        return InputError(
            f"{what} is not supported: {self}. Export the network without it, or use "
            "torch.compile(backend='nltsp'), which leaves such parts to PyTorch."
        )


class AlwaysFailsError(UnsupportedError):
    """An operator's constants fail its check, as an index out of range does."""


def checked_dtype(name: str) -> DType:
    if name not in KERNEL_TYPES:
        raise UnsupportedError(f"the type {name} is none of {', '.join(KERNEL_TYPES)}")
    return KERNEL_TYPES[name]


class GraphBuilder:
    """Collects the inputs, constants, nodes and checks of a graph.

    `label` is the user's name for the operator that is being read. `table_sizes` are the extents
    that integers from the data have indexed so far. A caller that cuts long sums into partial
    sums by itself turns `splits_sums` off.
    """

    def __init__(self, splits_sums: bool = True) -> None:
        self.label, self.splits_sums = "", splits_sums
        self.constants = dict[str, Array]()
        self.table_sizes = set[int]()
        self._numbers = count()
        self._inputs, self.nodes = list[Buffer](), list[Node]()
        self._labels, self._checks = dict[str, str](), dict[str, str]()

    def name(self) -> str:
        """A name for a new buffer."""
        self._labels[name := f"t{next(self._numbers)}"] = self.label
        return name

    def input(self, dtype: DType, shape: Iterable[int]) -> Buffer:
        buffer = Buffer.of(self.name(), dtype, *shape)
        self._inputs.append(buffer)
        return buffer

    def constant(self, array: Array) -> Buffer:
        dtype = checked_dtype(array.dtype.name)
        self.constants[name := self.name()] = np.require(array, requirements="C")
        return Buffer.of(name, dtype, *array.shape)

    def add(self, node: Node) -> tuple[Buffer, ...]:
        """Add a node, or compute it now if it reads only constants.

        Returns the buffers it writes.
        """
        assert not (isinstance(node, Stage) and node.more_writes), "a layer has one result"
        if any(name not in self.constants for name in node.reads):
            if isinstance(node, Stage) and (fault := next(stage_faults(node), None)):
                raise UnsupportedError(fault)
            self.nodes.append(node)
        elif isinstance(node, Stage):
            self.constants[node.name] = evaluate(node, self.constants)
        else:
            from tuner.graph import opaque  # It loads TVM, which takes seconds.

            self.constants |= opaque.run(node, self.constants)
        return written(node)

    def check(self, flag: Buffer, fault: str) -> None:
        """Make a call fail if `flag`, one int32, is not zero.

        `fault` says what the operator got.
        """
        if flag.name not in self.constants:
            # A plan knows its checks by their messages, so no two may be the same.
            message = f"{self.label!r:.200} got {fault}"
            uses = sum(each.startswith(message) for each in self._checks.values())
            self._checks[flag.name] = f"{message} (in its test {uses + 1})" if uses else message
        elif self.constants[flag.name].any():
            raise AlwaysFailsError(f"it gets {fault} on every call")

    def finish(self, results: Iterable[Buffer]) -> Graph:
        self.label, outputs = "output", []
        for buffer in results:
            if not int(buffer.size):
                raise UnsupportedError("it is an empty tensor")
            self.nodes.append(copy := copy_of(buffer, self.name(), shape_of(buffer)))
            self._labels[copy.name] = self._labels[buffer.name] or self.label
            outputs.append(copy.buffer)
        parts = self.constants, self._labels, self._checks
        return Graph(tuple(self._inputs), tuple(outputs), (), *parts).having(self.nodes)
