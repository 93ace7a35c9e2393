"""Write a part's whole plan as one TIR function, with the arena as its last output.

Relax's own planner knows no offsets, and so nothing of bands or of results in place.
"""

from collections.abc import Mapping

import tvm
from tvm import tirx

from measure.cpu.build import stage_function
from nltsp.codegen.cpu import tir_program
from nltsp.codegen.tir_nodes import Tir, find, raising_unless
from nltsp.ir.dtype import DType
from nltsp.ir.nest import regions
from nltsp.ir.program import Program, TirProgram
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.interface import arguments
from nltsp.runtime.cpu.steps import ARENA, WEIGHTS, Place, Steps
from tuner.session.network.assembly import Kernels
from tuner.session.network.part import Subgraph


def blocks_of(steps: Steps) -> list[Tensor]:
    """The weights and the arena. Neither is empty, for a tensor that is has no address."""
    sizes = {"weights": steps.weights.size, "arena": steps.plan.arena_bytes}
    return [Tensor(name, DType.UINT8, (max(size, 1),)) for name, size in sizes.items()]


def assertion(flag: Tir, message: str) -> Tir:
    """It raises unless the int32 is zero."""
    advised = f"{message}. Check the integers among the inputs."
    return raising_unless(tirx.EQ(flag, 0), "ValueError", advised)


def function_of(
    part: Subgraph, steps: Steps, kernels: Kernels, programs: Mapping[str, Program], builder: Tir
) -> Tir:
    """It takes the inputs, the weights, the outputs and the arena. Its kernels go to `builder`."""
    plan = steps.plan
    tensors = [*blocks_of(steps), *plan.inputs, *plan.outputs]
    params = [
        tirx.decl_buffer(t.shape, t.dtype, f"a{at}", data_alignment=t.item_bytes, layout=None)
        for at, t in enumerate(tensors)
    ]
    flat = [
        tirx.decl_buffer([tirx.IntImm("int64", t.size_bytes)], "uint8", f"b{at}", layout=None)
        for at, t in enumerate(tensors)
    ]

    def address(place: Place) -> Tir:
        offset = tirx.IntImm("int64", place.offset)
        return tirx.address_of(tirx.BufferLoad(flat[place.array], [offset]))

    body = [tirx.DeclBuffer(view, data=p.data) for view, p in zip(flat, params, strict=True)]
    pieces = {
        spec: _pieces(programs[spec], builder) for spec in {k.task.spec: 0 for k in part.layers}
    }
    for layer, step in zip(part.layers, plan.steps, strict=True):
        places = dict(zip(kernels[layer.task.spec][1].run, step.arguments, strict=True))
        for callee, names in pieces[layer.task.spec]:
            call = tvm.ir.Call(
                callee, [address(places[name]) for name in names], ret_ty=tvm.ir.PrimType("int32")
            )
            body.append(tirx.Evaluate(call))
    for message, offset in plan.checks.items():
        lowest = tirx.BufferLoad(flat[ARENA], [tirx.IntImm("int64", offset)])
        body.append(assertion(lowest.astype("int32"), message))
    inputs, outputs = params[2:][: len(plan.inputs)], params[2 + len(plan.inputs) :]
    return tirx.PrimFunc([*inputs, params[WEIGHTS], *outputs, params[ARENA]], tirx.SeqStmt(body))


def _pieces(program: Program, builder: Tir) -> list[tuple[Tir, tuple[str, ...]]]:
    """The functions to call in turn, each with the names of its arguments."""
    if isinstance(program, TirProgram):
        function, interface = tir_program.lower(program, "main")
        found = [(function, interface.run)]
    else:
        found = [
            (stage_function("main", region), tuple(b.name for b in arguments(region)))
            for region in regions(program.body)
        ]
    return [(builder.add_func(_private(each), "nltsp_stage"), names) for each, names in found]


def _private(function: Tir) -> Tir:
    """TVM takes its larger buffers from a workspace, and must be told of which device."""
    body = function.body
    is_serial = all(loop.kind != tirx.ForKind.PARALLEL for loop in find(body, tirx.For))
    if is_serial and find(body, tirx.AllocBuffer):
        # Only a parallel loop keeps it from lifting them above that. One of extent 1 is dropped.
        *work, returning = body.seq
        task = tirx.Var("task", "int32")
        once = tirx.IfThenElse(tirx.EQ(task, 0), tirx.stmt_seq(*work), None)
        body = tirx.SeqStmt([tirx.For(task, 0, 2, tirx.ForKind.PARALLEL, once), returning])
    for key, value in (("device_type", tvm.cpu().dlpack_device_type()), ("device_id", 0)):
        body = tirx.AttrStmt("default", key, tirx.IntImm("int32", value), body)
    # Relax gives every function a symbol, and TVM would then pack this one's arguments.
    attributes = {"tirx.is_scheduled": True, "calling_conv": int(tvm.ir.CallingConv.C_PACKED_FUNC)}
    return function.with_body(body).without_attr("global_symbol").with_attr(attributes)
