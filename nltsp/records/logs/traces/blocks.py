"""What the blocks of a function compute, as plain values, before any of its loops is scheduled."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod

from tvm import tirx

from nltsp.codegen.tir_nodes import Tir, descendants, is_number, operation
from nltsp.cost.tir_reader import evaluate, formula_of, read_tree
from nltsp.ir.index import Index
from nltsp.schedule.tree import Statement

_IN_AN_INDEX = {"var", "intimm", "add", "sub", "mul", "floordiv", "floormod"}


@dataclass(frozen=True)
class BlockRegion:
    """What a block declares of a buffer. `indices` is None unless that is one element."""

    buffer: Tir
    indices: tuple[Index, ...] | None


@dataclass(frozen=True)
class BlockFormula:
    """A block with one store, inside one loop for each of its axes.

    `axes` gives each axis's extent. The indices of the regions are in terms of those axes, and so
    are `addresses`, of which there is one for each access of `statement`.
    """

    name: str
    loop_names: tuple[str, ...]
    axes: Mapping[str, int]
    statement: Statement
    addresses: tuple[Index, ...]
    write: BlockRegion
    reads: tuple[BlockRegion, ...]


def require(holds: object, condition: str) -> None:
    if not holds:
        raise ValueError(f"a trace is read directly only if {condition}")


def formulas_of(func: Tir) -> list[BlockFormula]:
    """The blocks of a function, in order."""
    body = func.body.block.body
    nests = body.seq if isinstance(body, tirx.SeqStmt) else [body]
    found = [_formula(*pair) for pair in zip(nests, read_tree(func).statements, strict=True)]
    require(len({each.name for each in found}) == len(found), "its blocks have distinct names")
    return found


def _formula(nest: Tir, statement: Statement) -> BlockFormula:
    loops = []
    while isinstance(nest, tirx.For):
        require(nest.kind == tirx.ForKind.SERIAL and not nest.annotations, "loops start plain")
        loops.append(nest)
        nest = nest.body
    block, store = nest.block, nest.block.body
    require(is_number(nest.predicate) and isinstance(store, tirx.BufferStore), "blocks are plain")
    require(block.init is None or is_number(block.init.value), "reductions start at a number")
    axes, names = dict[str, int](), dict[Tir, Index]()
    for loop, axis, value in zip(loops, block.iter_vars, nest.iter_values, strict=True):
        is_whole = int(loop.min) == 0 and int(loop.extent) == int(axis.dom.extent)
        require(is_whole and value.same_as(loop.loop_var), "each axis has a loop")
        name = f"axis{len(axes)}"
        axes[name], names[axis.var] = int(loop.extent), Index.of(name)
    first_loads: dict[Tir, Tir] = {}
    for load in formula_of(store.value, {})[0]:
        first_loads.setdefault(load.source, load.indices)
    uses = [(store.buffer, store.indices), *first_loads.items()]
    addresses = tuple(_address(buffer, _indices(each, names)) for buffer, each in uses)
    write, *reads = (_region(each, names) for each in (*block.writes, *block.reads))
    loop_names = tuple(loop.loop_var.name for loop in loops)
    return BlockFormula(block.name_hint, loop_names, axes, statement, addresses, write, (*reads,))


def _indices(nodes: Iterable[Tir], names: dict[Tir, Index]) -> tuple[Index, ...]:
    operations = {operation(part) for node in nodes for part in descendants(node)}
    require(operations <= _IN_AN_INDEX, "indices are arithmetic")
    return tuple(Index.of(evaluate(node, names, {})) for node in nodes)


def _address(buffer: Tir, indices: tuple[Index, ...]) -> Index:
    shape = [*map(int, buffer.shape)]
    return sum((index * prod(shape[at + 1 :]) for at, index in enumerate(indices)), Index())


def _region(region: Tir, names: dict[Tir, Index]) -> BlockRegion:
    if not all(is_number(each.extent) and int(each.extent) == 1 for each in region.region):
        return BlockRegion(region.source, None)
    return BlockRegion(region.source, _indices([each.min for each in region.region], names))
