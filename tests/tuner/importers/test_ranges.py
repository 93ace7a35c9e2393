"""A graph that is read with symbolic sizes gives the original's results at each of them."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from nltsp import InputError
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import InputSizes
from tests.support.graphs import in_numpy
from tuner.importers.files import read_network
from tuner.importers.shapes import input_shapes, parse_shapes

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1},
    int64[1] far = {9223372036854775807}, int64[1] five = {5}, int64 first = {0}, int64 unit = {1},
    int64 last = {-1}, int64[4] pads = {0, 2, 0, 3}, float half = {0.5}>"""
OF_MATRICES = {
    "slices": "a = Slice(x, one, far, one) b = Slice(x, zero, five, one) "
    "y = Concat<axis=1>(a, b, x)",
    "reversed": "y = Slice(x, back, zero, one, back)",
    "last": "y = Gather<axis=1>(x, last)",
    "positions": "s = Shape(x) n = Gather(s, unit) r = Range(first, n, unit) f = Cast<to=1>(r) "
    "y = Add(x, f)",
    "scaled": "s = Shape(x) n = Gather(s, unit) f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)",
    "flattened": "s = Shape(x) n = ReduceProd(s) a = Reshape(x, n) y = CumSum(a, first)",
    "halved": "s = Shape(x) f = Cast<to=1>(s) h = Mul(f, half) c = Ceil(h) e = Cast<to=7>(c) "
    "o = Sub(e, e) y = Slice(x, o, e)",
    "square": "t = Transpose(x) p = MatMul(t, x) y = Trilu(p)",
    "reflected": 'y = Pad<mode="edge">(x, pads)',
    "moments": "a = ReduceMean<keepdims=1>(x) b = Softmax(x) c = ArgMax<axis=1>(x) "
    "d = Cast<to=1>(c) y = Sum(a, b, d)",
    "tiled": "s = Shape(x) z = ConstantOfShape(s) t = Add(x, z) y = Tile(t, s)",
    "split": "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, a)",
}
IMAGE = (
    "<float[4] twice = {1, 1, 2, 2}, float[4] more = {1, 1, 1.5, 0.75}, int64[4] to = {1, 2, 7, 9}>"
)
OF_IMAGES = {
    "pooled": "a = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]>(x) "
    'y = MaxPool<kernel_shape=[2, 2], auto_pad="SAME_UPPER", strides=[2, 2]>(a)',
    "ceiled": "y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1>(x)",
    "doubled": "y = Resize(x, , twice)",
    "stretched": 'y = Resize<mode="linear">(x, , more)',
    "fitted": 'y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x,,,to)',
    "back": "a = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x) s = Shape(x) y = Resize(a, , , s)",
}


def saved(text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> {text}'), "m.onnx")
    return "m.onnx"


def read(path, shapes, tmp_path):
    return read_network(tmp_path / path, shapes, None, 0, 1)


def assert_is_right(original, points):
    rng, run = np.random.default_rng(0), in_numpy(original.graph)
    for point in points:
        assert original.graph.ranges.allows(point), original.graph.ranges.requirements
        shapes = [Tensor.of(buffer).at(point).shape for buffer in original.graph.inputs]
        given = [rng.standard_normal(shape, "f4") for shape in shapes]
        for ours, right in zip(run(*given), original.run(*given), strict=True):
            np.testing.assert_allclose(ours, right, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", OF_MATRICES)
def test_onnx_matrices(name, tmp_path):
    path = saved(f"g (float[n, m] x) => (float[] y) {CONSTANTS} {{ {OF_MATRICES[name]} }}")
    points = [{"n": n, "m": m} for n, m in [(1, 2), (3, 4), (2, 7), (9, 21)]]
    assert_is_right(read(path, "n=1..4,m=2..16", tmp_path), points)


@pytest.mark.parametrize("name", OF_IMAGES)
def test_onnx_images(name, tmp_path):
    path = saved(f"g (float[1, 2, h, w] x) => (float[] y) {IMAGE} {{ {OF_IMAGES[name]} }}")
    points = [{"h": h, "w": w} for h, w in [(4, 4), (5, 8), (11, 7), (30, 23)]]
    assert_is_right(read(path, "h=4..16,w=4..16", tmp_path), points)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv2d(2, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 4, 2, 1)
        self.register_buffer("table", torch.randn(64))

    def forward(self, x):
        small = self.conv(x)
        big = self.up(small)[..., : x.shape[2], : x.shape[3]] + self.table[: x.shape[3]]
        smooth = functional.interpolate(small, x.shape[2:], mode="bilinear")
        tokens = small.flatten(2).transpose(1, 2)[:, None]
        attended = functional.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
        return big, smooth, attended, functional.adaptive_avg_pool2d(x, 1), x.shape[0]


def test_an_exported_program(tmp_path):
    sizes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    program = torch.export.export(
        Mixed().eval(), (torch.randn(3, 2, 9, 12),), dynamic_shapes=(sizes,)
    )
    torch.export.save(program, "m.pt2")
    original = read("m.pt2", "x=1..4,2,6..20,6..20", tmp_path)
    names = original.graph.ranges.names
    points = [dict(zip(names, p, strict=True)) for p in [(1, 7, 6), (2, 9, 8), (5, 23, 30)]]
    assert_is_right(original, points)


OF_TENSORS = {
    "nearest": lambda x: functional.interpolate(x, (7, 5)),
    "nearest, from a stride": lambda x: functional.interpolate(x[..., ::2], x.shape[2:]),
    "from a half": lambda x: functional.interpolate(
        functional.max_pool2d(x, 2), x.shape[2:], mode="bilinear"
    ),
    "from a table": lambda x: functional.interpolate(
        torch.arange(9.0).view(1, 1, 3, 3), (x.shape[2], 5), mode="bicubic"
    ),
    "adaptive average": lambda x: functional.adaptive_avg_pool2d(x, (7, 3)),
    "adaptive maximum": lambda x: functional.adaptive_max_pool2d(x, (2, 5)),
    "identity": lambda x: x + torch.eye(*x.shape[2:]),
}


@pytest.mark.parametrize("name", OF_TENSORS)
def test_exported_images(name, tmp_path):
    class Applying(nn.Module):
        def forward(self, x):
            return OF_TENSORS[name](x)

    sizes = {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    program = torch.export.export(Applying(), (torch.randn(1, 2, 9, 12),), dynamic_shapes=(sizes,))
    torch.export.save(program, "m.pt2")
    original = read("m.pt2", "x=1,2,4..16,4..16", tmp_path)
    names = original.graph.ranges.names
    assert_is_right(original, [dict(zip(names, p, strict=True)) for p in [(5, 6), (21, 31)]])


def test_positions_in_a_mask_relate_its_length_to_the_others(tmp_path):
    path = saved(
        f"g (float[2, total] mask, float[past] cache, float[new] x) => (float[] y) {CONSTANTS} {{"
        "c = Concat<axis=0>(cache, x) n = Size(c) r = Range(first, n, unit) "
        "u = Unsqueeze(r, zero) y = Gather<axis=1>(mask, u) }"
    )
    original = read(path, "total=2..40,past=1..32,new=1..8", tmp_path)
    ranges = original.graph.ranges
    assert all(p["total"] >= p["past"] + p["new"] for p in ranges.points)
    assert not ranges.allows({"total": 7, "past": 5, "new": 3})
    assert_is_right(original, [{"total": n, "past": 5, "new": 3} for n in (8, 50)])


def test_a_shape_may_divide_by_a_size_that_could_be_zero(tmp_path):
    path = saved(
        f"g (float[n] x) => (float[] y) {CONSTANTS} {{ s = Shape(x) h = Div(s, five) "
        "q = Div(s, h) t = Concat<axis=0>(q, one) y = Expand(x, t) }"
    )
    original = read(path, "n=5..40", tmp_path)
    assert_is_right(original, [{"n": n} for n in (5, 9, 53)])
    assert not original.graph.ranges.allows({"n": 4})


def test_a_size_that_leaves_nothing_to_divide_by_is_refused(tmp_path):
    path = saved(
        f"g (float[1, 1, n] x) => (float[] y) {CONSTANTS} {{ "
        "p = MaxPool<kernel_shape=[4], strides=[4]>(x) s = Size(p) u = Unsqueeze(s, zero) "
        "t = Concat<axis=0>(u, back) y = Reshape(x, t) }"
    )
    graph = read(path, "n=4..40", tmp_path).graph
    sizes = InputSizes([*map(Tensor.of, graph.inputs)], graph.ranges)
    assert sizes.of([(1, 1, 8)]) == (8,)
    with pytest.raises(InputError, match=r"n=3 is not possible: .* its window"):
        sizes.of([(1, 1, 3)])


def test_a_part_may_be_empty_at_some_sizes(tmp_path):
    path = saved(
        f"g (float[n] x) => (float[] y) {CONSTANTS} {{ a = Slice(x, one, far) "
        "b = Slice(x, zero, back) d = Sub(a, b) y = Concat<axis=0>(x, d) }"
    )
    assert_is_right(read(path, "n=1..8", tmp_path), [{"n": 1}, {"n": 4}])


def test_a_program_brings_its_own_ranges(tmp_path):
    class Joined(nn.Module):
        def forward(self, x, y):
            return x.repeat(2) + y.softmax(0) / y.shape[0] ** 0.5

    sizes = {0: (half := Dim("half", min=3, max=20))}, {0: 2 * half}
    program = torch.export.export(Joined(), (torch.randn(4), torch.randn(8)), dynamic_shapes=sizes)
    torch.export.save(program, "m.pt2")
    ranges = (original := read("m.pt2", None, tmp_path)).graph.ranges
    assert str(ranges) == "x[0]=3..20,y[0]=6..40"
    assert_is_right(original, [dict(zip(ranges.names, (5, 10), strict=True))])
    assert not ranges.allows(dict(zip(ranges.names, (5, 11), strict=True)))


def test_an_axis_that_the_trace_did_not_squeeze_may_not_be_one(tmp_path):
    class Squeezing(nn.Module):
        def forward(self, x):
            return x.squeeze((1, 2)) * 2

    sizes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    program = torch.export.export(Squeezing(), (torch.randn(4, 5, 1),), dynamic_shapes=(sizes,))
    torch.export.save(program, "m.pt2")
    original = read("m.pt2", "x=1..8,1..8,1", tmp_path)
    rows, columns = original.graph.ranges.names
    assert not original.graph.ranges.allows({rows: 3, columns: 1})
    assert_is_right(original, [{rows: 1, columns: 2}, {rows: 3, columns: 9}])


def test_a_branch_on_a_size_is_not_taken_at_other_sizes(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 != 0 else x - 1

    program = torch.export.export(Branching(), (torch.randn(4),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, "m.pt2")
    ranges = read("m.pt2", "x=2..20", tmp_path).graph.ranges
    assert [n for n in range(2, 10) if not ranges.allows({ranges.names[0]: n})] == [3, 6, 9]


def test_one_token_is_taken_though_loading_adds_guards_against_it(tmp_path):
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(24, 72)

        def forward(self, x, keep):
            q, k, v = self.linear(x).unflatten(-1, (3, 2, 12)).permute(2, 0, 3, 1, 4)
            at = torch.arange(x.shape[1])
            seen = (at[:, None] >= at) & keep[:, None, None]
            return functional.scaled_dot_product_attention(q, k, v, seen)

    def inputs(batch, length):
        return torch.randn(batch, length, 24), torch.ones(batch, length, dtype=torch.bool)

    model, sizes = Attends().requires_grad_(False), {0: Dim("b", max=8), 1: Dim("n", max=99)}
    program = torch.export.export(model, inputs(2, 9), dynamic_shapes=(sizes, sizes))
    torch.export.save(program, "m.pt2")
    run = in_numpy(read("m.pt2", "x=1..3,1..64,24", tmp_path).graph)
    for given in (inputs(1, 1), inputs(3, 1), inputs(1, 5)):
        np.testing.assert_allclose(run(*(x.numpy() for x in given))[0], model(*given), atol=1e-5)


def test_a_network_that_holds_at_one_size_says_which(tmp_path):
    path = saved("g (float[n] x) => (float[] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }")
    with pytest.raises(InputError, match="so give n=3"):
        read(path, "n=2..8", tmp_path)


TABLE = (
    f"g (float[n] x) => (float[] y) {CONSTANTS} {{ s = Shape(x) p = Cast<to=1>(pads) "
    "t = Slice(p, zero, s) y = Add(x, t) }"
)


def test_a_range_that_the_network_cuts_short_is_reported(tmp_path, caplog):
    read(saved(TABLE), "n=1..4", tmp_path)
    assert not caplog.messages
    read(saved(TABLE), "n=1..9", tmp_path)
    (said,) = caplog.messages
    assert said.startswith("Of n=1..9, the network takes only n=1..4,") and "n is at most 4" in said


def test_a_range_that_fits_nowhere_is_no_fault_of_an_operator(tmp_path):
    with pytest.raises(InputError, match=r"does not fit the ranges:\n.* other sizes than n=6..9$"):
        read(saved(TABLE), "n=6..9", tmp_path)


@pytest.mark.parametrize(
    ("more", "total"), [("", "1..12"), (",past + new=2..9", "2..9"), (" past+new = 3..4", "3..4")]
)
def test_a_dimension_may_be_named_as_a_sum(more, total):
    declared = {"cache": ["past"], "x": ["new"], "mask": ["past + new"]}
    _, ranges = input_shapes(declared, parse_shapes(f"past=0..8,new=1..4{more}", lowest=0))
    assert str(ranges) == f"past=0..8,new=1..4,past + new={total}"


def test_a_missing_shape_suggests_ranges(tmp_path):
    path = saved("g (float[batch, tokens] x) => (float[] y) { y = Relu(x) }")
    with pytest.raises(InputError, match=r"--input-shape batch=1\.\.32,tokens=1\.\.512"):
        read(path, None, tmp_path)


@pytest.mark.parametrize(
    "given",
    ["n=1..32,x=2..4,3", "n = 1 .. 32; x=2…4×3", {"n": range(1, 33), "x": ("2..4", np.int64(3))}],
)
def test_ways_to_write_a_range(given):
    assert parse_shapes(given) == {"n": (range(1, 33),), "x": (range(2, 5), 3)}


@pytest.mark.parametrize("given", ["n=0..4", "n=8..2", "n=1..", "n=1-32", "n=1..2..3"])
def test_impossible_ranges(given):
    with pytest.raises(InputError, match=r"as in batch=1\.\.32"):
        parse_shapes(given)
