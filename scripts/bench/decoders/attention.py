"""Attention alone, beside PyTorch's fused operator."""

from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import tuner
from nltsp.cpus import available_cpus
from scripts.bench.command import run_command
from scripts.bench.cpu.peers import in_turns_us
from scripts.bench.tables import header, row
from tuner.workloads.spec import parse_spec

# Tokens, heads and the elements of a head.
_SHAPES = [(128, 12, 64), (512, 12, 64), (1024, 8, 128), (2048, 8, 64), (8192, 2, 64)]


def race(folder: Path, seconds: float) -> None:
    torch.set_num_threads(available_cpus())
    ratios = []
    header("tokens", "heads", "causal", "ours, ms", "PyTorch, ms", "×")
    for tokens, heads, depth in _SHAPES:
        for causal in (0, 1):
            workload = parse_spec(
                f"attention:b={heads},m={tokens},n={tokens},d={depth},causal={causal}"
            )
            if not ((out := folder / f"{workload.label}-{seconds:g}s") / "kernel.json").exists():
                run_command(workload.spec, seconds, out)
            operands, kernel = torch.randn(3, 1, heads, tokens, depth), tuner.load(out)
            fused: Any = torch.nn.functional.scaled_dot_product_attention
            calls: Any = {"ours": partial(kernel, *operands[:, 0])}
            calls["theirs"] = partial(fused, *operands, is_causal=bool(causal))
            torch.testing.assert_close(calls["ours"](), calls["theirs"]()[0], atol=1e-4, rtol=0)
            ours_us, theirs_us = in_turns_us(calls).values()
            ratios.append(theirs_us / ours_us)
            times = (f"{each / 1e3:.3g}" for each in (ours_us, theirs_us))
            row(tokens, f"{heads} × {depth}", ("no", "yes")[causal], *times, f"{ratios[-1]:.2f}")
    print(f"\ngeometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
