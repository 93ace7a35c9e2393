"""Print a program as Triton-Ascend source: a kernel for each top-level stage, and a launcher."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from math import prod

from nltsp.codegen.triton import launcher
from nltsp.codegen.triton.printer import Printer, tiles_along
from nltsp.codegen.triton.values import VARYING, identifier
from nltsp.ir.chips.ascend import cores_of
from nltsp.ir.nest import LoopKind, Nest, Node, adjacent, regions, stores, wrap
from nltsp.ir.sizes import dimension
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Buffer
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Call, Place, Plan
from nltsp.runtime.planning import plan_of

IMPORTS = "import triton\nimport triton.language as tl"


@dataclass(frozen=True)
class TritonKernel:
    """One Triton kernel, with its source and how it is launched.

    Its `programs` share out the `tiles`, and each tile takes `steps` steps along a reduction. A
    `varying` kernel takes the call's size after its arrays. `options` are for the compiler, and are
    passed to the launch as keywords.
    """

    function: str
    text: str
    arguments: tuple[Buffer, ...]
    varying: bool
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
            sizes=(dimension(VARYING),) if self.varying else (),
            blocks=self.programs,
            options=tuple(self.options.items()),
        )

    def at_size(self, size: int) -> TritonKernel:
        """The same kernel, with the tiles that it has when the varying size is `size`."""
        parallel, body = adjacent(self.region, LoopKind.PARALLEL)
        extents = [tiles_along(loop, self.region, self.program.varying) for loop in parallel]
        counts = [extent.substitute({VARYING: size}) for extent in extents]
        loops = [replace(loop, extent=n) for loop, n in zip(parallel, counts, strict=True)]
        return replace(self, tiles=prod(map(int, counts)), region=wrap(loops, *body))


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
    settings = f'(do_not_specialize=["{VARYING}"])' if printer.is_varying else ""
    text = printer.text(function, f"@triton.jit{settings}")
    tiles = prod(int(loop.extent) for loop in adjacent(region, LoopKind.PARALLEL)[0])
    steps = max(prod(int(f.extent) for f in p if f.kind is LoopKind.SERIAL) for p, _ in statements)
    cores = cores_of(target, on_cube)
    work = on_cube, min(tiles, cores), tiles, steps, region, program
    return TritonKernel(function, text, printer.arguments, printer.is_varying, options, *work)


def _compiler_options(program: Nest, on_cube: bool) -> dict[str, bool | str]:
    chosen = {name: bool(int(value)) for name, value in program.options}
    options: dict[str, bool | str] = {n: v for n, v in chosen.items() if n == "multibuffer"}
    if on_cube and chosen.get("unit_flag"):
        options["unit_flag"] = True
    if on_cube and chosen.get("l0c_multibuffer"):
        options["limit_auto_multi_buffer_of_local_buffer"] = "no-limit"
    return options


def module_text(
    programs: Sequence[Nest], inputs: Sequence[Tensor], outputs: Sequence[Tensor], target: Target
) -> str:
    """The source of a module with the kernels and a function `launch`.

    Several programs are the buckets of a varying size, in rising order.
    """
    bounds = [_bound(program) for program in programs]
    each = [
        launches(program, target, f"_{bound}" if len(programs) > 1 else "")
        for program, bound in zip(programs, bounds, strict=True)
    ]
    names = [identifier(tensor.name) for tensor in inputs]
    lines = [
        f"def launch({', '.join(names)}):",
        '    """Run on tensors that are on the NPU, and return the result."""',
        *_checks(inputs, programs[-1].varying, bounds[-1]),
    ]
    lines += [_allocation(tensor, programs[-1].varying, names[0]) for tensor in outputs]
    for at, found in enumerate(each):
        calls = _calls(plan_with(found), names[0])
        if len(programs) > 1:
            test = f"{'elif' if at else 'if'} {VARYING} <= {bounds[at]}"
            lines.append(f"    {test if at + 1 < len(programs) else 'else'}:")
            calls = [f"    {call}" for call in calls]
        lines += calls
    lines.append(f"    return {', '.join(identifier(tensor.name) for tensor in outputs)}")
    kernels = [launch.text for found in each for launch in found]
    return "\n\n\n".join([launcher.IMPORTS, *kernels, launcher.HELPERS, "\n".join(lines)]) + "\n"


def _bound(program: Nest) -> int:
    """The largest value of the program's varying size, or 0 if no size varies."""
    return next((int(b.shape[0]) for b in program.inputs if b.name in program.varying), 0)


def shape_text(tensor: Tensor, varying: Sequence[str], size: str = VARYING) -> str:
    first = [size] if tensor.name in varying else []
    sizes = [*first, *map(str, tensor.shape[len(first) :])]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"


def _checks(inputs: Sequence[Tensor], varying: Sequence[str], bound: int) -> list[str]:
    """The first lines of `launch`, which check the inputs and make them dense."""
    lines = []
    for name in [identifier(t.name) for t in inputs if t.name in varying][:1]:
        lines += [
            f"    {VARYING} = len({name})",
            f"    if not 1 <= {VARYING} <= {bound}:",
            f'        raise ValueError(f"{name} must have 1 to {bound} rows, not {{{VARYING}}}")',
        ]
    for tensor in inputs:
        name, shape = identifier(tensor.name), shape_text(tensor, varying)
        lines += [
            f"    if {name}.shape != {shape} or {name}.dtype != torch.{tensor.dtype}:",
            f'        raise ValueError("{name} must be {tensor.dtype} of shape {shape}")',
        ]
    names = [identifier(tensor.name) for tensor in inputs]
    return [
        *lines,
        f"    if on_another_npu({', '.join(names)}):",
        f"        with torch.npu.device({names[0]}.device):",
        f"            return launch({', '.join(names)})",
        f"    {', '.join(names)} = {', '.join(f'plain({n})' for n in names)}",
    ]


def _allocation(tensor: Tensor, varying: Sequence[str], beside: str) -> str:
    arguments = f'{shape_text(tensor, varying)}, "{tensor.dtype}", {beside}'
    return f"    {identifier(tensor.name)} = empty({arguments})"


def _calls(plan: Plan, beside: str) -> list[str]:
    lines = [_allocation(tensor, (), beside) for tensor in plan.scratch]
    for call in plan.calls:
        arguments = [*(identifier(place.array) for place in call.arguments), *map(str, call.sizes)]
        arguments += [f"{name}={value!r}".replace("'", '"') for name, value in call.options]
        lines.append(f"    start({call.kernel}, {call.blocks}, {', '.join(arguments)})")
    return lines
