"""Let the runtime run any span of a parallel loop.

TVM cuts a loop into equal tasks, rounded up, and does not tell the runtime how long the loop is.
With many tasks the last would be empty, and the threads' shares uneven. So the loop that TVM sees
has an iteration for each span, of which the runtime runs only those that it chooses.
"""

from tvm import tirx
from tvm_ffi import structural_map

from nltsp.codegen.tir_nodes import Tir

# As in runtime.h, where WHOLE is 2 to this power.
_WHOLE_BITS, _SPANS = 14, 1 << 30


def in_spans(function: Tir) -> Tir:
    """Rewrite a function's parallel loops for `runtime.c`.

    Its arithmetic must be lowered already.
    """
    return function.with_body(structural_map(function.body, (tirx.For, _in_spans)))


def _in_spans(loop: Tir) -> Tir:
    if loop.kind != tirx.ForKind.PARALLEL:
        return loop
    span, dtype = tirx.Var("span", "int64"), str(loop.loop_var.ty.dtype)
    extent, whole = tirx.Cast("int64", loop.extent), 1 << _WHOLE_BITS

    def iteration(way: Tir) -> Tir:
        nearest = tirx.truncdiv(way * extent + whole // 2, whole)
        return tirx.Cast(dtype, tirx.Min(nearest, extent))

    first, end = (iteration(part(span, 2 * whole)) for part in (tirx.truncdiv, tirx.truncmod))
    inner = tirx.For(loop.loop_var, loop.min + first, end - first, tirx.ForKind.SERIAL, loop.body)
    bounds = (tirx.IntImm("int64", bound) for bound in (0, _SPANS))
    return tirx.For(span, *bounds, tirx.ForKind.PARALLEL, inner)
