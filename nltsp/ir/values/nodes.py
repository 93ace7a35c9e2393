"""Buffers, the nodes of an expression, and the order in which they are computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from nltsp.errors import unknown
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.operators import OPERATIONS
from nltsp.ir.sizes import Point, marked


class Typed:
    """A mixin for classes with a `dtype`, which converts a type's name to the `DType`."""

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

    def step(self, dimension: int) -> Index:
        """How many elements lie between neighbours along the dimension."""
        return product(self.shape[dimension + 1 :])

    def resized(self, change: Callable[[Index], Index]) -> Buffer:
        return replace(self, shape=tuple(map(change, self.shape)))

    def sized(self, point: Point) -> Buffer:
        """The buffer with the point's dimensions filled in."""
        return self.resized(lambda extent: extent.substitute(marked(point)))

    def at(self, *index: Index | int) -> Load:
        return Load(self, tuple(map(Index.of, index)))


@dataclass(frozen=True)
class Const(Typed):
    """A constant, compared by behaviour: a NaN equals a NaN, and -0.0 differs from 0.0."""

    number: float
    dtype: DType

    operands = ()

    @property
    def _key(self) -> tuple[object, ...]:
        if math.isnan(self.number):
            return (self.dtype,)
        return self.dtype, self.number, math.copysign(1, self.number)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Const) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self.number) if self.number == self.number else 0


@dataclass(frozen=True)
class Load:
    """One element of a buffer. It also names the place that a statement writes."""

    buffer: Buffer
    index: tuple[Index, ...]

    operands = ()

    def __post_init__(self) -> None:
        vars(self)["_hash"] = hash((self.buffer.name, self.index))

    def __hash__(self) -> int:
        return self._hash  # type: ignore[attr-defined, no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        # The hash is left out, because each process has its own.
        return Load, (self.buffer, self.index)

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


class Compound:
    """A node that has `operands`. `label` holds its other fields, for comparing and rebuilding."""

    operands: tuple[Value, ...]
    label: tuple[Any, ...]
    _hash: int

    def _seal(self, label: tuple[Any, ...], operands: tuple[Value, ...]) -> None:
        vars(self).update(label=label, operands=operands, _hash=hash((label, operands)))

    @staticmethod
    def of(label: tuple[Any, ...], operands: tuple[Value, ...]) -> Value:
        raise NotImplementedError

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        waiting: list[tuple[Any, Any]] = [(self, other)]
        seen = set[tuple[int, int]]()
        while waiting:
            a, b = waiting.pop()
            if a is b or (id(a), id(b)) in seen:
                continue
            seen.add((id(a), id(b)))
            if not isinstance(a, Compound):
                if a != b:
                    return False
            elif type(a) is not type(b) or (a._hash, a.label) != (b._hash, b.label):
                return False
            else:
                waiting += zip(a.operands, b.operands, strict=True)
        return True

    def _listing(self: Any) -> list[Any]:
        return [
            (type(node), node.label, places) if isinstance(node, Compound) else node
            for node, places in numbered(self)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        # Flat, because pickle recurses. The hash is left out, because each process has its own.
        return _from_listing, (self._listing(),)

    def __repr__(self) -> str:
        rows = (row[1:] if isinstance(row, tuple) else row for row in self._listing())
        return f"{type(self).__name__}{[*rows]}"


def _from_listing(rows: list[Any]) -> Value:
    nodes = list[Value]()
    for row in rows:
        if isinstance(row, tuple):
            kind, label, places = row
            nodes.append(kind.of(label, tuple(nodes[at] for at in places)))
        else:
            nodes.append(row)
    return nodes[-1]


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Compound, Typed):
    """Arithmetic on data. `op` names a row of `nltsp.ir.operators.OPERATIONS`."""

    op: str
    args: tuple[Value, ...]
    dtype: DType

    def __post_init__(self) -> None:
        super().__post_init__()
        self._seal((self.op, self.dtype), self.args)

    @staticmethod
    def of(label: tuple[Any, ...], operands: tuple[Value, ...]) -> Value:
        return Apply(label[0], operands, label[1])


@dataclass(frozen=True, eq=False, repr=False)
class Select(Compound):
    """A selection by index: `then` where every guard is at least zero, else `otherwise`.

    Only the selected side is evaluated.
    """

    guards: tuple[Index, ...]
    then: Value
    otherwise: Value

    def __post_init__(self) -> None:
        self._seal(self.guards, (self.then, self.otherwise))
        vars(self)["_dtype"] = self.then.dtype

    @staticmethod
    def of(label: tuple[Any, ...], operands: tuple[Value, ...]) -> Value:
        return Select(label, *operands)

    @property
    def dtype(self) -> DType:
        dtype: DType = vars(self)["_dtype"]
        return dtype


@dataclass(frozen=True)
class IndexValue(Typed):
    """The value of an index expression, used as data."""

    index: Index
    dtype: DType

    operands = ()


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Compound):
    """A load whose index along one `dimension` is data: the value `row`.

    `place` has the other indices, and 0 along that dimension. A negative row counts from the end. A
    row that is out of range reads the nearest one in range. `place` is not an operand, because no
    rewrite may inline or reorder its buffer. `accesses` finds it.
    """

    place: Load
    dimension: int
    row: Value

    def __post_init__(self) -> None:
        self._seal((self.place, self.dimension), (self.row,))

    @staticmethod
    def of(label: tuple[Any, ...], operands: tuple[Value, ...]) -> Value:
        return Gather(label[0], label[1], *operands)

    @property
    def dtype(self) -> DType:
        return self.place.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Compound):
    """A store of `value` whose index along one `dimension` is data: the value `row`.

    It is only ever the root of an expression. The statement's write has 0 along that dimension. A
    negative row counts from the end, and a row that is out of range stores nothing. If two values
    go to one element, either may stay.
    """

    dimension: int
    row: Value
    value: Value

    def __post_init__(self) -> None:
        self._seal((self.dimension,), (self.row, self.value))

    @staticmethod
    def of(label: tuple[Any, ...], operands: tuple[Value, ...]) -> Value:
        return Scatter(label[0], *operands)

    @property
    def dtype(self) -> DType:
        return self.value.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Several(Compound):
    """A tuple of values that may share nodes. It is only ever the root of an expression."""

    values: tuple[Value, ...]

    def __post_init__(self) -> None:
        self._seal((), self.values)

    @staticmethod
    def of(label: tuple[Any, ...], operands: tuple[Value, ...]) -> Value:
        return Several(operands)

    @property
    def dtype(self) -> DType:
        """The type of the first value."""
        return self.values[0].dtype


Value = Const | Load | Apply | Select | IndexValue | Gather | Scatter | Several


def together(values: Sequence[Value]) -> Value:
    """One expression for all the values: a `Several`, or the value itself if there is only one."""
    return values[0] if len(values) == 1 else Several(tuple(values))


def apart(value: Value) -> tuple[Value, ...]:
    """The values that were put `together`."""
    return value.values if isinstance(value, Several) else (value,)


def apply(op: str, *args: Value) -> Apply:
    """An operation, whose result has the type that its rule gives."""
    try:
        rule = OPERATIONS[op].rule
    except KeyError:
        raise unknown("operation", op, OPERATIONS) from None
    return Apply(op, args, rule.result([arg.dtype for arg in args]))


def cast(value: Value, dtype: DType) -> Value:
    return value if value.dtype == dtype else Apply("cast", (value,), dtype)


def uncast(value: Value) -> Value:
    """The value without its outer casts."""
    while isinstance(value, Apply) and value.op == "cast":
        value = value.args[0]
    return value


def operands_first(value: Value, stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """Every node once, in post-order. The operands of a node where `stop` holds are skipped."""
    found, seen, waiting = list[Value](), set[Value](), [(value, False)]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            found.append(node)
        elif node not in seen:
            seen.add(node)
            waiting.append((node, True))
            if not (stop and stop(node)):
                waiting += [(operand, False) for operand in reversed(node.operands)]
    return found


def numbered(value: Value) -> Iterator[tuple[Value, tuple[int, ...]]]:
    """Every node, operands first, with the positions that its operands have in that order."""
    places = dict[Value, int]()
    for node in operands_first(value):
        yield node, tuple(places[operand] for operand in node.operands)
        places[node] = len(places)
