"""Print calls as Python functions, and the kernels that they launch as Triton."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from nltsp.codegen.triton.source import IMPORTS, TritonKernel, launch_of
from nltsp.errors import InputError
from nltsp.ir.chips.ascend import cores_of
from nltsp.ir.nest import LoopKind, Nest, adjacent
from nltsp.ir.target import Target
from tuner.training.calls import Call, Native, PackedLaunch
from tuner.training.kernels.fused_kernel import FusedKernel
from tuner.training.ops import HANDLE, Op, View

_OWN = {"aten.native_layer_norm_backward.default": "operators.native_layer_norm_backward"}
_NARROW = ("float16", "bfloat16")


class Programs(Protocol):
    @property
    def target(self) -> Target: ...

    def program(self, fused: FusedKernel, /) -> Nest: ...


@dataclass(frozen=True)
class PrintedKernel:
    """A Triton function. `places` has, for each member, the argument of each of its buffers."""

    name: str
    programs: int
    members: tuple[tuple[FusedKernel, TritonKernel], ...]
    places: tuple[tuple[int, ...], ...]
    types: tuple[str, ...]

    @property
    def text(self) -> str:
        """The source of the function that calls the members, or "" if it is its one member."""
        if self.name == self.members[0][1].function:
            return ""
        lines = [
            "@triton.jit",
            f"def {self.name}({', '.join(f't{at}' for at in range(len(self.types)))}):",
        ]
        for number, ((_, launch), places) in enumerate(zip(self.members, self.places, strict=True)):
            call = (
                f"{launch.function}({', '.join(f't{places[at]}' for at in argument_order(launch))})"
            )
            if adjacent(launch.region, LoopKind.PARALLEL)[0]:
                lines.append(f"    {call}")
            else:
                lines += [
                    f"    if tl.program_id(0) == {number % self.programs}:",
                    f"        {call}",
                ]
        return "\n".join(lines)


def argument_order(launch: TritonKernel) -> list[int]:
    """For each argument, its place among the fused kernel's buffers."""
    return [int(buffer.name[1:]) for buffer in launch.arguments]


class Kernels:
    """The kernels that some functions launch, each once. `numbers` are passed by value."""

    def __init__(self, programs: Programs, numbers: Collection[int] = ()) -> None:
        self._programs, self.numbers = programs, numbers
        self._launches: dict[Any, TritonKernel] = {}
        self.kernels: dict[Any, PrintedKernel] = {}

    def of(
        self, pack: PackedLaunch, in_place: Mapping[int, int]
    ) -> tuple[PrintedKernel, list[int]]:
        """A pack's Triton function, and the buffers that the function takes."""
        members = tuple((fused.plain, self._launch(fused)) for fused in pack.kernels)
        each = [[in_place.get(b, b) for b in fused.buffers] for fused in pack.kernels]
        ordered = [
            (own[at], str(launch.arguments[n].dtype))
            for own, (_, launch) in zip(each, members, strict=True)
            for n, at in enumerate(argument_order(launch))
        ]
        buffers = list(dict(ordered))
        places = tuple(tuple(map(buffers.index, own)) for own in each)
        key = tuple(launch.function for _, launch in members), places
        if key not in self.kernels:
            types = tuple("number" if b in self.numbers else t for b, t in dict(ordered).items())
            first = members[0][1]
            cores = cores_of(self._programs.target, pack.is_product)
            is_plain = len(members) == 1 and len(buffers) == len(ordered)
            name = first.function if is_plain else f"pack_{len(self.kernels) + 1}"
            self.kernels[key] = PrintedKernel(
                name, first.programs if is_plain else cores, members, places, types
            )
        return self.kernels[key], buffers

    def _launch(self, fused: FusedKernel) -> TritonKernel:
        numbers = frozenset(f"x{at}" for at, b in enumerate(fused.buffers) if b in self.numbers)
        if (key := (fused.fingerprint, numbers)) not in self._launches:
            program, name = self._programs.program(fused), f"part_{len(self._launches) + 1}"
            self._launches[key] = launch_of(
                program.body, program, self._programs.target, name, numbers
            )
        return self._launches[key]

    def text(self) -> str:
        texts = [each.text for each in self._launches.values()]
        texts += [each.text for each in self.kernels.values()]
        return "\n\n\n".join([IMPORTS, *filter(None, texts)]) + "\n"


class Function:
    """Prints calls as a Python function. With `wide`, half precision becomes float32."""

    def __init__(
        self,
        layouts: Mapping[int, View],
        kernels: Kernels | None,
        in_place: Mapping[int, int] | None = None,
        wide: bool = False,
    ) -> None:
        self._layouts = layouts
        self._kernels = kernels
        self._in_place = in_place or {}
        self._wide = wide

    def text(
        self,
        name: str,
        parameters: Sequence[int],
        calls: Sequence[Call],
        results: Any,
        kept: Collection[int],
        copied: Sequence[tuple[View, View]] = (),
    ) -> str:
        """The function's source. `kept` has the buffers that must last to its end."""
        lines, allocated = list[str](), set[int]()
        # Two operators that make the same buffer may give it different shapes.
        made = (view for call in calls if isinstance(call, Op) for view in call.made)
        self._layouts = {**self._layouts, **{view.buffer: view for view in made}}
        last = {b: at for at, call in enumerate(calls) for b in (*call.reads, *call.writes)}
        for at, call in enumerate(calls):
            lines += self._call(call, allocated)
            own = dict.fromkeys(b for b in (*call.reads, *call.writes) if last[b] == at)
            dead = [f"t{b}" for b in own if b not in kept and b not in parameters]
            if dead:
                lines.append(f"del {', '.join(dead)}")
        lines += [
            f"{self.value(replace(new, buffer=old.buffer), old)}.copy_(t{new.buffer})"
            for old, new in copied
        ]
        head = f"def {name}({', '.join(['device', *(f't{b}' for b in parameters)])}):"
        return "\n    ".join([head, *lines, f"return {self.value(results)}"])

    def _call(self, call: Call, allocated: set[int]) -> Iterator[str]:
        if isinstance(call, Op):
            yield from self._operator(call)
        elif isinstance(call, Native):
            yield f'if has_native("{call.op.word}", device):'
            yield from (f"    {line}" for line in self._operator(call.op))
            yield "else:"
            yield from (f"    {line}" for line in self._call(call.otherwise, allocated))
        else:
            for buffer in (b for b in dict.fromkeys(call.writes) if b not in allocated):
                allocated.add(buffer)
                old = self._in_place.get(buffer)
                new = f"empty({self.layout(self._layouts[buffer])}, device)"
                yield f"t{buffer} = {new if old is None else f't{old}'}"
            assert self._kernels
            kernel, buffers = self._kernels.of(call, self._in_place)
            truths = {b for b in buffers if self._layouts[b].dtype == "bool"}
            arguments = ", ".join(
                f"t{b}.view(torch.int8)" if b in truths else f"t{b}" for b in buffers
            )
            yield f"kernels.{kernel.name}[({kernel.programs},)]({arguments})"

    def _operator(self, op: Op) -> Iterator[str]:
        keywords = [f"{key}={self.value(each)}" for key, each in op.kwargs.items()]
        arguments = ", ".join([*map(self.value, op.args), *keywords])
        overwrites = op.made and op.made[0].buffer in self._in_place
        name = _OWN.get(op.name, op.in_place if overwrites else op.name)
        home = "" if name.startswith(("aten.", "operators.")) else "torch.ops."
        call = f"{home}{name}({arguments})"
        if op.name == "operators.copy":
            (first,) = op.made
            yield f"t{first.buffer} = empty({self.layout(first)}, device).copy_({arguments})"
        elif op.changes or not op.made:
            yield call
            yield from (f"t{new.buffer} = t{old}" for old, new in op.changes)
        elif len(op.results) == 1 and not op.is_listed:
            yield f"t{op.made[0].buffer} = {self._laid(call, op.made[0])}"
        else:
            yield f"made = {call}"
            for at, view in ((at, view) for at, view in enumerate(op.results) if view):
                yield f"t{view.buffer} = {self._laid(f'made[{at}]', view)}"
            yield "del made"

    def _laid(self, text: str, view: View) -> str:
        return text if view.dtype == HANDLE else f"laid({text}, {self.layout(view)})"

    def layout(self, view: View) -> str:
        return f"{view.shape}, {view.strides}, {self._dtype(view.dtype)}"

    def _dtype(self, name: str) -> str:
        return f"torch.{'float32' if self._wide and name in _NARROW else name}"

    def value(self, value: Any, layout: View | None = None) -> str:
        """A value as Python source. What the user's code gave is only ever a literal."""
        if isinstance(value, View):
            if value == (layout or self._layouts[value.buffer]):
                return f"t{value.buffer}"
            return f"view(t{value.buffer}, {value.shape}, {value.strides}, {value.offset})"
        if isinstance(value, tuple | list):
            inside = ", ".join(map(self.value, value))
            if isinstance(value, list):
                return f"[{inside}]"
            return f"({inside},)" if len(value) == 1 else f"({inside})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.value(k)}: {self.value(v)}' for k, v in value.items())}}}"
        if isinstance(value, torch.dtype):
            return self._dtype(str(value).removeprefix("torch."))
        if isinstance(value, torch.device):
            return "device"
        if isinstance(value, torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{float(value)}")'
        for kind in (bool, int, float, complex, str, type(None)):
            if isinstance(value, kind):
                return kind.__repr__(value)  # type: ignore[call-arg]
        raise InputError(
            f"an operator is given a {type(value).__name__}, which a package cannot hold. "
            "Leave that argument out."
        )
