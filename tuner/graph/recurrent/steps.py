"""The kernel that takes a recurrent layer's steps. No stage can say that, so it is written by hand.

In each step the threads share out blocks of the hidden units. A thread gets the same blocks every
time, and so keeps their weights in its own cache.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from tvm import tirx

from nltsp.codegen.cpu.functions import expand
from nltsp.codegen.tir_nodes import Tir
from nltsp.codegen.tir_sizes import expression
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Buffer
from tuner.graph.ops.loops import function_of, nested
from tuner.graph.recurrent.cells import RECURRENCE, Recurrence
from tuner.workloads.workload import Irregular

# A step with fewer weights than this is over sooner than another thread could help.
_PARALLEL_FROM = 1 << 14


@lru_cache(maxsize=64)
def stepping(layer: Recurrence) -> Irregular:
    """A function from `x`, `weights`, `bias` and `initial` to `y`, with the shapes below.

    `y` has the states after each step, between a first and a last row that hold `initial`.
    """
    cell, directions, width = layer.cell, len(layer.backward), layer.blocks * layer.lanes
    tile = cell.gates, layer.lanes
    shapes = {
        "x": (layer.steps, layer.batch, directions, layer.blocks, *tile),
        "weights": (directions, layer.blocks, cell.gates, layer.hidden, layer.lanes),
        "bias": (directions, layer.blocks, *tile),
        "initial": (cell.states, directions, layer.batch, width),
        "y": (cell.states, layer.steps + 2, directions, layer.batch, width),
    }
    *inputs, y = (Buffer.of(name, DType.FLOAT32, *shape) for name, shape in shapes.items())

    def body(is_wide: bool, x: Tir, weights: Tir, bias: Tir, initial: Tir, y: Tir) -> Tir:
        def begin(state: Tir, end: Tir, *at: Tir) -> Tir:
            place = [state, end * expression(layer.steps + 1), *at]
            return tirx.BufferStore(y, tirx.BufferLoad(initial, [state, *at]), place)

        def step(t: Tir) -> Tir:
            is_large = directions * layer.hidden * width * cell.gates >= _PARALLEL_FROM
            kind = tirx.ForKind.PARALLEL if is_large else tirx.ForKind.SERIAL
            block = partial(_block, layer, is_wide, x, weights, bias, y, t)
            return nested([directions * layer.blocks], block, kind)

        first = nested((cell.states, 2, directions, layer.batch, width), begin)
        return tirx.SeqStmt([first, nested([layer.steps], step)])

    function, in_torch = partial(function_of, RECURRENCE, inputs, y), _in_torch(layer)
    # A tile of one row has the sums of all its gates in registers on any CPU.
    wide = function(partial(body, True), in_torch) if layer.rows > 1 else None
    return function(partial(body, False), in_torch, wide)


def _block(
    layer: Recurrence, is_wide: bool, x: Tir, weights: Tir, bias: Tir, y: Tir, t: Tir, task: Tir
) -> Tir:
    """One step of one block of units, for the whole batch.

    If the CPU `is_wide`, its registers hold the sums of all gates for several rows.
    """
    direction, block = tirx.floordiv(task, layer.blocks), tirx.floormod(task, layer.blocks)
    is_back = direction if len(layer.backward) > 1 else expression(int(layer.backward[0]))
    now = t + 1 + is_back * (expression(layer.steps) - 1 - 2 * t)
    before, gates = now - 1 + 2 * is_back, [*map(expression, range(layer.cell.gates))]
    sums = tirx.decl_buffer([layer.rows, len(gates), layer.lanes], "float32", "sums", layout=None)
    lanes = partial(nested, [layer.lanes], kind=tirx.ForKind.VECTORIZED)

    def tile(number: Tir) -> Tir:
        # The last tile of a batch may repeat a row, and then stores the same values again.
        rows = [
            tirx.Min(number * layer.rows + n, expression(layer.batch) - 1)
            for n in range(layer.rows)
        ]

        def each(gates: Sequence[Tir], value: Callable[[int, Tir, Tir], Tir]) -> Tir:
            def store(n: int, gate: Tir, j: Tir) -> Tir:
                return tirx.BufferStore(sums, value(n, gate, j), [expression(n), gate, j])

            stores = [lanes(partial(store, n, gate)) for gate in gates for n in range(layer.rows)]
            return tirx.stmt_seq(*stores)

        def product(gates: Sequence[Tir], k: Tir) -> Tir:
            return each(
                gates,
                lambda n, gate, j: (
                    tirx.BufferLoad(sums, [expression(n), gate, j])
                    + tirx.BufferLoad(y, [expression(0), before, direction, rows[n], k])
                    * tirx.BufferLoad(weights, [direction, block, gate, k, j])
                ),
            )

        held = [sums]

        def finish(n: int, j: Tir) -> Tir:
            statements, unit = list[Tir](), (direction, rows[n], block * layer.lanes + j)
            states = [*map(expression, range(layer.cell.states))]

            def let(value: Tir) -> Tir:
                # TVM would see through a variable, and cancel the roundings that exp is made of.
                held.append(tirx.decl_buffer([layer.lanes], "float32", "value", layout=None))
                statements.append(tirx.BufferStore(held[-1], value, [j]))
                return tirx.BufferLoad(held[-1], [j])

            def function(name: str) -> Callable[[Tir], Tir]:
                return lambda value: let(expand(name, "float32", [value], let))

            new = layer.cell.step(
                function("sigmoid"),
                function("tanh"),
                [tirx.BufferLoad(x, [now - 1, rows[n], direction, block, g, j]) for g in gates],
                [tirx.BufferLoad(sums, [expression(n), g, j]) for g in gates],
                [tirx.BufferLoad(y, [state, before, *unit]) for state in states],
            )
            stores = (
                tirx.BufferStore(y, v, [s, now, *unit]) for s, v in zip(states, new, strict=True)
            )
            return tirx.stmt_seq(*statements, *stores)

        first = each(gates, lambda n, gate, j: tirx.BufferLoad(bias, [direction, block, gate, j]))
        last = [lanes(partial(finish, n)) for n in range(layer.rows)]
        groups = [gates] if is_wide or layer.rows == 1 else [[gate] for gate in gates]
        products = (nested([layer.hidden], partial(product, group)) for group in groups)
        return tirx.SeqStmt([*map(tirx.AllocBuffer, held), first, *products, *last])

    return nested([-(-layer.batch // layer.rows)], tile)


@dataclass(frozen=True)
class _Text:
    """An expression as source, on which a cell's step can work."""

    text: str

    def __add__(self, other: _Text) -> _Text:
        return _Text(f"({self.text} + {other.text})")

    def __sub__(self, other: _Text) -> _Text:
        return _Text(f"({self.text} - {other.text})")

    def __mul__(self, other: _Text) -> _Text:
        return _Text(f"{self.text} * {other.text}")


def _in_torch(layer: Recurrence) -> Sequence[str]:
    new, own = ([_Text(f"{x}[{at}]") for at in range(layer.cell.gates)] for x in ("new", "own"))
    old = [_Text(f"old[{at}]") for at in range(layer.cell.states)]
    sigmoid, tanh = (
        partial(lambda f, x: _Text(f"torch.{f}({x.text})"), f) for f in ("sigmoid", "tanh")
    )
    states = layer.cell.step(sigmoid, tanh, new, own, old)
    return [
        "y[:, 0] = y[:, -1] = initial",
        "for t in range(len(x)):",
        f"    for d, is_back in enumerate({layer.backward}):",
        "        now = len(x) - t if is_back else t + 1",
        "        old = y[:, now + 1 if is_back else now - 1, d]",
        "        new = x[now - 1, :, d].permute(2, 0, 1, 3).flatten(2)",
        f'        own = torch.einsum("bk,ngkl->gbnl", old[0, :, :{layer.hidden}], weights[d])',
        "        own = (own + bias[d].transpose(0, 1)[:, None]).flatten(2)",
        *(f"        y[{at}, now, d] = {each.text}" for at, each in enumerate(states)),
    ]
