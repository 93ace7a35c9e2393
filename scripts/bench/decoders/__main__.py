"""Time attention, encoders and language models beside their peers, on the same threads.

    python -m scripts.bench.decoders --llama-cpp DIR [--time 300] [--parts packed,...] [NETWORK ...]

`packed` races 4-bit models against onnxruntime-genai and llama.cpp, and compares perplexities.
`attention` races PyTorch's fused operator, after a twentieth of the time for each shape.
`encoders` races ONNX Runtime, OpenVINO and torch.compile in float32. `generate` races eager PyTorch
under torch.compile. `memory` tunes a gigabyte of weights in float32.

It needs the extra `bench`, Hugging Face's hub, and for `packed` the packages onnxruntime-genai and
sentencepiece. DIR is llama.cpp's source, with `llama-bench` and `llama-quantize` in `build/bin`,
built with `-DGGML_NATIVE=ON`. It takes about an hour. Tunings in `--keep` are used again.
"""

import shutil
from pathlib import Path

import numpy as np

from nltsp.terminal import new_parser
from scripts.bench.command import kept_run, run_command
from scripts.bench.decoders import attention, files, generate, packed
from scripts.bench.networks.arguments import parsed
from scripts.bench.networks.peers import PEERS, in_turns
from scripts.bench.networks.zoo import onnx_file
from scripts.bench.tables import header, row

_OURS, _TURNS = "ours", 9
_ENCODERS = ("bert512", "vit", "whisper")
_PARTS = ("packed", "attention", "encoders", "generate", "memory")


def _encoders(names: list[str], folder: Path, seconds: float) -> None:
    rows = []
    for name in names:
        path = onnx_file(name, folder)
        out = kept_run(str(path), seconds, folder / f"{name}-{seconds:g}s")
        turns_us, _ = in_turns({_OURS: out} | {peer: peer for peer in PEERS}, path, _TURNS)
        ratio = min(np.median(turns_us[peer] / turns_us[_OURS]) for peer in PEERS)
        times = [f"{np.median(each) / 1e3:.1f}" for each in turns_us.values()]
        rows.append([name, *times, f"{ratio:.2f}"])
    header("network", *(f"{name}, ms" for name in (_OURS, *PEERS)), "× the fastest")
    for cells in rows:
        row(*cells)


def _memory(folder: Path, seconds: float) -> None:
    path = onnx_file("bert_large", folder)
    shutil.rmtree(out := folder / "memory", ignore_errors=True)
    weights_gb = sum(each.stat().st_size for each in folder.glob(f"{path.name}*")) / 1e9
    peak_gb = run_command(str(path), seconds, out).peak_bytes / 1e9
    print(f"\nTuning {weights_gb:.2f} GB of weights took {peak_gb:.2f} GB of memory.")


def main() -> None:
    parser = new_parser("scripts.bench.decoders", __doc__)
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR")
    arguments = parsed(parser, [*files.MODELS, *_ENCODERS], _PARTS, Path("runs/decoders"))
    folder, seconds, parts = arguments.keep.absolute(), arguments.time, arguments.parts
    if "packed" in parts and not arguments.llama_cpp:
        parser.error("the part `packed` needs --llama-cpp.")
    wanted = arguments.networks or [*files.MODELS, *_ENCODERS]
    for name in (name for name in files.MODELS if name in wanted and "packed" in parts):
        packed.race(name, folder, seconds, arguments.llama_cpp.absolute())
    if "attention" in parts:
        attention.race(folder, seconds / 20)
    if "encoders" in parts:
        _encoders([name for name in _ENCODERS if name in wanted], folder, seconds)
    if "generate" in parts:
        generate.race(folder, seconds / 5)
    if "memory" in parts:
        _memory(folder, seconds)


if __name__ == "__main__":
    main()
