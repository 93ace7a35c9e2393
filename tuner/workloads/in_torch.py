"""A workload in PyTorch, as source: the command times it, and exported kernels hold a copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from string import ascii_letters
from typing import Any

from nltsp.codegen.sharing import shared
from nltsp.codegen.triton.values import identifier
from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.index import Index
from nltsp.ir.operators import COMBINERS, OPERATIONS
from nltsp.ir.values.nodes import Apply, Const, Load, Select, Value
from nltsp.schedule.patterns import factors, stride


@dataclass(frozen=True)
class InTorch:
    """A workload as PyTorch source: the expression `call` is timed, after the statements `before`.

    `on_npu` replaces `call` where torch_npu has a faster operator of its own.
    """

    arguments: tuple[str, ...]
    call: str
    before: tuple[str, ...] = ()
    on_npu: str = ""

    def source(self) -> str:
        names = ", ".join(self.arguments)
        lines = [
            f"def operator({names}):",
            '"""A call of PyTorch\'s own operator on these tensors."""',
            "import torch",
            "",
            *self.before,
            f'if {self.arguments[0]}.device.type == "npu":  # Its operators know no other strides.',
            f"    {names} = {', '.join(f'{name}.contiguous()' for name in self.arguments)}",
        ]
        if self.on_npu:
            lines += ["    import torch_npu", "", f"    return lambda: {self.on_npu}"]
        lines.append(f"return lambda: {self.call}")
        return "\n".join([lines[0], *(line and f"    {line}" for line in lines[1:])])

    def in_each_layout(self) -> list[str]:
        """The source, and a variant on contiguous tensors if `before` may change their layout."""
        if not self.before:
            return [self.source()]
        dense = tuple(f"{name} = {name}.contiguous()" for name in self.arguments)
        return [self.source(), replace(self, before=self.before + dense).source()]

    def __call__(self, *tensors: Any) -> Callable[[], Any]:
        scope: dict[str, Any] = {}
        exec(self.source(), scope)
        return scope["operator"](*tensors)  # type: ignore[no-any-return]


def stage_by_stage(algorithm: Algorithm) -> InTorch:
    """An algorithm as one torch call for each operation. Ascend's rules must accept it."""
    names = tuple(identifier(buffer.name) for buffer in algorithm.inputs)
    lines = [line for stage in algorithm.stages for line in _stage(stage, names[0])]
    lines.append(f"return {', '.join(identifier(buffer.name) for buffer in algorithm.outputs)}")
    return InTorch(names, "step()", ("def step():", *(f"    {line}" for line in lines), ""))


def _stage(stage: Stage, beside: str) -> list[str]:
    axes, shape = stage.axes + stage.reduce, tuple(axis.extent for axis in stage.axes)

    def grid(index: Index) -> str:
        terms = [str(index.offset)]
        for at, axis in enumerate(axes):
            if step := index.step(axis.name):
                along = f"torch.arange({axis.extent}, device={beside}.device)"
                terms.append(f"{step} * {along}.view({[-1] + [1] * (len(axes) - at - 1)})")
        return f"({' + '.join(terms)})"

    def text(value: Value) -> str:
        match value:
            case _ if value in known:
                return known[value]
            case Apply(op="cast", args=(source,)):
                return text(source)
            case Const(number=number):
                return f"{beside}.new_tensor(float('{number}'))"
            case Load() as load:
                return _view(load, axes)
            case Select(guards=guards, then=Load() as load, otherwise=otherwise):
                inside = " & ".join(f"({grid(guard)} >= 0)" for guard in guards)
                at = f"{grid(load.address)}.clamp(0, {int(load.buffer.size) - 1})"
                element = f"{identifier(load.buffer.name)}.take({at})"
                return f"torch.where({inside}, {element}, {text(otherwise)})"
            case Apply(op=op, args=args):
                return OPERATIONS[op].torch.format(*map(text, args))
        raise ValueError(f"{stage.name} has no form in torch")

    known, lines = dict[Value, str](), list[str]()
    for node in shared(stage.value, ()):
        lines.append(f"_shared{len(known)}_ = {text(node)}")
        known[node] = f"_shared{len(known)}_"
    if operands := factors(stage):
        every = ascii_letters[: len(axes)]
        formula = f"{every},{every}->{every[: len(shape)]}"
        whole = f"torch.einsum({formula!r}, {', '.join(map(text, operands))})"
    elif stage.reduce and stage.operation:
        reduced = f"{COMBINERS[stage.operation].torch}({tuple(range(len(shape), len(axes)))})"
        whole = f"{text(stage.value)}.expand({[axis.extent for axis in axes]}).{reduced}"
    else:
        whole = text(stage.value)
    return [*lines, f"{identifier(stage.name)} = {whole}.expand({shape}).contiguous()"]


def _view(load: Load, axes: tuple[Axis, ...]) -> str:
    strides = [stride(load, axis) for axis in axes]
    sizes = [axis.extent if step else 1 for axis, step in zip(axes, strides, strict=True)]
    return f"{identifier(load.buffer.name)}.as_strided({sizes}, {strides}, {load.address.offset})"
