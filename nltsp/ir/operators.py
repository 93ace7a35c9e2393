"""The operations on data: what each means, what it costs, and how each printer spells it.

An operation means what it does in C, with IEEE floats, except that integers wrap, `max` and `min`
give NaN if either operand is one, `round` goes to the even neighbour, and `mod` takes floats too.
To add an elementwise function, add a row to `_ROWS`. Bundles carry this module.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto
from functools import partial
from typing import Any

import numpy as np

from nltsp.ir.dtype import DType


class TypeRule(Enum):
    """The operand types that an operation takes. Its result has the same type, unless noted."""

    ANY = "operands of one type"
    FLOATS = "floats of one type"
    INTEGERS = "integers of one type"
    TRUTHS = "bools"
    COMPARISON = "two operands of one type"  # gives a bool
    FLOAT_TEST = "a float"  # gives a bool
    SELECTION = "a bool, and two operands of one type"
    CONVERSION = "any operand"  # gives any type

    def result(self, operands: Sequence[DType]) -> DType:
        return DType.BOOL if self in (TypeRule.COMPARISON, TypeRule.FLOAT_TEST) else operands[-1]

    def takes(self, operands: Sequence[DType]) -> bool:
        if self is TypeRule.SELECTION:
            return operands[0] is DType.BOOL and operands[1] is operands[2]
        if len(set(operands)) > 1:
            return False
        if self in (TypeRule.FLOATS, TypeRule.FLOAT_TEST):
            return operands[0].is_float
        if self is TypeRule.INTEGERS:
            return operands[0].is_integer
        return self is not TypeRule.TRUTHS or operands[0] is DType.BOOL


class Trait(Flag):
    NONE = 0
    DIVIDES = auto()  # On integers, it traps if its second operand is zero.
    STEPS = auto()  # It jumps at whole numbers, or at whole multiples.
    HAS_POLE = auto()  # It gives an infinity or a NaN if its first operand is zero.
    CHOOSES = auto()  # It gives one of its operands, perhaps with another sign.
    ONLY_IN_CUDA = auto()  # AMD's compiler has it only in a library, and a kernel includes nothing.
    # A PrimFunc that has it is not read as stages. Its reference would be TVM's own formula, which
    # is not known to agree with ours to the last digits.
    LEFT_TO_TVM = auto()


@dataclass(frozen=True)
class InTriton:
    """An operation's format string for Triton's float32 blocks, and its cost on Ascend.

    Only operations that the vendor's interpreter can run have one, because no others could be
    checked. `cycles` are for 64 elements; 0 means one cycle for each operand that is a block.
    `temporaries` counts the blocks that are live beside the operand.
    """

    form: str
    instructions: int = 1
    cycles: int = 0
    temporaries: int = 0


@dataclass(frozen=True)
class Operation:
    """One operation on data: its types, its meaning in numpy, and its spelling in each printer.

    `name` is TIR's, in lower case. An empty spelling means that the printer lacks the operation.
    `cost` is the field of a loop tree's `Arithmetic` that counts it; models were trained on these.
    `tir` is an attribute of `tvm.tirx`. The CPU calls the function `libm` for floats, if it is set.
    `gpu_floats` and `gpu_integers` are format strings for C, and `torch` is one for Python.
    `triton` is for floats, and `triton_integers` is a format string for blocks of 32 or 64 bits.
    """

    name: str
    arity: int
    rule: TypeRule
    numpy: Callable[..., Any]
    cost: str
    tir: str = ""
    libm: str = ""
    gpu_floats: str = ""
    gpu_integers: str = ""
    triton: InTriton | None = None
    torch: str = ""
    traits: Trait = Trait.NONE
    triton_integers: str = ""


@dataclass(frozen=True)
class Combiner:
    """The spellings of a reduction by one operation. Those for Triton take a block and an axis."""

    numpy: np.ufunc
    triton: str
    triton_integers: str
    torch: str


def _special(name: str, x: Any) -> Any:
    from scipy import special  # Few workers need it, and it is slow to import.

    return getattr(special, name)(x)


def _sigmoid(x: Any) -> Any:
    """The sigmoid, written with no positive exponent so that nothing overflows."""
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def _lgamma(x: Any) -> Any:
    return np.where(np.isinf(x), np.inf, _special("gammaln", x))


def _divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _call(function: str, arity: int) -> str:
    return f"{function}({', '.join(f'{{{at}}}' for at in range(arity))})"


def _function(name: str, arity: int = 1, traits: Trait = Trait.NONE, **facts: Any) -> Operation:
    """A function of floats. Unless `facts` say otherwise, every library calls it by its name."""
    usual: dict[str, Any] = {
        "numpy": getattr(np, name, None),
        "cost": "functions",
        "tir": name,
        "gpu_floats": _call(f"MATH({name})", arity),
        "torch": _call(f"torch.{name}", arity),
    }
    return Operation(name, arity, TypeRule.FLOATS, traits=traits, **usual | facts)


def _rare(name: str, arity: int = 1, traits: Trait = Trait.NONE, **facts: Any) -> Operation:
    """A function that only C's library and CUDA's have."""
    traits |= Trait.ONLY_IN_CUDA | Trait.LEFT_TO_TVM
    return _function(name, arity, libm=name, traits=traits, **facts)


def _infix(tir: str, sign: str, rule: TypeRule, numpy: Any, cost: str = "simple") -> Operation:
    """A binary operator of C."""
    name, form = tir.lower(), f"({{0}} {sign} {{1}})"
    torch = _call(f"torch.{name}", 2)
    return Operation(name, 2, rule, numpy, cost, tir, "", form, form, torch=torch)


def _arithmetic(tir: str, sign: str, numpy: Any, cost: str, cycles: int = 0) -> Operation:
    triton = InTriton(f"({{}} {sign} {{}})", 1, cycles)
    whole = f"({{}} {sign.replace('/', '//')} {{}})"  # Triton's `//` rounds toward zero.
    row = _infix(tir, sign, TypeRule.ANY, numpy, cost)
    return replace(row, triton=triton, triton_integers=whole)


def _logical(tir: str, sign: str, numpy: Any) -> Operation:
    torch = _call(f"torch.logical_{tir.lower()}", 2)
    return replace(_infix(tir, sign, TypeRule.TRUTHS, numpy), torch=torch)


def _bitwise(tir: str, numpy: Any, sign: str) -> Operation:
    row = Operation(tir.lower(), 2, TypeRule.INTEGERS, numpy, "simple", tir)
    return replace(row, gpu_integers=f"({{0}} {sign} {{1}})", triton_integers=f"({{}} {sign} {{}})")


def _extreme(name: str, sign: str) -> Operation:
    # Triton's default is to skip a NaN, which takes seven instructions instead of one.
    return Operation(
        name,
        2,
        TypeRule.ANY,
        getattr(np, f"{name}imum"),
        "simple",
        name.title(),
        gpu_floats=_call(f"{name}_f32", 2),
        gpu_integers=f"({{0}} {sign} {{1}} ? {{0}} : {{1}})",
        triton=InTriton(f"tl.{name}imum({{}}, {{}}, tl.PropagateNan.ALL)"),
        torch=_call(f"torch.{name}imum", 2),
        traits=Trait.CHOOSES,
        triton_integers=f"tl.{name}imum({{}}, {{}})",
    )


def _selection(test: str, sign: str) -> Operation:
    """A fused `select(test(a, b), then, otherwise)`, because Ascend keeps no block of bools."""

    def numpy(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return np.where(getattr(operator, test)(a, b), then, otherwise)

    triton = InTriton(f"(tl.where({{}} {sign} {{}}, {{}}, {{}}))", 2, 4)
    torch = f"torch.where({{0}} {sign} {{1}}, {{2}}, {{3}})"
    row = Operation(f"select_{test}", 4, TypeRule.ANY, numpy, "simple", triton=triton, torch=torch)
    return replace(row, triton_integers=triton.form)


def _near_zero(radius: float, series: str, elsewhere: str, *cost: int) -> InTriton:
    """A function whose usual formula cancels near zero, so within `radius` it is x * `series`."""
    return InTriton(f"(tl.where(tl.abs({{0}}) < {radius}, {{0}} * ({series}), {elsewhere}))", *cost)


_DIVIDES_IN_STEPS = Trait.DIVIDES | Trait.STEPS
_FLOORING = partial(Operation, arity=2, rule=TypeRule.ANY, cost="divides", traits=_DIVIDES_IN_STEPS)
_ROUNDED_DOWN = "({0} % {1} != 0 && ({0} < 0) != ({1} < 0))"
_TO_EVEN = {"numpy": np.rint, "gpu_floats": "MATH(rint)({0})", "torch": "torch.round({0})"}

# fmt: off
_ROWS = (
    Operation("cast", 1, TypeRule.CONVERSION, lambda x: x, "simple", "Cast"),
    _arithmetic("Add", "+", operator.add, "adds"),
    _arithmetic("Sub", "-", operator.sub, "adds"),
    _arithmetic("Mul", "*", operator.mul, "multiplies"),
    replace(_arithmetic("Div", "/", _divide, "divides", cycles=4), traits=Trait.DIVIDES),
    Operation("mod", 2, TypeRule.ANY, np.fmod, "divides", "Mod", "fmod", "MATH(fmod)({0}, {1})",
              "({0} % {1})", traits=_DIVIDES_IN_STEPS | Trait.ONLY_IN_CUDA,
              triton_integers="({} % {})"),
    _FLOORING("floordiv", numpy=operator.floordiv, tir="FloorDiv",
              gpu_integers=f"({{0}} / {{1}} - {_ROUNDED_DOWN})"),
    _FLOORING("floormod", numpy=operator.mod, tir="FloorMod",
              gpu_integers=f"({{0}} % {{1}} + ({_ROUNDED_DOWN} ? {{1}} : 0))"),
    _extreme("max", ">"),
    _extreme("min", "<"),

    _infix("LT", "<", TypeRule.COMPARISON, operator.lt),
    _infix("LE", "<=", TypeRule.COMPARISON, operator.le),
    _infix("GT", ">", TypeRule.COMPARISON, operator.gt),
    _infix("GE", ">=", TypeRule.COMPARISON, operator.ge),
    _infix("EQ", "==", TypeRule.COMPARISON, operator.eq),
    _infix("NE", "!=", TypeRule.COMPARISON, operator.ne),
    Operation("isnan", 1, TypeRule.FLOAT_TEST, np.isnan, "functions", "isnan",
              gpu_floats="({0} != {0})"),
    _logical("And", "&&", operator.and_),
    _logical("Or", "||", operator.or_),
    Operation("not", 1, TypeRule.TRUTHS, np.logical_not, "simple", "Not", gpu_integers="!{0}",
              torch="torch.logical_not({0})"),
    Operation("select", 3, TypeRule.SELECTION, np.where, "simple", "Select", "",
              "({0} ? {1} : {2})", "({0} ? {1} : {2})", torch="torch.where({0}.bool(), {1}, {2})",
              traits=Trait.CHOOSES),
    _selection("lt", "<"),
    _selection("le", "<="),
    _selection("eq", "=="),

    _bitwise("BitwiseAnd", operator.and_, "&"),
    _bitwise("BitwiseOr", operator.or_, "|"),
    _bitwise("BitwiseXor", operator.xor, "^"),
    _bitwise("LShift", operator.lshift, "<<"),
    _bitwise("RShift", operator.rshift, ">>"),

    _function("fabs", cost="simple", tir="abs", triton=InTriton("tl.abs({})"),
              torch="torch.abs({0})", traits=Trait.CHOOSES),
    _function("copysign", 2, libm="copysign", traits=Trait.LEFT_TO_TVM),
    _function("floor", triton=InTriton("tl.floor({})"), traits=Trait.STEPS),
    _function("ceil", triton=InTriton("tl.ceil({})"), traits=Trait.STEPS),
    _function("trunc", traits=Trait.STEPS),
    _function("round", 1, Trait.STEPS, **_TO_EVEN),
    _function("nearbyint", 1, Trait.STEPS, **_TO_EVEN),

    _function("exp", triton=InTriton("tl.exp({})", 1, 2)),
    _function("exp2", triton=InTriton("tl.exp2({})", 2, 3)),
    _function("expm1", tir="", libm="expm1", gpu_floats="expm1_f32({0})", traits=Trait.LEFT_TO_TVM,
              triton=_near_zero(0.03, "({0} * 0.16666667 + 0.5) * {0} + 1", "tl.exp({0}) - 1",
                                10, 15, 2)),
    _function("log", triton=InTriton("tl.log({})", 1, 2), traits=Trait.HAS_POLE),
    _function("log2", triton=InTriton("tl.log2({})", 2, 3), traits=Trait.HAS_POLE),
    _function("log10", triton=InTriton(f"(tl.log({{}}) * {1 / math.log(10)})", 2, 3),
              traits=Trait.HAS_POLE | Trait.LEFT_TO_TVM),
    _function("log1p", libm="log1p", gpu_floats="log1p_f32({0})",
              triton=_near_zero(0.04, "(({0} * -0.25 + 0.33333334) * {0} - 0.5) * {0} + 1",
                                "tl.log({0} + 1)", 12, 18, 2)),
    _function("pow", 2, numpy=np.power, traits=Trait.HAS_POLE | Trait.ONLY_IN_CUDA),
    _function("sqrt", triton=InTriton("tl.sqrt({})", 1, 2)),
    _function("rsqrt", numpy=lambda x: 1 / np.sqrt(x), gpu_floats="rsqrt_f32({0})",
              triton=InTriton("tl.rsqrt({})", 3, 7), traits=Trait.HAS_POLE),
    _function("sigmoid", numpy=_sigmoid,
              gpu_floats="sigmoid_f32({0})", triton=InTriton("tl.sigmoid({})", 5, 9)),
    _function("tanh", libm="tanh", gpu_floats="tanh_f32({0})",
              triton=_near_zero(0.06, "{0} * {0} * -0.33333334 + 1", "2 * tl.sigmoid(2 * {0}) - 1",
                                15, 24, 2)),
    _function("erf", numpy=partial(_special, "erf"), libm="erf", gpu_floats="erf_f32({0})",
              triton=InTriton("tl.erf({})", 25, 37, 2)),
    _function("sin", gpu_floats="sin_f32({0})", triton=InTriton("tl.sin({})", 30, 40, 3)),
    _function("cos", gpu_floats="cos_f32({0})", triton=InTriton("tl.cos({})", 30, 40, 3)),
    _rare("tan"),
    _rare("asin", numpy=np.arcsin),
    _rare("acos", numpy=np.arccos),
    _rare("atan", numpy=np.arctan),
    _rare("atan2", 2, numpy=np.arctan2),
    _rare("hypot", 2),
    _rare("sinh"),
    _rare("cosh"),
    _rare("asinh", numpy=np.arcsinh),
    _rare("acosh", numpy=np.arccosh, traits=Trait.HAS_POLE),
    _rare("atanh", numpy=np.arctanh),
    _rare("erfc", numpy=partial(_special, "erfc"), tir=""),
    _rare("lgamma", numpy=_lgamma, tir="", traits=Trait.HAS_POLE),
)
# fmt: on

OPERATIONS = {row.name: row for row in _ROWS}
# `tl.min` always skips a NaN, and `tl.max` does by default.
COMBINERS = {
    "add": Combiner(np.add, "tl.sum({}, {})", "tl.sum({}, {})", "sum"),
    "max": Combiner(np.maximum, "tl.max({}, {}, propagate_nan=True)", "tl.max({}, {})", "amax"),
    "min": Combiner(
        np.minimum, "(tl.max(({}) * -1.0, {}, propagate_nan=True) * -1.0)", "tl.min({}, {})", "amin"
    ),
}


def having(fact: Trait | TypeRule) -> frozenset[str]:
    """The names of the operations that have this trait or this rule."""
    if isinstance(fact, Trait):
        return frozenset(row.name for row in _ROWS if fact in row.traits)
    return frozenset(row.name for row in _ROWS if row.rule is fact)
