"""A training step as plain data: eager's operators, over strided views of buffers.

A buffer is dense, has a number, and is written once. So a reshape or a transpose is no operator,
but only another view.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from math import prod
from typing import Any

from nltsp.ir.dtype import KERNEL_TYPES, DType
from tuner.training.evidence.flow import Role, role_of

# The type of a result that only the operator's own gradient can read.
HANDLE = "handle"
# The vendor's causal attention is taken to skip whole blocks of this many tokens.
_CAUSAL_BLOCK = 256


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


@dataclass(frozen=True)
class View:
    buffer: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(buffer: int, dtype: str, shape: Sequence[int]) -> View:
        strides = tuple(prod(shape[at + 1 :]) for at in range(len(shape)))
        return View(buffer, dtype, tuple(shape), strides)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def size_bytes(self) -> int:
        """The bytes of the view's distinct elements."""
        distinct = prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride)
        if self.dtype == HANDLE:
            return 0
        return KERNEL_TYPES.get(self.dtype, DType.INT64).size_bytes(distinct)

    @property
    def is_dense(self) -> bool:
        """Whether the view has each element of its buffer exactly once, in any order."""
        dims = sorted((s, n) for n, s in zip(self.shape, self.strides, strict=True) if n > 1)
        packed = all(s == prod(n for _, n in dims[:at]) for at, (s, _) in enumerate(dims))
        return packed and not self.offset

    @property
    def is_row_major(self) -> bool:
        steps = zip(self.shape, self.strides, View.dense(0, "", self.shape).strides, strict=True)
        return all(n == 1 or ours == theirs for n, ours, theirs in steps)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class InnerWork:
    """What an operator that reads values on the host launches and moves.

    `late_launches` are those after it has first waited for the device.
    """

    launches: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    late_launches: int = 0


@dataclass(frozen=True, eq=False)
class Op:
    """One call of an operator of torch's, such as `aten.add.Tensor`, or of `operators`.

    Each result is the whole of a new buffer. `changes` has, for a buffer that it overwrites in
    part, the number that it has afterwards; nothing else reads the one before.
    One that makes nothing is a check, which raises if its operands' values are not valid.
    One that is not `eager` is only needed outside eager PyTorch, as a copy before such a change.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[View | None, ...]
    phase: Phase
    changes: tuple[tuple[int, View], ...] = ()
    eager: bool = True
    random: bool = False
    is_listed: bool = False  # whether its results come as a sequence
    in_place: str = ""  # the name of the operator that overwrote its first operand, if one did
    work_share: float = 1.0  # the part of a product that is not skipped
    inner: InnerWork | None = None

    @property
    def word(self) -> str:
        """The operator's name without namespace and overload."""
        return self.name.split(".")[1]

    @property
    def is_product(self) -> bool:
        """Whether the operator is work for the cube: a matmul, a convolution or attention."""
        return role_of(self.word) is Role.PRODUCT

    @cached_property
    def operands(self) -> list[View]:
        return list(views_in((self.args, self.kwargs)))

    @cached_property
    def made(self) -> list[View]:
        return [*filter(None, self.results), *(view for _, view in self.changes)]

    @cached_property
    def reads(self) -> list[int]:
        return list(dict.fromkeys(view.buffer for view in self.operands))

    @cached_property
    def writes(self) -> list[int]:
        return [view.buffer for view in self.made]

    def renumbered(self, number: Callable[[int], int]) -> Op:
        def moved(view: View) -> View:
            return replace(view, buffer=number(view.buffer))

        args, kwargs, results = with_views((self.args, self.kwargs, self.results), moved)
        changes = tuple((number(old), moved(new)) for old, new in self.changes)
        return replace(self, args=args, kwargs=kwargs, results=results, changes=changes)

    def __str__(self) -> str:
        return " ".join([self.word, *map(str, self.made[:1])])


@dataclass
class OpGraph:
    """A callable's forward and backward pass.

    Its `inputs` are its arguments and then the tensors that it holds. `tangents` has the gradient
    that comes in for each output, and `gradients` the one that goes out for each input.
    `changed` has the new value of each input that is changed in place, by its position.
    """

    inputs: list[View]
    outputs: list[View]
    ops: list[Op] = field(default_factory=list)
    tangents: list[View | None] = field(default_factory=list)
    gradients: list[View | None] = field(default_factory=list)
    changed: dict[int, View] = field(default_factory=dict)

    @property
    def results(self) -> set[int]:
        return {view.buffer for view in views_in((self.outputs, self.gradients, self.changed))}

    @property
    def layouts(self) -> dict[int, View]:
        """The view of each buffer as it was made."""
        made = (view for op in self.ops for view in op.made)
        return {view.buffer: view for view in (*views_in((self.inputs, self.tangents)), *made)}


class Numbering:
    """Numbers buffers in the order in which they are met, so that like graphs become equal."""

    def __init__(self) -> None:
        self.old: list[int] = []
        self._new: dict[int, int] = {}

    def __call__(self, buffer: int) -> int:
        if buffer not in self._new:
            self._new[buffer] = len(self.old)
            self.old.append(buffer)
        return self._new[buffer]

    def key(self, ops: Iterable[Op]) -> str:
        renumbered = (op.renumbered(self) for op in ops)
        return repr([(op.name, op.args, op.kwargs, op.results) for op in renumbered])


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from views_in(each)


def with_views(value: Any, change: Callable[[View], Any]) -> Any:
    if isinstance(value, View):
        return change(value)
    if isinstance(value, dict):
        return {key: with_views(each, change) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(with_views(each, change) for each in value)
    return value


def causal_share(tokens: int) -> float:
    """The part of attention's work that is left if each query sees no later key."""
    blocks = -(-tokens // _CAUSAL_BLOCK)
    return (blocks + 1) / (2 * blocks)


def integer_bound(ops: Iterable[Op]) -> int:
    """A bound for random integers, so that they are valid classes for these operators."""
    shapes = (view.shape for op in ops for view in op.operands if "float" in view.dtype)
    return min([7, *(shape[-1] for shape in shapes if shape and shape[-1] > 1)])


def needed_for(buffers: Iterable[int], ops: Sequence[Op]) -> list[Op]:
    """Those of the operators, given in order, that the buffers depend on, and all the checks."""
    wanted, found = set(buffers), []
    for op in reversed(ops):
        if wanted.intersection(op.writes) or not op.writes:
            wanted.update(op.reads)
            found.append(op)
    return found[::-1]
