"""Operators in int8 and bfloat16 beside oneDNN, which gets its weights packed ahead of time."""

import json
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import tuner
from nltsp.cpus import available_cpus
from scripts.bench.command import run_command
from scripts.bench.cpu.peers import Call, in_turns_us, peers
from scripts.bench.cpu.suites import conv, depthwise
from scripts.bench.precision.peak import share
from scripts.bench.tables import header, row
from tuner.workloads.spec import keys_of, parse_spec
from tuner.workloads.workload import Workload

_SHAPES = [
    conv(56, 64, 64),
    conv(14, 256, 256),
    conv(28, 128, 256, "stride=2"),
    conv(56, 64, 256, "k=1"),
    conv(14, 1024, 256, "k=1"),
    depthwise(56, 144),
    "matmul:m=128,n=768,k=768",
    "matmul:m=128,n=3072,k=768",
    "matmul:m=512,n=384,k=1536",
    "matmul:m=8,n=4096,k=1024",
]


def _in_bytes(workload: Workload, x: torch.Tensor, w: torch.Tensor) -> Call:
    """oneDNN's call with unsigned data, its fastest, and a result of four bytes like ours."""
    (name, keys), onednn, x = keys_of(workload.spec), torch.ops.onednn, x.view(torch.uint8)
    scales, zeros = torch.ones(w.shape[-1]), torch.zeros(w.shape[-1], dtype=torch.int64)
    result: tuple[Any, ...] = 1.0, 0, torch.float32, "none", [], ""
    if name == "matmul":
        packed = onednn.qlinear_prepack(w.T.contiguous(), list(x.shape))
        linear = onednn.qlinear_pointwise.default
        return partial(linear, x, 1.0, 0, packed, scales, zeros, None, *result)
    sizes = [[int(keys[key])] * 2 for key in ("stride", "pad", "dilation")]
    window, image = (*sizes, x.shape[-1] // w.shape[-2]), x.permute(0, 3, 1, 2)
    weight = w.permute(3, 2, 0, 1).contiguous()
    packed = onednn.qconv_prepack(weight, scales, 1.0, 0, *window, list(image.shape))
    arguments = image, 1.0, 0, packed, scales, zeros, None, *window, *result
    return partial(onednn.qconv_pointwise.default, *arguments)


def race(folder: Path, seconds: float) -> None:
    torch.set_num_threads(available_cpus())
    has_bfloat16, ratios = torch.ops.mkldnn._is_mkldnn_bf16_supported(), []
    header("operator", "ours, µs", "oneDNN, µs", "×", "share of the peak")
    for dtype in ["int8", "bfloat16"][: 1 + has_bfloat16]:
        for workload in (parse_spec(shape, dtype) for shape in _SHAPES):
            out = folder / f"{workload.label}-{dtype}-{seconds:g}s"
            if not (out / "kernel.json").exists():
                run_command(workload.spec, seconds, out)
            x, w = (
                torch.randint(-100, 100, tensor.shape).to(getattr(torch, dtype))
                for tensor in workload.problem.inputs
            )
            theirs = (
                _in_bytes(workload, x, w) if dtype == "int8" else peers(workload, x, w)["oneDNN"]
            )
            kernel: Any = tuner.load(out)
            ours_us, theirs_us = in_turns_us(
                {"ours": partial(kernel.prepare(w), x), "": theirs}
            ).values()
            ratios.append(theirs_us / ours_us)
            sketch = json.loads((out / "kernel.json").read_bytes())["record"]["sketch"]
            reached = share(sketch, workload.problem.flops, ours_us)
            row(workload.spec, f"{ours_us:.0f}", f"{theirs_us:.0f}", f"{ratios[-1]:.2f}", reached)
    print(f"\ngeometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    if not has_bfloat16:
        print("oneDNN has no bfloat16 on this CPU, so those operators were left out.")
