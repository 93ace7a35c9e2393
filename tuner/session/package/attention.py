"""Print attention as torch's own operator, where that gives the same on any input."""

from dataclasses import replace
from math import inf

from nltsp.ir.algorithm import Axis
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import nominal
from nltsp.ir.values.nodes import Apply, Const, Select, Value, apply
from nltsp.ir.values.queries import accesses, names
from nltsp.ir.values.rewriting import rewrite
from tuner.algorithms.attention.definition import DOT, MIXED, TOTAL, Attention, placeholder
from tuner.algorithms.attention.masks import without_band
from tuner.workloads.torch_source.lines import TorchLines
from tuner.workloads.torch_source.products import merged, narrow_type
from tuner.workloads.torch_source.stages import store
from tuner.workloads.torch_source.values import TorchGrid

_SHARES = ":weighted"


def print_attention(attention: Attention, out: TorchLines) -> bool:
    """Add the lines that fill the output, or return False if the operator cannot give it."""
    causal, (result, is_safe) = _as_causal(attention), _after_the_softmax(attention)
    line = (causal[0], None) if causal else _as_line(attention.score)
    if line is None or result is None:
        return False
    (scale, mask), key, depth = line, (attention.key,), (attention.depth,)
    query = attention.query
    while (scaled := _without_a_factor(query))[0] != 1:
        scale, query = scale * scaled[0], scaled[1]
    # A query with no finite score may get zeros from the operator, and NaN from a plain softmax.
    if not is_safe:
        return False
    masked = names(mask) if mask else frozenset[str]()
    rows = sorted(attention.rows, key=lambda axis: (axis.name in masked, nominal(axis.extent)))
    tokens = (causal[1],) if causal else tuple(rows[-1:])
    shared = [axis for axis in attention.queries if axis not in attention.rows]
    # The mask is then not repeated for each head.
    batch = tuple(a for a in shared if a.name in masked) or tuple(shared[:1][: len(shared) - 1])
    groups, widths = tuple(a for a in shared if a not in batch), tuple(attention.widths)
    heads = groups + tuple(axis for axis in attention.rows if axis not in tokens)
    given = {*map(narrow_type, (query, attention.keys, attention.values))}
    dtype = given.pop() if len(given) == 1 else attention.dtype
    operands = [
        merged(out, query, [batch, heads, tokens, depth], dtype).text,
        merged(out, attention.keys, [batch, groups, key, depth], dtype).text,
        merged(out, attention.values, [batch, groups, key, widths], dtype).text,
    ]
    if mask:
        used = [x if any(a.name in masked for a in x) else () for x in (batch, heads, tokens)]
        operands.append(merged(out, mask, [*used, key], dtype).text)
    operands += [f"scale={scale!r}", *["enable_gqa=True"] * (heads != groups)]
    operands += ["is_causal=True"] * bool(causal)
    made = out.bind(
        f"torch.nn.functional.scaled_dot_product_attention({', '.join(operands)})", dtype
    )
    made = TorchGrid(out, attention.axes).arranged(made, batch + heads + tokens + widths)
    grid = TorchGrid(out, attention.axes, known={placeholder(_SHARES, attention.dtype): made})
    store(out, attention.axes, attention.write, grid.whole(result), is_output=True)
    return True


def _reads(value: Value, *buffers: str) -> bool:
    return any(load.buffer.name in buffers for load in accesses(value))


def _without_a_factor(value: Value) -> tuple[float, Value]:
    match value:
        case Apply("mul", (plain, Const(factor)) | (Const(factor), plain)) if 0 < factor < inf:
            return factor, plain
    return 1, value


def _as_line(score: Value) -> tuple[float, Value | None] | None:
    """The score as `DOT * scale + mask`, if it is that."""
    zero = Const(0, score.dtype)
    match score:
        case _ if score == placeholder(DOT, score.dtype):
            return 1.0, None
        case Apply("cast", (inner,)) if inner.dtype.is_float and (line := _as_line(inner)):
            return line[0], line[1] and Apply("cast", (line[1],), score.dtype)
        case Apply("mul" | "div" as op, (inner, Const(number) as factor)) if 0 < number < inf:
            if line := _as_line(inner):
                scale = line[0] * number if op == "mul" else line[0] / number
                return scale, line[1] and apply(op, line[1], factor)
        case Apply("add", (inner, term)) if not _reads(term, DOT) and (line := _as_line(inner)):
            return line[0], apply("add", line[1], term) if line[1] else term
        case Apply("add" | "mul" as op, (first, second)) if not _reads(first, DOT):
            return _as_line(apply(op, second, first)) if _reads(second, DOT) else None
        case Select(_, inner, Const(number)) if number == -inf and (line := _as_line(inner)):
            return line[0], replace(score, then=line[1] or zero)
        case Apply("select", (test, inner, Const(number) as hidden)) if number == -inf:
            if not _reads(test, DOT) and (line := _as_line(inner)):
                return line[0], apply("select", test, line[1] or zero, hidden)
    return None


def _as_causal(attention: Attention) -> tuple[float, Axis] | None:
    """The scale and the axis of the queries, if just the keys after each query are hidden."""
    score, margins = without_band(attention.score)
    tokens = [axis for axis in attention.rows if {*margins} == {axis.var - attention.key.var}]
    line = _as_line(score)
    return (line[0], tokens[0]) if tokens and line and line[1] is None else None


def _after_the_softmax(attention: Attention) -> tuple[Value | None, bool]:
    """The result in terms of the operator's, and whether it is 0 where all keys are masked."""
    dtype: DType = attention.dtype
    mixed, total, one = placeholder(MIXED, dtype), placeholder(TOTAL, dtype), Const(1, dtype)
    safe = apply("select", apply("eq", total, Const(0, dtype)), one, total)
    for divisor in (safe, total):
        forms = apply("div", mixed, divisor), apply("mul", mixed, apply("div", one, divisor))
        result = _replaced(attention.result, forms, placeholder(_SHARES, dtype))
        if not _reads(result, MIXED, TOTAL):
            return result, divisor is safe and attention.has_finite_peak
    return None, False


def _replaced(value: Value, old: tuple[Value, ...], new: Value) -> Value:
    return rewrite(value, lambda node: new if node in old else node)
