"""Buffers, and the expressions that a statement computes from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product


class Typed:
    """What has a `dtype`. A type's name, as read from a file or from TVM, does for the type."""

    dtype: DType

    def __post_init__(self) -> None:
        if type(self.dtype) is not DType:
            object.__setattr__(self, "dtype", DType(self.dtype))


@dataclass(frozen=True)
class Buffer(Typed):
    """A dense, row-major array.

    `scope` is `global`, `shared` (one core's staging memory) or `local` (one thread's own).
    """

    name: str
    dtype: DType
    shape: tuple[Index, ...]
    scope: str = "global"

    @staticmethod
    def of(name: str, dtype: DType, *shape: Index | int) -> Buffer:
        return Buffer(name, dtype, tuple(map(Index.of, shape)))

    @property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def size_bytes(self) -> Index:
        if self.dtype.bits < 8:
            return (self.size * self.dtype.bits).ceil_div(8)
        return self.size * self.dtype.item_bytes

    def at(self, *index: Index | int) -> Load:
        return Load(self, tuple(map(Index.of, index)))


@dataclass(frozen=True)
class Const(Typed):
    number: float
    dtype: DType


@dataclass(frozen=True)
class Load:
    """One element of a buffer. It also names the place that a statement writes."""

    buffer: Buffer
    index: tuple[Index, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def address(self) -> Index:
        """The element's offset from the start of the buffer."""
        return _address(self.index, self.buffer.shape)


@lru_cache(maxsize=1 << 12)
def _address(index: tuple[Index, ...], shape: tuple[Index, ...]) -> Index:
    flat = Index()
    for position, extent in zip(index, shape, strict=True):
        flat = flat * extent + position
    return flat.recombined()


@dataclass(frozen=True)
class Apply(Typed):
    """Arithmetic on data. `op` is TIR's name for it, in lower case: add, max, cast, exp.

    It means what it does in C, with IEEE floats, except that integers wrap, `max` and `min` give
    NaN if either operand is one, `round` goes to the even neighbour, and `mod` takes floats too.
    """

    op: str
    args: tuple[Value, ...]
    dtype: DType


@dataclass(frozen=True)
class Select:
    """`then` where every guard is at least zero, else `otherwise`. Only one side is evaluated."""

    guards: tuple[Index, ...]
    then: Value
    otherwise: Value

    @property
    def dtype(self) -> DType:
        return self.then.dtype


@dataclass(frozen=True)
class IndexValue(Typed):
    """An index as data."""

    index: Index
    dtype: DType


Value = Const | Load | Apply | Select | IndexValue


def apply(op: str, *args: Value) -> Apply:
    """An operation whose result has the type of its operands."""
    return Apply(op, args, args[0].dtype)


def cast(value: Value, dtype: DType) -> Value:
    return value if value.dtype == dtype else Apply("cast", (value,), dtype)


def uncast(value: Value) -> Value:
    """What is left under any outer casts."""
    return uncast(value.args[0]) if isinstance(value, Apply) and value.op == "cast" else value


def walk(value: Value) -> Iterator[Value]:
    """Every node, parents first."""
    yield value
    if isinstance(value, Apply):
        for arg in value.args:
            yield from walk(arg)
    elif isinstance(value, Select):
        yield from walk(value.then)
        yield from walk(value.otherwise)


def loads(value: Value) -> list[Load]:
    return [node for node in walk(value) if isinstance(node, Load)]


def may_trap(value: Value) -> bool:
    """Whether it divides by an integer that could be zero."""
    divisions = ("div", "mod", "floordiv", "floormod")
    return any(
        isinstance(n, Apply) and n.op in divisions and n.dtype.is_integer and bool(loads(n.args[1]))
        for n in walk(value)
    )


def positions(value: Value) -> list[Index]:
    """The indices that it depends on, other than to find an element."""
    guards = [guard for node in walk(value) if isinstance(node, Select) for guard in node.guards]
    return guards + [node.index for node in walk(value) if isinstance(node, IndexValue)]


def names(value: Value) -> frozenset[str]:
    """The variables that the value depends on."""
    indices = [index for load in loads(value) for index in load.index] + positions(value)
    return frozenset().union(*(index.names for index in indices))


def rewrite(value: Value, change: Callable[[Value], Value]) -> Value:
    """Apply `change` to every node, children first."""
    if isinstance(value, Apply):
        value = Apply(value.op, tuple(rewrite(arg, change) for arg in value.args), value.dtype)
    elif isinstance(value, Select):
        value = Select(value.guards, rewrite(value.then, change), rewrite(value.otherwise, change))
    return change(value)


def replace_loads(value: Value, name: str, change: Callable[[Load], Value]) -> Value:
    """Apply `change` to every load of the buffer `name`."""
    return rewrite(
        value, lambda n: change(n) if isinstance(n, Load) and n.buffer.name == name else n
    )


def substitute_load(load: Load, values: dict[str, Index]) -> Load:
    buffer = load.buffer
    if any(extent.names for extent in buffer.shape):
        buffer = replace(buffer, shape=substitute_all(buffer.shape, values))
    return Load(buffer, substitute_all(load.index, values))


def substitute(value: Value, values: dict[str, Index]) -> Value:
    """Replace variables and holes in every index, guard and shape."""

    def change(node: Value) -> Value:
        if isinstance(node, Load):
            return substitute_load(node, values)
        if isinstance(node, IndexValue):
            return replace(node, index=node.index.substitute(values))
        if isinstance(node, Select):
            return replace(node, guards=substitute_all(node.guards, values))
        return node

    return rewrite(value, change)


def substitute_all(indices: tuple[Index, ...], values: dict[str, Index]) -> tuple[Index, ...]:
    return tuple(index.substitute(values) for index in indices)
