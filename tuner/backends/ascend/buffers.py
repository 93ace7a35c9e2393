"""What a sketch needs of the chip's buffers, as the vendor's compiler allots them.

`scripts/bench/ascend/kernels.py buffers` shows how well the two agree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nltsp.codegen.sharing import shared
from nltsp.codegen.triton.blocks import BLOCK_KINDS, cube_dtype, is_copied, stride
from nltsp.codegen.triton.functions import COMPARISONS
from nltsp.ir.chips.ascend import VECTOR_CORES_PER_CUBE
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, regions, stores
from nltsp.ir.operators import OPERATIONS
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Apply, Buffer, Const, Load, Select, Several, Value, uncast
from nltsp.ir.values.queries import fold, gathers, loads, names, walk
from nltsp.schedule.draft import Draft
from nltsp.schedule.sketch import Limit, NestSketch
from tuner.algorithms.unfold import UNIT_BYTES

_FLOAT_BYTES = 4
_SCORE_BYTES, _MIXED_BYTES, _COMPUTED_BYTES, _UNPACKED_BYTES = 6, 14, 16, 8
_UNIFIED = "unified buffer (ub)"


def compiler_options(draft: Draft, on_cube: bool) -> dict[str, Index]:
    """The compiler's options for its buffers, as decisions."""
    defaults = {"multibuffer": 2} | ({"l0c_multibuffer": 1, "unit_flag": 1} if on_cube else {})
    return {name: draft.hole("compiler", name, (1, 2), n) - 1 for name, n in defaults.items()}


def fitted(sketch: NestSketch, roles: Sequence[str] = ("depth", "rows", "columns")) -> NestSketch:
    """The sketch with defaults that fit, if any do. Holes give way in the order of the `roles`."""
    excess = sketch.default.excess()
    for role in roles:
        for at, hole in ((at, h) for at, h in enumerate(sketch.holes) if h.name.endswith(role)):
            smaller = [size for size in hole.choices if size < hole.default]
            while smaller and excess and (role != "depth" or "L1" in excess):
                holes = [*sketch.holes]
                holes[at] = replace(hole, default=smaller.pop())
                sketch = replace(sketch, holes=tuple(holes))
                excess = sketch.default.excess()
    return sketch


def buffer_limits(nest: Nest, target: Target) -> Iterator[Limit]:
    for region in regions(nest.body):
        yield from (on_cube := [*cube_limits(replace(nest, body=region), target)])
        needs = _beside_the_cube(region) if on_cube else _on_vector_cores(region, _copies(nest))
        yield from (Limit(_UNIFIED, needed, target.memory("UB").size_bytes) for needed in needs)


def cube_limits(nest: Nest, target: Target) -> Iterator[Limit]:
    copies, twice = _copies(nest), dict(nest.options).get("l0c_multibuffer", Index())
    for dot in (
        s
        for path, s in stores(nest.body)
        if s.combine and path and path[-1].kind is LoopKind.TENSOR
    ):
        size = dot.write.buffer.size_bytes * (1 + twice * (copies - 1))
        yield Limit("L0C (cc)", size, target.memory("L0C").size_bytes)
        operands = [load.buffer for load in loads(dot.value)]
        item_bytes = cube_dtype(dot, nest.body, nest).item_bytes
        staged = sum((buffer.size for buffer in operands), Index()) * item_bytes
        yield Limit("L1 (cbuf)", staged * copies, target.memory("L1").size_bytes)


def attention_limit(nest: Nest, target: Target, mixed: Index, peels: bool) -> Limit:
    """The unified buffer's limit for an online softmax, whose sums have `mixed` elements.

    The bytes for each element are fitted to the compiler's verdicts. A mask, and a second loop over
    the keys, get blocks of its own.
    """
    found = [*_statements(nest.body)]
    dot = next(s for block, s in found if s.combine and block[0].kind is LoopKind.TENSOR)
    block, score = next(pair for pair in found if dot.write in loads(pair[1].value))
    masks = [load for load in loads(score.value) if load.buffer.scope == "global"]
    each = _SCORE_BYTES * (_alive(score.value, block) + bool(masks or peels))
    each += cube_dtype(dot, nest.body, nest).item_bytes - 2
    each += sum(2 * x.dtype.item_bytes + _FLOAT_BYTES for x in masks if _spans(x, block))
    needed = dot.write.buffer.size * each + mixed * _MIXED_BYTES
    for _, store in found:
        if store.write.buffer.scope == "shared" and not is_copied(store.value):
            is_loaded = any(x.buffer.scope == "global" for x in loads(store.value))
            needed += store.write.buffer.size * (_COMPUTED_BYTES * is_loaded)
    return Limit(_UNIFIED, needed // VECTOR_CORES_PER_CUBE, target.memory("UB").size_bytes)


def unpacking_limit(nest: Nest, target: Target) -> Limit:
    """The unified buffer's limit for a product that unpacks its weights. It is fitted too."""
    dots = [store for _, store in _statements(nest.body) if store.combine]
    weights = loads(dots[0].value)[1].buffer
    each = _UNPACKED_BYTES + len(dots) * (_FLOAT_BYTES + 2 * weights.dtype.item_bytes)
    needed = weights.size * each // VECTOR_CORES_PER_CUBE
    *_, result = _beside_the_cube(nest.body)
    return Limit(_UNIFIED, _greatest([needed, result]), target.memory("UB").size_bytes)


def fused_limit(nest: Nest, target: Target) -> Limit:
    """The unified buffer's limit for a fused kernel, whose statements hand on many blocks.

    Beside the cube, the compiler gets by with about half of each vector core's share.
    """
    found = [(b, s) for b, s in _statements(nest.body) if s.write.buffer.scope != "shared"]
    beside_the_cube = any(loop.kind is LoopKind.TENSOR for block, _ in found for loop in block)
    found = [(block, s) for block, s in found if not (beside_the_cube and s.combine)]
    last = {load.buffer: at for at, (_, s) in enumerate(found) for load in loads(s.value)}
    looped = {
        s.write.buffer for p, s in stores(nest.body) if any(f.kind is LoopKind.SERIAL for f in p)
    }
    moved, needs, alive = Index(), [Index()], dict[Buffer, Index]()
    for at, (block, store) in enumerate(found):
        size, buffer = product(loop.extent for loop in block), store.write.buffer
        copies = 2 if not beside_the_cube and (not looped or buffer in looped) else 1
        for access in (*store.writes, *loads(store.value)):
            if access.buffer.scope == "global":
                own = product(loop.extent for loop in block if loop.var in access.address.names)
                moved += own * (access.dtype.item_bytes * copies)
        held_before = needs[-1]
        during = held_before + size * max(_alive(store.value, block) - 1, bool(store.combine))
        if buffer.scope != "global":
            alive[buffer] = buffer.size
        # What a loop's steps all read, or add to, stays to its end.
        alive = {
            b: n for b, n in alive.items() if last.get(b, 0) > at or (looped and b not in looped)
        }
        needs += [during, sum(alive.values(), Index())]
    most = _greatest([*dict.fromkeys(needs)])
    needed = (moved + most * _FLOAT_BYTES) // (2 * VECTOR_CORES_PER_CUBE if beside_the_cube else 1)
    return Limit(_UNIFIED, needed, target.memory("UB").size_bytes)


def _greatest(sizes: list[Index]) -> Index:
    """The maximum of the sizes, by halves, because a chain would nest too deeply."""
    if len(sizes) == 1:
        return sizes[0]
    half = len(sizes) // 2
    return -(-_greatest(sizes[:half])).min(-_greatest(sizes[half:]))


def _copies(nest: Nest) -> Index:
    """How many copies a block has. Multibuffering loads one while another is worked on."""
    return 1 + dict(nest.options).get("multibuffer", Index.of(1))


def _statements(region: tuple[Node, ...]) -> Iterator[tuple[list[For], Store]]:
    """Each statement that stores more than a constant, with the loops of its block."""
    for path, store in stores(region):
        if not isinstance(store.value, Const):
            yield [f for f in path if f.kind in BLOCK_KINDS and f.extent != Index.of(1)], store


def _beside_the_cube(region: tuple[Node, ...]) -> Iterator[Index]:
    """The bytes of the unified buffer that each statement of a cube kernel needs.

    The vector cores of a cube share a block's rows, and keep one copy of everything.
    """
    for block, store in _statements(region):
        on_cube = block and block[0].kind is LoopKind.TENSOR
        if block and not (on_cube and (store.combine or store.write.buffer.scope == "shared")):
            each = _FLOAT_BYTES * _alive(store.value, block) + (2 if store.combine else 0)
            yield product(loop.extent for loop in block) * each // VECTOR_CORES_PER_CUBE


def _on_vector_cores(region: tuple[Node, ...], copies: Index) -> Iterator[Index]:
    """The bytes of the unified buffer that each statement of a vector kernel needs.

    A block of a narrow type has a float32 copy to compute on.
    """
    statements = list(_statements(region))
    is_fused = len(statements) > 2
    steps = any(
        f.kind is LoopKind.SERIAL and f.extent != Index.of(1) for p, _ in stores(region) for f in p
    )
    sums_blocks = any(s.combine and _spans(s.write, block) for block, s in statements)
    loaded: dict[str, Index] = {}
    for block, store in statements:
        size, value = product(loop.extent for loop in block), store.value
        loaded = loaded if is_fused else {}
        whole = []
        for gather in gathers(value):
            own = product(loop.extent for loop in block if loop.var in names(gather))
            loaded.setdefault(gather.place.buffer.name, copies * own * gather.dtype.item_bytes)
        for load in (load for load in loads(value) if load.buffer.scope == "global"):
            own = product(loop.extent for loop in block if loop.var in load.address.names)
            widened = 0 if load.dtype == DType.FLOAT32 or _spans(load, block) else _FLOAT_BYTES
            loaded.setdefault(load.buffer.name, copies * _loaded_bytes(load, block) + own * widened)
            if _spans(load, block):
                whole.append(load)
        needed, blocks = sum(loaded.values(), Index()), _alive(value, block)
        if any(node.dtype.is_integer and names(node) for node in walk(value)):
            blocks = 2 * blocks + 3  # Integers may have 64 bits, and their conversions take blocks.
        # Arithmetic on float32 happens in place, in the block that was loaded.
        in_place = store.write.dtype == DType.FLOAT32 and all(
            load.dtype == DType.FLOAT32 for _, s in statements for load in loads(s.value)
        )
        if store.combine and sums_blocks:
            needed += size * _FLOAT_BYTES * (2 + blocks)  # the sum, and the zeros it starts from
        elif store.combine:
            blocks += (is_fused and isinstance(uncast(value), Apply)) - in_place
            # A reduction along rows takes half a block more, unless a spent block can serve.
            needed += size * (
                _FLOAT_BYTES * blocks + (2 if is_fused or in_place or not steps else 0)
            )
        elif not isinstance(uncast(value), Apply) and whole and value.dtype == whole[0].dtype:
            # A copy is stored from where it was loaded, unless it is transposed.
            needed *= 2 if _is_transposed(whole[0], block) else 1
        elif store.write.buffer.scope == "global":
            stored = 0 if in_place and loaded else store.write.dtype.item_bytes
            needed += size * (copies * stored + _FLOAT_BYTES * (blocks + sums_blocks - in_place))
        yield needed


def _loaded_bytes(load: Load, block: list[For]) -> Index:
    """The bytes of a loaded block. Each run starts on a unit of the buffer, however short."""
    own = [loop for loop in block if loop.var in load.address.names]
    item_bytes = load.dtype.item_bytes
    if _is_transposed(load, block):
        unit = UNIT_BYTES // item_bytes
        return product(loop.extent.ceil_div(unit) * unit for loop in own) * item_bytes
    is_gathered = own and all(stride(load, loop) > 1 for loop in own)
    return product(loop.extent for loop in own) * (UNIT_BYTES if is_gathered else item_bytes)


def _is_transposed(load: Load, block: list[For]) -> bool:
    return len(block) > 1 and stride(load, block[-2]) == 1 < stride(load, block[-1])


def _spans(load: Load, block: list[For]) -> bool:
    return all(loop.var in load.address.names for loop in block)


def _alive(value: Value, block: list[For]) -> int:
    """How many blocks it takes to compute the value, if a result may replace its operand."""
    lanes = {loop.var for loop in block}

    def blocks(node: Value, operands: list[int]) -> int:
        if isinstance(node, Apply) and node.op == "cast":
            return operands[0]
        if isinstance(node, Apply) and node.op in COMPARISONS and node.args[0].dtype.is_integer:
            return 4 * (lanes <= names(node))
        if not any(operands) and not lanes <= names(node):
            return 0
        if isinstance(node, Several):
            # What the results share is computed first, and stays until the last is stored.
            return max(operands) + max(len(shared(node, ())), 1)
        if not isinstance(node, Apply):
            return 1 + sum(isinstance(side, Select) for side in node.operands)
        first, *others = sorted(operands, reverse=True)
        # A block that both operands need stays alive while the harder one is computed.
        is_held = len(set(node.args)) > 1 and any(others)
        expansion = OPERATIONS[node.op].triton
        return max(first + is_held, 1) + (expansion.temporaries if expansion else 0)

    return fold(value, blocks) if value.operands else blocks(value, [])
