"""How to call a compiled program: which arrays its two functions take, and in what order."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from measure.arrays import Tensor
from nltsp.nest import Nest, Node, touched
from nltsp.value import Buffer


@dataclass(frozen=True)
class Interface:
    """`setup` and `run` name their function's arguments: inputs, outputs, and these arrays.

    `setup` fills `packed` from the constant inputs. `scratch` keeps nothing between calls.
    """

    setup: tuple[str, ...]
    run: tuple[str, ...]
    packed: tuple[Tensor, ...]
    scratch: tuple[Tensor, ...]

    @staticmethod
    def of(program: Nest) -> Interface:
        setup, run = arguments(program.setup), arguments(program.body)
        given = program.inputs + program.outputs
        return Interface(
            tuple(buffer.name for buffer in setup),
            tuple(buffer.name for buffer in run),
            tuple(Tensor.of(buffer) for buffer in setup if buffer not in given),
            tuple(Tensor.of(buffer) for buffer in run if buffer not in given + setup),
        )


@dataclass(frozen=True)
class Piece:
    """An object file. Its one function has the file's name, and takes the arrays of these names."""

    path: Path
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Compiled:
    """A program that is not linked yet: what each of its two functions calls, in order."""

    interface: Interface
    setup: tuple[Piece, ...]
    run: tuple[Piece, ...]


def arguments(nodes: tuple[Node, ...]) -> tuple[Buffer, ...]:
    """What a function of these nodes takes: their global buffers."""
    return tuple(buffer for buffer in touched(nodes).values() if buffer.scope == "global")
