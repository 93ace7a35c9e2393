"""Functions that stages cannot express, as plain loops: put, scan, rank and resample.

Each sees its data as outer × rows × inner. An index counts from the end if it is negative, and is
kept inside the rows, so that a call which is about to fail its check touches nothing else. Any
extent may be a `Size`, and so there may be no rows at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tvm import tirx

from nltsp.codegen.tir_nodes import Tir
from nltsp.codegen.tir_sizes import expression, taking_sizes
from nltsp.ir.dtype import DType
from nltsp.ir.program import Signature
from nltsp.ir.sizes import least
from nltsp.ir.values.nodes import Buffer
from tuner.graph.views import shape_of
from tuner.workloads.workload import Irregular

Shape = tuple[int, int, int]
_ROWS = [
    "rows = indices.long()",
    "rows = torch.where(rows < 0, rows + x.shape[1], rows).clamp(0, max(x.shape[1] - 1, 0))",
]
_SCATTERS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_SCANS = {
    "add": "x.cumsum(1)",
    "mul": "x.cumprod(1)",
    "max": "x.cummax(1).values",
    "min": "x.cummin(1).values",
}


@dataclass(frozen=True)
class PlainLoops(Irregular):
    """One of these functions. The statements `in_torch` do the same to tensors of its names.

    `for_wide_vectors` is any faster form of the function for a CPU with AVX-512.
    """

    in_torch: tuple[str, ...]
    for_wide_vectors: Irregular | None = None


def nested(
    extents: Sequence[int], body: Callable[..., Tir], kind: Tir = tirx.ForKind.SERIAL
) -> Tir:
    variables = [tirx.Var(f"i{at}", "int64") for at in range(len(extents))]
    nest = body(*variables)
    for variable, extent in zip(variables[::-1], extents[::-1], strict=True):
        nest = tirx.For(variable, expression(0), expression(extent), kind, nest)
    return nest


def function_of(
    reason: str,
    inputs: list[Buffer],
    output: Buffer,
    body: Callable[..., Tir],
    in_torch: Sequence[str],
    for_wide_vectors: Irregular | None = None,
) -> Irregular:
    params = [
        tirx.decl_buffer([*map(expression, shape_of(b))], b.dtype, b.name, layout=None)
        for b in (*inputs, output)
    ]
    attributes = {"global_symbol": "main", "tirx.noalias": True}
    func = taking_sizes(params, body(*params)).with_attr(attributes)
    signature = Signature(tuple(inputs), (output,), tuple(range(len(inputs))), (len(inputs),))
    return PlainLoops(func, signature, reason, frozenset(), tuple(in_torch), for_wide_vectors)


def row_at(indices: Tir, at: Tir, rows: int) -> Tir:
    index = tirx.BufferLoad(indices, [at]).astype("int64")
    index = tirx.Select(index < 0, index + expression(rows), index)
    return tirx.Max(tirx.Min(index, expression(rows - 1)), expression(0))


def combined(combine: str, old: Tir, new: Tir, dtype: DType) -> Tir:
    if combine in ("max", "min"):
        wins = new > old if combine == "max" else new < old
        return tirx.Select(tirx.Or(wins, tirx.isnan(new)) if dtype.is_float else wins, new, old)
    return new if combine == "set" else {"add": tirx.Add, "mul": tirx.Mul}[combine](old, new)


@lru_cache(maxsize=256)
def put(dtype: DType, shape: Shape, index_dtype: DType, count: int, combine: str) -> Irregular:
    """A scatter, which applies the updates in their order to a copy of the data."""
    outer, rows, inner = shape

    def body(x: Tir, indices: Tir, updates: Tir, y: Tir) -> Tir:
        def update(o: Tir, k: Tir, i: Tir) -> Tir:
            place = [o, row_at(indices, k, rows), i]
            old, new = tirx.BufferLoad(y, place), tirx.BufferLoad(updates, [o, k, i])
            return tirx.BufferStore(y, combined(combine, old, new, dtype), place)

        copy = nested(shape, lambda *at: tirx.BufferStore(y, tirx.BufferLoad(x, at), at))
        return tirx.SeqStmt([copy, nested((outer, count * least(rows, 1), inner), update)])

    inputs = [Buffer.of("x", dtype, *shape), Buffer.of("indices", index_dtype, count)]
    inputs.append(Buffer.of("updates", dtype, outer, count, inner))
    y = Buffer.of("y", dtype, *shape)
    return function_of("it is a scatter", inputs, y, body, _put_in_torch(combine))


def _put_in_torch(combine: str) -> list[str]:
    if combine != "set":
        every = "rows.view(1, -1, 1).expand(updates.shape)"
        return [*_ROWS, f'y.copy_(x).scatter_reduce_(1, {every}, updates, "{_SCATTERS[combine]}")']
    # A device would write several updates of one row in any order, so each row looks up its last.
    return [
        *_ROWS,
        "if not rows.numel():",
        "    return y.copy_(x)",
        "order = torch.arange(rows.numel(), device=x.device)",
        'last = rows.new_full([x.shape[1]], -1).scatter_reduce_(0, rows, order, "amax")',
        "new = updates.index_select(1, last.clamp(min=0))",
        "torch.where(last.view(1, -1, 1) >= 0, new, x, out=y)",
    ]


@lru_cache(maxsize=256)
def scan(dtype: DType, shape: Shape, combine: str) -> Irregular:
    outer, rows, inner = shape

    def body(x: Tir, y: Tir) -> Tir:
        def first(o: Tir, i: Tir) -> Tir:
            return tirx.BufferStore(
                y, tirx.BufferLoad(x, [o, expression(0), i]), [o, expression(0), i]
            )

        def step(o: Tir, k: Tir, i: Tir) -> Tir:
            old, new = tirx.BufferLoad(y, [o, k, i]), tirx.BufferLoad(x, [o, k + 1, i])
            return tirx.BufferStore(y, combined(combine, old, new, dtype), [o, k + 1, i])

        start = nested((outer * least(rows, 1), inner), first)
        return tirx.SeqStmt([start, nested((outer, rows - 1, inner), step)])

    x, y = (Buffer.of(name, dtype, *shape) for name in "xy")
    return function_of("it is a scan", [x], y, body, [f"y.copy_({_SCANS[combine]})"])


@lru_cache(maxsize=256)
def ranking(dtype: DType, shape: Shape, count: int, is_descending: bool) -> Irregular:
    """A function that gives the indices of the first `count` rows of a stable sort.

    A NaN is greater than any number. It is an insertion sort, and is quick because most rows do not
    beat the last one that is kept.
    """
    (outer, rows, inner), last = shape, expression(count - 1)

    def body(x: Tir, y: Tir) -> Tir:
        def offer(o: Tir, i: Tir, row: Tir) -> Tir:
            def held(rank: Tir) -> Tir:
                return tirx.BufferLoad(y, [o, rank, i])

            def beats(other: Tir) -> Tir:
                high, low = (tirx.BufferLoad(x, [o, each, i]) for each in (row, other))
                high, low = (high, low) if is_descending else (low, high)
                if not dtype.is_float:
                    return high > low
                return tirx.Or(high > low, tirx.And(tirx.isnan(high), tirx.Not(tirx.isnan(low))))

            def rise(step: Tir) -> Tir:
                rank, places = last - step, ([o, last - step - n, i] for n in (0, 1))
                swap = tirx.SeqStmt([*map(tirx.BufferStore, (y, y), (held(rank - 1), row), places)])
                return tirx.IfThenElse(
                    rank <= row, tirx.IfThenElse(beats(held(rank - 1)), swap, None), None
                )

            enters = tirx.if_then_else(row <= last, tirx.const(True), beats(held(last)))
            start = tirx.BufferStore(y, row, [o, tirx.Min(row, last), i])
            return tirx.IfThenElse(enters, tirx.SeqStmt([start, nested([count - 1], rise)]), None)

        return nested((outer, inner, rows), offer)

    x, y = Buffer.of("x", dtype, *shape), Buffer.of("y", DType.INT64, outer, count, inner)
    order = f"x.sort(dim=1, descending={is_descending}, stable=True).indices"
    return function_of("it sorts", [x], y, body, [f"y.copy_({order}[:, :{count}])"])


@lru_cache(maxsize=256)
def resample(dtype: DType, shape: Shape, taps: int, count: int, skips_zeros: bool) -> Irregular:
    """A function that makes `count` new rows, each a weighted sum of `taps` old ones."""
    (outer, rows, inner), zero = shape, tirx.const(0, dtype)

    def body(x: Tir, indices: Tir, weights: Tir, y: Tir) -> Tir:
        def mix(o: Tir, k: Tir, i: Tir) -> Tir:
            def term(at: Tir) -> Tir:
                old = tirx.BufferLoad(x, [o, row_at(indices, at, rows), i])
                weight = tirx.BufferLoad(weights, [at])
                is_unused = tirx.EQ(weight, zero) if skips_zeros else tirx.const(False)
                return tirx.Select(is_unused, zero, old * weight)

            terms = [term(k + tap * count) for tap in range(taps)]
            while terms[1:]:
                terms = [*terms[2:], terms[0] + terms[1]]
            return tirx.BufferStore(y, terms[0], [o, k, i])

        return nested((outer, count, inner), mix)

    inputs = [Buffer.of("x", dtype, *shape), Buffer.of("indices", DType.INT64, taps * count)]
    inputs.append(Buffer.of("weights", dtype, taps * count))
    in_torch = [
        *_ROWS,
        "terms = x.index_select(1, rows) * weights.view(1, -1, 1)",
        *["terms = terms.masked_fill(weights.view(1, -1, 1) == 0, 0)"] * skips_zeros,
        f"y.copy_(terms.unflatten(1, ({taps}, y.shape[1])).sum(1))",
    ]
    y = Buffer.of("y", dtype, outer, count, inner)
    return function_of("it resamples", inputs, y, body, in_torch)
