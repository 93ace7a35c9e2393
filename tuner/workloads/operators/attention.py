"""Attention: each query's mix of the values, by the softmax of its products with the keys."""

from collections.abc import Sequence
from functools import partial
from math import inf

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Stage, axes
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.sizes import varies
from nltsp.ir.values.nodes import Buffer, Const, IndexValue, Select, Value, apply, cast
from nltsp.runtime.arrays import Array, Tensor
from tuner.workloads.in_torch import InTorch
from tuner.workloads.operators.epilogue import require_float, times
from tuner.workloads.operators.rowwise import exponentials, softmax_of
from tuner.workloads.reference import CHUNK_ELEMENTS, problem
from tuner.workloads.workload import Definition, Operator


def _attention(b: int, m: int, n: int, d: int, group: int, causal: str, dtype: DType) -> Definition:
    require_float("this operator", dtype)
    if group > 1 and (varies(b) or b % group):
        sizes = "every b of a range" if varies(b) else f"b={b}"
        raise InputError(f"group={group} does not divide {sizes}. Give b as one multiple of it.")
    head, member, query, key, depth = axes(b=b // group, g=group, m=m, n=n, d=d)
    heads, is_causal = (head, member) if group > 1 else (head,), causal == "1"
    q = Buffer.of("q", dtype, *(axis.extent for axis in heads), m, d)
    k, v = (Buffer.of(name, dtype, head.extent, n, d) for name in "kv")
    own = q.at(*(axis.var for axis in (*heads, query, depth)))
    product = times(own, k.at(head.var, key.var, depth.var))
    dots = Stage.of("dots", (*heads, query, key), product, (depth,))
    count = IndexValue(Index.of(d), product.dtype)
    root = apply("rsqrt", count) if varies(d) else Const(d**-0.5, product.dtype)
    score: Value = times(dots.write, root)
    score = Select((query.var - key.var,), score, Const(-inf, score.dtype)) if is_causal else score
    scores = Stage.of("scores", dots.axes, score)
    stages, power, scale = exponentials(scores.write, (*heads, query), key)
    term = times(power, v.at(head.var, key.var, depth.var))
    mixed = Stage.of("mixed", (*heads, query, depth), term, (key,))
    y = Stage.of("y", mixed.axes, cast(times(mixed.write, scale), dtype))
    algorithm = Algorithm("direct", (q, k, v), (y.buffer,), (dots, scores, *stages, mixed, y))

    inputs, result = [Tensor("q", dtype, (b, m, d)), *map(Tensor.of, (k, v))], (b, m, d)
    rows, flops = partial(_rows, is_causal), 4 * b * m * n * d
    more = ", is_causal=True" * is_causal + ", enable_gqa=True" * (group > 1)
    call = f"torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None]{more})[0]"
    return (
        algorithm,
        problem(inputs, Tensor("y", dtype, result), flops, rows),
        InTorch((*"qkv",), call),
    )


def _rows(is_causal: bool, inputs: Sequence[Array], rows: Array) -> Array:
    q, k, v = inputs
    result, step = np.zeros((len(rows), q.shape[2])), max(CHUNK_ELEMENTS // k.shape[1], 1)
    heads, queries = np.divmod(rows, q.shape[1])
    for head in np.unique(heads):
        own = np.flatnonzero(heads == head)
        keys, values = (x[head // (len(q) // len(k))].astype(np.float64) for x in (k, v))
        for at in (own[start : start + step] for start in range(0, len(own), step)):
            scores = q[head, queries[at]].astype(np.float64) @ keys.T / np.sqrt(q.shape[2])
            if is_causal:
                scores[np.arange(len(keys)) > queries[at, None]] = -inf
            result[at] = softmax_of(scores) @ values
    return result


OPERATORS = (
    Operator(
        "attention",
        {"b": 12, "m": 128, "n": 128, "d": 64, "group": 1},
        _attention,
        "q [b,m,d], k [b/group,n,d], v [b/group,n,d]",
        {"causal": ("0", "1")},
        fixed=("group",),
        optional=("group",),
        holds_stages=False,
    ),
)
