"""Indices, guards and values as expressions of C. A float16 is its bits, computed in float32."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nltsp.codegen.gpu.indices import simplified
from nltsp.ir.dtype import DType
from nltsp.ir.expression import Apply, Const, IndexValue, Load, Select, Value, walk
from nltsp.ir.index import Factor, Index, Monomial
from nltsp.ir.nest import For, LoopKind, may_fail

ARRAY_TYPES = {DType.FLOAT32: "f32", DType.FLOAT16: "f16", DType.INT32: "i32"}
_TYPES = ARRAY_TYPES | {DType.INT64: "long", DType.BOOL: "bool"}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&&", "or": "||"}
_SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_IN_THE_LIBRARY = ("exp", "exp2", "log", "log2", "log10", "sqrt", "fabs", "floor", "ceil", "trunc")
_IN_OUR_HEADER = ("rsqrt", "sigmoid", "tanh", "erf", "expm1", "log1p")
# AMD's compiler has these only in a library, and a kernel includes nothing.
_ONLY_IN_CUDA = {
    **{op: f"MATH({op})({{0}})" for op in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{op: f"MATH({op})({{0}})" for op in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    **{op: f"MATH({op})({{0}})" for op in ("erfc", "lgamma")},
    **{op: f"MATH({op})({{0}}, {{1}})" for op in ("pow", "atan2", "hypot")},
    "mod": "MATH(fmod)({0}, {1})",
}
_OF_ALL = {op: f"({{0}} {sign} {{1}})" for op, sign in _SIGNS.items()}
_OF_ALL |= {"not": "!{0}", "select": "({0} ? {1} : {2})"}
_OF_FLOATS = {
    **_OF_ALL,
    **_ONLY_IN_CUDA,
    **{op: f"MATH({op})({{0}})" for op in _IN_THE_LIBRARY},
    **{op: f"{op}_f32({{0}})" for op in _IN_OUR_HEADER},
    **{op: f"{op}_f32({{0}}, {{1}})" for op in ("max", "min")},
    **dict.fromkeys(["round", "nearbyint"], "MATH(rint)({0})"),
    "copysign": "MATH(copysign)({0}, {1})",
}
_OF_INTEGERS = _OF_ALL | {"max": "({0} > {1} ? {0} : {1})", "min": "({0} < {1} ? {0} : {1})"}
_OF_INTEGERS |= {"bitwiseand": "({0} & {1})", "bitwiseor": "({0} | {1})", "mod": "({0} % {1})"}
# C lets only unsigned arithmetic wrap.
_UNSIGNED = {DType.INT32: "u32", DType.INT64: "unsigned long", DType.BOOL: "u32"}


def obstacle(value: Value, kind: str) -> str | None:
    """Why the value cannot be printed for that kind of target, or None if it can."""
    for node in walk(value):
        if node.dtype not in _TYPES:
            return f"computes in {node.dtype}"
        if isinstance(node, Apply) and node.op != "cast":
            form = _form(node)
            if not form or (kind != "cuda" and form in _ONLY_IN_CUDA.values()):
                return f"computes `{node.op}`"
    return None


def _form(node: Apply) -> str:
    """The operation as a format of C, or nothing if there is none."""
    if node.args[-1].dtype.is_float:
        return _OF_FLOATS.get(node.op, "")
    if node.op in ("add", "sub", "mul"):
        unsigned = _UNSIGNED[node.dtype]
        return f"({_TYPES[node.dtype]})(({unsigned}){{0}} {_SIGNS[node.op]} ({unsigned}){{1}})"
    return _OF_INTEGERS.get(node.op, "")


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
        """Empty if it always holds. Two bounds on one number are one unsigned comparison."""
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

    def value(self, node: Value, element: Callable[[Load], str]) -> str:
        match node:
            case Const():
                return _constant(node)
            case Load():
                return element(node)
            case IndexValue():
                return _converted(f"({self.index(node.index)})", DType.INT32, node.dtype)
            case Select():
                then, otherwise = (self.value(v, element) for v in (node.then, node.otherwise))
                wanted = self.condition(node.guards)
                return f"({wanted} ? {then} : {otherwise})" if wanted else then
            case Apply(op="cast", args=(source,)):
                return _converted(self.value(source, element), source.dtype, node.dtype)
            case Apply():
                args = [_widened(self.value(arg, element), arg.dtype) for arg in node.args]
                text = _form(node).format(*args)
                return f"to_half({text})" if node.dtype == DType.FLOAT16 else text

    def _sum(self, index: Index) -> str:
        """What changes least often comes first, so that the compiler keeps it. Constants end it."""
        kinds = {loop.var: loop.kind for loop in self.loops}

        def order(term: tuple[Monomial, int]) -> tuple[bool, bool]:
            own = {kinds[name] for name in Index((term,)).names}
            return own <= {LoopKind.UNROLL, LoopKind.VECTOR}, LoopKind.SERIAL in own

        text = ""
        for monomial, weight in sorted(index.terms, key=order):
            factors = [*map(self._factor, monomial)]
            factors += [str(abs(weight))] * (abs(weight) != 1 or not factors)
            text += (" - " if weight < 0 else " + ") + " * ".join(factors)
        return text.removeprefix(" + ").strip() or "0"

    def _factor(self, factor: Factor) -> str:
        if isinstance(factor, str):
            return self.names[factor]
        left, right = self._sum(factor.left), self._sum(factor.right)
        if factor.op == "min":
            return _OF_INTEGERS["min"].format(left, right)
        return f"(int)(({left}) {factor.op[0]} {right}u)"


def c_name(name: str) -> str:
    """A name with no dot may be a user's, and so one of C's own words."""
    return name.replace(".", "_") if "." in name else f"{name}_"


def counter(loop: For) -> str:
    """It never ends in an underscore, as a user's name does."""
    return c_name(loop.name if "." in loop.name else f"{loop.name}.at")


def _widened(text: str, dtype: DType) -> str:
    return f"from_half({text})" if dtype == DType.FLOAT16 else text


def _converted(text: str, old: DType, new: DType) -> str:
    if new == DType.FLOAT16:
        return f"to_half({_widened(text, old)})"
    is_exact = (old, new) == (DType.FLOAT16, DType.FLOAT32)
    return _widened(text, old) if is_exact else f"({_TYPES[new]}){_widened(text, old)}"


def _constant(node: Const) -> str:
    if not node.dtype.is_float:
        whole, suffix = int(node.number), "L" * (node.dtype == DType.INT64)
        # A minus sign is no part of a literal, so the least number of a type has none.
        return f"({whole + 1}{suffix} - 1)" if whole <= -(2**31) else f"({whole}{suffix})"
    with np.errstate(over="ignore"):
        if node.dtype == DType.FLOAT16:
            return f"(f16){int(np.float16(node.number).view(np.uint16)):#x}"
        number = float(np.float32(node.number))
    if math.isfinite(number):
        return f"({np.float32(number)!s}f)" if np.signbit(number) else f"{np.float32(number)!s}f"
    return "(0 / 0.f)" if math.isnan(number) else f"({'-' * (number < 0)}1 / 0.f)"
