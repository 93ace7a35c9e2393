"""The tuner inside a Relax pipeline."""

import numpy as np
import pytest
import tvm
from tvm import relax

import tuner
from measure.cpu.device import CpuDevice
from nltsp import InputError
from tests.support.runs import normal

pytestmark = pytest.mark.usefixtures("warm_workers")

OPTIONS = {"trials": 2, "out": "run", "store": None}


def relax_module():
    """`main` has a part of fixed shapes, and one whose shape is symbolic."""
    builder, rows = relax.BlockBuilder(), tvm.tirx.Var("rows", "int64")
    x, z = (
        relax.Var(n, relax.TensorType(s, "float32")) for n, s in [("x", (4, 6)), ("z", (rows,))]
    )
    with builder.function("main", [x, z]):
        with builder.dataflow():
            product = builder.emit(relax.op.matmul(x, relax.const(normal(6, 6))))
            y = builder.emit(relax.op.nn.relu(product))
            results = builder.emit_output((y, builder.emit(relax.op.exp(z), "grown")))
        builder.emit_func_output(results)
    return builder.get()


def test_the_pass_keeps_signatures_lists_the_rest_and_applies_stored_records(compiler, monkeypatch):
    module, x, z = relax_module(), normal(4, 6), normal(7)
    tuning = tuner.TunePass(**OPTIONS | {"store": "store"})
    tuned = tuning(module)
    tvm.ir.assert_structural_equal(tuned["main"].ty, module["main"].ty)
    assert "R.matmul" not in tuned.script() and "nltsp_matmul" in tuned.script()
    assert len(tuning.skipped) == 1 and "grown in main (relax.exp)" in tuning.skipped[0]
    monkeypatch.setattr(CpuDevice, "measure", None)
    applied = tvm.transform.Sequential([tuner.TunePass(trials=0, store="store")])(module)
    tvm.ir.assert_structural_equal(applied, tuned)
    machine = relax.VirtualMachine(tvm.compile(applied, "llvm"), tvm.cpu())
    y, grown = machine["main"](*map(tvm.runtime.tensor, (x, z)))
    np.testing.assert_allclose(y.numpy(), np.maximum(x @ normal(6, 6), 0), atol=1e-5)
    np.testing.assert_allclose(grown.numpy(), np.exp(z), rtol=1e-5)


def test_the_pass_refuses_another_target():
    with pytest.raises(InputError, match="for the CPU and for CUDA"):
        tuner.TunePass("ascend")
