"""Build a graph node by node. What follows from constants alone is computed on the way."""

from collections import ChainMap
from collections.abc import Iterable
from itertools import count

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.algorithm import Stage
from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.index import Index, IndexCall, VariesError
from nltsp.ir.sizes import comparison, is_sure, point_text, size_of, varies
from nltsp.ir.validate import stage_faults
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Array
from nltsp.runtime.ranges import NO_RANGES, Ranges, Requirement
from tuner.graph.evaluate import evaluate
from tuner.graph.graph import Graph, Node, written
from tuner.graph.quantized.dequantized import Dequantized
from tuner.graph.shape_values import Ratio, known_result
from tuner.graph.views import copy_of, nameless, shape_of


class UnsupportedError(Exception):
    """An operator cannot be read. The message is the reason, as a clause."""

    def refusal(self, what: str) -> InputError:
        return InputError(
            f"{what} is not supported: {self}. Export the network without it, or use "
            "torch.compile(backend='nltsp'), which leaves such parts to PyTorch."
        )


class RangeError(UnsupportedError):
    """An operator works only under a condition that leaves nothing of a range."""

    def refusal(self, what: str) -> InputError:
        return InputError(f"{what} does not fit the ranges: {self}.")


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

    `ranges` gains what the operators require of the sizes. `known` has the constants, and as arrays
    of objects the small results that follow from sizes alone.
    """

    def __init__(self, splits_sums: bool = True, ranges: Ranges = NO_RANGES) -> None:
        self.label, self.splits_sums, self.ranges = "", splits_sums, ranges
        self.constants = dict[str, Array]()
        self.known = ChainMap(dict[str, Array](), self.constants)
        self.table_sizes = set[int]()
        self._numbers = count()
        self._inputs, self.nodes = list[Buffer](), list[Node]()
        self._labels, self._checks = dict[str, str](), dict[str, str]()
        self._dequantized, self._computed = Dequantized(self), dict[Stage, Buffer]()

    @property
    def has_checks(self) -> bool:
        return bool(self._checks)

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

    def computed(self, stage: Stage) -> Buffer:
        """The buffer of an earlier stage that computes the same, or else that of this one."""
        if (key := nameless(stage)) not in self._computed:
            (self._computed[key],) = self.add(stage)
        return self._computed[key]

    def add(self, node: Node) -> tuple[Buffer, ...]:
        """Add a node, in integers if it reads quantized tensors. Returns the buffers it writes."""
        return self.append(self._dequantized.rewritten(node) if isinstance(node, Stage) else node)

    def append(self, node: Node) -> tuple[Buffer, ...]:
        """Add a node as it is, or compute it now if it reads only constants."""
        assert not (isinstance(node, Stage) and node.more_writes), "a layer has one result"
        if self.ranges and self._follows_from_sizes(node):
            return written(node)
        if node.dimensions or any(name not in self.constants for name in node.reads):
            if isinstance(node, Stage) and (fault := next(stage_faults(node), None)):
                raise UnsupportedError(fault)
            self.nodes.append(node)
        elif isinstance(node, Stage):
            self.constants[node.name] = evaluate(node, self.constants)
        else:
            from tuner.graph import opaque  # It loads TVM, which takes seconds.

            self.constants.update(opaque.run(node, self.constants))
        return written(node)

    def _follows_from_sizes(self, node: Node) -> bool:
        """Work out a small result that needs no data. Returns True if it is a constant."""
        for extent in (extent for buffer in written(node) for extent in shape_of(buffer)):
            self.require(extent)
        if not isinstance(node, Stage) or not (node.dimensions or node.reads - {*self.constants}):
            return False
        if (result := known_result(node, self.known)) is None:
            return False
        dtype = node.buffer.dtype
        numbers = [x.above / x.below if _is_fixed_ratio(x) else x for x in result.flat]
        if all(isinstance(number, int | float) for number in numbers):
            self.constants[node.name] = np.array(numbers, dtype.numpy).reshape(result.shape)
            return True
        self.known[node.name] = result
        return False

    def require(self, margin: int, condition: str = "", is_exact: bool = False) -> None:
        """Make a call fail at sizes where the margin is negative, or not zero if it `is_exact`.

        `condition` may say the same in better words. Raises `RangeError` if that leaves no range.
        """
        if margin == 0 or (is_sure(margin) and not is_exact):
            return
        condition = condition or comparison(margin, is_exact)
        who = repr(self.label) if self.label else "the model"
        reason = f"{who:.200} works only if {condition}"
        ranges = self.ranges.requiring(Requirement(margin, is_exact, reason))
        if ranges is self.ranges:
            return
        if not varies(margin):
            raise UnsupportedError(f"it works only if {condition}")
        if not ranges.points:
            raise RangeError(
                f"it works only if {condition}, so give other sizes than {self.ranges}"
            )
        for name in (each.name for each in ranges.each if each.least < each.most):
            before, (size, *others) = ({p[name] for p in r.points} for r in (self.ranges, ranges))
            if not others and len(before) > 1:
                only = point_text({name: size})
                raise RangeError(f"it works only if {condition}, so give {only}")
        self.ranges = ranges

    def same(self, first: int, second: int) -> int:
        """Require two sizes to be equal, and return the simpler."""
        for size, other in ((first, second), (second, first)):
            match Index.of(other).terms:
                case (((IndexCall("min", left, right),), 1),) if Index.of(size) in (left, right):
                    self.require(size_of(left + right - size) - size)
                    return size
        words = "" if varies(first, second) else f"{first} equals {second}"
        self.require(first - second, words, is_exact=True)
        return min(
            first,
            second,
            key=lambda size: (varies(size), len(Index.of(size).terms) + str(size).count("(")),
        )

    def holds(self, margin: int) -> bool:
        """Whether a margin is not negative. If the ranges decide that, calls must agree."""
        if is_sure(margin) or is_sure(-1 - margin):
            return is_sure(margin)
        signs = {*(self.ranges.values(margin) >= 0).tolist()}
        if len(signs) > 1:
            raise VariesError(Index.of(margin))
        holds: bool = signs.pop()
        self.require(margin if holds else -1 - margin)
        return holds

    def check(self, flag: Buffer, fault: str) -> None:
        """Make a call fail if `flag`, one int32, is not zero.

        `fault` says what the operator got.
        """
        if flag.name in self._checks:
            return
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
            if not buffer.size.terms:
                raise UnsupportedError("it is an empty tensor")
            self.nodes.append(copy := copy_of(buffer, self.name(), shape_of(buffer)))
            self._labels[copy.name] = self._labels[buffer.name] or self.label
            outputs.append(copy.buffer)
        parts = self.constants, self._labels, self._checks
        graph = Graph(tuple(self._inputs), tuple(outputs), (), *parts, ranges=self.ranges)
        return graph.having(self.nodes)


def _is_fixed_ratio(number: object) -> bool:
    return isinstance(number, Ratio) and not varies(number.above, number.below)
