"""Buffers, and the expressions that a statement computes from them.

An expression is a directed acyclic graph, in which equal nodes count as one node. Traversals here
do not recurse, and all but `spelt_out` visit each node once.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

from nltsp.errors import unknown
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, product
from nltsp.ir.operators import OPERATIONS, Trait, having

T = TypeVar("T")
_DIVISIONS = having(Trait.DIVIDES)
_MAX_SPELT_OUT = 2048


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


class _Compound:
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
            if not isinstance(a, _Compound):
                if a != b:
                    return False
            elif type(a) is not type(b) or (a._hash, a.label) != (b._hash, b.label):
                return False
            else:
                waiting += zip(a.operands, b.operands, strict=True)
        return True

    def _listing(self: Any) -> list[Any]:
        return [
            (type(node), node.label, places) if isinstance(node, _Compound) else node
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
class Apply(_Compound, Typed):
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
class Select(_Compound):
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
class Gather(_Compound):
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
class Scatter(_Compound):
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
class Several(_Compound):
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


def walk(value: Value) -> list[Value]:
    """Every node once, in pre-order."""
    if not value.operands:
        return [value]
    return [value, *_descendants(value)]


# Rules ask many questions about the same few formulas.
@lru_cache(maxsize=1 << 8)
def _descendants(value: Value) -> tuple[Value, ...]:
    found, waiting = dict[Value, None](), [*reversed(value.operands)]
    while waiting:
        count, node = len(found), waiting.pop()
        found[node] = None
        if len(found) > count:
            waiting += reversed(node.operands)
    return tuple(found)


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


def fold(value: Value, compute: Callable[[Value, list[T]], T]) -> T:
    """Compute a result for each node from its operands' results, which are freed once used."""
    nodes, results = operands_first(value), dict[Value, T]()
    uses = Counter(operand for node in nodes for operand in node.operands)
    for node in nodes:
        results[node] = compute(node, [results[operand] for operand in node.operands])
        for operand in node.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del results[operand]
    return results[value]


def spelt_out(value: Value, first_branches: bool = False) -> list[Value] | None:
    """The nodes of the expression as a tree, with repeats, or None if there are too many.

    With `first_branches`, the `otherwise` of each `Select` is left out.
    """
    found, waiting = list[Value](), [value]
    while waiting and len(found) < _MAX_SPELT_OUT:
        found.append(node := waiting.pop())
        waiting += [node.then] if first_branches and type(node) is Select else node.operands[::-1]
    return None if waiting else found


def occurrences(value: Value, first_branches: bool = False) -> list[Value]:
    """The nodes that the cost model counts: one for each use, as in its training data.

    A node counts only once in an expression that is too long to spell out, and among `Several`
    values, because there it is computed once.
    """
    if isinstance(value, Several):
        return walk(value)
    return spelt_out(value, first_branches) or walk(value)


def loads(value: Value) -> list[Load]:
    """The distinct loads in the value, without its gathers."""
    return [node for node in walk(value) if isinstance(node, Load)]


def gathers(value: Value) -> list[Gather]:
    return [node for node in walk(value) if isinstance(node, Gather)]


def accesses(value: Value) -> list[Load]:
    """The value's `loads` and the places of its `gathers`, which name every buffer it reads."""
    nodes = (node.place if isinstance(node, Gather) else node for node in walk(value))
    return [node for node in nodes if isinstance(node, Load)]


def load_occurrences(value: Value) -> list[Load]:
    return [node for node in occurrences(value) if isinstance(node, Load)]


def may_trap(value: Value) -> bool:
    """Whether the value divides by an integer that is read from memory, and so could be zero."""
    divisions = (n for n in walk(value) if isinstance(n, Apply) and n.op in _DIVISIONS)
    return any(node.dtype.is_integer and accesses(node.args[1]) for node in divisions)


def non_address_indices(value: Value) -> list[Index]:
    """The guards of the value's `Select`s, and the indices of its `IndexValue`s."""
    nodes = walk(value)
    guards = [guard for node in nodes if isinstance(node, Select) for guard in node.guards]
    return guards + [node.index for node in nodes if isinstance(node, IndexValue)]


def names(value: Value) -> frozenset[str]:
    """The variables that the value depends on."""
    indices = list[Index]()
    for node in walk(value):
        if isinstance(node, Load):
            indices += node.index
        elif isinstance(node, Select):
            indices += node.guards
        elif isinstance(node, IndexValue):
            indices.append(node.index)
        elif isinstance(node, Gather):
            indices += node.place.index
    return frozenset().union(*(index.names for index in indices))


def rewrite(
    value: Value, change: Callable[[Value], Value], stop: Callable[[Value], bool] | None = None
) -> Value:
    """Apply `change` once to every node, operands first. `stop` is as in `operands_first`."""
    if not value.operands:
        return change(value)
    changed = dict[Value, Value]()
    for node in operands_first(value, stop):
        new = node
        if isinstance(node, _Compound) and not (stop and stop(node)):
            operands = tuple([changed[operand] for operand in node.operands])
            if any(map(operator.is_not, operands, node.operands)):
                new = node.of(node.label, operands)
        changed[node] = change(new)
    return changed[value]


def replace_loads(value: Value, name: str, change: Callable[[Load], Value]) -> Value:
    """Apply `change` to every load of the buffer `name`."""
    return rewrite(
        value, lambda n: change(n) if isinstance(n, Load) and n.buffer.name == name else n
    )


def substitute_load(load: Load, values: dict[str, Index]) -> Load:
    buffer = load.buffer
    if all(index.names.isdisjoint(values) for index in (*load.index, *buffer.shape)):
        return load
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
        if isinstance(node, Gather):
            return replace(node, place=substitute_load(node.place, values))
        return node

    return rewrite(value, change)


def substitute_all(indices: tuple[Index, ...], values: dict[str, Index]) -> tuple[Index, ...]:
    return tuple(index.substitute(values) for index in indices)
