"""Write a part's whole plan as one TIR function, with the arena as its last output.

Relax's own memory planner does not serve, because it has no offsets, and so can express neither
bands nor results in place.
"""

from collections.abc import Mapping
from dataclasses import replace

import tvm
from tvm import tirx

from measure.cpu.build import stage_function
from nltsp.codegen.cpu import tir_program
from nltsp.codegen.tir_nodes import Tir, find, raising_unless
from nltsp.ir.nest import regions
from nltsp.ir.program import Program, TirProgram
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Call, Check, Place, Plan, arrays_of
from nltsp.runtime.planning import plan_of
from tuner.session.network.part import Subgraph


def blocks_of(plan: Plan) -> list[Tensor]:
    """The weights and the arena, padded to a byte if empty, because each needs an address."""
    return [replace(tensor, shape=(max(tensor.size, 1),)) for tensor in plan.own]


def assertion(flag: Tir, check: Check) -> Tir:
    """A TIR statement that raises the check's message unless the flag is zero."""
    return raising_unless(tirx.EQ(flag, 0), "ValueError", check.message)


def function_of(part: Subgraph, plan: Plan, programs: Mapping[str, Program], builder: Tir) -> Tir:
    """The plan as a function of the inputs, the weights, the outputs and the arena.

    The kernels that it calls are added to `builder`.
    """
    weights, arena = blocks_of(plan)
    params, flat, body = [], {}, []
    for at, t in enumerate([*plan.inputs, weights, *plan.outputs, arena]):
        param = tirx.decl_buffer(
            t.shape, t.dtype, f"a{at}", data_alignment=t.item_bytes, layout=None
        )
        size = tirx.IntImm("int64", t.size_bytes)
        flat[t.name] = tirx.decl_buffer([size], "uint8", f"b{at}", layout=None)
        params.append(param)
        body.append(tirx.DeclBuffer(flat[t.name], data=param.data))

    def byte_at(place: Place) -> Tir:
        return tirx.BufferLoad(flat[place.array], [tirx.IntImm("int64", place.offset)])

    specs = dict.fromkeys(layer.task.spec for layer in part.layers)
    stages = {spec: _stages(programs[spec], builder) for spec in specs}
    for layer, whole in zip(part.layers, plan.calls, strict=True):
        callees, calls = stages[layer.task.spec]
        places = dict(zip(arrays_of(calls), whole.arguments, strict=True))
        for callee, call in zip(callees, calls, strict=True):
            given = [tirx.address_of(byte_at(place)) for place in call.at(places).arguments]
            body.append(tirx.Evaluate(tvm.ir.Call(callee, given, ret_ty=tvm.ir.PrimType("int32"))))
    body += [assertion(byte_at(check.place).astype("int32"), check) for check in plan.checks]
    return tirx.PrimFunc(params, tirx.SeqStmt(body))


def _stages(program: Program, builder: Tir) -> tuple[list[Tir], tuple[Call, ...]]:
    """The program's functions, added to `builder`, and its plan's call of each."""
    if isinstance(program, TirProgram):
        function, plan = tir_program.lower(program, "main")
        functions = [function]
    else:
        functions = [stage_function("main", region) for region in regions(program.body)]
        plan = plan_of(program)
    return [builder.add_func(_private(each), "nltsp_stage") for each in functions], plan.calls


def _private(function: Tir) -> Tir:
    """A stage as a private function of the module.

    TVM takes the stage's larger buffers from a workspace, so the stage must name its device.
    """
    body = function.body
    is_serial = all(loop.kind != tirx.ForKind.PARALLEL for loop in find(body, tirx.For))
    if is_serial and find(body, tirx.AllocBuffer):
        # Only a parallel loop keeps TVM from lifting the buffers above the device's attributes.
        # The loop has two iterations, because TVM drops a loop of one.
        *work, returning = body.seq
        task = tirx.Var("task", "int32")
        once = tirx.IfThenElse(tirx.EQ(task, 0), tirx.stmt_seq(*work), None)
        body = tirx.SeqStmt([tirx.For(task, 0, 2, tirx.ForKind.PARALLEL, once), returning])
    for key, value in (("device_type", tvm.cpu().dlpack_device_type()), ("device_id", 0)):
        body = tirx.AttrStmt("default", key, tirx.IntImm("int32", value), body)
    # Relax gives every function a symbol, and TVM would then pack this one's arguments.
    attributes = {"tirx.is_scheduled": True, "calling_conv": int(tvm.ir.CallingConv.C_PACKED_FUNC)}
    return function.with_body(body).without_attr("global_symbol").with_attr(attributes)
