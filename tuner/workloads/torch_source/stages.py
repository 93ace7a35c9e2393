"""Print an algorithm's stages, one after another."""

from collections.abc import Sequence
from dataclasses import replace

from nltsp.codegen.triton.values import identifier, size_text
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm, Axis, Reducer, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.operators import COMBINERS
from nltsp.ir.sizes import dimension, nominal, size_name, size_of, varies
from nltsp.ir.values.nodes import Apply, Load, Scatter, Select, Value, apart, cast, uncast
from nltsp.ir.values.queries import accesses, walk
from nltsp.ir.values.rewriting import rewrite, substitute
from nltsp.schedule.patterns import iterations
from tuner.workloads.torch_source.lines import TorchLines, TorchValue, shape_text
from tuner.workloads.torch_source.products import TorchProduct
from tuner.workloads.torch_source.values import ONLY_STORED, TorchGrid

# A reduction whose terms far outnumber its operands' elements computes so many at a time.
_PIECE_ELEMENTS = 1 << 24


def print_stages(algorithm: Algorithm, out: TorchLines) -> None:
    """Add the lines that fill the outputs. Each input and output is a dense tensor of its name."""
    waiting = [*algorithm.stages]
    while waiting:
        stage = waiting.pop(0)
        is_partial = any(
            guard.loops.isdisjoint(a.name for a in stage.reduce) for guard in stage.guards
        )
        if algorithm.is_update(stage) or isinstance(stage.value, Scatter) or is_partial:
            raise InputError(
                f"{stage.name} writes only a part of its array, so torch cannot run it."
            )
        grid = TorchGrid(out, stage.axes)
        if product := TorchProduct.of(stage):
            bias = None if algorithm.is_output(stage) else _take_bias(product, waiting)
            results = [product.printed(out, bias)]
        elif stage.reduce:
            results = _reduced(stage, out)
        else:
            results = [*map(grid.whole, apart(stage.value))]
        for write, result in zip(stage.writes, results, strict=True):
            store(out, stage.axes, write, result, write.buffer in algorithm.outputs)


def store(
    out: TorchLines, axes: tuple[Axis, ...], write: Load, result: TorchValue, is_output: bool
) -> None:
    """Keep a tensor that has these axes as the contents of the buffer that a stage writes."""
    name, own = write.buffer.name, Stage.of("dense", axes, write).write
    is_dense = (write.address, write.buffer.size) == (own.address, own.buffer.size)
    is_exact = result.held is write.dtype or write.dtype is DType.FLOAT32
    if is_dense and is_output and result.held is write.dtype and out.is_fresh(result):
        out.move(result, identifier(name))
    elif is_dense and is_exact and not is_output:
        out.results[name] = out.dense(result)
    else:
        if not is_output:
            out.results[name] = out.empty(map(size_of, write.buffer.shape), write.dtype)
        if (place := TorchGrid(out, axes).place(write)) is None:
            raise InputError(f"{name} is not written by strides, so torch cannot run it.")
        out.add(f"{place}.copy_({result.text})")


def _take_bias(product: TorchProduct, later: list[Stage]) -> Value | None:
    """Take a bias that the product can add out of the next stage, if that alone reads the sums."""
    stage = product.stage
    if not later or later[0].axes != stage.axes or any(stage.name in s.reads for s in later[1:]):
        return None
    value = later[0].value
    if {x for x in accesses(value) if x.buffer.name == stage.name} != {stage.write}:
        return None
    match [node for node in walk(value) if stage.write in node.operands]:
        case [Apply("add", (first, second)) as biased]:
            if product.takes_bias(bias := second if first == stage.write else first):
                plain = rewrite(value, lambda node: stage.write if node == biased else node)
                later[0] = replace(later[0], value=plain)
                return bias
    return None


def _reduced(stage: Stage, out: TorchLines) -> list[TorchValue]:
    operands = max(nominal(x.buffer.size) for x in (stage.write, *accesses(stage.value)))
    points = iterations(stage)
    is_small = nominal(points) <= 2 * operands or (not varies(points) and points <= _PIECE_ELEMENTS)
    if is_small or not stage.axes or (isinstance(uncast(stage.value), Load) and not stage.guards):
        return _at_once(stage, out)
    at, axis = max(enumerate(stage.axes), key=lambda pair: nominal(pair[1].extent))
    # A dimension is at least 1, so the first index of a piece is one less than its own.
    first, count, extent = size_name("piece_first"), size_name("piece"), size_text(axis.extent)
    moved = {axis.name: axis.var + dimension("piece_first") - 1}
    piece = replace(
        stage,
        axes=tuple(Axis(a.name, dimension("piece")) if a == axis else a for a in stage.axes),
        value=substitute(stage.value, moved),
        guards=tuple(guard.substitute(moved) for guard in stage.guards),
    )
    results = [out.empty((a.extent for a in stage.axes), write.dtype) for write in stage.writes]
    share = f"{_PIECE_ELEMENTS} * ({extent}) // max({size_text(points)}, 1)"
    step = out.bind(f"max({share}, 1)", DType.INT64).text
    with out.block(f"for {first} in range(1, {extent} + 1, {step})"):
        out.add(f"{count} = min({step}, {extent} + 1 - {first})")
        for whole, part in zip(results, _at_once(piece, out), strict=True):
            out.add(f"{whole.text}.narrow({at}, {first} - 1, {count}).copy_({part.text})")
    return results


def _at_once(stage: Stage, out: TorchLines) -> list[TorchValue]:
    grid, values = TorchGrid(out, stage.axes + stage.reduce), apart(stage.value)
    shape = [axis.extent for axis in stage.axes] or [1]
    if stage.guards:
        pairs = zip(values, stage.reducer.start, strict=True)
        values = tuple(Select(stage.guards, *pair) for pair in pairs)
    if isinstance(stage.combine, Reducer):
        states = [grid.whole(each, each.dtype) for each in values]
        return _merged(stage.combine, states, iterations(replace(stage, axes=())), shape, out)
    over, results = [*range(len(stage.axes), len(grid.axes))], []
    for value in values:
        own = cast(value, DType.INT64) if value.dtype in ONLY_STORED else value
        terms, function = grid.whole(own), COMBINERS[stage.combine].torch
        held = own.dtype if stage.combine == "add" else terms.held
        wide = f", dtype=torch.{held}" if stage.combine == "add" else ""
        total = out.bind(f"torch.{function}({terms.text}, {over}{wide})", held)
        results.append(out.reshaped(total, shape))
    return results


def _merged(
    reducer: Reducer, states: Sequence[TorchValue], count: int, shape: list[int], out: TorchLines
) -> list[TorchValue]:
    """Merge each row's `count` states in pairs, until one is left."""
    states = [out.bind(f"{x.text}.reshape(-1, {size_text(count)})", x.held) for x in states]
    half, first = out.name(), states[0].text

    def applied(formula: Value, *parts: str) -> list[TorchValue]:
        given = [out.bind(f"{x.text}[:, {part}]", x.held) for part in parts for x in states]
        known = dict[Value, TorchValue](zip(reducer.old + reducer.new, given, strict=False))
        # The formula has no axis of its own, so nothing in it counts as whole.
        grid = TorchGrid(out, (Axis(":row", 2), Axis(":state", 2)), known=known)
        return [grid.tensor(each, each.dtype) for each in apart(formula)]

    with out.block(f"while {half} := {first}.shape[1] // 2"):
        pairs = zip(states, applied(reducer.step, f":{half}", f"{half}:2 * {half}"), strict=True)
        for state, new in pairs:
            out.add(f"{state.text} = torch.cat([{new.text}, {state.text}[:, 2 * {half}:]], 1)")
    found = applied(reducer.result, ":")
    return [out.bind(f"{x.text}.reshape({shape_text(shape)})", x.held) for x in found]
