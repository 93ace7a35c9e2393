"""The tuner inside other compilers: `torch.compile`, and a Relax pipeline."""

import numpy as np
import pytest
import torch
import tvm
from torch import nn
from tvm import relax

import tuner
from measure.cpu.device import CpuDevice
from nltsp import InputError
from tests.support.runs import normal, records

pytestmark = pytest.mark.usefixtures("warm_workers")

OPTIONS = {"trials": 2, "out": "run", "store": None}


class WithAnUnknown(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(12, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.second(torch.lgamma(hidden + 1)) + hidden


def test_torch_compile_leaves_what_it_cannot_handle_to_pytorch(compiler, caplog):
    torch.compiler.reset()
    module, x = WithAnUnknown().eval(), torch.randn(4, 12)
    fast = torch.compile(module, backend="nltsp", options=OPTIONS)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), module(x))
        with torch.profiler.profile() as profile:
            fast(x)
        called = {event.name for event in profile.events()}
        assert "aten::lgamma" in called and "aten::addmm" not in called
        assert "eager PyTorch: aten.lgamma" in caplog.text and records("run")
        module.first.weight.mul_(2)
        torch.testing.assert_close(fast(x), module(x))


def test_gradients_through_torch_compile_are_right(compiler):
    torch.compiler.reset()
    module, x = nn.Sequential(nn.Linear(6, 5), nn.Tanh()), torch.randn(3, 6)
    fast = torch.compile(module, backend="nltsp", options=OPTIONS)
    ours, right = (torch.autograd.grad(f(x).sum(), module.parameters()) for f in (fast, module))
    torch.testing.assert_close(ours, right)


def test_weights_that_change_uncounted_are_seen(compiler):
    torch.compiler.reset()
    with torch.inference_mode():
        module, x = (
            nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4)).eval(),
            torch.randn(2, 3, 5),
        )
        fast = torch.compile(module, backend="nltsp", options=OPTIONS)
        fast(torch.zeros_like(x))
        module[1].running_mean.add_(1)
        torch.testing.assert_close(fast(x), module(x))
    assert {record.workload.partition(":")[0] for record in records("run")} <= {
        "layer.matmul",
        "layer.map",
    }


def test_results_have_eagers_types_strides_and_views(compiler):
    def function(pixels):
        y = pixels.t() * 0.5
        return y, y[0], pixels < 2.5

    torch.compiler.reset()
    fast, x = torch.compile(function, backend="nltsp", options=OPTIONS), torch.arange(6).view(2, 3)
    fast(0 * x)
    torch.testing.assert_close(results := fast(x), function(x), check_stride=True)
    assert results[0].data_ptr() == results[1].data_ptr() and records("run")


@pytest.mark.scenario("Measuring alters data")
def test_the_call_that_tunes_answers_as_later_ones_and_changes_its_input_once(compiler):
    def function(x, total):
        scaled = x.mul_(3)
        torch._dynamo.graph_break()
        return total + scaled.sum()

    torch.compiler.reset()
    fast = torch.compile(function, backend="nltsp", options=OPTIONS)
    for _ in range(2):
        x, total = torch.arange(120.0), torch.zeros(1)
        assert fast(x, total).item() == 3 * 7140 and not total.item()
        assert torch.equal(x, 3 * torch.arange(120.0)) and records("run")


def test_an_unknown_option_of_torch_compile_is_named():
    torch.compiler.reset()
    with pytest.raises(Exception, match="unknown option 'tim'"):
        torch.compile(nn.ReLU(), backend="nltsp", options={"tim": 1})(torch.ones(2))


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
    with pytest.raises(InputError, match="for the CPU only"):
        tuner.TunePass("cuda")
