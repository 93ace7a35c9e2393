"""Write a part's whole plan as one TIR function, with the arena as its last output.

Relax's own memory planner does not serve, because it has no offsets, and so can express neither
bands nor results in place.
"""

from dataclasses import replace

import tvm
from tvm import tirx

from measure.cpu.build import stage_function
from nltsp.codegen.cpu import tir_program
from nltsp.codegen.tir_nodes import Tir, find, raising_unless
from nltsp.codegen.tir_sizes import expression
from nltsp.ir.nest import regions
from nltsp.ir.program import Program, TirProgram
from nltsp.ir.sizes import greatest
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.plan import Call, Check, Place, Plan, arrays_of, sizes_of
from nltsp.runtime.planning import plan_of
from tuner.integrations.relax.sizes import CallSizes, parameter, where
from tuner.session.network.assembly import Programs


def blocks_of(plan: Plan) -> list[Tensor]:
    """The weights and the arena, padded to a byte if empty, because each needs an address."""
    return [replace(tensor, shape=(greatest(tensor.size, 1),)) for tensor in plan.own]


def assertion(flag: Tir, check: Check) -> Tir:
    """A TIR statement that raises the check's message unless the flag is zero."""
    return raising_unless(tirx.EQ(flag, 0), "ValueError", check.message)


def function_of(sizes: CallSizes, plan: Plan, programs: Programs, builder: Tir) -> Tir:
    """The plan as a function of the inputs, the weights, any sizes, the outputs and the arena.

    The kernels that it calls are added to `builder`.
    """
    weights, arena = blocks_of(plan)
    params, flat, body = [], {}, []
    for at, t in enumerate([*plan.inputs, weights, *plan.outputs, arena]):
        param = parameter(replace(t, name=f"a{at}"))
        size = expression(t.size_bytes)
        flat[t.name] = tirx.decl_buffer([size], "uint8", f"b{at}", layout=None)
        params.append(param)
        body.append(tirx.DeclBuffer(flat[t.name], data=param.data))

    def byte_at(place: Place) -> Tir:
        return tirx.BufferLoad(flat[place.array], [expression(place.offset)])

    called = [each.program for layer in sizes.part.layers for each in programs[layer.task.spec]]
    stages = {program: _stages(program, builder) for program in dict.fromkeys(called)}
    for program, whole in zip(called, plan.calls, strict=True):
        (callees, calls), own = stages[program], []
        values = dict(zip(sizes_of(calls), whole.sizes, strict=True))
        places = dict(zip(arrays_of(calls), whole.arguments, strict=True))
        for callee, call in zip(callees, calls, strict=True):
            given = [tirx.address_of(byte_at(place)) for place in call.at(places).arguments]
            given += [expression(values[size]) for size in call.sizes]
            own.append(tirx.Evaluate(tvm.ir.Call(callee, given, ret_ty=tvm.ir.PrimType("int32"))))
        body.append(where(whole.when, tirx.stmt_seq(*own)))
    body += [assertion(byte_at(check.place).astype("int32"), check) for check in plan.checks]
    count = len(plan.inputs) + 1
    return sizes.function(params[:count], plan.ranges.names, params[count:], tirx.stmt_seq(*body))


def _stages(program: Program, builder: Tir) -> tuple[list[Tir], tuple[Call, ...]]:
    """The program's functions, added to `builder`, and its plan's call of each."""
    if isinstance(program, TirProgram):
        function, plan = tir_program.lower(program, "main")
        functions = [function]
    else:
        functions = [stage_function("main", region, True) for region in regions(program.body)]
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
