"""Quantized files, as ONNX Runtime's quantizer writes them."""

import shutil
from pathlib import Path
from typing import Any

import onnx
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

from scripts.bench.networks.sizes import ranged_file
from scripts.bench.networks.zoo import onnx_file
from scripts.bench.precision.samples import images

_CALIBRATION = 32


class _Images(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, image: onnx.ValueInfoProto) -> None:
        crop = tuple(slice(each.dim_value) for each in image.type.tensor_type.shape.dim)
        self._feeds = ({image.name: x[crop]} for (x,) in images(_CALIBRATION, seed=0))

    def get_next(self) -> Any:
        return next(self._feeds, None)


def _without_shapes(path: Path) -> onnx.ModelProto:
    """The model without its inner shapes, which the quantizer finds at odds with its own."""
    (model := onnx.load(path)).graph.ClearField("value_info")
    return model


def static(name: str, folder: Path) -> tuple[Path, Path]:
    """A network's float32 file, and its QDQ file with a scale for each channel of the weights."""
    return (plain := onnx_file(name, folder)), static_of(plain)


def static_of(plain: Path) -> Path:
    if not (path := plain.with_name(f"{plain.stem}-int8.onnx")).exists():
        model = _without_shapes(plain)
        quantization.quantize_static(model, path, _Images(model.graph.input[0]), per_channel=True)
    return path


def dynamic(name: str, folder: Path) -> tuple[Path, Path]:
    """A text encoder's float32 file for any sizes, and its dynamically quantized one."""
    plain = ranged_file(name, folder)
    if (path := plain.with_name(f"{name}-int8.onnx")).exists():
        return plain, path
    if name == "minilm":
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), path)
    else:
        quantization.quantize_dynamic(_without_shapes(plain), path)
    return plain, path
