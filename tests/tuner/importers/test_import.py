"""Networks' files become layers that compute what the original does, or are refused by name."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from nltsp import InputError
from tests.support.networks import (
    assert_layers_are_right,
    model_of,
    part_of,
    residual_block,
    saved,
)
from tuner.importers.shapes import parse_shapes
from tuner.session.network.part import workloads_of

IMAGE = "(float[1,8,6,6] x) => (float[] y)"


def test_batch_norms_and_residuals_are_fused():
    part = part_of(saved(residual_block()), "batch=1")
    assert_layers_are_right(part)
    assert [layer.label for layer in part.layers if layer.label != "row"] == ["a", "d", "f"]


def test_one_layout_runs_through_and_equal_layers_share_a_task():
    steps = zip("xabc", "abcy", strict=True)
    body = " ".join(f"{y}0 = Conv<pads=[1,1,1,1]>({x}, w) {y} = Relu({y}0)" for x, y in steps)
    part = part_of(saved(model_of(f"{IMAGE} {{ {body} }}", w=(8, 8, 3, 3))))
    assert_layers_are_right(part)
    (convolution, count), *_ = workloads_of([part])
    assert count >= 2 and len(part.layers) <= 5
    assert [tensor.shape for tensor in convolution.problem.inputs] == [(6, 6, 8), (3, 3, 8, 8)]


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Conv<group=2, strides=[2,1], dilations=[1,2]>(x, w)", {"w": (6, 4, 3, 2)}),
        ('y = Conv<group=8, auto_pad="SAME_UPPER", strides=[2,2]>(x, w)', {"w": (8, 1, 3, 3)}),
        ("y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)", {"w": (8, 4, 4, 4)}),
        ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)", {}),
        ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", {}),
        ("a = Conv(x, w) b = Relu(a) y = Concat<axis=1>(x, b)", {"w": (4, 8, 1, 1)}),
        ("a, b = Split<axis=1>(x) c = Sigmoid(b) y = Mul(a, c)", {}),
        ('y = Resize<mode="nearest">(x, "", s)', {"s": [1.0, 1, 2, 2]}),
        ('y = Resize<mode="linear">(x, "", s)', {"s": [1.0, 1, 2, 2]}),
        ('y = Pad<mode="reflect">(x, p)', {"p": [0, 0, 1, 2, 0, 0, 2, 1]}),
        ("y = InstanceNormalization(x, s, s)", {"s": (8,)}),
        ("a = LayerNormalization(x, s, s) y = LogSoftmax<axis=1>(a)", {"s": (6,)}),
        ("a = Transpose<perm=[0,1,3,2]>(x) b = MatMul(x, a) y = Softmax(b)", {}),
        (
            "a = Flatten<axis=2>(x) y = Gemm<transB=1, alpha=0.5>(a, w, b)",
            {"w": (5, 36), "b": (5,)},
        ),
        ("y = Slice(x, a, b, c, d)", {"a": [-1], "b": [0], "c": [3], "d": [-2]}),
        ("s = Shape(x) a = ConstantOfShape(s) b = Less(x, a) y = Where(b, a, x)", {}),
        ("a = ArgMax<axis=1>(x) y = Cast<to=1>(a)", {}),
        ("a = Gather<axis=1>(x, i) y = CumSum(a, axis)", {"i": [[3, -1]], "axis": 3}),
        ("a = HardSwish(x) b = PRelu(a, s) y = DepthToSpace<blocksize=2>(b)", {"s": (8, 1, 1)}),
        ("y = Identity(x)", {}),
    ],
)
def test_onnx_operators(body, weights):
    assert_layers_are_right(part_of(saved(model_of(f"{IMAGE} {{ {body} }}", **weights))))


def test_a_window_larger_than_the_map_takes_no_padding():
    body = "y = AveragePool<kernel_shape=[900,900], strides=[900,900], ceil_mode=1>(x)"
    part = part_of(saved(model_of(f"{IMAGE} {{ {body} }}", 19)))
    assert_layers_are_right(part)
    assert [layer.task.label for layer in part.layers] == ["reduce 8 over 6×6"]


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "a = Clip<min=0.0, max=0.5>(x) y = Softmax<axis=2>(a)"),
        (9, "a = Slice<starts=[1], ends=[4], axes=[2]>(x) y = Pad<pads=[0,0,1,1,0,0,1,1]>(a)"),
        (11, "a = ReduceSum<axes=[1], keepdims=0>(x) y = Unsqueeze<axes=[0]>(a)"),
        (23, "a = Gelu(x) y = ReduceMean(a)"),
    ],
)
def test_old_and_new_opsets(opset, body):
    assert_layers_are_right(part_of(saved(model_of(f"{IMAGE} {{ {body} }}", opset))))


def test_external_data_is_read_and_its_loss_is_named():
    Path("a folder").mkdir()
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    path = saved(residual_block(), "a folder/net.onnx", **options)
    assert_layers_are_right(part_of(path, "batch=2"))
    data = path.with_name("net.data")
    Path("links").mkdir()
    for each in (path, data):
        Path("links", each.name).symlink_to(each.absolute())
    assert_layers_are_right(part_of("links/net.onnx", "batch=2"))
    Path("links/net.onnx").unlink()
    Path("links/net.onnx").hardlink_to(path)
    with pytest.raises(InputError, match="outside the model's folder"):
        part_of("links/net.onnx", "batch=2")
    for damage in (lambda: data.write_bytes(data.read_bytes()[:900]), data.unlink):
        damage()
        with pytest.raises(InputError, match="external data"):
            part_of(path, "batch=2")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[: len(raw) // 2], "is truncated"),
        (lambda raw: b"", "is truncated"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(damage, message):
    Path("net.onnx").write_bytes(damage(residual_block().SerializeToString()))
    with pytest.raises(InputError, match=message):
        part_of("net.onnx", "batch=1")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = my.Swirl(x)", r"my\.Swirl"),
        ("y = Det(x)", "Det"),
        ("y = RandomNormalLike(x)", "RandomNormalLike"),
        ("spots = NonZero(x) y = Cast<to=1>(spots)", "NonZero 'spots': the shape .* depends on"),
    ],
)
def test_an_unsupported_operator_is_named(body, message):
    with pytest.raises(InputError, match=message):
        part_of(saved(model_of(f"{IMAGE} {{ {body} }}")))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, r"dimension 0 of the input 'image' is symbolic \(batch\).*--input-shape"),
        ("bach=1", "unknown input or dimension 'bach'"),
        ("image=1,3,6,6", "does not fit"),
        ("image=2,8,6,6 token=3", "does not fit"),
        ("batch=-1", "is impossible"),
    ],
)
def test_a_symbolic_dimension_must_be_fixed(given, message):
    with pytest.raises(InputError, match=message):
        part_of(saved(residual_block()), given)


@pytest.mark.parametrize(
    "text", ["x=1,3,8;n=2", "x = [1, 3, 8], n = 2", ["x=1x3x8", "n=2"], {"x": (1, 3, 8), "n": 2}]
)
def test_shapes_as_people_type_them(text):
    assert parse_shapes(text) == {"x": (1, 3, 8), "n": (2,)}


def test_an_old_file_lists_its_weights_as_inputs():
    model = model_of(
        "(float[2,4] x, float[4,3] w) => (float[2,3] y) { y = MatMul(x, w) }", w=(4, 3)
    )
    model.ir_version = 3
    onnx.checker.check_model(model)
    assert [tensor.name for tensor in part_of(saved(model)).inputs.values()] == ["x"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        )
        self.stem[1].running_mean.normal_()
        self.words, self.layer = nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, image, tokens):
        patches = nn.functional.max_pool2d(self.stem(image), 2).flatten(2).permute(2, 0, 1)
        mixed = self.layer(torch.cat([self.words(tokens)[None], patches]))
        return {"first": mixed[0], "best": mixed.argmax(0)}


def test_an_exported_program_with_a_symbolic_batch():
    batch, inputs = {0: torch.export.Dim.DYNAMIC}, (torch.randn(2, 3, 8, 8), torch.tensor([1, 7]))
    program = torch.export.export(Mixed().eval(), inputs, dynamic_shapes=(batch, batch))
    torch.export.save(program, "net.pt2")
    with pytest.raises(InputError, match="dimension 0 of the input 'image' is symbolic"):
        part_of("net.pt2")
    part = part_of("net.pt2", "image=3,3,8,8")
    assert_layers_are_right(part)
    assert part.expected[1].dtype == np.int64
    Path("net.pt2").write_bytes(Path("net.pt2").read_bytes()[:-500])
    with pytest.raises(InputError, match="is truncated"):
        part_of("net.pt2")


class Precise(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.dense = nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, 2), nn.Linear(10, 3)

    def forward(self, x, rows):
        return self.dense(self.up(x))[:, rows], None, x.shape[0]


def test_float64_negative_indices_and_outputs_that_are_no_tensors():
    inputs = torch.randn(1, 4, 5).double(), torch.tensor([1, -1])
    torch.export.save(torch.export.export(Precise().double(), inputs), "net.pt2")
    assert_layers_are_right(part_of("net.pt2"), 1e-12)


def test_layers_have_their_modules_names_and_training_is_refused():
    module, inputs = (
        nn.Sequential(OrderedDict(dense=nn.Linear(5, 4), norm=nn.BatchNorm1d(4))),
        (torch.randn(3, 5),),
    )
    torch.export.save(torch.export.export(module.eval(), inputs), "net.pt2")
    assert [layer.label for layer in part_of("net.pt2").layers] == ["dense"]
    torch.export.save(torch.export.export(module.train(), inputs), "net.pt2")
    with pytest.raises(InputError, match=r"Call eval\(\)"):
        part_of("net.pt2")
