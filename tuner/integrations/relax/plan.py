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
from nltsp.runtime.plan import Call, Check, Place, Plan, arrays_of, sizes_of
from nltsp.runtime.planning import plan_of
from tuner.integrations.relax.sizes import CallSizes, parameter, where
from tuner.session.network.assembly import Programs
from tuner.session.network.part import Subgraph


def assertion(flag: Tir, check: Check) -> Tir:
    """A TIR statement that raises the check's message unless the flag is zero."""
    return raising_unless(tirx.EQ(flag, 0), "ValueError", check.message)


class PlanFunction:
    """A function of the first so many `inputs`, the weights, any sizes, the outputs and the arena.

    Its statements are added to `body`. Each array is a multiple of `alignment` into memory.
    """

    def __init__(self, plan: Plan, inputs: int, alignment: int = 1) -> None:
        self.plan = plan = replace(plan, inputs=plan.inputs[:inputs])
        # A block is padded to a byte if it is empty, because each needs an address.
        weights, self.arena = (replace(t, shape=(greatest(t.size, 1),)) for t in plan.own)
        self._params, self._flat, self.body = list[Tir](), dict[str, Tir](), list[Tir]()
        for at, t in enumerate([*plan.inputs, weights, *plan.outputs, self.arena]):
            self._params.append(param := parameter(replace(t, name=f"a{at}"), alignment))
            size = expression(t.size_bytes)
            self._flat[t.name] = tirx.decl_buffer([size], "uint8", f"b{at}", layout=None)
            self.body.append(tirx.DeclBuffer(self._flat[t.name], data=param.data))

    def byte_at(self, place: Place) -> Tir:
        return tirx.BufferLoad(self._flat[place.array], [expression(place.offset)])

    def address_of(self, place: Place) -> Tir:
        return tirx.address_of(self.byte_at(place))

    def finished(self, sizes: CallSizes) -> Tir:
        count, body = len(self.plan.inputs) + 1, tirx.stmt_seq(*self.body)
        ends = self._params[:count], self.plan.ranges.names, self._params[count:]
        return sizes.function(*ends, body).with_attr("tirx.is_scheduled", True)


def calls_on_the_cpu(
    function: PlanFunction, part: Subgraph, programs: Programs, builder: Tir
) -> list[Tir]:
    """The statements of a plan's calls and checks. Their kernels are added to `builder`."""
    plan, body = function.plan, []
    called = [each.program for layer in part.layers for each in programs[layer.task.spec]]
    stages = {program: _stages(program, builder) for program in dict.fromkeys(called)}
    for program, whole in zip(called, plan.calls, strict=True):
        (callees, calls), own = stages[program], []
        values = dict(zip(sizes_of(calls), whole.sizes, strict=True))
        places = dict(zip(arrays_of(calls), whole.arguments, strict=True))
        for callee, call in zip(callees, calls, strict=True):
            given = [*map(function.address_of, call.at(places).arguments)]
            given += [expression(values[size]) for size in call.sizes]
            own.append(tirx.Evaluate(tvm.ir.Call(callee, given, ret_ty=tvm.ir.PrimType("int32"))))
        body.append(where(whole.when, tirx.stmt_seq(*own)))
    flags = (function.byte_at(check.place).astype("int32") for check in plan.checks)
    return [*body, *map(assertion, flags, plan.checks)]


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
