"""Print a program as Triton-Ascend source: a kernel for each top-level stage, and a launcher."""

from __future__ import annotations

import json
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from math import prod

from nltsp.codegen.triton import launcher
from nltsp.codegen.triton.printer import Printer
from nltsp.codegen.triton.values import identifier, size_text
from nltsp.ir.chips.ascend import cores_of
from nltsp.ir.nest import LoopKind, Nest, Node, adjacent, at_sizes, regions, stores
from nltsp.ir.sizes import (
    Point,
    condition_of,
    dimension,
    greatest,
    least,
    size_name,
    size_of,
    value_at,
    varies,
)
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import source_of
from nltsp.runtime.plan import Call, Place, Plan
from nltsp.runtime.planning import plan_of
from nltsp.runtime.ranges import NO_RANGES, Ranges

IMPORTS = "import triton\nimport triton.language as tl"
# Addresses are computed in 32 bits.
MAX_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class TritonKernel:
    """One Triton kernel, with its source and how it is launched.

    Its `programs` share out the `tiles`, and each tile takes `steps` steps along a reduction. It
    takes the `sizes` after its arrays. `options` are for the compiler, and are passed to the launch
    as keywords.
    """

    function: str
    text: str
    arguments: tuple[Buffer, ...]
    sizes: tuple[int, ...]
    options: dict[str, bool | str]
    on_cube: bool
    programs: int
    tiles: int
    steps: int
    region: tuple[Node, ...]
    program: Nest

    @property
    def call(self) -> Call:
        """The kernel's launch, as a call in a plan."""
        return Call(
            self.function,
            tuple(Place(buffer.name) for buffer in self.arguments),
            sizes=self.sizes,
            blocks=self.programs,
            options=tuple(self.options.items()),
        )

    def at(self, point: Point) -> TritonKernel:
        """The same source, with what it is given and what it does at these sizes."""
        if not point:
            return self
        return replace(
            self,
            sizes=tuple(value_at(size, point) for size in self.sizes),
            programs=value_at(self.programs, point),
            tiles=value_at(self.tiles, point),
            steps=value_at(self.steps, point),
            region=at_sizes(self.region, point),
            program=self.program.at(point),
        )


def launches(program: Nest, target: Target, suffix: str = "") -> list[TritonKernel]:
    """The program's kernels, in the order in which they are launched."""
    found = []
    for region in regions(program.body):
        *_, (_, last) = stores(region)
        function = f"{identifier(last.write.buffer.name)}_kernel{suffix}"
        found.append(launch_of(region, program, target, function))
    return found


def plan_with(kernels: Sequence[TritonKernel]) -> Plan:
    """The plan of a program, given the kernels that `launches` made of it."""
    return replace(plan_of(kernels[0].program), calls=tuple(each.call for each in kernels))


def launch_of(
    region: tuple[Node, ...],
    program: Nest,
    target: Target,
    function: str,
    numbers: Container[str] = (),
) -> TritonKernel:
    statements, printer = list(stores(region)), Printer(region, program, numbers)
    on_cube = any(loop.kind is LoopKind.TENSOR for path, _ in statements for loop in path)
    options = _compiler_options(program, on_cube)
    names = ", ".join(f'"{size_name(name)}"' for name in printer.sizes)
    text = printer.text(function, "@triton.jit" + (names and f"(do_not_specialize=[{names}])"))
    tiles = prod(size_of(loop.extent) for loop in adjacent(region, LoopKind.PARALLEL)[0])
    steps = greatest(
        *(prod(size_of(f.extent) for f in p if f.kind is LoopKind.SERIAL) for p, _ in statements)
    )
    work = on_cube, least(tiles, cores_of(target, on_cube)), tiles, steps, region, program
    sizes = tuple(map(dimension, printer.sizes))
    return TritonKernel(function, text, printer.arguments, sizes, options, *work)


def _compiler_options(program: Nest, on_cube: bool) -> dict[str, bool | str]:
    chosen = {name: bool(int(value)) for name, value in program.options}
    options: dict[str, bool | str] = {n: v for n, v in chosen.items() if n == "multibuffer"}
    if on_cube and chosen.get("unit_flag"):
        options["unit_flag"] = True
    if on_cube and chosen.get("l0c_multibuffer"):
        options["limit_auto_multi_buffer_of_local_buffer"] = "no-limit"
    return options


def module_text(
    branches: Sequence[tuple[Nest, tuple[int, ...]]],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    target: Target,
    ranges: Ranges = NO_RANGES,
    point: Point | None = None,
) -> str:
    """The source of a module with the kernels and a function `launch`.

    Each program runs at the sizes where none of its margins is negative. `launch` reads the sizes
    of the `ranges` off its inputs, or else is for the one `point`.
    """
    programs = [*dict.fromkeys(program for program, _ in branches)]
    kernels = {
        program: [
            k.at(point or {}) for k in launches(program, target, f"_{at}" * bool(programs[1:]))
        ]
        for at, program in enumerate(programs)
    }
    names = [identifier(tensor.name) for tensor in inputs]
    lines = [
        f"def launch({', '.join(names)}):",
        '    """Run on tensors that are on the NPU, and return the result."""',
        *_sizes(inputs, ranges),
        *_checks(inputs),
    ]
    lines += [line for tensor in outputs for line in _allocation(tensor, names[0])]
    for at, (program, when) in enumerate(branches):
        calls = _calls(plan_with(kernels[program]), names[0])
        if len(branches) > 1:
            test = f"{'elif' if at else 'if'} {condition_of(when, size_text)}"
            lines.append(f"    {test if at + 1 < len(branches) else 'else'}:")
            calls = [f"    {call}" for call in calls]
        lines += calls
    lines.append(f"    return {', '.join(identifier(tensor.name) for tensor in outputs)}")
    texts = [kernel.text for found in kernels.values() for kernel in found]
    return "\n\n\n".join([launcher.IMPORTS, *texts, launcher.HELPERS, "\n".join(lines)]) + "\n"


def shape_text(tensor: Tensor) -> str:
    sizes = [*map(size_text, tensor.shape)]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"


def size_lines(inputs: Sequence[Tensor], ranges: Ranges) -> list[str]:
    """The statements that read each dimension's size off the shape of an input."""
    lines = []
    for name in ranges.names:
        at, axis, scale, shift = source_of(name, inputs)
        extent = f"{identifier(inputs[at].name)}.shape[{axis}]"
        text = extent if (scale, shift) == (1, 0) else f"({extent} - {shift}) // {scale}"
        lines.append(f"{size_name(name)} = {text}")
    return lines


def _refusal(test: str, message: str) -> list[str]:
    return [f"    if {test}:", f"        raise ValueError({json.dumps(message)})"]


def _sizes(inputs: Sequence[Tensor], ranges: Ranges) -> list[str]:
    """The first lines of `launch`, which find the sizes and check them."""
    lines = []
    for at in sorted({source_of(name, inputs)[0] for name in ranges.names}):
        name, shape = identifier(inputs[at].name), inputs[at].shape
        lines += _refusal(f"{name}.ndim != {len(shape)}", f"{name} must have the shape {shape}")
    lines += [f"    {line}" for line in size_lines(inputs, ranges)]
    for name in ranges.names:
        lines += _refusal(f"{size_name(name)} < 1", f"{name} must be at least 1")
    for need in ranges.requirements:
        test = f"{size_text(need.margin)} {'!=' if need.is_exact else '<'} 0"
        lines += _refusal(test, f"these sizes are not possible: {need.reason}")
    return lines


def _checks(inputs: Sequence[Tensor]) -> list[str]:
    """The lines of `launch` that check the inputs and make them dense."""
    lines = []
    for tensor in inputs:
        name = identifier(tensor.name)
        test = f"{name}.shape != {shape_text(tensor)} or {name}.dtype != torch.{tensor.dtype}"
        lines += _refusal(test, f"{name} must be {tensor.dtype} of shape {tensor.shape}")
        lines += _addressable(tensor)
    names = [identifier(tensor.name) for tensor in inputs]
    return [
        *lines,
        f"    if on_another_npu({', '.join(names)}):",
        f"        with torch.npu.device({names[0]}.device):",
        f"            return launch({', '.join(names)})",
        f"    {', '.join(names)} = {', '.join(f'plain({n})' for n in names)}",
    ]


def _addressable(tensor: Tensor) -> list[str]:
    message = f"{tensor.name} has too many elements for these kernels: give smaller inputs"
    test = f"{size_text(tensor.size)} > {MAX_ELEMENTS}"
    return _refusal(test, message) if varies(tensor.size) else []


def _allocation(tensor: Tensor, beside: str) -> list[str]:
    arguments = f'{shape_text(tensor)}, "{tensor.dtype}", {beside}'
    return [*_addressable(tensor), f"    {identifier(tensor.name)} = empty({arguments})"]


def _calls(plan: Plan, beside: str) -> list[str]:
    lines = [line for tensor in plan.scratch for line in _allocation(tensor, beside)]
    for call in plan.calls:
        arguments = [*(identifier(p.array) for p in call.arguments), *map(size_text, call.sizes)]
        arguments += [f"{name}={value!r}".replace("'", '"') for name, value in call.options]
        lines.append(f"    start({call.kernel}, {size_text(call.blocks)}, {', '.join(arguments)})")
    return lines
