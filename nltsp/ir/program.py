"""A program: what a device builds. It is a nest of ours, or a function that TVM scheduled."""

from dataclasses import dataclass

from nltsp.ir.expression import Buffer
from nltsp.ir.nest import Nest


@dataclass(frozen=True)
class Signature:
    """A `PrimFunc` as a kernel. `reads` and `writes` place its arrays among the parameters.

    A parameter in both starts as a copy of the input. Those in `cleared` are read as well as
    written, and start as zeros.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    cleared: tuple[int, ...] = ()


@dataclass(frozen=True)
class TirProgram:
    """`function_json` is TVM's own serialisation. It is sent to workers, and never stored."""

    signature: Signature
    function_json: str


Program = Nest | TirProgram
