"""The backend of `torch.compile` on tensors of a GPU or an NPU."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from nltsp.runtime.package.network import PackagedNetwork
from tests.support.compiling import compiled
from tests.support.packages import in_torch
from tests.support.runs import ROOT
from tuner.importers.aten import original
from tuner.integrations.torch_compile.devices import move_to_the_host
from tuner.integrations.torch_compile.pieces import Pieces, alone

aten = torch.ops.aten
GPU = torch.device("cuda", 0)


@pytest.fixture
def on_the_host(builds, monkeypatch):
    """An NPU's packages take the host's tensors, and leave every layer to torch."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr("tuner.backends.packaging.ascend.KERNEL_CALL_US", 1e6)


def package_calls(function, *inputs):
    watching = mock.patch.object(
        PackagedNetwork, "results", autospec=True, side_effect=PackagedNetwork.results
    )
    with watching as run, torch.no_grad():
        return function(*inputs), run.call_count


def test_weights_that_change_are_followed_with_no_new_build(on_the_host):
    module = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU()).eval()
    fast, x = compiled(module, target="ascend"), torch.randn(5, 8)
    package_calls(fast, x)
    for _ in range(2):
        module[0].weight.data.mul_(-2)
        module[1].running_var.add_(1)
        y, calls = package_calls(fast, x)
        assert calls == 1
        torch.testing.assert_close(y, module(x))
    assert "launches" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_frozen_weights_are_packed_and_sizes_may_vary(on_the_host):
    module = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 16), nn.GELU()).eval()
    fast = compiled(module, dynamic=True, target="ascend", freeze=True)
    package_calls(fast, torch.randint(9, (3, 5)))
    y, calls = package_calls(fast, ids := torch.randint(9, (4, 70)))
    assert calls == 1
    torch.testing.assert_close(y, module(ids))
    with pytest.raises(IndexError), torch.no_grad():
        fast(ids + 9)


def test_a_graph_that_needs_gradients_or_lies_elsewhere_is_left(on_the_host, monkeypatch, caplog):
    module, x = nn.Linear(8, 16), torch.randn(5, 8)
    assert compiled(module, target="ascend")(x).requires_grad
    assert "needs gradients on a device" in caplog.text
    monkeypatch.delenv("TRITON_INTERPRET")
    assert package_calls(compiled(lambda x: x.exp() + 1, target="ascend"), x)[1] == 0
    assert "its tensors are on cpu, and the target is ascend" in caplog.text


def as_cuda_traces_it(q, k, v, bias, image, scale, centre):
    fewer = (aten.slice(each, 1, 0, 2) for each in (k, v))
    flash = aten._scaled_dot_product_flash_attention(q, *fewer, 0.0, True, scale=0.3)[0]
    masked = aten._scaled_dot_product_efficient_attention(q, k, v, bias, False)[0]
    normed = aten.cudnn_batch_norm(image, scale, centre, centre, scale, False, 0.1, 1e-3)[0]
    return flash + masked + torch.arange(8, device=q.device), normed


def test_a_gpus_own_operators_are_read_as_one_piece():
    shapes = [(2, 4, 8, 8)] * 4 + [(2, 3, 4, 4), (3,), (3,)]
    q, k, v, bias, image, scale, centre = inputs = [torch.rand(shape) for shape in shapes]
    with FakeTensorMode():
        fakes = [torch.empty(shape, device=GPU) for shape in shapes]
    traced = make_fx(as_cuda_traces_it, tracing_mode="fake")(*fakes)
    traced.graph.eliminate_dead_code()
    pieces = Pieces(traced, (), GPU)
    (piece,) = pieces.found
    assert not pieces.left and not Pieces(traced, (), torch.device("cuda", 1)).found

    module, given = alone(piece, dict.fromkeys([*piece.inputs, *piece.outputs]))
    move_to_the_host(module.graph)
    module.recompile()
    arrays = tuple(x.numpy() for x in inputs)
    names = {node.name: node for node in given[: len(inputs)]}
    read = original(module, names, dict.fromkeys(given[len(inputs) :], torch.arange(8)), arrays)
    attend = nn.functional.scaled_dot_product_attention
    flash = attend(q, k[:, :2], v[:, :2], is_causal=True, scale=0.3, enable_gqa=True)
    right = {
        q.shape: flash + attend(q, k, v, bias) + torch.arange(8),
        image.shape: nn.functional.batch_norm(image, centre, scale, scale, centre, eps=1e-3),
    }
    for result in (*in_torch(read.graph)(*arrays), *read.run(*arrays)):
        torch.testing.assert_close(torch.from_numpy(result), right[result.shape])


ON_AN_NPU = """
import torch, pretended_graphs
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from tuner.backends.packaging import ascend
from tuner.integrations.torch_compile import compiled, racing, tracing

def traced(graph, inputs):
    # Dynamo and the tracer take no pretended tensors, so they get fake ones of the same device.
    with _disable_current_modes():
        with FakeTensorMode():
            fakes = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in inputs]
        return tracing._traced(graph, fakes, lambda function: function)

def won(ours, eager):
    ours(), ours(), eager()
    return ""

compiled.traced, racing.loss, ascend.OPERATOR_CALL_US = traced, won, 1e6
torch.npu.get_rng_state, torch.npu.set_rng_state = lambda device: None, lambda state, device: None
graph = torch.fx.symbolic_trace(lambda x, w: ((x @ w).tanh().cumsum(1).softmax(1),))
[*graph.graph.nodes][1].meta["tensor_dict"] = {"_dynamo_static_input_type": "guarded"}
x, w = torch.randn(5, 32), torch.randn(32, 16)
given = x.npu(), w.npu()
with torch.no_grad():
    fast = compiled.backend(graph, given, options={"trials": 0, "out": "run", "store": None})
    (first,), replays = fast(*given), pretended_graphs.state.replays
    given[1].mul_(-0.5)
    (second,) = fast(*given)
assert first.device == second.device == given[0].device
assert pretended_graphs.state.replays == replays + 1
torch.testing.assert_close(first.cpu(), graph(x, w)[0], rtol=1e-4, atol=1e-5)
torch.testing.assert_close(second.cpu(), graph(x, w * -0.5)[0], rtol=1e-4, atol=1e-5)
"""


@pytest.mark.slow
def test_on_an_npu_a_graph_is_replayed_on_the_weights_as_they_are(npu_machine, ascend_tools):
    stand_in = Path("stand_in").absolute()
    shutil.copytree(ROOT / "tests/support/stand_in", stand_in, ignore=lambda *_: ["tvm.py"])
    Path("script.py").write_text(f"import sys\nsys.path.insert(0, {str(stand_in)!r})\n{ON_AN_NPU}")
    path = os.pathsep.join(map(str, [ascend_tools.folder, ROOT, sysconfig.get_path("purelib")]))
    variables = os.environ | {"PYTHONPATH": path, "STAND_IN_LOG": "log.txt"}
    done = subprocess.run(
        [sys.executable, "script.py"], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
