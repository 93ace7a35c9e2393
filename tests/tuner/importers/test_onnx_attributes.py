"""With attributes drawn at random and in each opset, an operator gives what the original does."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.support.generated import examples, generators
from tests.support.graphs import in_numpy
from tests.support.networks import saved
from tests.support.onnx_nodes import difference
from tuner.importers.files import read_network


class Draw:
    """Attributes and sizes come from Hypothesis, and shrink. Arrays are noise."""

    def __init__(self, draw):
        self._draw, self._rng = draw, draw(generators)

    def pick(self, *choices):
        return self._draw(st.sampled_from(choices))

    def sizes(self, count, low, high):
        return [self.pick(*range(low, high + 1)) for _ in range(count)]

    def shuffled(self, letters):
        return "".join(self._draw(st.permutations(letters)))

    def noise(self, *shape):
        return self._rng.standard_normal(shape).astype("float32")


def resize(d):
    opset, x = d.pick(9, 10, 11, 13, 19, 19), d.noise(1, d.pick(2, 8), *d.sizes(2, 1, 30))
    if opset < 11:
        factors = [d.pick(1, 2, 2.5, 1.7, 3, *[0.6, 0.5] * (opset == 10)) for _ in range(2)]
        scales = np.array([1, 1, *np.maximum(factors, 1.01 / np.array(x.shape[2:]))], "float32")
        name = "Upsample" if opset == 9 else "Resize"
        return name, opset, [x, scales], {"mode": d.pick("nearest", "linear")}
    ways = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "tf_crop_and_resize"]
    ways += {11: ["tf_half_pixel_for_nn"], 19: ["half_pixel_symmetric"]}.get(opset, [])
    attributes = {
        "mode": (mode := d.pick("nearest", "nearest", "linear", "cubic")),
        "coordinate_transformation_mode": (way := d.pick(*ways)),
        "nearest_mode": d.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "cubic_coeff_a": d.pick(-0.5, -0.75),
        "exclude_outside": d.pick(0, mode == "cubic"),
        "extrapolation_value": 7.0,
    }
    if opset == 19 and mode != "nearest" and way in ("half_pixel", "pytorch_half_pixel"):
        attributes["antialias"] = d.pick(0, 1)
    roi = np.array([0, 0, 0.13, -0.21, 1, 1, 0.87, 1.11] * (way == "tf_crop_and_resize"), "float32")
    if way == "tf_crop_and_resize" or d.pick(0, 1):
        extents = [d.pick(*{*range(1, 50)} - {n}) for n in x.shape[2:]]
        sizes = np.array([*x.shape[:2], *extents])
        return "Resize", opset, [x, roi, roi[:0], sizes], attributes
    factors = [d.pick(2, 2.5, 1.7, 3, *[0.6, 0.5] * (n > 1)) for n in x.shape[2:]]
    return "Resize", opset, [x, roi, np.array([1, 1, *factors], "float32")], attributes


def _window(d, rank, dilates):
    sizes = d.sizes(rank, 1, 4)
    attributes = {"kernel_shape": sizes, "strides": d.sizes(rank, 1, 3)}
    if d.pick(0, 0, 1):
        attributes["strides"] = np.minimum(attributes["strides"], sizes).tolist()
        return attributes | {"auto_pad": d.pick("VALID", "SAME_UPPER", "SAME_LOWER")}
    attributes["pads"] = [d.pick(*range(size)) for size in sizes * 2]
    return attributes | ({"dilations": d.sizes(rank, 1, 2)} if dilates else {})


def pool(d):
    name, opset = d.pick("MaxPool", "AveragePool", "LpPool"), d.pick(7, 11, 19, 22)
    rank = d.pick(1, 2, 2, 3)
    attributes = _window(d, rank, opset >= 19)
    if "pads" in attributes and opset >= 19:
        attributes["ceil_mode"] = d.pick(0, 1)
    attributes |= {
        "MaxPool": {"storage_order": d.pick(0, 1), "outputs": d.pick(1, 2)} if opset > 7 else {},
        "AveragePool": {"count_include_pad": d.pick(0, 1)},
        "LpPool": {"p": d.pick(1, 2, 3)},
    }[name]
    return name, opset, [d.noise(2, 2, *d.sizes(rank, 7, 10)).round()], attributes


def convolution(d):
    rank, groups, name = d.pick(1, 2, 2, 3), d.pick(1, 2), d.pick("Conv", "ConvTranspose")
    attributes = _window(d, rank, True) | {"group": groups}
    x = d.noise(2, 4, *d.sizes(rank, 7, 9))
    channels = (6, 4 // groups) if name == "Conv" else (4, 6 // groups)
    if name == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [d.pick(*range(n)) for n in attributes["strides"]]
    inputs = [x, d.noise(*channels, *attributes["kernel_shape"]), d.noise(6)]
    return name, d.pick(7, 11, 22), inputs[: d.pick(2, 3)], attributes


def slicing(d):
    lows, highs = (-(2**63), -7, -5, 0, 1), (2**63 - 1, 7, 4, 3, -1, -2)
    ends = np.array([[d.pick(*some) for _ in "ab"] for some in (lows, highs)])
    steps = np.array([d.pick(1, 2, -1, -2, 5) for _ in "ab"])
    starts, stops = np.where(steps > 0, ends, ends[::-1])
    return "Slice", d.pick(10, 13), [d.noise(5, 2, 6), starts, stops, np.array([0, -1]), steps], {}


def padding(d):
    mode, pads = d.pick("constant", "edge", "reflect", "wrap"), d.sizes(6, -1, 2)
    if mode != "wrap" and d.pick(0, 1):
        return "Pad", 7, [d.noise(5, 6, 5)], {"mode": mode, "pads": pads, "value": 2.0}
    return "Pad", 19, [d.noise(5, 6, 5), np.array(pads), np.float32(3)], {"mode": mode}


def reduction(d):
    kinds = "Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp"
    name, opset = f"Reduce{d.pick(*kinds.split())}", d.pick(7, 11, 13, 18)
    x, axes = d.noise(3, 1, 4), d.pick([0], [2, 0], [1], [0, 1, 2], [])
    if "Log" not in name and d.pick(0, 1):
        x = (3 * x).astype("int32")
    if opset >= (13 if name == "ReduceSum" else 18):
        attributes = {"keepdims": d.pick(0, 1), "noop_with_empty_axes": d.pick(0, 1)}
        return name, opset, [x, np.array(axes, "int64")], attributes
    return name, opset, [x], {"keepdims": d.pick(0, 1)} | ({"axes": axes} if axes else {})


def rows(d):
    name = d.pick("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin", "LpNormalization")
    opset, attributes = d.pick(7, 11, 13), d.pick({}, {"axis": 0}, {"axis": 1}, {"axis": 2})
    if name.startswith("Arg") and opset == 13:
        attributes |= {"select_last_index": d.pick(0, 1), "keepdims": d.pick(0, 1)}
    return name, opset, [d.noise(3, 4, 5).round()], attributes


def sampling(d):
    extents, mode = d.sizes(2, 2, 6), d.pick("nearest", "linear", "cubic")
    attributes = {"mode": mode, "align_corners": d.pick(0, 1)}
    attributes["padding_mode"] = d.pick("zeros", "border", "reflection")
    return "GridSample", 20, [d.noise(2, 3, *extents), 2 * d.noise(2, 4, 5, 2)], attributes


def regions(d):
    x, samples = d.noise(2, 3, 7, 9), np.array(d.sizes(5, 0, 1))
    corners, scale = 4 + 4 * d.noise(5, 2), d.pick(1.0, 0.5)
    boxes = np.hstack([corners, corners + d.pick(5, 40) * np.abs(d.noise(5, 2))])
    if d.pick(0, 0, 1):
        both = np.hstack([samples[:, None], boxes]).astype("float32")
        return "MaxRoiPool", 13, [x, both], {"pooled_shape": [2, 3], "spatial_scale": scale}
    attributes = {"output_height": 2, "output_width": 3, "spatial_scale": scale}
    attributes |= {"mode": d.pick("avg", "max"), "sampling_ratio": d.pick(0, 2)}
    return "RoiAlign", d.pick(10, 16), [x, boxes, samples], attributes


def einsum(d):
    extents = dict(zip("abcd", d.sizes(4, 1, 4), strict=True))
    terms = [d.shuffled("abcd")[: d.pick(1, 2, 3)] for _ in range(d.pick(1, 2, 3))]
    result = d.shuffled(sorted({*"".join(terms)}))[: d.pick(0, 1, 2, 3)]
    dots = d.pick("", "...")
    equation = ",".join(dots + term for term in terms) + d.pick("", f"->{dots}{result}")
    inputs = [d.noise(*[2] * bool(dots), *map(extents.get, term)) for term in terms]
    return "Einsum", 12, inputs, {"equation": equation}


KINDS = [resize, pool, convolution, slicing, padding, reduction, rows, sampling, regions, einsum]
# The other operators' further inputs are constants.
ALL_ARE_DATA = ("GridSample", "RoiAlign", "MaxRoiPool", "Einsum")


def model_and_inputs(kind, draw):
    name, opset, arrays, attributes = kind(draw)
    named = {f"x{at}": np.asarray(array) for at, array in enumerate(arrays)}
    data = [*named][: None if name in ALL_ARE_DATA else 1]
    outputs = [f"y{at}" for at in range(attributes.pop("outputs", 1))]
    kinds = {n: helper.np_dtype_to_tensor_dtype(named[n].dtype) for n in data}
    graph = helper.make_graph(
        [helper.make_node(name, [*named], outputs, **attributes)],
        "net",
        [helper.make_tensor_value_info(n, kinds[n], named[n].shape) for n in data],
        [onnx.ValueInfoProto(name=n) for n in outputs],
        [numpy_helper.from_array(array, n) for n, array in named.items() if n not in data],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return model, [named[n] for n in data]


@pytest.mark.parametrize("kind", KINDS)
@examples(5, with_all=80)
@given(st.data())
def test_random_attributes(kind, data):
    model, inputs = model_and_inputs(kind, Draw(data.draw))
    original = read_network(saved(model), None, inputs, 0, 1)
    found = difference(in_numpy(original.graph)(*inputs), original.run(*inputs))
    assert not found, onnx.printer.to_text(model.graph)[:800]
