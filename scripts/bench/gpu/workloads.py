"""What is checked, raced and collected on a GPU."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.target import Target
from scripts.bench.cpu.suites import conv, depthwise
from scripts.bench.gpu.kinds import OTHER_KINDS
from scripts.data import networks
from scripts.data.sampling import random_spec_of
from tuner.backends.space import Space
from tuner.workloads.spec import OPERATORS, keys_of, parse_spec

FLOATS = ("float32", "float16")
DTYPES = (*FLOATS, "int32")
TRAINING, HELD_OUT = "training", "held-out"

# These are checked with every kind of pipeline. The first copies whole vectors, and the second
# cannot.
THOROUGH = [
    f"{spec},dtype={dtype}"
    for spec in (conv(9, 32, 48), "matmul:m=37,n=75,k=333")
    for dtype in DTYPES
]
# Sketches and epilogues that a draw may miss.
_RARE = [
    "softmax:m=2,n=30011",
    "layer_norm:m=3,n=16500",
    "matmul:m=3,n=72,k=2000,bias=1,act=gelu",
    "batch_matmul:b=3,m=40,n=56,k=72,bias=1,act=silu",
    conv(13, 24, 40, "stride=2,layout=nchw,bias=1,act=relu"),
    "conv2d_grad_input:h=13,w=13,ci=16,co=24,stride=2",
]
# Triton's kernels whose operands TMA can load, with every edge cut short.
BY_TMA = [
    "matmul:m=200,n=136,k=328,bias=1,dtype=float16",
    "batch_matmul:b=3,m=72,n=40,k=136,dtype=bfloat16",
    "attention:b=4,m=200,n=200,d=72,group=2,causal=1,dtype=float16",
    "attention:b=3,m=70,n=333,d=64,dtype=bfloat16",
    conv(13, 40, 72, "n=2,k=1,dtype=float32"),
]
_RAGGED, _CHECKED_FLOPS = (6, 38, 72, 130), (10**4, 10**7)

HEADLINES = [
    "matmul:m=4096,n=4096,k=4096,dtype=float16",
    "matmul:m=4096,n=4096,k=4096,dtype=float32",
    "attention:b=32,m=4096,n=4096,d=128,group=4,causal=1,dtype=bfloat16",
    "attention:b=96,m=512,n=512,d=64,dtype=float16",
    "matmul:m=2048,n=4096,k=1024,bias=1,dtype=bfloat16",
    conv(28, 128, 128, "n=64,dtype=bfloat16"),
    conv(56, 64, 64, "n=64,dtype=float16"),
    conv(14, 256, 256, "n=32,dtype=float32"),
    "matmul:m=1024,n=3072,k=768,dtype=float16",
    "matmul:m=128,n=768,k=768,dtype=float32",
    "matmul:m=16,n=4096,k=4096,dtype=float16",
    "batch_matmul:b=96,m=128,n=128,k=64,dtype=float16",
    conv(56, 64, 64, "dtype=float32"),
    conv(224, 3, 64, "n=8,k=7,stride=2,dtype=float16"),
    depthwise(56, 144, "n=32,dtype=float16"),
    "softmax:m=8192,n=1024,dtype=float16",
]

# The datasets' layers have the batch of a CPU, which leaves most of a GPU idle.
_BATCHES = (8, 32, 1)
_MAX_FLOPS, _MAX_BYTES = 4 * 10**10, 128 << 20


def checked(target: Target, rng: np.random.Generator) -> list[str]:
    """The SPECs to check: each operator in each dtype, with random ragged sizes and options."""
    specs = THOROUGH + [f"{spec},dtype={dtype}" for spec in _RARE for dtype in FLOATS]
    specs += BY_TMA + OTHER_KINDS
    for name, dtype in itertools.product(OPERATORS, DTYPES):
        with suppress(InputError):
            parse_spec(name, dtype)
            specs.append(_ragged(name, dtype, target, rng))
    return specs


def _ragged(name: str, dtype: str, target: Target, rng: np.random.Generator) -> str:
    while True:
        with suppress(InputError):  # GPUs have no kernel for a few combinations of options.
            workload = parse_spec(random_spec_of(name, rng, [dtype], _RAGGED))
            if _CHECKED_FLOPS[0] <= workload.problem.flops <= _CHECKED_FLOPS[1]:
                return Space.of(workload, target).spec


def layers(rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """The split and the SPEC of each layer, in each float type and at each batch.

    All layers come once, in a random order, before any comes again. So however early a run ends, it
    has a fair sample.
    """
    splits = {TRAINING: networks.TRAINING, HELD_OUT: networks.HELD_OUT}
    found = [
        (split, spec)
        for split, group in splits.items()
        for specs in group.values()
        for spec in specs + _gradients(specs)
    ]
    order, seen = rng.permutation(len(found)), {parse_spec(spec).spec for spec in HEADLINES}
    for turn in range(len(FLOATS) * len(_BATCHES)):
        for at, (split, spec) in enumerate((found[each] for each in order), turn):
            spec = _batched(f"{spec},dtype={FLOATS[at % 2]}", _BATCHES[at % len(_BATCHES)])
            if spec not in seen:
                seen.add(spec)
                yield split, spec


def _gradients(specs: list[str]) -> list[str]:
    """The gradients of a network's first convolution that does not read the image itself."""
    for name, keys in (keys_of(parse_spec(spec).spec) for spec in specs):
        if name == "conv2d" and int(keys["ci"]) > 3:
            sizes = ",".join(f"{key}={keys[key]}" for key in OPERATORS[name].sizes)
            return [f"conv2d_grad_{of}:{sizes}" for of in ("input", "weight")]
    return []


def _batched(spec: str, batch: int) -> str:
    """The SPEC with its first size, which counts independent pieces, multiplied up to `batch`."""
    name, keys = keys_of(parse_spec(spec).spec)
    first = next(iter(keys))
    while True:
        pairs = keys | {first: str(int(keys[first]) * batch)}
        workload = parse_spec(f"{name}:{','.join(map('='.join, pairs.items()))}")
        fits = workload.problem.flops <= _MAX_FLOPS and workload.problem.size_bytes <= _MAX_BYTES
        if fits or not (batch := batch // 2):
            return workload.spec
