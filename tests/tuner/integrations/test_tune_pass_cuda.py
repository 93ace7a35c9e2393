"""`TunePass` for CUDA gives a module that TVM compiles, whose launches give the right values."""

import ctypes
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from tvm import relax, tirx

import tuner
from nltsp.codegen.tir_sizes import expression
from nltsp.runtime.package.contents import function_of
from tests.support.runs import normal
from tuner.backends.packaging.workers import GpuStandInHost

pytestmark = pytest.mark.usefixtures("compiler", "warm_workers")
WEIGHTS = normal(64, 96).astype("f2") / 8


def module_of(rows, function):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([rows, 64], "float16"))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(function(builder.emit, x))
        builder.emit_func_output(result)
    return builder.get()


def layer(emit, x):
    product = emit(relax.op.matmul(x, relax.const(WEIGHTS), out_dtype="float32"))
    return relax.op.nn.softmax(emit(relax.op.nn.relu(product)))


def in_numpy(x):
    powers = np.exp(np.maximum(x.astype("f4") @ WEIGHTS.astype("f4"), 0))
    return powers / powers.sum(1, keepdims=True)


def tuned(module, **options):
    tune = tuner.TunePass("cuda:sm_80", trials=0, out="run", store=None, **options)
    return tune(module), tune.skipped


@pytest.fixture
def through_opencl(opencl, monkeypatch):
    """Each launch becomes a call back into Python, so the module runs on the CPU."""

    host = GpuStandInHost(has_c=True, has_triton=False)

    def launch(call, source, addresses):
        kernel, count = host._built(source)[function_of(call)], len(addresses)

        def run(blocks, *numbers):
            places, lengths, sizes = numbers[:count], numbers[count:][:count], numbers[2 * count :]
            memory = (
                (ctypes.c_uint8 * n).from_address(at.value)
                for at, n in zip(places, lengths, strict=True)
            )
            tensors = [torch.frombuffer(each, dtype=torch.uint8) for each in memory]
            host._launch(kernel, replace(call, sizes=sizes, blocks=blocks), tensors)

        tvm.register_global_func(name := f"launch{id(run)}", run)
        numbers = [call.blocks, *(view.size_bytes for view in call.views), *call.sizes]
        blocks, *rest = (expression(n).astype("int64") for n in numbers)
        return tirx.Evaluate(tirx.call_packed(name, blocks, *addresses, *rest))

    monkeypatch.setattr("tuner.integrations.relax.cuda.launch", launch)


def test_tvm_compiles_the_tuned_kernels_beside_its_own(gpu_compiler):
    def with_a_lookup(emit, x):
        best = emit(relax.op.astype(emit(relax.op.greater(x, relax.const(0, "float16"))), "int64"))
        return relax.op.take(emit(layer(emit, x)), best, axis=0)

    nvcc = gpu_compiler("sm_80").program
    module, skipped = tuned(module_of(40, with_a_lookup))
    assert len(skipped) == 1 and "relax.take" in skipped[0]
    built = tvm.compile(module, tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm"))
    (device,) = built.mod.imports[0].imports
    source = device.inspect_source("cuda")
    assert re.search(r"void .*take_kernel", source) and "MMA(" in source

    Path("all.cu").write_text(source)
    subprocess.run([nvcc, "-arch=sm_80", "-ptx", "all.cu"], check=True)
    assert "mma.sync" in Path("all.ptx").read_text()


@pytest.mark.parametrize("rows", [40, "n"])
@pytest.mark.sweep
def test_the_launches_give_the_originals_values(rows, through_opencl):
    size, shapes = (tirx.Var("n", "int64"), "n=1..64") if rows == "n" else (rows, None)
    module, skipped = tuned(module_of(size, layer), input_shape=shapes)
    assert not skipped and "matmul(" not in module["main"].script()
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    for count in (1, 40, 77) if rows == "n" else (40,):
        x = normal(count, 64).astype("f2")
        np.testing.assert_allclose(main(tvm.runtime.tensor(x)).numpy(), in_numpy(x), 1e-3)
