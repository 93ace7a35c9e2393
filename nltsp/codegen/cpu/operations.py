"""Write each operation on data as TIR that means what `nltsp.ir.operators` says.

TVM's own nodes lose a NaN in a maximum, tell LLVM that integers never overflow, and replace some
functions by formulas that cancel or overflow.
"""

from collections.abc import Sequence

from tvm import tirx

from nltsp.codegen.cpu import functions
from nltsp.codegen.cpu.functions import Let
from nltsp.codegen.cpu.narrow import bfloat16
from nltsp.codegen.tir_nodes import Tir, is_float
from nltsp.ir.dtype import DType
from nltsp.ir.operators import OPERATIONS, TypeRule, having
from nltsp.ir.values.nodes import Apply, Const, Value
from nltsp.schedule.patterns import clamped

# TVM writes these for booleans as if those were floats.
_ORDERING = having(TypeRule.COMPARISON) | {"min", "max"}
# The wider type holds any sum or difference. LLVM still computes in the narrow type.
_WIDER = {"int32": "int64", "uint32": "int64", "int64": "int128", "uint64": "int128"}


def plain(op: str, dtype: str, args: Sequence[Tir]) -> Tir:
    """The operation as TVM's own node, which TVM's pipelines and readers expect."""
    make = getattr(tirx, OPERATIONS[op].tir)
    return make(dtype, *args) if op == "cast" else make(*args)


def exact(op: str, dtype: str, args: Sequence[Tir], let: Let) -> Tir:
    """The operation with our exact meaning, for compiling. exp and the like become arithmetic."""
    if op == bfloat16.ROUNDING:
        return bfloat16.rounded(args[0], let)
    if op == bfloat16.WIDENING:
        return bfloat16.widened(args[0])
    if op in ("add", "sub", "mul") and dtype in _WIDER:
        wider = f"u{_WIDER[dtype]}" if op == "mul" and dtype.startswith("u") else _WIDER[dtype]
        return tirx.Cast(dtype, plain(op, wider, [tirx.Cast(wider, arg) for arg in args]))
    if op in _ORDERING and str(args[0].ty.dtype) == "bool":
        return plain(op, dtype, [arg.astype("uint8") for arg in args]).astype(dtype)
    if not is_float(args[0]):
        return plain(op, dtype, args)
    if op in ("max", "min"):
        return _extreme(tirx.GT if op == "max" else tirx.LT, let, *args)
    if op in ("rsqrt", "nearbyint"):  # TVM would not vectorise a statement that has them.
        return tirx.const(1, dtype) / tirx.sqrt(*args) if op == "rsqrt" else tirx.round(*args)
    if op == "ne":
        return tirx.Not(tirx.EQ(*args))
    if (written := functions.expand(op, dtype, args, let)) is not None:
        return written
    if libm := OPERATIONS[op].libm:
        own, suffix = ("float64", "") if dtype == "float64" else ("float32", "f")
        call = tirx.call_pure_extern(own, libm + suffix, *(arg.astype(own) for arg in args))
        return call.astype(dtype)
    return plain(op, dtype, args)


def may_cancel(value: Apply) -> bool:
    """Whether the node may subtract two equal products, of which an FMA would round only one."""
    products = [x for x in value.args if isinstance(x, Apply) and x.op == "mul"]
    sizes = [{abs(x.number) for x in each.args if isinstance(x, Const)} for each in products]
    are_alike = len(sizes) == 2 and sizes[0] == sizes[1]
    if value.op == "sub":
        return value.dtype.is_float and (are_alike or not all(sizes))
    return value.op == "add" and value.dtype.is_float and are_alike and not sizes[0]


def rounded(value: Tir) -> Tir:
    """The value behind a fence, across which LLVM fuses no operations."""
    return tirx.call_llvm_pure_intrin(str(value.ty.dtype), "llvm.arithmetic.fence", value)


def nearest_integer(value: Tir) -> Tir:
    """A float32 as the nearest int32. That is one instruction, and rounding and casting are two."""
    return tirx.call_llvm_pure_intrin("int32", "llvm.lrint", value)


def saturated_operand(value: Apply) -> Value | None:
    """The float32 that the node rounds and saturates to an unsigned byte, if it does that."""
    match value:
        case Apply("cast", (Apply("cast", (rounding,), DType.INT32),), DType.UINT8):
            match clamped(rounding):
                case x, Const(0, DType.FLOAT32), Const(255):
                    return x
    return None


def saturated(value: Tir, let: Let) -> Tir:
    """A float32 as an unsigned byte, by limits on integers that the packing instructions apply.

    A NaN, or a float below any int32, becomes the least int32 on x86 and at most 0 on Arm.
    """
    value, most = let(value), tirx.const(255, "float32")
    whole = nearest_integer(tirx.Select(value > most, most, value))
    return tirx.min(tirx.max(whole, 0), 255).astype("uint8")


def _extreme(beats: Tir, let: Let, a: Tir, b: Tir) -> Tir:
    """A maximum or minimum that propagates NaNs. With a constant operand it is one instruction."""
    for number, other in ((a, b), (b, a)):
        if isinstance(number, tirx.FloatImm) and number.value == number.value:
            return tirx.Select(beats(number, x := let(other)), number, x)
    a, b = let(a), let(b)
    return tirx.Select(functions.is_a_number(b), tirx.Select(beats(b, a), b, a), b)
