"""Rewrite a `PrimFunc` so that what it accumulates in half precision is kept in float32."""

import tvm
from tvm import s_tir, tirx
from tvm_ffi import structural_map

from nltsp.codegen.tir_nodes import Tir, find, is_load, operands, operation
from nltsp.errors import InputError
from nltsp.ir.dtype import KERNEL_TYPES
from tuner.workloads.tir.irregular import Survey

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)
_WIDE = "float32"


def with_wide_sums(func: Tir) -> Tir:
    """Replace each half-precision buffer that is updated from its own values by a float32 twin.

    A parameter is copied into its twin first, if its values matter, and is rounded from it last.
    """
    bound = {each.var: each.value for each in find(func.body, tirx.Bind)}
    twins = {
        store.buffer: _twin(store.buffer)
        for store in find(func.body, tirx.BufferStore)
        if (dtype := KERNEL_TYPES.get(str(store.buffer.dtype)))
        and dtype.is_half
        and _updates(store.value, store.buffer, bound, False)
    }
    if not twins:
        return func
    for match in find(func.body, s_tir.MatchBufferRegion):
        if match.buffer in twins or match.source.source in twins:
            raise InputError(
                f"{match.source.source.name} is summed in half precision through a matched buffer. "
                "Sum into a float32 buffer, or index the buffer itself."
            )
    body = _Widener(twins, bound).changed(func.body)
    if not (own := [(at, param) for at, param in enumerate(func.params) if param in twins]):
        return func.with_body(body)
    signature, in_blocks = Survey(func).signature(), _is_in_blocks(func)
    read = signature.reads + signature.cleared
    first = [_copy(param, twins[param], in_blocks) for at, param in own if at in read]
    last = [_copy(twins[param], param, in_blocks) for _, param in own]
    added = [twins[param] for _, param in own]
    if not isinstance(body, s_tir.SBlockRealize):
        return func.with_body(tirx.stmt_seq(*map(tirx.AllocBuffer, added), *first, body, *last))
    root = body.block
    whole = tirx.stmt_seq(*first, root.body, *last)
    block = s_tir.SBlock(
        [], [], [], root.name_hint, whole, None, [*root.alloc_buffers, *added], [], root.annotations
    )
    return func.with_body(s_tir.SBlockRealize([], True, block))


def _twin(buffer: Tir) -> Tir:
    return tirx.decl_buffer(buffer.shape, _WIDE, f"{buffer.name}_wide")


def _updates(node: Tir, buffer: Tir, bound: dict[Tir, Tir], computes: bool) -> bool:
    """Whether the value is arithmetic on an element of the buffer."""
    if is_load(node):
        return computes and bool(node.source.same_as(buffer))
    if node in bound:
        return _updates(bound[node], buffer, bound, computes)
    if isinstance(node, _ARITHMETIC):
        return any(_updates(part, buffer, bound, True) for part in operands(node))
    sides = operands(node)[1:] if operation(node) == "select" else []
    return any(_updates(side, buffer, bound, computes) for side in sides)


class _Widener:
    def __init__(self, twins: dict[Tir, Tir], bound: dict[Tir, Tir]) -> None:
        sums = [var for var, x in bound.items() if any(_updates(x, b, bound, True) for b in twins)]
        self._twins = twins | {var: tirx.Var(var.name, _WIDE) for var in sums}
        self._narrow = {twin: old for old, twin in self._twins.items()}

    def changed(self, body: Tir) -> Tir:
        changes = [
            (tvm.ir.Var, self._variable),
            (tvm.ir.TensorLoad, self._load),
            (tirx.BufferStore, self._store),
            (tirx.Bind, self._binding),
        ]
        return structural_map(body, with_def_region_kind=[changes[0]], callbacks=changes[1:])

    def _variable(self, var: Tir, is_defined: int) -> Tir:
        if var not in self._twins or is_defined or tirx.is_buffer_var(var):
            return self._twins.get(var, var)
        return tirx.Cast(str(var.ty.dtype), self._twins[var])

    def _load(self, load: Tir) -> Tir:
        if load.source not in self._narrow:
            return load
        wide = tirx.BufferLoad(load.source, list(load.indices))
        return tirx.Cast(str(self._narrow[load.source].dtype), wide)

    def _store(self, store: Tir) -> Tir:
        if store.buffer not in self._narrow:
            return store
        return tirx.BufferStore(store.buffer, self._wide(store.value), list(store.indices))

    def _binding(self, binding: Tir) -> Tir:
        is_sum = binding.var in self._narrow
        return tirx.Bind(binding.var, self._wide(binding.value)) if is_sum else binding

    def _wide(self, node: Tir) -> Tir:
        """The same arithmetic in float32, on twins that are not rounded."""
        if isinstance(node, _ARITHMETIC):
            return type(node)(*map(self._wide, operands(node)))
        if operation(node) == "select":
            condition, *sides = operands(node)
            select = tirx.Select if isinstance(node, tirx.Select) else tirx.if_then_else
            return select(condition, *map(self._wide, sides))
        inner = node.value if isinstance(node, tirx.Cast) else node
        return inner if getattr(inner, "source", inner) in self._narrow else node.astype(_WIDE)


def _is_in_blocks(func: Tir) -> bool:
    """Whether every store is in a block. If not, a schedule could move a copy past a store."""
    inner = find(func.body, s_tir.SBlock)[:-1]
    return {*find(func.body, tirx.BufferStore)} == {*find(inner, tirx.BufferStore)}


def _copy(source: Tir, target: Tir, in_a_block: bool) -> Tir:
    loops, axes = (
        [tirx.Var(f"{stem}{at}", str(size.ty.dtype)) for at, size in enumerate(source.shape)]
        for stem in "iv"
    )
    index = axes if in_a_block else loops
    body = tirx.BufferStore(target, tirx.BufferLoad(source, index).astype(str(target.dtype)), index)
    if in_a_block:
        spatial = [
            tirx.IterVar(tvm.ir.Range(size), axis, tirx.IterVar.DataPar)
            for axis, size in zip(axes, source.shape, strict=True)
        ]
        point = [tvm.ir.Range.from_min_extent(v, tirx.const(1, str(v.ty.dtype))) for v in axes]
        reads, writes = ([tirx.BufferRegion(each, point)] for each in (source, target))
        block = s_tir.SBlock(spatial, reads, writes, f"{target.name}_copy", body)
        body = s_tir.SBlockRealize(loops, True, block)
    for loop, size in zip(loops[::-1], [*source.shape][::-1], strict=True):
        body = tirx.For(loop, tirx.const(0, str(size.ty.dtype)), size, tirx.ForKind.SERIAL, body)
    return body
