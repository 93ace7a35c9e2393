"""A language model in 4 bits, beside onnxruntime-genai and llama.cpp."""

import json
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from measure.workers.pool import Pool, WorkerSpec
from nltsp.cpus import available_cpus
from nltsp.outcome import Failure
from nltsp.runtime.cpu.toolchain import Toolchain
from scripts.bench.command import kept_run
from scripts.bench.decoders import files
from scripts.bench.decoders.loops import GENAI, OURS, RUNTIME, STEPS
from scripts.bench.tables import header, row

_SHAPES = (
    "batch_size=1,kv_cache_dim=64,sequence_length=1..1024,past_sequence_length=0..2048,"
    "total_sequence_length=1..2048"
)
_PROMPTS, _WINDOW = (128, 1024), 1024
_TURNS = {"smollm2": 5, "llama1b": 3}
# The released manual, which never changes.
_TEXT = "4c5ce03:docs/tuning.md"


def _memory_rate() -> float:
    """The bytes a second that all cores read from memory together."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "rate")
        Toolchain.native().run("-O2", Path(__file__).with_name("memory_rate.c"), "-o", program)
        runs = [subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(available_cpus())]
        return sum(float(run.communicate()[0]) for run in runs)


def _step_bytes(folder: Path, gguf: Path, tokens: int) -> int:
    """What a step must read: 4.5 bits for each weight, as in llama.cpp's file, and the cache."""
    model = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
    floats = 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_size"]
    return gguf.stat().st_size + 4 * int(floats) * tokens


def _llama_cpp(source: Path, gguf: Path, length: int) -> tuple[float, float]:
    """Its rates with or without its flash attention, whichever is the faster."""

    def best(*words: object) -> float:
        command = [source / "build/bin/llama-bench", "-m", gguf, "-t", available_cpus(), *words]
        command += ["-fa", "0,1", "-r", 1, "-o", "json"]
        output = subprocess.run([*map(str, command)], check=True, capture_output=True).stdout
        return float(max(run["avg_ts"] for run in json.loads(output)))

    return best("-p", length, "-n", 0), best("-p", 0, "-n", STEPS, "-d", length)


def _call(pool: Pool, method: str, tokens: list[int]) -> Any:
    if isinstance(result := pool.call(method, tokens, timeout_s=1200), Failure):
        raise SystemExit(result.reason)
    return result


def race(name: str, keep: Path, seconds: float, llama_cpp: Path) -> None:
    keep.mkdir(parents=True, exist_ok=True)
    folder, gguf = files.onnx_folder(name, keep), files.gguf_file(name, keep, llama_cpp)
    out = keep / f"{name}-{seconds:g}s"
    kept_run(str(folder / "model.onnx"), seconds, out, "--input-shape", _SHAPES)
    text = subprocess.check_output(["git", "show", _TEXT], cwd=Path(__file__).parent, text=True)
    tokens = transformers.AutoTokenizer.from_pretrained(files.SMOLLM2)(text)["input_ids"]
    with ExitStack() as stack:
        pools, limits = (
            dict[str, Pool](),
            dict[str, Any](memory_bytes=1 << 35, growth_bytes=1 << 35),
        )
        for which in (OURS, GENAI, RUNTIME):
            spec = WorkerSpec(f"{__package__}.loops:DecoderLoop", (which, folder, out), **limits)
            pools[which] = stack.enter_context(closing(Pool(spec, 1, keep)))
        for which in (OURS, GENAI):
            _call(pools[which], "rates", tokens[: _PROMPTS[0]])
        header(
            f"{name}, tokens a second", OURS, GENAI, "llama.cpp", "× the faster", "of memory's rate"
        )
        for length in _PROMPTS:
            turns, memory = [], []
            for _ in range(_TURNS[name]):
                memory.append(_memory_rate())
                own = [_call(pools[which], "rates", tokens[:length]) for which in (OURS, GENAI)]
                turns.append([*own, _llama_cpp(llama_cpp, gguf, length)])
            prompts, steps = np.array(turns).transpose(2, 0, 1)
            shares = steps[:, 0] * _step_bytes(folder, gguf, length + STEPS // 2) / memory
            share = f"{np.median(shares):.0%} of {np.median(memory) / 1e9:.0f} GB/s"
            for label, rates, last in (
                ("prompt of", prompts, ""),
                ("decoding after", steps, share),
            ):
                ratio = np.median(rates[:, :1] / rates[:, 1:], 0).min()
                row(
                    f"{label} {length}",
                    *(f"{x:.1f}" for x in np.median(rates, 0)),
                    f"{ratio:.2f}",
                    last,
                )
        windows = [tokens[at : at + _WINDOW] for at in range(0, len(tokens) - _WINDOW, _WINDOW)]
        for which in (OURS, RUNTIME) if name == files.MODELS[0] else ():
            surprise = np.mean([_call(pools[which], "surprise", each) for each in windows])
            print(
                f"\nperplexity on {len(windows) * _WINDOW} tokens, {which}: {np.exp(surprise):.3f}"
            )
