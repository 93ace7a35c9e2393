"""Operators that sample a map at places which come from data."""

from nltsp.ir.dtype import DType
from tuner.graph.ops.sampling import grid_sample
from tuner.graph.ops.shapes import reshape, split
from tuner.graph.ops.term import Term
from tuner.importers.onnx.node import OnnxNode, Reader


def _grid_sample(node: OnnxNode) -> Term:
    mode = node.choice("mode", "nearest", "linear", "cubic", "bilinear", "bicubic")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    corners = bool(node["align_corners"])
    return grid_sample(node.x, node.tensor(1), mode.removeprefix("bi"), padding, corners)


def _roi_align(node: OnnxNode) -> Term:
    """Read RoiAlign. Before opset 16, boxes were never shifted by half an element."""
    from tuner.graph.ops.regions import Pooling, pooled  # It imports TVM.

    pooling = Pooling(
        (node["output_height"], node["output_width"]),
        node["spatial_scale"],
        "mean" if node.choice("mode", "avg", "max") == "avg" else "max",
        max(node["sampling_ratio"], 0),
        0.5 * (node.get("coordinate_transformation_mode") == "half_pixel"),
    )
    return pooled(node.x, node.tensor(1), node.tensor(2), pooling)


def _max_roi_pool(node: OnnxNode) -> Term:
    from tuner.graph.ops.regions import Pooling, pooled

    (height, width), (samples, boxes) = node["pooled_shape"], split(node.tensor(1), 1, [1, 4])
    pooling = Pooling((height, width), node["spatial_scale"], "whole")
    return pooled(node.x, boxes, reshape(samples, [samples.size]).cast(DType.INT64), pooling)


READERS: dict[str, Reader] = {
    "GridSample": _grid_sample,
    "MaxRoiPool": _max_roi_pool,
    "RoiAlign": _roi_align,
}
