"""Sizes in TIR. A dimension is an int64 variable whose name is as in an `Index`.

A function whose extents vary takes these variables after its arrays, in the order of their names.
"""

import functools
import operator
from collections.abc import Callable, Mapping

import tvm
from tvm import tirx
from tvm.sym import Analyzer
from tvm_ffi import structural_map

from nltsp.codegen.tir_nodes import Tir, find, operands, operation
from nltsp.ir.index import SIZE_MARK, Factor, Index
from nltsp.ir.sizes import Point, dimension, greatest, is_sure, least

INDEX_CALLS = {"//": tirx.FloorDiv, "%": tirx.FloorMod, "min": tirx.Min}
_FOLDED = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Max, tirx.Cast, *INDEX_CALLS.values())
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "min": least,
    "max": greatest,
}


@functools.cache
def variable(name: str) -> Tir:
    """A dimension's variable. TVM tells variables apart by identity, so there is one for a name."""
    return tirx.Var(SIZE_MARK + name, "int64")


def is_dimension(node: Tir) -> bool:
    return isinstance(node, tvm.ir.Var) and node.name.startswith(SIZE_MARK)


def polynomial(index: Index, written: Callable[[Factor], Tir]) -> Tir:
    """An index as an int64 expression, given how each of its factors is `written`."""
    terms = []
    for monomial, weight in index.terms:
        factors = [*map(written, monomial)]
        factors += [tirx.IntImm("int64", weight)] if weight != 1 or not factors else []
        terms.append(functools.reduce(tirx.Mul, factors))
    return functools.reduce(tirx.Add, terms) if terms else tirx.IntImm("int64", 0)


def expression(size: int | Index, named: Callable[[str], Tir] = variable) -> Tir:
    """A size as an int64 expression. `named` gives the variable of a dimension."""

    def written(factor: Factor) -> Tir:
        if isinstance(factor, str):
            return named(factor.removeprefix(SIZE_MARK))
        return INDEX_CALLS[factor.op](*(expression(x, named) for x in (factor.left, factor.right)))

    return polynomial(Index.of(size), written)


def concealed(var: Tir, value: Tir) -> list[Tir]:
    """Statements that bind a variable to a value which TVM cannot see, but LLVM can.

    TVM's simplifier takes minutes over a kernel whose products and quotients of sizes it knows.
    """
    cell = tirx.decl_buffer([1], "int64", "concealed", scope="local", layout=None)
    store, load = tirx.BufferStore(cell, value, [0]), tirx.BufferLoad(cell, [0])
    return [tirx.AllocBuffer(cell), store, tirx.Bind(var, load)]


def size_in(node: Tir) -> int | None:
    """The `int` or the `Size` that an expression is, or None if it depends on anything else."""
    if isinstance(node, tirx.IntImm):
        return int(node)
    if is_dimension(node):
        return dimension(node.name.removeprefix(SIZE_MARK))
    match operation(node), [*map(size_in, operands(node))]:
        case "cast", [size] if str(node.ty.dtype) in ("int32", "int64"):
            return size
        case op, [a, b] if op in _OPERATIONS and a is not None and b is not None:
            return None if "floor" in op and not is_sure(b - 1) else _OPERATIONS[op](a, b)
    return None


def shape_in(buffer: Tir) -> tuple[int, ...]:
    """A buffer's shape. Raises `ValueError` if an extent depends on more than the dimensions."""
    shape = tuple(size for size in map(size_in, buffer.shape) if size is not None)
    if len(shape) < len(buffer.shape):
        raise ValueError(f"the shape of {buffer.name}, {buffer.shape}, does not follow from sizes")
    return shape


def arrays_taken(func: Tir) -> list[Tir]:
    return [param for param in func.params if tirx.is_buffer_var(param)]


def sizes_taken(func: Tir) -> dict[str, Tir]:
    """The variable of each dimension that a function takes, by the dimension's name."""
    return {p.name.removeprefix(SIZE_MARK): p for p in func.params if is_dimension(p)}


def taking_sizes(arrays: list[Tir], body: Tir, attributes: Tir = None) -> Tir:
    """A function of the arrays, and of each dimension that they or the body depend on."""
    found = find([body, *(extent for array in arrays for extent in array.shape)], tvm.ir.Var)
    sizes = sorted({*filter(is_dimension, found)}, key=lambda each: each.name)
    return tirx.PrimFunc([*arrays, *sizes], body, attrs=attributes)


def substituted(node: Tir, values: Mapping[Tir, Tir]) -> Tir:
    """The node with these variables replaced. Integers that are then known become numbers."""

    def value(var: Tir) -> Tir:
        return values[var].astype(str(var.ty.dtype)) if var in values else var

    def folded(each: Tir) -> Tir:
        is_known = all(isinstance(operand, tirx.IntImm) for operand in operands(each))
        return Analyzer().simplify(each) if is_known and size_in(each) is not None else each

    return structural_map(node, [(tvm.ir.Var, value), (_FOLDED, folded)]) if values else node


def specialised(func: Tir, values: Mapping[Tir, Tir]) -> Tir:
    """The function with these variables replaced, by numbers or by expressions of dimensions."""
    if not values:
        return func
    whole = substituted(tirx.PrimFunc(arrays_taken(func), func.body, attrs=func.attrs), values)
    return taking_sizes(list(whole.params), whole.body, whole.attrs)


def function_at(func: Tir, point: Point) -> Tir:
    """The function with its dimensions at the point, whose values may be `Size`s too."""
    return specialised(func, {v: expression(point[name]) for name, v in sizes_taken(func).items()})
