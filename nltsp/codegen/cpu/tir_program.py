"""Lower a function that TVM scheduled to the same plain C function as any other kernel."""

from __future__ import annotations

from dataclasses import replace

import tvm
from tvm import s_tir, tirx
from tvm_ffi import structural_map

from nltsp.codegen.cpu import operations, strays, tir
from nltsp.codegen.tir_nodes import Tir, find, is_number, operation
from nltsp.codegen.tir_sizes import arrays_taken, expression, shape_in, sizes_taken
from nltsp.errors import byte_size
from nltsp.ir.dtype import DType
from nltsp.ir.program import TirProgram
from nltsp.ir.sizes import dimension, varies
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import STRAY_PREFIX, Call, Plan, stray_checks

_STACK_BYTES = 1 << 20
# A smaller array stays on the stack, where the compiler can keep it in registers.
_SCRATCH_BYTES = 16 << 10


def without_blocks(func: Tir, compact: bool = False) -> Tir:
    """The function as plain loops. `compact` shrinks its own buffers to what is live at once."""
    passes = s_tir.transform
    if compact:
        middle = [
            passes.CompactBufferAllocation(),
            passes.LowerMatchBuffer(),
            passes.StmtSimplify(),
        ]
    else:
        middle = [passes.LowerMatchBuffer()]
    return _apply(
        func,
        passes.CanonicalizeLoop(),
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        *middle,
        passes.LowerOpaqueBlock(),
    )


def lower(program: TirProgram, name: str) -> tuple[Tir, Plan]:
    """The program as a C function called `name`, and the plan of its one call."""
    signature, passes = program.signature, tirx.transform
    func, flags = _with_flags(tvm.ir.load_json(program.function_json))
    func = _apply(
        without_blocks(func, compact=True), passes.FlattenBuffer(), passes.BF16ComputeLegalize()
    )
    func = _apply(
        func.with_body(structural_map(func.body, ((tirx.Max, tirx.Min), _keeping_nans))),
        # TVM cannot turn a vector of bfloat16 into bits.
        passes.VectorizeLoop('"bfloat16"' not in program.function_json),
        s_tir.transform.HoistIfThenElse(),
        passes.UnrollLoop(),
        passes.StmtSimplify(),
        passes.RemoveNoOp(),
        s_tir.transform.RewriteUnsafeSelect(),
    )
    arrays, sizes = arrays_taken(func), sizes_taken(func)
    pointers = {b.name: tir.pointer(b.name, b.dtype) for b in signature.inputs + signature.outputs}
    sources, places = (
        {at: pointers[buffer.name] for at, buffer in zip(positions, buffers, strict=True)}
        for positions, buffers in (
            (signature.reads, signature.inputs),
            (signature.writes, signature.outputs),
        )
    )
    first = [
        tirx.Bind(param.elem_offset, tirx.IntImm(str(param.elem_offset.ty.dtype), 0))
        for param in arrays
        if not is_number(param.elem_offset)
    ]
    for at, buffer in zip(signature.writes, signature.outputs, strict=True):
        size = expression(buffer.size_bytes, sizes.__getitem__)
        if at in sources:
            first.append(_c_call("memcpy", places[at], sources[at], size))
        elif at in signature.cleared:
            first.append(_c_call("memset", places[at], tirx.IntImm("int32", 0), size))
    given = {arrays[at]: address for at, address in (sources | places).items()}
    scratch = {b: Tensor(f"_scratch{at}", *_kind(b)) for at, b in enumerate(_scratch(func.body))}
    pointers |= {t.name: tir.pointer(t.name, t.dtype) for t in (*scratch.values(), *flags)}
    for param, flag in zip(arrays[::-1], flags[::-1], strict=False):
        given[param] = pointers[flag.name]
        first.append(_c_call("memset", given[param], tirx.const(0), tirx.IntImm("int64", 4)))

    def address(call: Tir) -> Tir:
        return given.get(call.args[0], call) if operation(call) == "buffer_data" else call

    def declare(node: Tir) -> Tir:
        if node.buffer not in scratch:
            return node
        return tirx.DeclBuffer(node.buffer, data=pointers[scratch[node.buffer].name])

    body = structural_map(func.body, [(tvm.ir.Call, address), (tirx.AllocBuffer, declare)])
    plain = tir.with_c_linkage(name, [*pointers.values(), *sizes.values()], [*first, body])
    plan = Plan(
        inputs=tuple(map(Tensor.of, signature.inputs)),
        outputs=tuple(map(Tensor.of, signature.outputs)),
        calls=(replace(Call.on(name, pointers), sizes=tuple(map(dimension, sizes))),),
        scratch=(*scratch.values(), *flags),
        checks=stray_checks(flags),
    )
    return _apply(plain, passes.BF16StorageLegalize()), plan


def _with_flags(func: Tir) -> tuple[Tir, list[Tensor]]:
    """Add a flag parameter for each array that is indexed by data. A stray index sets the flag."""
    flags = {
        n: tirx.decl_buffer([1], "int32", STRAY_PREFIX + n) for n in strays.indexed_arrays(func)
    }
    body = strays.tested(func, lambda name: tirx.BufferStore(flags[name], 1, [0])).body
    params = [*arrays_taken(func), *flags.values(), *sizes_taken(func).values()]
    whole = tirx.PrimFunc(params, body, attrs=func.attrs)
    return whole, [Tensor(flag.name, *_kind(flag)) for flag in flags.values()]


def _keeping_nans(node: Tir) -> Tir:
    if "float" not in (dtype := str(node.ty.dtype)):  # It may be a vector of floats.
        return node
    a, b = (tirx.Var(name, dtype) for name in "ab")
    extreme = operations.exact(operation(node), dtype, [a, b], let=lambda value: value)
    return tirx.Let(a, node.a, tirx.Let(b, node.b, extreme))


def _apply(func: Tir, *passes: Tir) -> Tir:
    module = tvm.IRModule({"main": func})
    for each in passes:
        module = each(module)
    return module["main"]


def _c_call(function: str, *arguments: Tir) -> Tir:
    return tirx.Evaluate(tirx.call_extern("int64", function, *arguments))


def _kind(buffer: Tir) -> tuple[DType, tuple[int, ...]]:
    return DType(str(buffer.dtype)), shape_in(buffer)


def _scratch(body: Tir) -> list[Tir]:
    """The large buffers that no thread needs a copy of. The rest must fit on the stack."""

    def allocated(node: Tir) -> dict[Tir, int]:
        found = [each.buffer for each in find(node, tirx.AllocBuffer)]
        return {b: shape_in(b)[0] * DType(str(b.dtype)).item_bytes for b in found}

    loops = find(body, tirx.For)
    private = allocated([loop for loop in loops if loop.kind == tirx.ForKind.PARALLEL])
    if varies(needed := sum(private.values())):
        raise ValueError("a parallel loop has a buffer of its own whose size varies")
    if needed > _STACK_BYTES:
        raise ValueError(f"stack: needs {byte_size(needed)}, has {byte_size(_STACK_BYTES)}")
    large = (b for b, size in allocated(body).items() if varies(size) or size > _SCRATCH_BYTES)
    return [buffer for buffer in large if buffer not in private]
