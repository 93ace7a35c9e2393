"""A workload in PyTorch, as source: the command times it, and exported kernels hold a copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nltsp.codegen.triton.values import identifier
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.sizes import size_of
from tuner.workloads.torch_source.lines import HELPERS, TorchLines
from tuner.workloads.torch_source.stages import print_stages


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
    """An algorithm of fixed sizes as calls of torch's operators, on inputs of any type."""
    names = tuple(identifier(buffer.name) for buffer in algorithm.inputs)
    results = [identifier(buffer.name) for buffer in algorithm.outputs]
    out = TorchLines(names[0] if names else results[0])
    for name, buffer in zip(results, algorithm.outputs, strict=True):
        out.add(f"{name} = {out.empty(map(size_of, buffer.shape), buffer.dtype).text}")
    print_stages(algorithm, out)
    typed = (
        f"{name} = {name}.to(torch.{buffer.dtype}).contiguous()"
        for name, buffer in zip(names, algorithm.inputs, strict=True)
    )
    out.add(f"return {', '.join(results)}")
    step = (f"    {line}" for line in out.body())
    return InTorch(
        names, "step()", (*HELPERS.splitlines(), "", *typed, "", "def step():", *step, "")
    )
