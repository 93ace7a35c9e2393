"""Hugging Face's `generate` under torch.compile, beside eager PyTorch."""

import shutil
import time
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from nltsp.cpus import available_cpus
from scripts.bench.decoders.files import SMOLLM2
from scripts.bench.tables import header, row

_PROMPT = "Write a short story about a lighthouse keeper who finds a message in a bottle.\n"
_TOKENS, _TURNS = 64, 3


def _timed(model: Any, cache: str, prompt: Any) -> tuple[float, list[int]]:
    lengths, start = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}, time.perf_counter()
    tokens = model.generate(**prompt, **lengths, do_sample=False, cache_implementation=cache)
    return _TOKENS / (time.perf_counter() - start), tokens[0].tolist()


def race(folder: Path, seconds: float) -> None:
    """`seconds` are for each of Dynamo's graphs."""
    torch.set_num_threads(available_cpus())
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(_PROMPT, return_tensors="pt")
    header("type", "cache", "ours, tokens a second", "eager", "×", "the same tokens")
    for dtype, cache in product(("float32", "bfloat16"), ("dynamic", "static")):
        torch.compiler.reset()
        shutil.rmtree(out := folder / f"generate-{dtype}-{cache}", ignore_errors=True)
        ours, eager = (
            transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=getattr(torch, dtype))
            for _ in range(2)
        )
        options: Any = {"freeze": True, "time": seconds, "store": None, "out": out}
        ours.forward = torch.compile(ours.forward, backend="nltsp", options=options)
        is_same = _timed(ours, cache, prompt)[1] == _timed(eager, cache, prompt)[1]
        _timed(ours, cache, prompt)
        rates = np.array(
            [[_timed(m, cache, prompt)[0] for m in (ours, eager)] for _ in range(_TURNS)]
        )
        ratio, each = (
            np.median(rates[:, 0] / rates[:, 1]),
            (f"{x:.1f}" for x in np.median(rates, 0)),
        )
        row(dtype, cache, *each, f"{ratio:.2f}", "yes" if is_same else "no")
