"""A program is what a device builds: a loop nest, or a function that TVM scheduled."""

from dataclasses import dataclass, replace

from nltsp.ir.nest import Nest
from nltsp.ir.sizes import Point
from nltsp.ir.values.nodes import Buffer


@dataclass(frozen=True)
class Signature:
    """How a kernel's inputs and outputs map to the parameters of a `PrimFunc`.

    `reads` and `writes` give the parameter of each input and each output. A parameter in both
    starts as a copy of the input. Those in `cleared` are read as well as written, and start as
    zeros. Any sizes that the shapes depend on follow the arrays: see `nltsp.codegen.tir_sizes`.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    cleared: tuple[int, ...] = ()

    def at(self, point: Point) -> "Signature":
        """The signature with the point's dimensions filled in."""
        inputs, outputs = ((*(b.sized(point) for b in x),) for x in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs)


@dataclass(frozen=True)
class TirProgram:
    """A `PrimFunc` that TVM scheduled, in TVM's JSON. It is sent to workers, and never stored."""

    signature: Signature
    function_json: str


Program = Nest | TirProgram
