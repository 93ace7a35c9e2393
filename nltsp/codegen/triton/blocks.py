"""The blocks of an Ascend kernel, as its printer, its limits and its estimate all see them."""

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, Until, stores
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import Apply, IndexValue, Load, Value
from nltsp.ir.values.queries import loads, walk

BLOCK_KINDS = (LoopKind.VECTOR, LoopKind.TENSOR)
# The loops that are a block's dimensions.
Block = list[For]


def cube_dtype(dot: Store, region: tuple[Node, ...], program: Nest) -> DType:
    """The one type to which both operands of a matrix product are converted for the cube.

    Of two types it is the narrower only if the wider operand is the program's own float32 result,
    as attention's weights are, and the outputs are that narrow anyway.
    """
    operands = [load.buffer for load in loads(dot.value)]
    narrow, wide = sorted(operands, key=lambda buffer: buffer.dtype.item_bytes)
    if narrow.dtype == wide.dtype:
        return wide.dtype
    origin = next(loads(s.value)[0].buffer for _, s in stores(region) if s.write.buffer == wide)
    rounds = origin not in program.inputs and all(b.dtype == narrow.dtype for b in program.outputs)
    return narrow.dtype if narrow.dtype.is_float and rounds else DType.FLOAT32


def is_copied(operand: Value) -> bool:
    """Whether a product's operand is elements as they are stored, with any padding."""
    return not any(isinstance(node, Apply) and node.op != "cast" for node in walk(operand))


def is_hoisted(load: Load, guards: tuple[Index, ...], block: Block) -> bool:
    """Whether all tiles and steps load the same block. We hoist it, because the compiler won't."""
    masking = [guard for guard in guards if is_masking(guard, load, block)]
    lanes = {loop.var for loop in block}
    return load.address.names <= lanes and all(g.names and g.names <= lanes for g in masking)


def is_masking(guard: Index, load: Load, block: Block) -> bool:
    """Whether the guard is part of the load's mask, which has only the load's own lanes.

    A guard that also depends on other loops is included only if one of the load's indices mixes
    lanes, because then the array's own bounds are not a range of one lane.
    """
    lanes, lacking = {loop.var for loop in block}, guard.loops - load.address.names
    if len(guard.names & lanes) > 1:
        return False
    is_skewed = any(len(at.names & lanes) > 1 for at in load.index)
    return not lacking or (is_skewed and lacking.isdisjoint(lanes))


def stride(load: Load, loop: For) -> int:
    """The load's step along the loop. One that follows from a call's sizes counts as large."""
    return nominal(load.address.part({loop.var}).substitute({loop.var: 1}))


def shape_of(block: Block) -> tuple[int, ...]:
    return tuple(int(loop.extent) for loop in block)


def trips_of(loop: For) -> Index:
    """How many steps a serial loop takes. One that ends early does so by position, not by data."""
    if isinstance(loop, Until):
        assert isinstance(loop.stop, IndexValue)
        return loop.stop.index
    return loop.extent


def dimensions_of(load: Load, block: Block) -> Block:
    """The loops along a private buffer's dimensions, in its own order."""
    return [loop for index in load.index for loop in block if loop.var in index.names]
