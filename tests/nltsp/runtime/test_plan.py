"""One plan describes an operator or a network on any device, and each stored form gives it back."""

import ctypes
import json
from pathlib import Path

import numpy as np
import pytest

import tuner
from measure.cpu.build import CpuBuilder
from measure.gpu.source import gpu_source
from nltsp.codegen.triton.source import launches, plan_with
from nltsp.ir.chips.cpu import cpu_target
from nltsp.ir.dtype import DType
from nltsp.ir.nest import Nest, Store
from nltsp.ir.values.nodes import Buffer, apply
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.handle import Handle
from nltsp.runtime.cpu.library import Library
from nltsp.runtime.cpu.linking import linked
from nltsp.runtime.cpu.toolchain import MAX_SPREAD, Runtime
from nltsp.runtime.gpu.launches import plan_in
from nltsp.runtime.plan import Call, Place, arrays_of
from nltsp.runtime.planning import plan_of
from tests.support.networks import model_of, saved
from tests.support.programs import space_of
from tests.support.runs import SAMPLES, normal
from tuner.artifacts.network_files import read_description
from tuner.artifacts.stored_plan import StoredPlan
from tuner.backends.exported import Interface
from tuner.backends.targets import resolve_target

ATTENTION = "attention:b=2,m=32,n=32,d=32"


def test_a_call_moves_into_a_larger_plan_with_its_offsets():
    call = Call("f", (Place("a", 8), Place("b")))
    moved = call.at({"a": Place("arena", 64), "b": Place("y")})
    assert moved == Call("f", (Place("arena", 72), Place("y")))


def test_an_operator_is_linked_into_one_call_that_the_manifest_gives_back():
    plan = plan_of(space_of("matmul:m=64,n=64,k=64").default.program)
    whole = linked(plan)
    assert plan.weights and (len(whole.setup), len(whole.calls)) == (1, 1)
    assert {*arrays_of(whole.setup + whole.calls)} == {tensor.name for tensor in plan.arrays}
    assert Interface.of(whole).plan(plan.inputs, plan.outputs) == whole


@pytest.mark.parametrize("kind", ["cuda", "ascend"])
def test_an_accelerator_launches_the_calls_of_the_programs_plan(kind):
    space = space_of("matmul:m=16,n=16,k=65536", target := resolve_target(kind))
    programs = [sketch.default.program for sketch in space.sketches]
    plan = plan_of(program := max(programs, key=lambda each: len(each.body)))
    if kind == "cuda":
        printed = plan_in(gpu_source(program, space.workload.problem, target))
    else:
        printed = plan_with(launches(program, target))
    assert len(plan.calls) > 1 and printed.scratch == plan.scratch != ()
    assert [call.arguments for call in printed.calls] == [call.arguments for call in plan.calls]


@pytest.mark.parametrize("sample", ["network-1", "network-2"])
def test_a_stored_network_is_written_as_it_was_read(sample):
    description = read_description(SAMPLES / sample)
    assert StoredPlan.of(description.plan.plan(description.weights_bytes)) == description.plan


@pytest.mark.parametrize("arrays", [2, 8, 9, MAX_SPREAD, MAX_SPREAD + 1])
def test_a_trial_may_take_any_number_of_arrays(arrays, compiler, tmp_path):
    *inputs, output = (Buffer.of(f"x{at}", DType.FLOAT32, 1) for at in range(arrays))
    total = inputs[0].at(0)
    for each in inputs[1:]:
        total = apply("add", total, each.at(0))
    program = Nest(tuple(inputs), (output,), (), (Store(output.at(0), total),))
    runtime, path = Runtime.compile(tmp_path), tmp_path / "trial.so"
    plan = CpuBuilder(cpu_target().chip, runtime, tmp_path).build(program, path, final=False)
    call = Callee(Library(Handle(path), plan, Handle(runtime.library))).unbound()
    values = np.arange(1, arrays, dtype="f4")
    assert call(*values[:, None]) == values.sum()


def test_a_network_runs_as_its_file_says_whatever_its_arrays_are_named(compiler, warm_workers):
    body = (
        "(float[4,6] arena) => (float[4,5] weights) { a = MatMul(arena, w) weights = Softmax(a) }"
    )
    tuner.autotune(saved(model_of(body, w=(6, 5))), trials=0, out="run", store=None)
    x, y = normal(4, 6), np.empty((4, 5), "f4")
    powers = np.exp(x @ normal(6, 5) / 4)
    right = powers / powers.sum(1, keepdims=True)
    np.testing.assert_allclose(tuner.load("run")(x), right, atol=1e-5)

    # From here on it is called as docs/formats.md tells a C program to.
    plan = json.loads(Path("run/network.json").read_text())["plan"]
    arrays = np.fromfile("run/weights.bin", "u1"), np.empty(plan["arena_bytes"], "u1"), x, y
    handle = Handle.of(Path("run/network.so").read_bytes())
    for step in plan["steps"]:
        addresses = [arrays[number].ctypes.data + offset for number, offset in step["arguments"]]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        handle.function(f"nltsp_run_{step['kernel']}", 1)(pointers)
    np.testing.assert_allclose(y, right, atol=1e-5)
