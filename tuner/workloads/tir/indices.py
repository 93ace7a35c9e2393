"""Mark the indices that a `PrimFunc` takes from data, so that its kernel tests them."""

from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm_ffi import structural_map

from nltsp.codegen.cpu.strays import clamped, is_marked, marked
from nltsp.codegen.tir_nodes import Tir, descendants, find, is_load
from nltsp.errors import InputError
from tuner.workloads.tir.irregular import Survey, analyzer_for, is_within
from tuner.workloads.tir.statements import fresh_name


def with_marked_indices(func: Tir) -> Tir:
    """The function with its data-dependent indices marked, except those proved to be in range."""
    analyzer, from_data = analyzer_for(func), set[Tir]()

    def reads_data(node: Tir) -> bool:
        return any(is_load(part) or part in from_data for part in descendants(node))

    for loop in find(func.body, tirx.For):
        analyzer.bind(loop.loop_var, tvm.ir.Range.from_min_extent(loop.min, loop.extent))
    for axis in (axis for block in find(func.body, s_tir.SBlock) for axis in block.iter_vars):
        analyzer.bind(axis.var, axis.dom)
    for binding in find(func.body, tirx.Bind, tirx.Let):
        analyzer.bind(binding.var, binding.value)
        if reads_data(binding.value):
            from_data.add(binding.var)

    def checked(buffer: Tir, indices: Any) -> list[Tir]:
        found, name = [], fresh_name(buffer.name, set())
        for index, extent in zip(indices, buffer.shape, strict=True):
            is_safe = not reads_data(index) or is_within(index, extent, analyzer)
            found.append(index if is_safe else marked(index, extent, name))
        return found

    def region(node: Tir) -> Tir:
        """Mark a block's declared region too, because it decides what a producer computes."""
        starts = checked(node.source, [each.min for each in node.region])
        ranges = [
            old if start.same_as(old.min) else _from(start, old.extent, size)
            for start, old, size in zip(starts, node.region, node.source.shape, strict=True)
        ]
        return tirx.BufferRegion(node.source, ranges)

    changes = [
        (tvm.ir.TensorLoad, lambda n: tirx.BufferLoad(n.source, checked(n.source, n.indices))),
        (
            tirx.BufferStore,
            lambda n: tirx.BufferStore(n.buffer, n.value, checked(n.buffer, n.indices)),
        ),
        (tvm.ir.TensorRegion, region),
    ]
    result = func.with_body(structural_map(func.body, changes))
    matched = [each.source for each in find(result.body, s_tir.MatchBufferRegion)]
    array = next((x.source.name for x in matched if any(is_marked(r.min) for r in x.region)), None)
    if array := array or Survey(clamped(result)).unbounded():
        raise InputError(
            f"{array} is indexed by data in a block's axis or a matched buffer, where the index "
            "cannot be tested. Write the index in the load or the store itself."
        )
    return result


def _from(start: Tir, extent: Tir, size: Tir) -> Tir:
    """One element at a marked index, or else the whole dimension."""
    if isinstance(extent, tirx.IntImm) and int(extent) == 1:
        return tvm.ir.Range.from_min_extent(start, tirx.IntImm(str(start.ty.dtype), 1))
    return tvm.ir.Range(size)
