"""The networks of the benchmarks: pretrained where the hub has the weights."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from scripts.bench.networks import designs

Example = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]
Makers = Mapping[str, Callable[[], Example]]


class _Plain(torch.nn.Module):
    """A wrapper that returns only the model's first output."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Any:
        outputs = self.model(*inputs)
        return outputs if isinstance(outputs, torch.Tensor) else outputs[0]


def _image(size: int = 224) -> tuple[torch.Tensor]:
    return (torch.randn(1, 3, size, size),)


def _pretrained(name: str) -> Example:
    return transformers.AutoModelForImageClassification.from_pretrained(name), _image()


def untrained(model: torch.nn.Module, size: int = 224) -> Example:
    """A model with random weights.

    Its batch norms get true statistics, or its values would fade.
    """
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.BatchNorm2d):
            module.reset_parameters()
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(4, 3, size, size))
    return model, _image(size)


def _random(config: Any) -> Example:
    model = transformers.AutoModelForImageClassification.from_config(config)
    # EfficientNet's own pooler has a window far larger than the map, which OpenVINO refuses.
    model.base_model.pooler = torch.nn.AdaptiveAvgPool2d(1)
    return untrained(model)


def _text(length: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(1000, 30000, (1, length)), torch.ones(1, length, dtype=torch.int64)


def _bert(length: int = 128) -> Example:
    inputs = _text(length)
    return transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased"), inputs


def _bert_large() -> Example:
    """With random weights, and 20 of its 24 layers, which make 1.1 GB."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = transformers.BertConfig(num_hidden_layers=20, **sizes)
    return transformers.AutoModel.from_config(config), _text(128)


def _whisper() -> Example:
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny")
    return model.encoder, (torch.randn(1, 80, 3000),)


def _gpt2() -> Example:
    model = transformers.AutoModel.from_pretrained("openai-community/gpt2", use_cache=False)
    return model, (torch.randint(1000, 30000, (1, 128)),)


_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
NETWORKS: dict[str, Callable[[], Example]] = {
    "resnet18": lambda: _pretrained("microsoft/resnet-18"),
    "resnet50": lambda: _pretrained("microsoft/resnet-50"),
    # For the size of its graph: ten times ResNet-50's blocks, half as wide.
    "resnet500": lambda: _random(
        transformers.ResNetConfig(depths=[30, 40, 60, 30], hidden_sizes=[128, 256, 512, 1024])
    ),
    "mobilenet_v2": lambda: _random(
        transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    ),
    "efficientnet_b0": lambda: _random(transformers.EfficientNetConfig(num_labels=1000, **_B0)),
    "bert": _bert,
    "bert512": lambda: _bert(512),
    "bert_large": _bert_large,
    "whisper": _whisper,
    "vit": lambda: _pretrained("google/vit-base-patch16-224"),
    "densenet121": lambda: untrained(designs.densenet121()),
    "inception_v3": lambda: untrained(designs.inception_v3(), 299),
    "darts": lambda: untrained(designs.Darts()),
    "unet": lambda: untrained(designs.unet(), 256),
    "gpt2": _gpt2,
}


def example(name: str, networks: Makers = NETWORKS) -> Example:
    torch.manual_seed(0)
    model, inputs = networks[name]()
    return _Plain(model).eval(), inputs


def onnx_file(name: str, folder: Path, networks: Makers = NETWORKS) -> Path:
    """The network's ONNX file, exported once.

    Its example inputs lie beside it, in a `.npz` file.
    """
    if not (path := folder / f"{name}.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model, inputs = example(name, networks)
        np.savez(path.with_suffix(".npz"), *(x.numpy() for x in inputs))
        torch.onnx.export(model, inputs, path, verbose=False)
    return path
