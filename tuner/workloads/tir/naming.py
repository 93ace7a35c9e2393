"""The text from which a regular `PrimFunc` gets its name.

Users' folders and their store's files go by that name, so the text stays as release 0.1.0 wrote it.
It is spelt out here, where no change to a class of ours can alter it. That is why `Select` and
`IndexValue` appear under their old names.
"""

from collections.abc import Iterable

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.values.nodes import Apply, Buffer, Const, IndexValue, Load, Select, Value
from nltsp.ir.values.queries import fold


def naming_text(algorithm: Algorithm) -> str:
    arrays = [_tuple(map(_buffer, each)) for each in (algorithm.inputs, algorithm.outputs)]
    return _tuple(
        [*arrays, _tuple(map(_stage, algorithm.stages)), str(sorted(algorithm.constants))]
    )


def _tuple(items: Iterable[str]) -> str:
    texts = list(items)
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def _stage(stage: Stage) -> str:
    write, value = fold(stage.write, _node), fold(stage.value, _node)
    return (
        f"Stage(write={write}, axes={_axes(stage.axes)}, value={value}, "
        f"reduce={_axes(stage.reduce)}, combine={stage.combine!r}, guards={stage.guards})"
    )


def _axes(axes: Iterable[Axis]) -> str:
    return _tuple(f"Axis(name={axis.name!r}, extent={axis.extent})" for axis in axes)


def _buffer(b: Buffer) -> str:
    return f"Buffer(name={b.name!r}, dtype='{b.dtype}', shape={b.shape}, scope={b.scope!r})"


def _node(node: Value, operands: list[str]) -> str:
    match node:
        case Const():
            return f"Const(number={node.number!r}, dtype='{node.dtype}')"
        case Load():
            return f"Load(buffer={_buffer(node.buffer)}, index={node.index})"
        case IndexValue():
            return f"Position(index={node.index}, dtype='{node.dtype}')"
        case Select():
            return f"Choice(guards={node.guards}, then={operands[0]}, otherwise={operands[1]})"
        case Apply():
            return f"Apply(op={node.op!r}, args={_tuple(operands)}, dtype='{node.dtype}')"
    raise ValueError(f"no PrimFunc is read as a {type(node).__name__}")
