"""How the functions that a tuned module calls get the sizes of each call."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from nltsp.codegen.tir_nodes import Tir, raising_unless
from nltsp.codegen.tir_sizes import concealed, expression, substituted, variable
from nltsp.ir.sizes import Point, dimension, varies
from nltsp.runtime.arrays import Tensor
from tuner.session.network.part import Subgraph


def parameter(tensor: Tensor, alignment: int = 1) -> Tir:
    """A function's parameter for a tensor.

    An extent that varies is a variable of its own, so TVM need not prove two formulas equal.
    """
    shape = [tirx.Var("extent", "int64") if varies(n) else expression(n) for n in tensor.shape]
    alignment = max(alignment, tensor.item_bytes)
    return tirx.decl_buffer(shape, tensor.dtype, tensor.name, data_alignment=alignment, layout=None)


def where(margins: Sequence[int], statement: Tir, otherwise: Tir = None) -> Tir:
    """A statement that runs where none of the margins is negative."""
    if not margins:
        return statement
    least = tirx.Var("margin", "int64")
    bound = concealed(least, functools.reduce(tirx.Min, map(expression, margins)))
    return tirx.SeqStmt([*bound, tirx.IfThenElse(least >= 0, statement, otherwise)])


@dataclass(frozen=True)
class CallSizes:
    """The sizes of a `part`, in a Relax function that has these `symbols` for its dimensions.

    If the part has ranges, each of its functions takes integers between its inputs and outputs:
    its own dimensions, and then a state. That is 1 at sizes that the kernels take, 0 where all the
    part's results are empty, and else -1, at which the function raises.
    """

    part: Subgraph
    symbols: Mapping[str, Tir]

    def of(self, size: int) -> Tir:
        return expression(size, self.symbols.__getitem__)

    def shape(self, tensor: Tensor) -> list[Tir]:
        return [*map(self.of, tensor.shape)]

    def arguments(self, sizes: Point) -> list[Tir]:
        """The integers to call a function with, given the sizes of its dimensions."""
        if not (ranges := self.part.ranges):
            return []
        tests = [self.of(dimension(name)) > 0 for name in ranges.names]
        for each in ranges.requirements:
            tests.append((tirx.EQ if each.is_exact else tirx.GE)(self.of(each.margin), self.of(0)))
        elements = sum(tensor.size for tensor in self.part.outputs.values())
        otherwise = tirx.Select(tirx.EQ(self.of(elements), self.of(0)), self.of(0), self.of(-1))
        state = tirx.Select(functools.reduce(tirx.And, tests), self.of(1), otherwise)
        return [*map(self.of, sizes.values()), state]

    def function(
        self, inputs: Sequence[Tir], dimensions: Iterable[str], outputs: Sequence[Tir], body: Tir
    ) -> Tir:
        """A function that takes the `arguments`. Its body has the variables of the `dimensions`."""
        if not self.part.ranges:
            return tirx.PrimFunc([*inputs, *outputs], body)
        # No two functions of a module may share a variable.
        own = {variable(name): tirx.Var(name, "int64") for name in dimensions}
        state = tirx.Var("state", "int64")
        check = raising_unless(state >= 0, "ValueError", self.refusal)
        body = tirx.SeqStmt([check, tirx.IfThenElse(state > 0, body, None)])
        return substituted(tirx.PrimFunc([*inputs, *own, state, *outputs], body), own)

    @property
    def refusal(self) -> str:
        ranges = self.part.ranges
        reasons = [f"{' and '.join(ranges.names)} must be at least 1"]
        reasons += [each.reason for each in ranges.requirements]
        return f"the tuned module does not take these sizes: {'; '.join(reasons)}."
