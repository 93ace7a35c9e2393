"""Resize and Upsample, one axis after another.

Coordinates are computed in float32, as ONNX Runtime does. The specification names no precision,
and it decides which neighbour is the nearest where two are almost equally near.
"""

from dataclasses import dataclass, replace

import numpy as np

from nltsp.ir.dtype import DType
from nltsp.ir.index import Index, VariesError
from nltsp.ir.sizes import nominal, varies
from nltsp.runtime.arrays import Array
from tuner.graph.builder import RangeError, UnsupportedError
from tuner.graph.ops.lookups import resampled
from tuner.graph.ops.sampling import interpolated, rows_at
from tuner.graph.ops.shapes import along, axis_of, repeat, transpose
from tuner.graph.ops.term import Term, counting, full, mapped, where
from tuner.graph.quantized.operators import rounded
from tuner.importers.onnx.node import OnnxNode, Reader

_MIN_CHANNELS = 8
# A place that is this near the middle between two rows is taken to be there.
_TIE = 1e-6
# With this taken off, a whole number that has lost a rounding error is still rounded to itself.
_UNDER_HALF = 0.4999
# With these, a whole scale treats every row alike.
_PERIODIC = ("asymmetric", "half_pixel", "pytorch_half_pixel")
_COORDINATES = (
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "tf_crop_and_resize",
)


@dataclass(frozen=True)
class _AxisResize:
    """What becomes of one axis. `crop` is the part of it that is used, from 0 to 1."""

    old: int
    new: int
    scale: np.float32
    crop: Array

    def places(self, coordinates: str) -> Array:
        """Where each new row lies among the old ones."""
        rows, last, (start, end) = np.arange(self.new, dtype=np.float32), self.old - 1, self.crop
        centred = (rows + 0.5) / self.scale
        match coordinates:
            case "asymmetric":
                return rows / self.scale
            case "tf_half_pixel_for_nn":
                return centred
            case "half_pixel_symmetric":
                return self.old / 2 * (1 - self.new / (self.scale * self.old)) + centred - 0.5
            case "tf_crop_and_resize" if self.new == 1:
                return np.asarray(rows + (start + end) * last / 2)
            case "tf_crop_and_resize":
                return np.asarray(start * last + rows * (end - start) * last / (self.new - 1))
            case "align_corners" | "pytorch_half_pixel" if self.new == 1:
                return rows
            case "align_corners":
                return rows * last / (self.new - 1)
        return centred - 0.5


def _stretches(node: OnnxNode, crops: bool) -> dict[int, _AxisResize]:
    x = node.x
    axes = [axis_of(x, axis) for axis in node.get("axes") or range(x.rank)]
    old = np.array([x.shape[axis] for axis in axes], np.float32)
    roi = node.numbers("roi") if crops else []
    crop = np.array(roi or [0] * len(axes) + [1] * len(axes), np.float32).reshape(2, -1).T
    if sizes := node.numbers("sizes"):
        scales = np.array(sizes, np.float32) / old
        if (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = [*np.floor(old * scales + 0.5)]
    else:
        scales = np.array(node["scales"], np.float32)
        sizes = [*(old * scales)]
    each = zip(axes, sizes, scales, crop, strict=True)
    return {at: _AxisResize(x.shape[at], int(size), scale, part) for at, size, scale, part in each}


def _nearest(node: OnnxNode, places: Array, stretch: _AxisResize) -> Array:
    if node.version < 11:
        return np.ceil(places) if stretch.scale < 1 else np.floor(places)
    mode = node.choice("nearest_mode", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    wide, half = places.astype(np.float64), 0.5 + _TIE if mode.startswith("round") else 0.0
    return np.ceil(wide - half) if mode in ("ceil", "round_prefer_floor") else np.floor(wide + half)


def _taps(node: OnnxNode, places: Array, stretch: _AxisResize) -> tuple[Array, Array]:
    """The old rows around each place, which may lie outside, and their weights."""
    is_cubic, places = node["mode"] == "cubic", places.astype(np.float64)
    narrowing = min(float(stretch.scale), 1) if node.get("antialias") else 1
    reach = int(np.ceil((2 if is_cubic else 1) / narrowing))
    rows = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    far = np.abs(rows - places) * narrowing
    if is_cubic:
        a = node["cubic_coeff_a"]
        inner, outer = ((a + 2) * far - (a + 3)) * far**2 + 1, a * (far - 1) * (far - 2) ** 2
        weights = np.where(far <= 1, inner, outer * (far < 2))
    else:
        weights = np.maximum(1 - far, 0)
    if node.get("exclude_outside"):
        weights = weights * ((rows >= 0) & (rows < stretch.old))
    sums = weights.sum(0)
    return rows, weights / np.where(sums, sums, 1)


def _open_stretches(node: OnnxNode) -> dict[int, tuple[int, float | None]]:
    """For each axis that changes, of a tensor whose sizes vary: its new extent, and any scale."""
    x = node.x
    axes = [axis_of(x, axis) for axis in node.get("axes") or range(x.rank)]
    is_plain = node.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if node.get("antialias") or node.get("exclude_outside") or not is_plain:
        raise UnsupportedError("with these settings, it needs fixed sizes")
    if sizes := node.sizes("sizes"):
        return {a: (new, None) for a, new in zip(axes, sizes, strict=True) if new != x.shape[a]}
    found = dict[int, tuple[int, float | None]]()
    for axis, scale in zip(axes, node["scales"], strict=True):
        new = full(x.builder, (), x.shape[axis], DType.FLOAT32) * scale
        if (known := new.cast(DType.INT64).known) is None:
            raise RangeError(f"with the scale {scale:g}, {VariesError(Index.of(x.shape[axis]))}")
        found |= {axis: (known.item(), scale)} if scale != 1 else {}
    return found


def _stretched(
    node: OnnxNode, x: Term, axis: int, new: int, given: float | None, coordinates: str
) -> Term:
    """As the other functions here, for one axis, with the places computed in each call."""
    old, is_nearest = x.shape[axis], node["mode"] == "nearest"
    if is_nearest and coordinates in _PERIODIC and not varies(times := new // old) and times > 0:
        probe = _AxisResize(2, 2 * times, np.float32(given or times), np.array([0, 1]))
        picked = _nearest(node, probe.places(coordinates), probe)
        if new == old * times and picked.tolist() == [0] * times + [1] * times:
            return repeat(x, axis, times)
    rows = counting(x.builder, [new], 0).cast(DType.FLOAT32)
    scale = rows.filled(given) if given else rows.filled(new) / old
    places, is_one = (rows + 0.5) / scale - 0.5, rows.filled(new).equals(1)
    match coordinates:
        case "asymmetric" if node.version >= 11 or not is_nearest or (given or 0) >= 1:
            places = rows / scale
        case "pytorch_half_pixel":
            places = where(is_one, 0, places)
        case "align_corners":
            places = where(is_one, 0, rows * (old - 1) / (new - 1))
        case _ if coordinates != "half_pixel":
            raise UnsupportedError(f"with {coordinates} coordinates, it needs fixed sizes")
    if not is_nearest:
        cubic = node["cubic_coeff_a"] if node["mode"] == "cubic" else None
        return interpolated(x, axis, places, cubic)
    mode = node.get("nearest_mode", "floor")
    wide, half = places.cast(DType.FLOAT64), 0.5 + _TIE if mode.startswith("round") else 0.0
    rises = mode in ("ceil", "round_prefer_floor")
    return rows_at(x, axis, mapped("ceil", wide - half) if rises else mapped("floor", wide + half))


def _resize(node: OnnxNode) -> Term:
    """Read Resize or Upsample. Before opset 11, coordinates are always asymmetric."""
    x, mode = node.x, node.choice("mode", "nearest", "linear", "bilinear", "cubic")
    coordinates = "asymmetric"
    if node.version >= 11:
        coordinates = node.choice("coordinate_transformation_mode", *_COORDINATES)
    if mode != "nearest" and not x.is_float:
        if mode == "cubic" or node.get("antialias") or not x.dtype.is_byte:
            raise UnsupportedError("ONNX does not say how interpolated integers are rounded")
        # ONNX Runtime's quantizer writes this for a linear one, and its kernel rounds toward zero.
        y = _resize(replace(node, inputs=[x.cast(DType.FLOAT32).stored, *node.inputs[1:]]))
        return rounded(where(y < 0, y + _UNDER_HALF, y - _UNDER_HALF), None, x.dtype)
    crops, outside = coordinates == "tf_crop_and_resize", list[Term]()
    # With many channels last, each step moves whole vectors, and a convolution has them there.
    has_channels = x.rank > 2 and nominal(x.shape[1]) >= _MIN_CHANNELS
    order = [0, *range(2, x.rank), 1] if has_channels else [*range(x.rank)]
    x = transpose(x, order)
    is_open = varies(*node.x.shape, *node.sizes("sizes"))
    for axis, (new, scale) in _open_stretches(node).items() if is_open else ():
        x = _stretched(node, x, order.index(axis), new, scale, coordinates)
    for axis, stretch in () if is_open else _stretches(node, crops).items():
        if stretch.scale == 1 and stretch.crop.tolist() == [0, 1]:
            continue
        places, last = stretch.places(coordinates), stretch.old - 1
        if mode == "nearest":
            rows, weights = _nearest(node, places, stretch)[None], None
        else:
            rows, weights = _taps(node, places, stretch)
        x = resampled(x, order.index(axis), rows.clip(0, last).astype(np.int64), weights)
        if crops and (missed := (places < 0) | (places > last)).any():
            outside.append(along(node.constant(missed), axis, x.rank))
    x = transpose(x, [order.index(axis) for axis in range(x.rank)])
    for missing in outside:
        x = where(missing, node["extrapolation_value"], x)
    return x


READERS: dict[str, Reader] = {"Resize": _resize, "Upsample": _resize}
