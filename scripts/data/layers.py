"""The layers of `datasets/layers`: tasks of whole networks, as the tuner finds them.

The training networks are shallow and have random weights, because only their kinds of layer count.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from nltsp.ir.algorithm import Algorithm
from nltsp.ir.dtype import DType
from nltsp.ir.target import Target
from scripts.bench.networks import designs, zoo
from scripts.bench.networks.sizes import CASES, ranged_file
from scripts.bench.precision.files import dynamic, static_of
from scripts.data.four_bits import FeedForward
from tuner.backends.sketches import without_id
from tuner.importers.files import read_network
from tuner.session.network.part import Subgraph, workloads_of
from tuner.session.ranges.coverage import Coverage
from tuner.workloads.workload import Workload

_HELD_OUT = ("resnet18", "resnet50", "mobilenet_v2", "bert", "vit")
_IN_BFLOAT16 = ("bottleneck", "resnet_80", "deit_small", "roberta_large", "llama_short")
# How many layers are drawn from each network, and the most work that one may have.
_EACH = {"training": 14, "held-out": 5}
_MAX_FLOPS = 1.5e9


@dataclass(frozen=True)
class NetworkLayer:
    split: str
    network: str
    workload: Workload


def _of_images(config: Any, side: int = 224) -> zoo.Example:
    return zoo.untrained(transformers.AutoModel.from_config(config), side)


def _residual(kind: str, width: int, side: int) -> zoo.Example:
    widths = [width * (4 if kind == "bottleneck" else 1) << at for at in range(4)]
    config = transformers.ResNetConfig(
        embedding_size=width, hidden_sizes=widths, depths=[2] * 4, layer_type=kind
    )
    return _of_images(config, side)


def _of_tokens(config: Any, batch: int, length: int) -> zoo.Example:
    return transformers.AutoModel.from_config(config), (torch.randint(999, (batch, length)),)


def _block(width: int, inner: int, heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    return sizes | {"num_hidden_layers": 1, "vocab_size": 1000, "use_cache": False}


_DESIGNS: dict[str, Callable[[], zoo.Example]] = {
    "narrow_resnet": partial(_residual, "basic", 48, 256),
    "wide_resnet": partial(_residual, "basic", 96, 160),
    "resnet_40": partial(_residual, "basic", 40, 320),
    "resnet_80": partial(_residual, "basic", 80, 208),
    "resnet_112": partial(_residual, "basic", 112, 128),
    "bottleneck": partial(_residual, "bottleneck", 80, 192),
    "unet": lambda: zoo.untrained(designs.unet(), 96),
    "inception_v3": zoo.NETWORKS["inception_v3"],
    "regnet": lambda: _of_images(transformers.RegNetConfig(depths=[2] * 4)),
    "mobilenet_v1": lambda: _of_images(transformers.MobileNetV1Config(tf_padding=False), 192),
    "convnext": lambda: _of_images(transformers.ConvNextConfig(depths=[1] * 4)),
    "deit_small": lambda: _of_images(transformers.ViTConfig(**_block(384, 1536, 6))),
    "roberta_large": lambda: _of_tokens(transformers.BertConfig(**_block(1024, 4096, 16)), 1, 77),
    "llama": lambda: _of_tokens(transformers.LlamaConfig(**_block(576, 1536, 9)), 1, 200),
    "llama_short": lambda: _of_tokens(transformers.LlamaConfig(**_block(2048, 5632, 32)), 1, 12),
}

# Each has the counts of tokens at which its products are timed.
_IN_4_BITS = {
    "narrow_int4": (FeedForward(896, 4864), (1, 6, 40, 150)),
    "wide_int4": (FeedForward(2560, 6912), (1, 3, 17, 42)),
    "zeros_int4": (FeedForward(1280, 3584, block=128, has_zeros=True), (1, 10, 120)),
    "floats_int4": (FeedForward(1024, 2816, rounds_rows=False), (1, 70)),
    "small_int4": (FeedForward(640, 2304), (1, 9, 200)),
    "middle_int4": (FeedForward(1536, 4480), (1, 4, 90)),
}


def _training(folder: Path, target: Target) -> Iterator[tuple[str, list[Workload]]]:
    files = {name: zoo.onnx_file(name, folder, _DESIGNS) for name in _DESIGNS}
    yield from ((name, _tasks(path)) for name, path in files.items())
    for name in ("regnet", "bottleneck", "mobilenet_v1"):
        yield f"{name}_int8", _tasks(static_of(files[name]))
    sizes = CASES["minilm"].shape()
    yield "minilm", _tasks(ranged_file("minilm", folder), sizes)
    yield "minilm_int8", _tasks(dynamic("minilm", folder)[1], sizes)
    for name in _IN_BFLOAT16 if "bf16" in target.features else ():
        yield f"{name}_bfloat16", _tasks(files[name], precision=DType.BFLOAT16)
    for name, (design, counts) in _IN_4_BITS.items():
        path = design.saved(folder / f"{name}.onnx")
        part = Subgraph.of(read_network(path, "tokens=1..1024", None, 0, 1))
        found = workloads_of([part.at({"tokens": count}) for count in counts])
        yield name, [task for task, _ in found if task.spec.startswith("layer.matmul")]


def _tasks(path: Path, sizes: str | None = None, precision: DType | None = None) -> list[Workload]:
    part = Subgraph.of(read_network(path, sizes, None, 0, 1), precision)
    found = (workload for workload, _ in Coverage([part]).workloads)
    return [each for each in found if isinstance(each.algorithm, Algorithm)]


def _drawn(split: str, network: str, tasks: list[Workload]) -> list[NetworkLayer]:
    """Some tasks of distinct sizes. One is the likelier to be drawn, the longer it should take."""
    tasks = [*{without_id(t.spec): t for t in tasks if t.problem.flops <= _MAX_FLOPS}.values()]
    work = np.sqrt([task.problem.flops + 20 * task.problem.size_bytes for task in tasks])
    rng, count = np.random.default_rng(zlib.crc32(network.encode())), min(_EACH[split], len(tasks))
    chosen = rng.choice(len(tasks), count, replace=False, p=work / work.sum())
    return [NetworkLayer(split, network, tasks[at]) for at in chosen]


def layers(folder: Path, target: Target) -> list[NetworkLayer]:
    """The layers to collect. Networks alternate, so any prefix is a fair sample.

    No training layer has the sizes of any layer of a held-out network. `folder` keeps the files.
    """
    held_out = {name: _tasks(zoo.onnx_file(name, folder)) for name in _HELD_OUT}
    taken = {without_id(task.spec) for tasks in held_out.values() for task in tasks}
    columns = [_drawn("held-out", name, tasks) for name, tasks in held_out.items()]
    for name, tasks in _training(folder, target):
        columns.append(
            _drawn("training", name, [t for t in tasks if without_id(t.spec) not in taken])
        )
    return [each for row in itertools.zip_longest(*columns) for each in row if each]
