"""Tune networks once for a range of sizes, and time them beside ONNX Runtime and OpenVINO.

    python -m scripts.bench.networks.sizes [--time 300] [--parts speed,...] [NETWORK ...]

`speed` races the peers, which get the same dynamic file, at sizes that tuning did not measure.
`alone` races tunings for one size each. `right` compares results at many sizes, with padding masks
and guard pages. `memory` makes calls from four threads. `generate` runs distilgpt2 under
torch.compile. It needs the extra `bench`, and Hugging Face's hub. It takes about 100 minutes.
Tunings that are in `--keep` already are used again.
"""

import json
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
import transformers
from huggingface_hub import hf_hub_download

import tuner
from measure.checks.compare import Expected, max_error
from measure.cpu.memory import fenced
from nltsp.ir.dtype import DType
from nltsp.runtime.arrays import Array, Tensor
from nltsp.terminal import new_parser
from scripts.bench.command import kept_run
from scripts.bench.networks.arguments import parsed
from scripts.bench.networks.peers import PEERS, started
from scripts.bench.networks.zoo import example
from scripts.bench.tables import header, row
from tuner.importers.onnx.evaluators import session
from tuner.session.network.run import tune_in_memory

Sizes = tuple[int, ...]
_OURS, _PEERS, _TURNS, _TURNS_S = "ours", PEERS[:2], 5, 6
_CALLS, _THREADS, _TOKENS = 10_000, 4, 64


@dataclass(frozen=True)
class RangedNetwork:
    """A network with its `ranges`. `timed` are the sizes to race at, and `alone` some of them."""

    ranges: dict[str, range]
    timed: Sequence[Sizes]
    alone: Sequence[Sizes]
    inputs: Callable[[Sizes, np.random.Generator], list[Array]]

    def shape(self, sizes: Sizes | None = None) -> str:
        words = sizes or [f"{each[0]}..{each[-1]}" for each in self.ranges.values()]
        return ",".join(f"{name}={word}" for name, word in zip(self.ranges, words, strict=True))


def _tokens(sizes: Sizes, rng: np.random.Generator, count: int = 2) -> list[Array]:
    """Tokens that are padded to the longest of the batch, their mask, and their types."""
    lengths = np.append(rng.integers(1, sizes[1] + 1, sizes[0] - 1), sizes[1])
    mask = (np.arange(sizes[1]) < lengths[:, None]).astype(np.int64)
    return [rng.integers(1000, 30000, sizes) * mask, mask, np.zeros_like(mask)][:count]


def _images(sizes: Sizes, rng: np.random.Generator) -> list[Array]:
    return [rng.standard_normal((sizes[0], 3, *sizes[1:]), np.float32)]


_TEXT = {"batch_size": range(1, 33), "sequence_length": range(1, 513)}
_LENGTHS = [(1, n) for n in (3, 8, 13, 24, 37, 64, 100, 128, 200, 384, 512)]
_BATCHES = [(2, 19), (3, 77), (4, 128), (6, 300), (8, 64), (16, 32), (16, 150), (32, 11), (32, 512)]
_SQUARES = [(1, 160), (1, 224), (1, 320), (2, 192), (4, 256), (8, 224), (16, 160), (16, 320)]
CASES = {
    "minilm": RangedNetwork(
        _TEXT, _LENGTHS + _BATCHES, [(1, 13), (1, 128), (8, 64)], partial(_tokens, count=3)
    ),
    "bert": RangedNetwork(_TEXT, _LENGTHS + _BATCHES, [(1, 13), (1, 128), (8, 64)], _tokens),
    "resnet18": RangedNetwork(
        {"batch_size": range(1, 17), "height": range(160, 321), "width": range(160, 321)},
        [*((n, side, side) for n, side in _SQUARES), (1, 180, 300), (3, 240, 320), (5, 201, 167)],
        [(1, 224, 224), (4, 256, 256), (16, 160, 160)],
        _images,
    ),
}


def ranged_file(name: str, folder: Path) -> Path:
    if (path := folder / f"{name}.onnx").exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    if name == "minilm":
        return Path(
            shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
        )
    (model, _), case = example(name), CASES[name]
    given = case.inputs(case.alone[-1], np.random.default_rng(0))
    axes = dict(zip((0, 2, 3) if given[0].ndim == 4 else (0, 1), case.ranges, strict=True))
    tensors, dynamic = tuple(map(torch.from_numpy, given)), (tuple([axes] * len(given)),)
    torch.onnx.export(model, tensors, path, dynamic_shapes=dynamic, verbose=False)
    return path


def _tuned(path: Path, seconds: float, sizes: Sizes | None = None) -> Path:
    out = path.with_name(f"{path.stem}-{_label(sizes) if sizes else 'range'}-{seconds:g}s")
    return kept_run(str(path), seconds, out, "--input-shape", CASES[path.stem].shape(sizes))


def _label(sizes: Sizes) -> str:
    return "x".join(map(str, sizes))


def _error(ours: Array, right: Array) -> float:
    return max_error(ours, Expected(right.astype(np.float64)))


def _speed(path: Path, seconds: float) -> None:
    case, out, ratios = CASES[path.stem], _tuned(path, seconds), []
    header(path.stem, *(f"{name}, ms" for name in (_OURS, *_PEERS)), "× the faster", "max error")
    with started({_OURS: out} | {peer: peer for peer in _PEERS}, path) as runtimes:
        for sizes in case.timed:
            inputs = case.inputs(sizes, np.random.default_rng(0))
            times, outputs = runtimes.in_turns(inputs, _TURNS, _TURNS_S)
            ratios.append(min(float(np.median(times[peer] / times[_OURS])) for peer in _PEERS))
            each = (f"{np.median(own) / 1e3:.2f}" for own in times.values())
            error = _error(outputs[_OURS], outputs[_PEERS[0]])
            row(_label(sizes), *each, f"{ratios[-1]:.2f}", f"{error:.0e}")
    print(f"\ngeometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def _alone(path: Path, seconds: float) -> None:
    def weights_bytes(out: Path) -> int:
        return int(json.loads((out / "network.json").read_text())["weights_bytes"])

    case, ranged = CASES[path.stem], _tuned(path, seconds)
    outs = {sizes: _tuned(path, seconds, sizes) for sizes in case.alone}
    header(path.stem, "for the range, ms", "for the size, ms", "× the time", "× the weights")
    for sizes, out in outs.items():
        with started({"range": ranged, "size": out}, path) as runtimes:
            times, _ = runtimes.in_turns(case.inputs(sizes, np.random.default_rng(0)), 3 * _TURNS)
        each = (f"{np.median(own) / 1e3:.2f}" for own in times.values())
        ratios = (
            np.median(times["range"] / times["size"]),
            weights_bytes(ranged) / weights_bytes(out),
        )
        row(_label(sizes), *each, *(f"{ratio:.2f}" for ratio in ratios))


def _fenced(array: Array) -> Array:
    """A copy that ends where a guard page begins."""
    copy = fenced(Tensor("", DType(array.dtype.name), array.shape), -array.nbytes % 64)
    copy[...] = array
    return copy


def _right(path: Path, seconds: float) -> None:
    case, rng, worst = CASES[path.stem], np.random.default_rng(1), 0.0
    network, peer = tuner.load(_tuned(path, seconds)), session(path, 2)
    rest = len(case.ranges) - 1
    every = [(1, *[n] * rest) for n in range(1, 71)]
    every += [(n, *rng.integers(1, 12, rest).tolist()) for n in range(1, 71)]
    every += [(int(rng.integers(1, 4)), *rng.integers(71, 513, rest).tolist()) for _ in range(8)]
    for sizes in [*every, (75, *[40] * rest)]:
        feeds = dict(zip(network.inputs, case.inputs(sizes, rng), strict=True))
        right = peer.run(None, feeds)[0]
        ours = network(**{n: _fenced(x) for n, x in feeds.items()}, out=_fenced(right * 0))
        worst = max(worst, _error(ours, right))
    print(f"\n{path.stem}: the greatest error at {len(every) + 1} sizes is {worst:.0e}")


def _memory(path: Path, seconds: float) -> None:
    case, network = CASES[path.stem], tuner.load(_tuned(path, seconds))

    def call(number: int) -> int:
        rng = np.random.default_rng(number)
        sizes = int(rng.integers(1, 4)), *rng.integers(1, 33, len(case.ranges) - 1).tolist()
        network(*case.inputs(sizes, rng))
        return int(psutil.Process().memory_info().rss) if number % 100 == 0 else 0

    with ThreadPoolExecutor(_THREADS) as pool:
        resident = np.array([*pool.map(call, range(_CALLS))]).reshape(5, -1).max(1) / 2**20
    print(f"\n{path.stem}: MiB resident in each fifth of {_CALLS:,} calls: {resident.round()}")


def _generate(folder: Path, seconds: float) -> None:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    texts = (
        "A tuner",
        "The lighthouse keeper wrote",
        "On the first day of the long voyage south, we",
    )
    prompts = [
        transformers.AutoTokenizer.from_pretrained(name)(t, return_tensors="pt") for t in texts
    ]
    settings = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS, "pad_token_id": 0}
    right = [model.generate(**prompt, **settings, do_sample=False) for prompt in prompts]
    options: Any = {
        "time": seconds,
        "store": None,
        "out": str(folder / "distilgpt2"),
        "freeze": True,
    }
    model.forward = torch.compile(model.forward, backend="nltsp", options=options)
    header("prompt's tokens", "eager's tokens", "Dynamo's graphs so far", "tunings so far")
    counted = "tuner.integrations.torch_compile.building.tune_in_memory"
    with mock.patch(counted, wraps=tune_in_memory) as tunings:
        for prompt, tokens in zip(prompts, right, strict=True):
            is_same = model.generate(**prompt, **settings, do_sample=False).equal(tokens)
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            row(prompt["input_ids"].shape[1], is_same, graphs, tunings.call_count)


_PARTS = {"speed": _speed, "alone": _alone, "right": _right, "memory": _memory}


def main() -> None:
    parser = new_parser("scripts.bench.networks.sizes", __doc__)
    arguments = parsed(parser, [*CASES], [*_PARTS, "generate"], Path("runs/sizes"))
    for part in (part for part in _PARTS if part in arguments.parts):
        for name in arguments.networks or (["minilm"] if part == "memory" else CASES):
            _PARTS[part](ranged_file(name, arguments.keep.absolute()), arguments.time)
    if "generate" in arguments.parts:
        _generate(arguments.keep.absolute(), arguments.time / 5)


if __name__ == "__main__":
    main()
