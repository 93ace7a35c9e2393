"""Read a `PrimFunc` whose symbolic sizes get their values or ranges from `input_shape`."""

import re
from typing import Any

import tvm

from nltsp.codegen.tir_nodes import Tir, find, is_number, is_symbol
from nltsp.codegen.tir_sizes import arrays_taken, expression, specialised
from nltsp.errors import InputError
from tuner.importers.shapes import input_shapes, parse_shapes
from tuner.workloads.tir.prim_func import from_prim_func, only_function
from tuner.workloads.workload import Workload


def read_prim_func(
    func: Tir, input_shape: Any, memory_bytes: int | None, has_examples: bool
) -> Workload:
    func, given = only_function(func), parse_shapes(input_shape)
    arrays = arrays_taken(func)
    symbols = dict.fromkeys(filter(is_symbol, find([[*a.shape] for a in arrays], tvm.ir.Var)))
    if not symbols:
        if given:
            raise InputError("this PrimFunc has no symbolic sizes. Leave out input_shape.")
        return from_prim_func(func, memory_bytes, has_examples)
    names = [symbol.name for symbol in symbols]
    for name in names:
        if names.count(name) > 1 or not re.fullmatch(r"\w+", name):
            raise InputError(
                f"input_shape cannot name this PrimFunc's symbol {name!r:.40}. Give each symbol a "
                "name of its own, made of letters and digits."
            )
    # An array whose extents are formulas, such as `n + 2`, gets its shape from the symbols' names.
    plain = [a for a in arrays if all(is_number(n) or is_symbol(n) for n in a.shape)]
    declared = {a.name: [n.name if is_symbol(n) else int(n) for n in a.shape] for a in plain}
    shapes, ranges = input_shapes(declared | {name: [name] for name in names}, given)
    func = specialised(func, {symbol: expression(shapes[symbol.name][0]) for symbol in symbols})
    return from_prim_func(func, memory_bytes, has_examples, ranges)
