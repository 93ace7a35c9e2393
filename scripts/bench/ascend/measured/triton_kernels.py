"""Triton kernels that others timed, each written again as a nest with the same blocks and grid.

The tilings that were timed against each other are from the notes of MindSpore's AKG
(github.com/mindspore-ai/akg, Apache-2.0). They name 40 vector cores and reach 770 GB/s, so the chip
is taken to be a 910B4. The kernels with one program for each row are from vTriton
(github.com/shane-kshongmo/vTriton), on a 910B3.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil

from nltsp.ir.chips.ascend import CHIPS, ascend_target
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, touched, wrap
from nltsp.ir.values.nodes import Buffer, Const, Value, apply, cast
from nltsp.schedule.sketch import Candidate
from tuner.backends.space import Space
from tuner.workloads.operators.epilogue import times, wide
from tuner.workloads.spec import parse_spec

from .case import Measurement

_ROW, _COLUMN = Index.of("s:r.1"), Index.of("s:c.1")
_PROGRAM, _TURN, _STEP = map(Index.of, ("s:p.0", "s:t.0", "s:s.0"))
_ZERO = Const(0, DType.FLOAT32)

# The element of an array by its name, and of a row of weights.
Formula = Callable[[Callable[[str], Value], Value], Value]


def _loops(kind: LoopKind, *loops: tuple[Index, int]) -> list[For]:
    return [For(str(var), Index.of(extent), kind) for var, extent in loops]


def _nest(body: tuple[Node, ...]) -> Nest:
    arrays = [buffer for buffer in touched(body).values() if buffer.scope == "global"]
    return Nest(tuple(arrays[:-1]), (arrays[-1],), (), body).fill({})


def _reduction(
    shape: tuple[int, int],
    block: tuple[int, int],
    share: int = 0,
    *,
    dtype: DType = DType.FLOAT32,
    formula: Formula = lambda element, _: element("x"),
    also: tuple[Formula, ...] = (),
    down: bool = False,
    each_step: bool = False,
) -> tuple[Nest, int]:
    """A sum along rows, or `down` the columns, and its grid. A program takes a `share` of them.

    Blocks are added up and summed at the end, or else summed in `each_step`. The formulas in `also`
    are stored as further results.
    """
    kept, summed = (1, 0) if down else (0, 1)
    share, lanes = share or block[kept], (_ROW, _COLUMN)
    at = [
        _PROGRAM * share + _TURN * block[kept] + lanes[kept],
        _STEP * block[summed] + lanes[summed],
    ]
    index, grid = at[:: -1 if down else 1], ceil(shape[kept] / share)
    whole = _loops(LoopKind.VECTOR, *zip(lanes, block, strict=True))

    def element(name: str) -> Value:
        return wide(Buffer.of(name, dtype, *shape).at(*index))

    weight = wide(Buffer.of("weights", dtype, shape[1]).at(index[1]))
    total = replace(Buffer.of("total", DType.FLOAT32, block[kept]), scope="local").at(lanes[kept])
    blocks = replace(Buffer.of("blocks", DType.FLOAT32, *block), scope="local").at(*lanes)
    carried = total if each_step else blocks
    step = [
        Store(Buffer.of(f"y{n}", dtype, *shape).at(*index), cast(each(element, weight), dtype))
        for n, each in enumerate(also)
    ]
    step.append(Store(carried, formula(element, weight), combine="add"))
    steps = _loops(LoopKind.SERIAL, (_STEP, ceil(shape[summed] / block[summed])))
    body = [*wrap([whole[kept]], Store(total, _ZERO))]
    body += () if each_step else wrap(whole, Store(blocks, _ZERO))
    body += wrap(steps, *(node for store in step for node in wrap(whole, store)))
    body += () if each_step else wrap(whole, Store(total, blocks, combine="add"))
    body += wrap(
        [whole[kept]], Store(Buffer.of("out", DType.FLOAT32, shape[kept]).at(at[0]), total)
    )
    turns = _loops(LoopKind.SERIAL, (_TURN, ceil(share / block[kept])))
    return _nest(wrap(_loops(LoopKind.PARALLEL, (_PROGRAM, grid)) + turns, *body)), grid


def _whole(size: int, share: int, block: int) -> tuple[Nest, int]:
    """A float16 array's minimum. The programs' atomic updates are left out."""
    return _reduction((ceil(size / share), share), (1, block), dtype=DType.FLOAT16)


def _sigmoid(element: Callable[[str], Value], weight: Value) -> Value:
    value = apply("sigmoid", apply("add", times(element("x"), Const(2, DType.FLOAT32)), weight))
    return apply("select_lt", value, _ZERO, _ZERO, value)


def _swiglu_gradient(share: int, rows: int, columns: int) -> tuple[Nest, int]:
    x_grad, *also = (
        lambda element, _, a=a, b=b: times(element(a), element(b)) for a, b in ("xg", "xw", "wg")
    )
    options = {"formula": x_grad, "also": tuple(also), "each_step": True}
    return _reduction((16384, 2048), (rows, columns), share, **options)  # type: ignore[arg-type]


# For each problem, how a tiling's sizes make its nest, and each tiling's sizes and µs.
_TILINGS: dict[str, tuple[Callable[..., tuple[Nest, int]], dict[tuple[int, ...], float]]] = {
    "max of rows, 16 × 16": (
        lambda rows: _reduction((16, 16), (rows, 16)),
        {(16,): 2.16, (1,): 3.51},
    ),
    "max of rows, 2,048 × 8,192": (
        lambda *block: _reduction((2048, 8192), block),
        {(64, 256): 29.05, (32, 512): 29.09, (52, 256): 25.73},
    ),
    "min of rows, 2,048 × 262,144": (
        lambda *block: _reduction((2048, 262144), block),
        {(8, 2048): 2864.9, (4, 4096): 2840.48, (2, 8192): 2801.2, (1, 16384): 2779.78},
    ),
    "min of 65,536": (
        lambda share: _whole(65536, share, share),
        {(16384,): 2.47, (8192,): 2.21, (2048,): 2.92, (1639,): 3.44, (512,): 6.7},
    ),
    "min of 4,194,304": (
        lambda *sizes: _whole(4194304, *sizes),
        {
            (262144, 16384): 15.12,
            (131072, 16384): 9.61,
            (131072, 8192): 10.29,
            (104858, 16384): 10.17,
            (65536, 32768): 11.64,
        },
    ),
    "mean of rows, 1,000 × 8,192": (
        lambda share, *block: _reduction((1000, 8192), block, share, each_step=True),
        {(50, 25, 512): 28.64, (25, 4, 4096): 16.54, (25, 25, 512): 16.0, (20, 20, 512): 25.86},
    ),
    "mean of columns, 1,024 × 4,096": (
        lambda *block: _reduction((1024, 4096), block, down=True),
        {(64, 256): 13.32, (128, 103): 35.12, (128, 128): 9.98, (256, 64): 13.33, (512, 32): 22.22},
    ),
    "product of columns, 16 × 2,048": (
        lambda *block: _reduction((16, 2048), block, down=True),
        {
            (16, 32): 4.21,
            (16, 52): 3.28,
            (16, 64): 2.61,
            (16, 128): 2.15,
            (16, 1024): 2.63,
            (8, 2048): 3.25,
        },
    ),
    "sum of sigmoids, 1,000 × 8,192": (
        lambda share, *block: _reduction((1000, 8192), block, share, formula=_sigmoid),
        {(50, 25, 256): 91.69, (25, 4, 2048): 53.3, (25, 25, 256): 47.58, (20, 20, 256): 79.0},
    ),
    "sum of rows, 65,536 × 2,048": (
        lambda *block: _reduction((65536, 2048), block),
        {
            (64, 256): 700.42,
            (32, 512): 695.08,
            (16, 1024): 685.65,
            (8, 2048): 686.89,
            (4, 2048): 743.83,
        },
    ),
    "SwiGLU's gradient, 16,384 × 2,048": (
        _swiglu_gradient,
        {
            (32, 32, 128): 1105.84,
            (16, 16, 256): 1110.47,
            (8, 8, 512): 1091.26,
            (512, 8, 512): 1098.53,
            (416, 8, 512): 1094.6,
        },
    ),
}
_BY_ROWS = {"softmax": 307.0, "rms_norm": 603.6, "layer_norm": 612.3}


def attention() -> Measurement:
    """The one flash attention whose time is public: that of Triton-Ascend's own cost model.

    It is from `third_party/ascend/costmodel/configs/ascend_910b.json`, on 20 cores. No rate is
    fitted to its time, but the wait at a hand-off comes from its idle share.
    """
    workload = parse_spec("attention:b=8,m=192,n=192,d=128", DType.FLOAT16)
    online = Space.of(workload, ascend_target("910B3"), on_device=False).sketches[0]
    program = Candidate(online, (64, 64)).program
    assert isinstance(program, Nest)
    return Measurement("Triton attention", workload.spec, "910B3", 32.0, [program], warm=True)


def cases() -> Iterator[Measurement]:
    for shape, (nest_of, tilings) in _TILINGS.items():
        for sizes, measured_us in tilings.items():
            nest, grid = nest_of(*sizes)
            size_bytes = sum(int(buffer.size_bytes) for buffer in nest.inputs + nest.outputs)
            warm = size_bytes <= CHIPS["910B4"].l2_mib << 20
            yield Measurement("Triton reductions", shape, "910B4", measured_us, [nest], warm, grid)
    for name, measured_us in _BY_ROWS.items():
        workload = parse_spec(f"{name}:m=8192,n=2048", DType.FLOAT32)
        fused = Space.of(workload, ascend_target("910B3"), on_device=False).sketches[0]
        program = Candidate(fused, (1,)).program
        assert isinstance(program, Nest)
        yield Measurement(
            "Triton, a program for each row", name, "910B3", measured_us, [program], grid=8192
        )
