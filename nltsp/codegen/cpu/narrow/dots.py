"""Write a dot-product instruction, or its plain definition where the instruction cannot be used."""

from dataclasses import replace

import tvm
from tvm import tirx

from nltsp.codegen.tir_nodes import Tir
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Node, Store, adjacent, stores, wrap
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
    """The statement, with the functions that `called` names. TVM has no vectors of bfloat16."""
    text = tvm.ir.StringImm("\n".join(map(_in_llvm, intrinsics)))
    return tirx.AttrStmt(0, "pragma_import_llvm", text, body) if intrinsics else body


def _in_llvm(intrinsic: Intrinsic) -> str:
    lanes, is_float = intrinsic.lanes, intrinsic.rows.is_float
    sums, words = f"<{lanes} x {'float' if is_float else 'i32'}>", f"<{lanes} x i32>"
    parts = f"<{lanes * intrinsic.depth} x {'bfloat' if is_float else f'i{intrinsic.rows.bits}'}>"
    given, halves = f"{parts} %rows, {parts} %columns", f"<{2 * lanes} x i16>"
    pairs = f"%pairs = call {halves} @llvm.{intrinsic.halves}({given})" if intrinsic.halves else ""
    given = f"{halves} %pairs, {halves} splat (i16 1)" if pairs else given
    first = f"{sums} %sums, " if intrinsic.accumulates else ""
    return f"""
define linkonce_odr {sums} @nltsp_{intrinsic.name}({sums} %sums, {words} %x, {words} %y) {{
  %rows = bitcast {words} %x to {parts}
  %columns = bitcast {words} %y to {parts}
  {pairs}
  %dots = call {sums} @llvm.{intrinsic.llvm}({first}{given})
  {"" if intrinsic.accumulates else f"%total = add {sums} %sums, %dots"}
  ret {sums} {"%dots" if intrinsic.accumulates else "%total"}
}}"""


def operands(intrinsic: Intrinsic, rows: Tir, columns: Tir) -> tuple[Tir, Tir]:
    """The operands as they were loaded, as one word for each lane. Columns may be stored narrow."""
    lanes, count = intrinsic.lanes, intrinsic.lanes * intrinsic.depth
    wide = columns.astype(f"{intrinsic.columns.storage}x{count}")
    shared = tirx.Broadcast(tirx.reinterpret("int32", rows), lanes)
    return shared, tirx.reinterpret(f"int32x{lanes}", wide)


def called(intrinsic: Intrinsic, sums: Tir, rows: Tir, columns: Tir) -> Tir:
    """The new sums, by the instruction itself."""
    return tirx.call_pure_extern(str(sums.ty.dtype), f"nltsp_{intrinsic.name}", sums, rows, columns)


def defined(intrinsic: Intrinsic, sums: Tir, rows: Tir, columns: Tir) -> Tir:
    """The new sums, by the plain definition. LLVM finds x86's pmaddwd in this form."""
    lanes, count = intrinsic.lanes, intrinsic.lanes * intrinsic.depth

    def widened(words: Tir, dtype: DType) -> Tir:
        each = tirx.reinterpret(f"{dtype.storage}x{count}", words).astype(f"int32x{count}")
        return tirx.reinterpret(f"float32x{count}", each << 16) if dtype.is_float else each

    def by_pairs(terms: Tir, count: int) -> Tir:
        return tirx.Add(*(tirx.Shuffle([terms], [*range(k, count, 2)]) for k in range(2)))

    dots = by_pairs(widened(rows, intrinsic.rows) * widened(columns, intrinsic.columns), count)
    dots = by_pairs(dots, 2 * lanes) if intrinsic.depth == 4 else dots
    if intrinsic.rows.is_float:
        return sums + dots
    # TVM tells LLVM that no sum of its own type overflows.
    return (sums.astype(f"int64x{lanes}") + dots.astype(f"int64x{lanes}")).astype(f"int32x{lanes}")
