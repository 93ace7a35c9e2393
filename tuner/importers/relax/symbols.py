"""The sizes to tune each of a Relax function's symbols for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tvm
from tvm import relax

from nltsp.codegen.tir_nodes import Tir, find, is_symbol
from nltsp.errors import InputError, unknown
from nltsp.runtime.ranges import Range
from tuner.graph.builder import UnsupportedError
from tuner.importers.shapes import Shapes


def extents_of(kind: Tir) -> list[Tir] | None:
    """The extents in the type of a tensor or of a shape, or None if it does not state them."""
    shape = kind.shape if isinstance(kind, relax.TensorType) else kind
    extents = getattr(shape, "values", None)
    return None if extents is None else list(extents)


def given_ranges(functions: Sequence[Tir], shapes: Shapes) -> dict[str, Range]:
    """The ranges in `input_shape`, which names symbols. One size is a range of that alone."""
    variables = find([*functions], tvm.ir.Var) if shapes else []
    names, found = sorted({each.name for each in variables if is_symbol(each)}), {}
    for name, sizes in shapes.items():
        if not names:
            raise InputError("the module has no symbolic sizes. Leave out input_shape.")
        if name and name not in names:
            raise unknown("symbolic size", name, names)
        if not name or sizes[1:]:
            raise InputError(
                f"input_shape must give each symbol one size or range, as in '{names[0]}=1..512'."
            )
        span = sizes[0] if isinstance(sizes[0], range) else [sizes[0]]
        found[name] = Range(name, span[0], span[-1])
    return found


@dataclass(frozen=True)
class SymbolRanges:
    """The ranges of one function's symbols: those that are `given`, or else its own bounds."""

    function: Tir
    given: Mapping[str, Range]

    def of(self, symbol: Tir) -> Range:
        if str(symbol.ty.dtype) != "int64":
            raise UnsupportedError(f"it reads {symbol.name}, which is not a tensor or a size")
        if (name := symbol.name) in self.given:
            return self.given[name]
        least, most = (
            (self.function.attrs or {}).get(f"tir_var_{end}_bound", {}).get(name)
            for end in ("lower", "upper")
        )
        if most is not None and 1 <= int(1 if least is None else least) <= int(most):
            return Range(name, int(least or 1), int(most))
        why = "is symbolic" if most is None else "may be 0, by its function's lower bound"
        raise UnsupportedError(
            f"the size {name} {why}. To tune for it, give a range, as with "
            f"input_shape='{name}=1..512'"
        )
