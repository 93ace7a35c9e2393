"""Indices, guards and values as expressions of C. A 16-bit float is its bits.

Such a float is computed in float32, and rounded after each operation.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from nltsp.codegen.gpu.indices import simplified
from nltsp.codegen.sharing import shared, sides
from nltsp.ir.dtype import DType
from nltsp.ir.index import SIZE_MARK, Factor, Index, Monomial
from nltsp.ir.nest import For, LoopKind, may_fail
from nltsp.ir.operators import OPERATIONS, Trait, having
from nltsp.ir.sizes import size_name
from nltsp.ir.values.nodes import Apply, Const, Gather, IndexValue, Load, Select, Several, Value
from nltsp.ir.values.queries import walk

ARRAY_TYPES = {
    DType.FLOAT32: "f32",
    DType.FLOAT16: "f16",
    DType.BFLOAT16: "bf16",
    DType.BOOL: "u8",
    **{d: f"{d[0]}{d.bits}" for d in DType if d.is_integer and d.bits >= 8},
}
_TYPES = ARRAY_TYPES | {DType.BOOL: "bool"}
_SUFFIXES = {DType.INT64: "L", DType.UINT32: "U", DType.UINT64: "UL"}
_HALVES = {DType.FLOAT16: "half", DType.BFLOAT16: "bfloat"}
_MULTIPLIED_OUT = (2, 3, 4)  # exponents


def obstacle(value: Value, kind: str) -> str | None:
    """Why the value cannot be printed for that kind of target, or None if it can."""
    for node in walk(value):
        if node.dtype not in _TYPES:
            return f"computes in {node.dtype}"
        if isinstance(node, Apply) and node.op != "cast" and not _own_form(node):
            needs_cuda = node.dtype.is_float and node.op in having(Trait.ONLY_IN_CUDA)
            if not _form(node) or (needs_cuda and kind != "cuda"):
                return f"computes `{node.op}`"
    return None


def _own_form(node: Apply) -> str:
    match node:
        case Apply("pow", (_, Const(exponent))) if exponent in _MULTIPLIED_OUT:
            return f"({' * '.join(['{0}'] * int(exponent))})"
    return ""


def _form(node: Apply) -> str:
    """The operation's format string for C, or "" if it has none."""
    if (row := OPERATIONS.get(node.op)) is None:
        return ""
    if node.args[-1].dtype.is_float:
        return _own_form(node) or row.gpu_floats
    form, own = row.gpu_integers, _TYPES[node.dtype]
    if node.op in ("add", "sub", "mul", "lshift"):
        # C lets only unsigned arithmetic wrap.
        unsigned = "u64" if node.dtype.bits == 64 else "u32"
        return f"({own}){form.format(*(f'({unsigned}){{{at}}}' for at in (0, 1)))}"
    return f"({own}){form}" if form and node.dtype.is_integer and node.dtype.bits < 32 else form


@dataclass(frozen=True)
class Scope:
    """The loops around a place in a kernel, and their names in C."""

    loops: tuple[For, ...]
    names: Mapping[str, str]

    @property
    def extents(self) -> dict[str, Index]:
        return {loop.var: loop.extent for loop in self.loops}

    def inside(self, loop: For, name: str = "") -> "Scope":
        return Scope((*self.loops, loop), {**self.names, loop.var: name or counter(loop)})

    def index(self, index: Index) -> str:
        return self._sum(simplified(index, self.extents))

    def condition(self, guards: Sequence[Index]) -> str:
        """The guards in C, or "" if they always hold. A range test is one unsigned comparison."""
        plain = tuple(dict.fromkeys(simplified(guard, self.extents) for guard in guards))
        left, tests = list(may_fail(plain, self.extents)), []
        while left:
            guard = left.pop(0)
            twin = next((g for g in left if not (g + guard).names and int(g + guard) >= 0), None)
            if twin:
                left.remove(twin)
                tests.append(f"(u32)({self._sum(guard)}) <= {guard + twin}u")
            elif all(weight < 0 for monomial, weight in guard.terms if monomial):
                tests.append(f"{self._sum(guard.offset - guard)} < {guard.offset + 1}")
            else:
                tests.append(f"{self._sum(guard)} >= 0")
        return " && ".join(tests)

    def values(self, whole: Value, element: Callable[[Load], str]) -> tuple[list[str], list[str]]:
        """The statements that must come first, in a block of their own, and each expression.

        `Several` values are all in variables, so that storing one changes no other.
        """
        printer = _ValuePrinter(self, element, [], {}, count())
        if not isinstance(whole, Several):
            return printer.lines, [printer.whole(whole)]
        return printer.lines, printer.several(whole)

    def _sum(self, index: Index) -> str:
        """An index in C. Loop-invariant terms come first, for the compiler to hoist."""
        kinds = {loop.var: loop.kind for loop in self.loops}

        def order(term: tuple[Monomial, int]) -> tuple[bool, bool]:
            own = {kinds[name] for name in Index((term,)).loops}
            return own <= {LoopKind.UNROLL, LoopKind.VECTOR}, LoopKind.SERIAL in own

        text = ""
        for monomial, weight in sorted(index.terms, key=order):
            factors = [*map(self._factor, monomial)]
            if abs(weight) != 1 or not factors:
                factors.append(str(abs(weight)))
            text += (" - " if weight < 0 else " + ") + " * ".join(factors)
        return text.removeprefix(" + ").strip() or "0"

    def _factor(self, factor: Factor) -> str:
        if isinstance(factor, str):
            return size_name(factor[1:]) if factor.startswith(SIZE_MARK) else self.names[factor]
        left, right = self._sum(factor.left), self._sum(factor.right)
        if factor.op == "min":
            return OPERATIONS["min"].gpu_integers.format(left, right)
        return f"(int)(({left}) {factor.op[0]} {unsigned(factor.right)})"


@dataclass(frozen=True)
class _ValuePrinter:
    """Prints values as C expressions, and adds the declarations that they need to `lines`.

    `known` has the variables of the nodes that `lines`, or the lines around them, compute.
    """

    scope: Scope
    element: Callable[[Load], str]
    lines: list[str]
    known: dict[Value, str]
    numbers: Iterator[int]

    def whole(self, value: Value) -> str:
        for node in shared(value, self.known):
            self._variable(node)
        return self._text(value)

    def several(self, value: Several) -> list[str]:
        for node in shared(value, self.known):
            self._variable(node)
        return [self.known.get(node) or self._declare(node) for node in value.values]

    def _variable(self, node: Value) -> str:
        return self._declare(node) if node.operands and node not in self.known else self._text(node)

    def _declare(self, node: Value) -> str:
        text = self._text(node)
        self.known[node] = name = f"kept{next(self.numbers)}"
        self.lines.append(f"const {_TYPES[node.dtype]} {name} = {text};")
        return name

    def _text(self, node: Value) -> str:
        match node:
            case _ if node in self.known:
                return self.known[node]
            case Const():
                return _constant(node)
            case Load():
                return self.element(node)
            case Gather(place, dimension, row):
                rows, step = place.buffer.shape[dimension], place.buffer.step(dimension)
                chosen = f"row_within({self._text(row)}, {size_text(rows)}) * ({size_text(step)})"
                return f"{c_name(place.buffer.name)}[{self.scope.index(place.address)} + {chosen}]"
            case IndexValue():
                return _converted(f"({self.scope.index(node.index)})", DType.INT32, node.dtype)
            case Select():
                wanted = self.scope.condition(node.guards)
                return self._branch(wanted, *node.operands) if wanted else self.whole(node.then)
            case Apply() if either := sides(node):
                return self._branch(self._text(node.args[0]), *either)
            case Apply(op="cast", args=(source,)):
                return _converted(self._text(source), source.dtype, node.dtype)
            case Apply():
                form = _form(node)
                printed = self._variable if form.count("{0}") > 1 else self._text
                text = form.format(*(_widened(printed(arg), arg.dtype) for arg in node.args))
                return f"to_{_HALVES[node.dtype]}({text})" if node.dtype.is_half else text
        raise ValueError(f"a {type(node).__name__} has no form in C")

    def _branch(self, condition: str, *either: Value) -> str:
        first, second = (replace(self, lines=[], known=dict(self.known)) for _ in either)
        then, otherwise = first.whole(either[0]), second.whole(either[1])
        if not (first.lines or second.lines):
            return f"({condition} ? {then} : {otherwise})"
        name = f"kept{next(self.numbers)}"
        self.lines.extend([f"{_TYPES[either[0].dtype]} {name};", f"if ({condition}) {{"])
        self.lines.extend(f"  {line}" for line in (*first.lines, f"{name} = {then};"))
        self.lines.append("} else {")
        self.lines.extend(f"  {line}" for line in (*second.lines, f"{name} = {otherwise};"))
        self.lines.append("}")
        return name


def c_name(name: str) -> str:
    """A name in C. One with no dot gets a suffix, because a user's name may be a C keyword."""
    return name.replace(".", "_") if "." in name else f"{name}_"


def size_text(size: Index) -> str:
    """An extent in C."""
    return Scope((), {}).index(size)


def unsigned(size: Index) -> str:
    """An extent as a divisor. Unsigned division is the faster."""
    return f"(u32)({size_text(size)})" if size.names else f"{size}u"


def counter(loop: For) -> str:
    """A loop's variable in C. Unlike a user's name, it never ends in an underscore."""
    return c_name(loop.name if "." in loop.name else f"{loop.name}.at")


def _widened(text: str, dtype: DType) -> str:
    return f"from_{_HALVES[dtype]}({text})" if dtype.is_half else text


def _converted(text: str, old: DType, new: DType) -> str:
    if new.is_half:
        return f"to_{_HALVES[new]}({_widened(text, old)})"
    is_exact = old.is_half and new == DType.FLOAT32
    return _widened(text, old) if is_exact else f"({_TYPES[new]}){_widened(text, old)}"


def _constant(node: Const) -> str:
    if not node.dtype.is_float:
        whole, suffix = int(node.number), _SUFFIXES.get(node.dtype, "")
        # C has no negative literals, so a type's least number is written as a difference.
        return f"({whole + 1}{suffix} - 1)" if whole <= -(2**31) else f"({whole}{suffix})"
    with np.errstate(over="ignore"):
        if node.dtype.is_half:
            bits = np.array(node.number).astype(node.dtype.numpy).view(np.uint16)
            return f"({_TYPES[node.dtype]}){int(bits):#x}"
        number = float(np.float32(node.number))
    if math.isfinite(number):
        return f"({np.float32(number)!s}f)" if np.signbit(number) else f"{np.float32(number)!s}f"
    if math.isnan(number):
        return "(0 / 0.f)"
    return "(-1 / 0.f)" if number < 0 else "(1 / 0.f)"
