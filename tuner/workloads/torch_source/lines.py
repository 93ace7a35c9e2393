"""The body of a function in PyTorch as it is written, and the helpers that it may call."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from nltsp.codegen.triton.values import identifier, size_text
from nltsp.ir.algorithm import Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.values.nodes import Load, Value, cast, uncast

HELPERS = '''def _strided(array, shape, strides, offset):
    """A view of a dense array, which may itself be a part of a larger one."""
    if 0 in shape:
        return array.new_empty(shape)
    return array.as_strided(shape, strides, array.storage_offset() + offset)


def _taken(array, addresses):
    """The elements at these addresses. One that lies outside the array is never used."""
    if not array.numel():
        return array.new_zeros(addresses.shape)
    picked = array.reshape(-1).index_select(0, addresses.clamp(0, array.numel() - 1).reshape(-1))
    return picked.view(addresses.shape)'''


class TorchValue(NamedTuple):
    """A variable that holds a tensor, or the text of a `number`.

    A float32 that came from half precision is still `held` in that, until an operator widens it.
    """

    text: str
    held: DType
    number: float | None = None


class TorchLines:
    """The `lines` of a function whose tensors are on the device of its argument `beside`.

    Copies of the `constants` in another order or type are made ahead of time, by the stages in
    `prepared`. A convolution's filters are then `channels_last`, if the device prefers that.
    """

    def __init__(
        self, beside: str, constants: frozenset[str] = frozenset(), channels_last: bool = False
    ) -> None:
        self.lines, self.prepared = list[str](), list[Stage]()
        self.device, self.channels_last = f"{identifier(beside)}.device", channels_last
        # The stages' results by name, each of which is dense.
        self.results = dict[str, TorchValue]()
        self._constants, self._depth, self._count = constants, 0, 0
        # For a variable, the line of the operator that makes its elements, and the shape there.
        self._origins = dict[str, tuple[int, str]]()
        # The shapes that are known, and what each reshaped variable was before. A view takes the
        # host some microseconds.
        self.shapes, self._unreshaped = dict[str, str](), dict[str, TorchValue]()

    def body(self) -> list[str]:
        """The lines, without those whose variables nothing reads."""
        kept, used = list[str](), set[str]()
        for line in reversed(self.lines):
            made = re.match(r"(_\d+_) = ", line)
            if not made or made[1] in used or "out=" in line:
                kept.append(line)
                used.update(re.findall(r"_\d+_", line))
        return kept[::-1]

    def add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def name(self) -> str:
        self._count += 1
        return f"_{self._count}_"

    def bind(self, text: str, held: DType, whole: Iterable[int] | None = None) -> TorchValue:
        """A new variable. A call that takes `out` and gives this `whole` shape can `move`."""
        self.add(f"{(name := self.name())} = {text}")
        if whole is not None and not self._depth:
            self.shapes[name] = shape_text(whole)
            self._origins[name] = len(self.lines) - 1, self.shapes[name]
        return TorchValue(name, held)

    def reshaped(self, value: TorchValue, shape: Iterable[int]) -> TorchValue:
        text, first = shape_text(shape), self._unreshaped.get(value.text, value)
        if same := [each for each in (first, value) if self.shapes.get(each.text) == text]:
            return same[0]
        new = self._viewed(first, f"reshape({text})")
        self.shapes[new.text], self._unreshaped[new.text] = text, first
        return new

    def dense(self, value: TorchValue) -> TorchValue:
        new = self._viewed(value, "contiguous()")
        if value.text in self.shapes:
            self.shapes[new.text] = self.shapes[value.text]
        return new

    def _viewed(self, value: TorchValue, method: str) -> TorchValue:
        """The result of a method that keeps the tensor's elements, and their order."""
        new = self.bind(f"{value.text}.{method}", value.held)
        if value.text in self._origins:
            self._origins[new.text] = self._origins[value.text]
        return new

    def is_fresh(self, value: TorchValue) -> bool:
        """Whether one operator makes all the value's elements, and could put them elsewhere."""
        return value.text in self._origins

    def move(self, value: TorchValue, array: str) -> None:
        """Have a value that `is_fresh` computed straight into a dense array, with no copy."""
        at, shape = origin = self._origins[value.text]
        place = array if self.shapes.get(array) == shape else f"{array}.view({shape})"
        self.lines[at] = f"{self.lines[at][:-1]}, out={place})"
        self._origins = {name: own for name, own in self._origins.items() if own != origin}

    def as_type(self, value: TorchValue, dtype: DType) -> TorchValue:
        if value.number is not None:
            return self.full((), value.text, dtype)
        return value if value.held is dtype else self.bind(f"{value.text}.to(torch.{dtype})", dtype)

    def full(self, shape: Iterable[int], number: str, dtype: DType) -> TorchValue:
        """A constant tensor, filled on the device because a graph cannot copy from the host."""
        options = f"dtype=torch.{dtype}, device={self.device}"
        return self.bind(f"torch.full({shape_text(shape)}, {number}, {options})", dtype)

    def empty(self, shape: Iterable[int], dtype: DType) -> TorchValue:
        options = f"dtype=torch.{dtype}, device={self.device}"
        return self.bind(f"torch.empty({shape_text(shape)}, {options})", dtype)

    def ahead_of_time(self, value: Value, axes: tuple[Axis, ...], dtype: DType) -> Value:
        """A load of a prepared array along these axes, if the value only loads a constant."""
        load = uncast(value)
        if not (isinstance(load, Load) and load.buffer.name in self._constants):
            return value
        stage = Stage.of(f"prepared{len(self.prepared)}", axes, cast(load, dtype))
        if stage.dimensions or (load.dtype, load.address) == (dtype, stage.write.address):
            return value
        self.prepared.append(stage)
        return stage.write


def shape_text(extents: Iterable[int]) -> str:
    return f"[{', '.join(map(size_text, extents))}]"
