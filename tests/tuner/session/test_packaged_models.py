"""Whole models through their packages, in the vendor's interpreter and in Triton's."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import tuner
from nltsp.codegen.triton.nvidia.source import is_triton
from nltsp.runtime.package.contents import LAYERS, PackageContents, file_of
from tests.support.packages import in_a_stand_in
from tuner.backends.gpu.backend import GpuBackend

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


class Qwen2Layer(nn.Module):
    """One decoder layer, with the tables of its rotary embedding as inputs."""

    ranges, sizes = "x=1..3,2..40,64", ((1, 2), (2, 19), (1, 70))

    def __init__(self):
        super().__init__()
        from transformers.models.qwen2 import modeling_qwen2 as qwen2

        config = qwen2.Qwen2Config(**SIZES, num_key_value_heads=2, attn_implementation="sdpa")
        self.layer = qwen2.Qwen2DecoderLayer(config, 0)

    def forward(self, x, cos, sin):
        return self.layer(x, position_embeddings=(cos, sin))

    def inputs(self, batch, length):
        angles = (torch.arange(length)[:, None] * 0.6 ** torch.arange(8)).repeat(1, 1, 2)
        return torch.randn(batch, length, 64), angles.cos(), angles.sin()

    def dimensions(self):
        length = Dim("length", max=128)
        return {0: Dim("batch", max=64), 1: length}, {1: length}, {1: length}


class Bert(nn.Module):
    """The embeddings and one layer."""

    ranges, sizes = "input_ids=1..3,2..40", Qwen2Layer.sizes

    def __init__(self):
        super().__init__()
        from transformers import BertConfig, BertModel

        config = BertConfig(**SIZES, num_hidden_layers=1, initializer_range=0.15)
        self.model = BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).last_hidden_state

    def inputs(self, batch, length):
        mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
        return torch.randint(50, (batch, length)), mask.long()

    def dimensions(self):
        return ({0: Dim("batch", max=64), 1: Dim("length", max=128)},) * 2


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.main = nn.Sequential(
            *normed(before, after, 3, stride), nn.ReLU(), *normed(after, after, 3)
        )
        self.side = nn.Sequential(*normed(before, after, 1, stride) if stride > 1 else ())

    def forward(self, x):
        return (self.main(x) + self.side(x)).relu()


def normed(before, after, size, stride=1):
    norm = nn.BatchNorm2d(after)
    for tensor in (norm.weight, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    for tensor in (norm.bias, norm.running_mean):
        nn.init.normal_(tensor, 0, 0.1)
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), norm


class ResNet18(nn.Sequential):
    ranges, sizes = "input=1..2,3,33..40,33..40", ((1, 33), (2, 36), (1, 47))

    def __init__(self):
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        super().__init__(
            *normed(3, 64, 7, 2),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            *map(Block, widths, widths[1:]),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(512, 1000),
        )

    def inputs(self, batch, side):
        return (torch.randn(batch, 3, side, side),)

    def dimensions(self):
        side = Dim("side", min=33, max=256)
        return ({0: Dim("batch", max=64), 2: side, 3: side},)


@pytest.fixture(params=["ascend", "cuda:sm_90"])
def target(request, monkeypatch):
    """Every task keeps its kernel, and on a GPU takes one in Triton where there is one."""

    def triton_first(*arguments, sketches=GpuBackend.sketches):
        every = [*sketches(*arguments)]
        return [each for each in every if is_triton(each.default.program)] or every

    if request.param == "ascend":
        request.getfixturevalue("ascend_tools")
        monkeypatch.setattr("tuner.backends.packaging.ascend.OPERATOR_CALL_US", 1e6)
    else:
        request.getfixturevalue("opencl")
        request.getfixturevalue("gpu_compiler")("sm_90")
        request.getfixturevalue("with_triton")
        # With no GPU, only this brings float32 to Triton. The package then runs with TF32 off.
        monkeypatch.setattr("nltsp.runtime.gpu.tf32.is_allowed", lambda setting: True)
        monkeypatch.setattr(GpuBackend, "sketches", triton_first)
    return request.param


@pytest.mark.parametrize("model_class", [Qwen2Layer, Bert, ResNet18])
def test_one_tuning_gives_eagers_outputs_at_several_sizes(model_class, target):
    torch.manual_seed(0)
    model = model_class().eval()
    example = model.inputs(2, 37)
    program = torch.export.export(model, example, dynamic_shapes=model.dimensions())
    torch.export.save(program, "net.pt2")
    tuner.autotune("net.pt2", target, input_shape=model.ranges, trials=0, out="run", store=None)

    tasks = json.loads(Path("run/tasks.json").read_text())["tasks"]
    files = {*map(file_of, PackageContents.read(Path("run/tuned_network")).plan.calls)}
    assert [task for task in tasks if "left_to_torch" in task] == [] and LAYERS not in files
    assert any(name.endswith(".py") for name in files)
    with in_a_stand_in("run") as network, torch.no_grad():
        for sizes in model.sizes:
            inputs = model.inputs(*sizes)
            (ours,), right = network(*(x.numpy() for x in inputs)), model(*inputs).numpy()
            np.testing.assert_allclose(ours, right, 0, 2e-4 * np.abs(right).max())
