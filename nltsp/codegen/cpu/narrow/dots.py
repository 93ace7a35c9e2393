"""Write a dot-product instruction, or its plain definition where the instruction cannot be used."""

from collections.abc import Callable
from dataclasses import replace

import tvm
from tvm import tirx

from nltsp.codegen.tir_nodes import Tir
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Node, Store, adjacent, stores, wrap
from nltsp.ir.values.nodes import Load
from nltsp.ir.values.queries import loads
from nltsp.schedule.intrinsics import INTRINSICS, Intrinsic


def intrinsics_in(nodes: tuple[Node, ...]) -> list[Intrinsic]:
    names = {store.intrinsic for _, store in stores(nodes)}
    return [each for each in INTRINSICS.values() if each.name in names]


def legalise(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """The same program without the loops over an instruction's depth.

    A statement that is an instruction keeps only the first of its products, which says where its
    operands are. Around a copy that packs an operand, the loop is unrolled outside the vector.
    """
    return tuple(new for node in nodes for new in _legalised(node))


def _legalised(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Store):
        return (node,)
    loops, body = adjacent((node,), LoopKind.VECTOR, LoopKind.TENSOR)
    if [loop.kind for loop in loops] != [LoopKind.VECTOR, LoopKind.TENSOR]:
        return (replace(node, body=legalise(node.body)),)
    (lanes, depth), (store,) = loops, body
    if isinstance(store, Store) and store.intrinsic:
        return wrap([lanes], store.substitute({depth.var: Index()}))
    return wrap([For(depth.var, depth.extent, LoopKind.UNROLL), lanes], store)


def declaring(intrinsics: list[Intrinsic], body: Tir) -> Tir:
    """The statement, with the functions that `new_sums` calls. TVM has no vectors of bfloat16."""
    text = tvm.ir.StringImm("\n".join(map(_in_llvm, intrinsics)))
    return tirx.AttrStmt(0, "pragma_import_llvm", text, body) if intrinsics else body


def _in_llvm(intrinsic: Intrinsic) -> str:
    lanes, is_float, name = intrinsic.lanes, intrinsic.rows.is_float, intrinsic.name
    sums, words = f"<{lanes} x {'float' if is_float else 'i32'}>", f"<{lanes} x i32>"
    parts = f"<{lanes * intrinsic.depth} x {'bfloat' if is_float else f'i{intrinsic.rows.bits}'}>"
    given, halves = f"{parts} %rows, {parts} %columns", f"<{2 * lanes} x i16>"
    operands = f"""{words} %x, {words} %y) {{
  %rows = bitcast {words} %x to {parts}
  %columns = bitcast {words} %y to {parts}"""
    if intrinsic.halves:
        return f"""
define linkonce_odr {halves} @nltsp_{name}_pairs({halves} %sums, {operands}
  %pairs = call {halves} @llvm.{intrinsic.halves}({given})
  %total = add {halves} %sums, %pairs
  ret {halves} %total
}}
define linkonce_odr {halves} @nltsp_{name}_in_order({halves} %sums) {{
  %same = call {halves} asm sideeffect "", "=v,0"({halves} %sums) memory(inaccessiblemem: readwrite)
  ret {halves} %same
}}
define linkonce_odr {sums} @nltsp_{name}_total({sums} %sums, {halves} %pairs) {{
  %dots = call {sums} @llvm.{intrinsic.llvm}({halves} %pairs, {halves} splat (i16 1))
  %total = add {sums} %sums, %dots
  ret {sums} %total
}}"""
    first = f"{sums} %sums, " if intrinsic.accumulates else ""
    return f"""
define linkonce_odr {sums} @nltsp_{name}({sums} %sums, {operands}
  %dots = call {sums} @llvm.{intrinsic.llvm}({first}{given})
  {"" if intrinsic.accumulates else f"%total = add {sums} %sums, %dots"}
  ret {sums} {"%dots" if intrinsic.accumulates else "%total"}
}}"""


def new_sums(
    store: Store, lanes: For, vector: Callable[[Load, int], Tir], is_defined: bool
) -> tuple[Tir, Tir]:
    """The load of a statement's sums, and their new value.

    `vector` loads so many elements from a place. Unless the value `is_defined` by plain
    arithmetic, it is the instruction's.
    """
    intrinsic, is_first_half = INTRINSICS[store.intrinsic], store.write.dtype is DType.INT16
    count, sums = intrinsic.lanes, vector(store.write, intrinsic.lanes << is_first_half)
    *shared, columns = sorted(loads(store.value), key=lambda x: lanes.var in x.address.names)

    def call(suffix: str, first: Tir, *others: Tir) -> Tir:
        name = f"nltsp_{intrinsic.name}{suffix}"
        return tirx.call_pure_extern(str(first.ty.dtype), name, first, *others)

    if not shared:
        pairs = vector(columns, 2 * count)
        if is_defined:
            return sums, _wrapping_sum(sums, _by_pairs(pairs.astype(f"int32x{2 * count}")))
        return sums, call("_total", sums, pairs)
    wide = vector(columns, count * intrinsic.depth)
    wide = wide.astype(f"{intrinsic.columns.storage}x{count * intrinsic.depth}")
    word = tirx.reinterpret("int32", vector(shared[0], intrinsic.depth))
    words = [tirx.Broadcast(word, count), tirx.reinterpret(f"int32x{count}", wide)]
    words = words if shared[0].dtype == intrinsic.rows else words[::-1]
    if is_defined:
        return sums, _defined(intrinsic, sums, *words)
    if is_first_half:
        # LLVM would otherwise finish one sum before it begins the next, and spill the operands.
        name, pairs = f"nltsp_{intrinsic.name}_in_order", call("_pairs", sums, *words)
        return sums, tirx.call_extern(str(sums.ty.dtype), name, pairs)
    if not intrinsic.halves:
        return sums, call("", sums, *words)
    zeros = tirx.Broadcast(tirx.const(0, "int16"), 2 * count)
    return sums, call("_total", sums, call("_pairs", zeros, *words))


def _defined(intrinsic: Intrinsic, sums: Tir, rows: Tir, columns: Tir) -> Tir:
    """The new sums, by the plain definition. LLVM finds x86's pmaddwd in this form."""
    count = intrinsic.lanes * intrinsic.depth

    def widened(words: Tir, dtype: DType) -> Tir:
        each = tirx.reinterpret(f"{dtype.storage}x{count}", words).astype(f"int32x{count}")
        return tirx.reinterpret(f"float32x{count}", each << 16) if dtype.is_float else each

    dots = widened(rows, intrinsic.rows) * widened(columns, intrinsic.columns)
    while _lanes(dots) > _lanes(sums):
        dots = _by_pairs(dots)
    return sums + dots if intrinsic.rows.is_float else _wrapping_sum(sums, dots)


def _lanes(vector: Tir) -> int:
    return int(vector.ty.dtype.lanes)


def _by_pairs(terms: Tir) -> Tir:
    return tirx.Add(*(tirx.Shuffle([terms], [*range(k, _lanes(terms), 2)]) for k in range(2)))


def _wrapping_sum(sums: Tir, dots: Tir) -> Tir:
    """TVM tells LLVM that no sum of its own type overflows."""
    wide = f"int64x{_lanes(sums)}"
    return (sums.astype(wide) + dots.astype(wide)).astype(str(sums.ty.dtype))
