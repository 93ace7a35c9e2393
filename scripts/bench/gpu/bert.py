"""Race BERT's encoder in float16: our package against eager PyTorch and `torch.compile`.

Each contender has a process of its own under the Python that reaches the GPU, and runs alone.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nltsp.errors import InputError
from scripts.training_blocks import BertLayer

OURS, COMPILED = "nltsp", ("torch.compile", "torch.compile, reduce-overhead")
# Each contender's share of the time that is left when it begins. Tuning takes some of ours.
_SHARES = {"eager": 0.1, COMPILED[0]: 0.25, COMPILED[1]: 0.3, OURS: 1.0}
_TUNING = 0.6
_SAMPLES, _CALLS, _MAX_ERROR = 9, 10, 0.02


@dataclass(frozen=True)
class BertRun:
    """What a contender runs, and where. By default that is BERT-base on 8 texts of 128 tokens."""

    target: str
    device: str = "cuda"
    dtype: str = "float16"
    layers: int = 12
    heads: int = 12
    batch: int = 8
    tokens: int = 128
    seconds: float = 0
    trials: int | None = None


class _FusedLayer(BertLayer):
    """With torch's own attention, as Hugging Face's BERT has it."""

    def forward(self, x: Tensor, padding: Tensor) -> Any:
        q, k, v = (
            f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        attended = functional.scaled_dot_product_attention(q, k, v, padding)
        x = self.first(x + self.out(attended.transpose(1, 2).flatten(2)))
        return self.second(x + self.down(functional.gelu(self.up(x))))


class _Encoder(nn.Module):
    def __init__(self, layers: int, heads: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_FusedLayer(64 * heads, heads, 0) for _ in range(layers))

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, padding)
        return x


def bert(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.minutes < 1e6:
        raise InputError("--minutes must be positive. Give a number such as 9.")
    python = arguments.device_python or sys.executable
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {arguments.out}: {error.strerror}. Name another --out."
        ) from error
    return race(BertRun(arguments.target, seconds=60 * arguments.minutes), python, arguments.out)


def race(run: BertRun, python: str, out: Path) -> int:
    """Run the contenders in turn, and write `bert.md` after each. Returns 1 if any has failed."""
    end, found = time.monotonic() + run.seconds, dict[str, tuple[float, float] | str]()
    for name, share in _SHARES.items():
        own = replace(run, seconds=share * max(end - time.monotonic(), 0))
        found[name] = _in_a_process(name, own, python, out)
        (out / "bert.md").write_text(text := _summary(run, found), encoding="utf-8")
    print(text)
    return int(any(isinstance(each, str) for each in found.values()))


def _in_a_process(name: str, run: BertRun, python: str, out: Path) -> tuple[float, float] | str:
    """A contender's time in microseconds and its error, or why it has none."""
    paths = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    words = [python, "-m", __name__, name, json.dumps(asdict(run)), str(out)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    try:
        done = subprocess.run(
            words, capture_output=True, text=True, env=variables, timeout=run.seconds
        )
    except subprocess.TimeoutExpired:
        return f"no result in {run.seconds:.0f} s"
    except OSError as error:
        return f"{python} cannot run: {error.strerror}"
    if done.returncode:
        with (out / "bert-failures.txt").open("a", encoding="utf-8") as file:
            file.write(f"{name}:\n{done.stderr[-20_000:]}\n")
        return done.stderr.strip().rpartition("\n")[2][:300] or f"exit status {done.returncode}"
    time_us, off = json.loads(done.stdout.splitlines()[-1])
    return (time_us, off) if off <= _MAX_ERROR else f"it is off by {off:.2g}"


def _summary(run: BertRun, found: dict[str, tuple[float, float] | str]) -> str:
    lines = [f"# BERT, {run.layers} layers, {run.batch} × {run.tokens} tokens, {run.dtype}", ""]
    lines += ["| contender | µs | error |", "| --- | --- | --- |"]
    for name, each in found.items():
        cells = f"failed | {each}" if isinstance(each, str) else f"{each[0]:.0f} | {each[1]:.0e}"
        lines.append(f"| {name} | {cells} |")
    times = {name: each[0] for name, each in found.items() if not isinstance(each, str)}
    if OURS in times and (theirs := [times[name] for name in COMPILED if name in times]):
        lines += ["", f"{min(theirs) / times[OURS]:.2f}× the faster `torch.compile`."]
    return "\n".join([*lines, ""])


def _contend(name: str, run: BertRun, out: Path) -> tuple[float, float]:
    """The wall time of a call, and its greatest error beside float32, over the greatest output."""
    start, dtype = time.monotonic(), getattr(torch, run.dtype)
    torch.manual_seed(0)
    model, x = _Encoder(run.layers, run.heads), torch.randn(run.batch, run.tokens, 64 * run.heads)
    lengths = run.tokens - torch.arange(run.batch).view(-1, 1, 1, 1)
    inputs = x.to(dtype), torch.arange(run.tokens) < lengths
    call: Callable[..., Any] = model.to(dtype).eval()
    if name == OURS:
        import tuner

        torch.export.save(torch.export.export(model, inputs), path := out / "bert.pt2")
        python = sys.executable if run.device == "cuda" else None
        seconds = max(_TUNING * run.seconds - (time.monotonic() - start), 1)
        try:
            tuner.autotune(
                path,
                run.target,
                time=seconds,
                trials=run.trials,
                out=out / "bert",
                store=None,
                device_python=python,
            )
        finally:
            path.unlink()
        call = tuner.load(out / "bert")
    x, padding = (each.to(run.device) for each in inputs)
    right = model.to(run.device).float()(x.float(), padding)
    model.to(dtype)
    if name.startswith(COMPILED[0]):
        call = torch.compile(model, mode=name.partition(", ")[2] or None)
    times = []
    for _ in range(_SAMPLES):  # The first has the compilation, and is not the median.
        begun = time.perf_counter()
        for _ in range(_CALLS):
            result = call(x, padding)
        result.view(-1)[0].item()  # This waits for the device.
        times.append(1e6 * (time.perf_counter() - begun) / _CALLS)
    return median(times), float((result - right).abs().max() / right.abs().max())


if __name__ == "__main__":
    with torch.no_grad():
        print(
            json.dumps(_contend(sys.argv[1], BertRun(**json.loads(sys.argv[2])), Path(sys.argv[3])))
        )
