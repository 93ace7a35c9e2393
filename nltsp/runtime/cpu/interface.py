"""How to call a compiled program: which arrays its two functions take, and in what order."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from nltsp.ir.expression import Buffer
from nltsp.ir.index import Index
from nltsp.ir.nest import Nest, Node, regions, touched
from nltsp.runtime.arrays import Tensor

# A scratch array of this name and an array's is one int32, which a call sets if an index from data
# lies outside that array, and clears if none does.
STRAY_PREFIX = "_strays_"


@dataclass(frozen=True)
class Interface:
    """`setup` and `run` name their function's arguments: inputs, outputs, and these arrays.

    `setup` fills `packed` from the constant inputs. `scratch` keeps nothing between calls.
    Each thread needs `stack_bytes` for its private buffers.
    """

    setup: tuple[str, ...]
    run: tuple[str, ...]
    packed: tuple[Tensor, ...]
    scratch: tuple[Tensor, ...]
    stack_bytes: int = 0

    @staticmethod
    def of(program: Nest) -> Interface:
        setup, run = arguments(program.setup), arguments(program.body)
        given = program.inputs + program.outputs
        return Interface(
            tuple(buffer.name for buffer in setup),
            tuple(buffer.name for buffer in run),
            tuple(Tensor.of(buffer) for buffer in setup if buffer not in given),
            tuple(map(Tensor.of, scratch_of(program))),
            max((int(private_bytes(region)) for region in regions(program.body)), default=0),
        )


@dataclass(frozen=True)
class ObjectFile:
    """An object file. Its one function has the file's name, and takes the arrays of these names."""

    path: Path
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Compiled:
    """A program that is not linked yet: what each of its two functions calls, in order."""

    interface: Interface
    setup: tuple[ObjectFile, ...]
    run: tuple[ObjectFile, ...]


def arguments(nodes: tuple[Node, ...]) -> tuple[Buffer, ...]:
    """What a function of these nodes takes: their global buffers."""
    return tuple(buffer for buffer in touched(nodes).values() if buffer.scope == "global")


def scratch_of(nest: Nest) -> list[Buffer]:
    kept = nest.inputs + nest.outputs + arguments(nest.setup)
    return [buffer for buffer in arguments(nest.body) if buffer not in kept]


def private_bytes(nodes: tuple[Node, ...]) -> Index:
    """Of the buffers that each thread has a copy of, on its stack."""
    return sum((b.size_bytes for b in touched(nodes).values() if b.scope != "global"), Index())
