"""Programs with faults planted in them, for the tests and the soak."""

from collections.abc import Callable
from dataclasses import replace

from nltsp.ir.index import Index
from nltsp.ir.nest import For, Nest, Node, Store
from nltsp.ir.values.nodes import Apply, Buffer, Const, Load, apply


def with_last_store(program: Nest, change: Callable[[Store], Store]) -> Nest:
    """The program, with `change` applied to the statement that writes its output."""

    def edit(node: Node) -> Node:
        if isinstance(node, Store):
            return change(node)
        return replace(node, body=(*node.body[:-1], edit(node.body[-1])))

    return replace(program, body=(*program.body[:-1], edit(program.body[-1])))


def unbuildable(program: Nest) -> Nest:
    return with_last_store(
        program, lambda s: replace(s, value=Apply("no_such_op", (s.value,), s.value.dtype))
    )


def wrong(program: Nest, factor: float = 1.01) -> Nest:
    return with_last_store(
        program, lambda s: replace(s, value=apply("mul", s.value, Const(factor, s.value.dtype)))
    )


def half_written(program: Nest) -> Nest:
    half = int(program.outputs[0].size) // 2
    return with_last_store(
        program, lambda s: replace(s, guards=(*s.guards, half - 1 - s.write.address))
    )


def _first_element(buffer: Buffer, offset: int = 0) -> Load:
    return buffer.at(*[0] * (len(buffer.shape) - 1), offset)


def overrunning(program: Nest) -> Nest:
    out = program.outputs[0]
    return replace(
        program,
        body=(*program.body, Store(_first_element(out, int(out.size) + 64), Const(0, out.dtype))),
    )


def altering_its_input(program: Nest) -> Nest:
    x = program.inputs[0]
    return replace(program, body=(*program.body, Store(_first_element(x), Const(0, x.dtype))))


def hanging(program: Nest) -> Nest:
    first = _first_element(program.outputs[0])
    spin = For(
        "spin:i", Index.of(10**14), body=(Store(first, Const(0.3, first.dtype), combine="add"),)
    )
    return replace(program, body=(*program.body, spin))
