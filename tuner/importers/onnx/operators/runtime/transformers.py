"""A transformer's fused norms, rotary embedding and attention, each written out as its formula."""

from functools import partial
from math import inf

from nltsp.ir.dtype import DType
from tuner.graph.builder import UnsupportedError
from tuner.graph.ops.lookups import take
from tuner.graph.ops.products import matmul
from tuner.graph.ops.reductions import by_rms, normalised, require, softmax
from tuner.graph.ops.shapes import (
    axis_of,
    concat,
    reshape,
    split,
    stepped,
    transpose,
    unsqueeze,
)
from tuner.graph.ops.term import Term, counting, mapped, where
from tuner.importers.onnx.node import OnnxNode, Reader, Value
from tuner.importers.onnx.operators.runtime.limits import knowing

# Between batch × tokens × heads × depth, and batch × heads × tokens × depth.
_TURNED = (0, 2, 1, 3)


def _plus(x: Term, other: Term | None) -> Term:
    return x.wide + other.wide if other else x.wide


def rms_norm(node: OnnxNode) -> Term:
    knowing(node, "axis epsilon stash_type", range(2))
    axes = range(axis_of(node.x, node.get("axis", -1)), node.x.rank)
    y = by_rms(node.x, axes, node.get("epsilon", 1e-5)) * node.tensor(1).wide
    return y.cast(node.tensor(1).dtype)


def _skip_norm(centres: bool, node: OnnxNode) -> list[Value]:
    """The norm of a sum, and last the sum itself. The statistics between are for training."""
    knowing(node, "epsilon", range(5))
    epsilon, bias = node.get("epsilon", 1e-12), node.optional(4 if centres else 3)
    x = _plus(_plus(node.x, node.tensor(1)), bias).stored
    y = normalised(x, [-1], epsilon)[0] if centres else by_rms(x, [-1], epsilon)
    y = y * node.tensor(2).wide
    y = _plus(y, node.optional(3)) if centres else y
    return [y.cast(node.x.dtype), None, None, x.cast(node.x.dtype)]


def _in_heads(x: Term, heads: int) -> Term:
    """Batch × tokens × width, as batch × heads × tokens × depth."""
    if x.rank != 3:
        raise UnsupportedError(f"an operand has {x.rank} axes, and not 3")
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _TURNED)


def _joined(x: Term) -> Term:
    batch, heads, tokens, depth = x.shape
    return reshape(transpose(x, _TURNED), (batch, tokens, heads * depth))


def _rotated(x: Term, cosines: Term, sines: Term, is_interleaved: bool) -> Term:
    """Turn pairs of each head's first elements. The angles broadcast to the pairs."""
    count, rank = cosines.shape[-1], x.rank
    starts, step = ((0, 1), 2) if is_interleaved else ((0, count), 1)
    a, b = (stepped(x.wide, rank - 1, start, step, count) for start in starts)
    turned = [a * cosines.wide - b * sines.wide, b * cosines.wide + a * sines.wide]
    if is_interleaved:
        pairs = concat([unsqueeze(each, [-1]) for each in turned], -1)
        turned = [reshape(pairs, (*x.shape[:-1], 2 * count))]
    rest = stepped(x.wide, rank - 1, 2 * count, 1, x.shape[-1] - 2 * count)
    return concat([*turned, rest], -1).cast(x.dtype)


def _angles(table: Term, positions: Term) -> Term:
    return unsqueeze(take(table, 0, positions, wraps=False), [1])


def _rotary(node: OnnxNode) -> Term:
    attributes = "interleaved num_heads rotary_embedding_dim"
    knowing(node, attributes, range(4), is_packed_batching=0, scale=1)
    x, positions, *tables = map(node.tensor, range(4))
    turned = node.get("rotary_embedding_dim")
    if x.rank == 3:
        x = _in_heads(x, node["num_heads"] if turned else x.shape[2] // (2 * tables[0].shape[1]))
    if positions.rank < 2:
        positions = reshape(positions, (1, 1)) + counting(node.builder, (1, x.shape[2]), 1)
    count = (turned or x.shape[3]) // 2
    cosines, sines = (stepped(_angles(table, positions), 3, 0, 1, count) for table in tables)
    y = _rotated(x, cosines, sines, bool(node.get("interleaved")))
    return _joined(y) if node.x.rank == 3 else y


def _after(past: Term | None, new: Term) -> Term:
    return (concat([past, new], 2) if past else new).stored


def _scores(node: OnnxNode, queries: Term, keys: Term) -> Term:
    """The scaled products, as batch × heads of keys × heads of a group × queries × keys."""
    batch, heads, tokens, depth = queries.shape
    groups = reshape(queries, (batch, keys.shape[1], heads // keys.shape[1], tokens, depth))
    dots = matmul(groups, unsqueeze(transpose(keys, (0, 1, 3, 2)), [2]))
    return dots * float(node.get("scale") or depth**-0.5)


def _biased(scores: Term, bias: Term | None) -> Term:
    if bias is None:
        return scores
    heads = (1, 1) if bias.shape[1] == 1 else scores.shape[1:3]
    return _plus(scores, reshape(bias, (bias.shape[0], *heads, *bias.shape[2:])))


def _causal(scores: Term, past: int, window: int = -1) -> Term:
    """The scores, without keys after the query or, with a window, too far before it."""
    shape = scores.shape[-2:]
    query, key = (counting(scores.builder, shape, axis, DType.INT32) for axis in range(2))
    is_seen = key <= query + past
    return where(
        is_seen & (key > query + (past - window)) if window >= 0 else is_seen, scores, -inf
    )


def _mixed(scores: Term, values: Term) -> Term:
    y = matmul(softmax(scores, -1), unsqueeze(values, [2]))
    heads = reshape(y.cast(values.dtype), (y.shape[0], y.shape[1] * y.shape[2], *y.shape[3:]))
    return _joined(heads)


def _require_no_padding(node: OnnxNode, length: int) -> None:
    if (total := node.tensor(6)).known is not None:
        node.builder.same(total.known.item(), length)
    else:
        require(total.equals(length), "a total length other than the past's and the new tokens'")
    require(node.tensor(5).equals(length - 1), "a padded sequence. Run each sequence by itself")


def _grouped_attention(node: OnnxNode) -> list[Term]:
    attributes = (
        "do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale softcap"
    )
    if node.get("sliding_window_cache"):
        raise UnsupportedError(
            "its cache holds only a window (onnxruntime-genai's builder writes a whole one with "
            "--extra_options windowed_kv_cache=false)"
        )
    attributes += " sliding_window_cache"
    knowing(node, attributes, range(11), causal=1, qk_output=0, smooth_softmax=0)
    heads = node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]
    if node.optional(1):
        queries, keys, values = (_in_heads(node.tensor(at), heads[at]) for at in range(3))
    else:
        queries, keys, values = split(_in_heads(node.x, sum(heads)), 1, heads)
    past, tokens = cache.shape[2] if (cache := node.optional(3)) else 0, queries.shape[2]
    _require_no_padding(node, past + tokens)
    # ONNX Runtime refuses these sizes, so nothing could be checked at them.
    only = "the batch is 1, one token is new, or the past is empty"
    node.builder.require((queries.shape[0] - 1) * (tokens - 1) * past, only, is_exact=True)
    if node.get("do_rotary"):
        positions = node.optional(9) or counting(node.builder, (1, tokens), 1) + past
        cosines, sines = (_angles(node.tensor(at), positions) for at in (7, 8))
        is_interleaved = bool(node.get("rotary_interleaved"))
        queries, keys = (_rotated(x, cosines, sines, is_interleaved) for x in (queries, keys))
    keys, values = _after(node.optional(3), keys), _after(node.optional(4), values)
    scores = _scores(node, queries, keys)
    if cap := node.get("softcap"):
        scores = mapped("tanh", scores / cap) * cap
    scores = _causal(_biased(scores, node.optional(10)), past, node.get("local_window_size", -1))
    return [_mixed(scores, values), keys, values]


def _attention(node: OnnxNode) -> list[Term]:
    knowing(node, "mask_filter_value num_heads scale unidirectional", range(8))
    given = [*map(node.tensor, range(3))]
    biases = [None] * 3 if not node.optional(3) else split(node.tensor(3), 0, _widths(given))
    queries, keys, values = (
        x if at and x.rank == 4 else _in_heads(_plus(x, bias).cast(x.dtype), node["num_heads"])
        for at, (x, bias) in enumerate(zip(given, biases, strict=True))
    )
    if given[1].rank == 4 and node.optional(6):
        raise UnsupportedError("it has a past, beside keys that are in heads already")
    past = cache.shape[2] if (cache := node.optional(6)) else 0
    keys, values = _after(node.optional(6), keys), _after(node.optional(7), values)
    scores = _biased(_scores(node, queries, keys), node.optional(5))
    if mask := node.optional(4):
        if mask.rank not in (2, 3):
            raise UnsupportedError("its mask has lengths, and not an element for each key")
        is_seen = unsqueeze(mask, range(1, 6 - mask.rank)) > 0
        scores = where(is_seen, scores, scores + node.get("mask_filter_value", -1e4))
    if node.get("unidirectional"):
        node.builder.same(queries.shape[2], keys.shape[2] - past)
        scores = _causal(scores, past)
    return [_mixed(scores, values), keys, values]


def _widths(operands: list[Term]) -> list[int]:
    return [x.shape[-1] * (x.shape[1] if x.rank == 4 else 1) for x in operands]


READERS: dict[str, Reader] = {
    "GroupQueryAttention": _grouped_attention,
    "MultiHeadAttention": _attention,
    "RotaryEmbedding": _rotary,
    "SkipLayerNormalization": partial(_skip_norm, True),
    "SkipSimplifiedLayerNormalization": partial(_skip_norm, False),
}
