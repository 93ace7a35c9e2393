"""Hold our ranking against the compilers: its speed, and its verdicts on what fits."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import tuner.triton
from measure.ascend import tools
from nltsp.ir.chips.gpu import figures_of
from scripts.bench.tables import header, row
from scripts.bench.triton.kernels import cases
from scripts.bench.triton.kernels.case import Invocation, KernelCase
from tuner.triton.ranking import ConfigRanking
from tuner.triton.reading.launch import KernelCall, UserKernel
from tuner.triton.reading.reader import bound
from tuner.triton.space import ConfigSpace, knobs_of, text_of
from tuner.triton.targets import named_target

_TIMED = ("matmul", "linear_gelu", "conv2d", "flash_attention", "softmax")
_CHIPS = {
    "cuda:sm_80": ("cuda", 80, 32),
    "cuda:sm_90": ("cuda", 90, 32),
    "rocm:gfx942": ("hip", "gfx942", 64),
}


def _sample(case: KernelCase, count: int) -> list[Any]:
    whole = ConfigSpace(case.space).whole()
    return random.Random(0).sample(whole, min(count, len(whole)))


def _ranked(case: KernelCase, configs: list[Any], call: Invocation, target: str) -> list[Any]:
    return tuner.triton.rank(
        case.kernel, configs, call.grid, *call.args, target=target, **call.kwargs
    )


def _call(case: KernelCase, call: Invocation) -> KernelCall:
    return KernelCall(UserKernel(case.kernel), call.grid, call.args, call.kwargs)


@contextmanager
def _with_no_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        yield


def _compiled(call: KernelCall, config: Any, target: str) -> Any:
    """What a launch would compile."""
    launch = call.launch(config)
    binding = bound(call, launch, is_exact=True)
    hints = {(at,): [["tt.divisibility", 16]] for at in binding.aligned}
    source = ASTSource(call.kernel.function, *binding.signature, hints)
    return triton.compile(source, GPUTarget(*_CHIPS[target]), launch.options)


def speed(_: argparse.Namespace) -> None:
    """The first key is the small call. Neither side's time has the imports."""
    target, warming = "cuda:sm_90", cases()["batched_matmul"]
    header("kernel, ms", "compiling one", "ranking 100, a new key", "ranking 100, the first key")
    with _with_no_cache():
        (config,) = _ranked(warming, _sample(warming, 1), warming.large(), target)
        _compiled(_call(warming, warming.large()), config, target)
        for name in _TIMED:
            case, seconds = cases()[name], []
            configs, calls = _sample(case, 100), [case.small(), case.large()]
            for call in calls:
                start = time.perf_counter()
                ranked = _ranked(case, configs, call, target)
                seconds.append(time.perf_counter() - start)
            compiling = []
            for config in ranked[:: len(ranked) // 7]:
                start = time.perf_counter()
                _compiled(_call(case, calls[1]), config, target)
                compiling.append(time.perf_counter() - start)
            row(name, *(f"{1e3 * each:.0f}" for each in (median(compiling), *seconds[::-1])))


def shared(_: argparse.Namespace) -> None:
    """Compile configurations near the limit of shared memory, on either side of our verdict."""
    header(
        "target",
        "configurations",
        "dropped, and too large",
        "dropped, but fit",
        "kept, but too large",
    )
    with _with_no_cache():
        for target in _CHIPS:
            counts, limit = (
                Counter[tuple[bool, bool]](),
                figures_of(target.partition(":")[2]).shared_kib << 10,
            )
            for name in ("matmul", "int8_matmul", "conv2d", "descriptor_matmul", "flash_attention"):
                case = cases()[name]
                configs = [each for each in _sample(case, 400) if each.num_warps > 4]
                kept = _ranked(case, configs, call := case.large(), target)
                configs.sort(key=lambda each: each.num_stages * sum(each.kwargs.values()))
                chosen = [c for c in configs if c in kept][-4:] + [
                    c for c in configs if c not in kept
                ][:4]
                for config in chosen:
                    needed = _compiled(_call(case, call), config, target).metadata.shared
                    counts[config in kept, needed <= limit] += 1
            row(
                target,
                counts.total(),
                counts[False, False],
                counts[False, True],
                counts[True, False],
            )


def ascend(_: argparse.Namespace) -> None:
    """The vendor's side is a launch by its own Triton, which shares no code with ours."""
    verdicts, start = {}, time.perf_counter()
    for name, case in cases().items():
        if name == "descriptor_matmul":
            continue
        blocks = {
            knob: values for knob, values in case.space.items() if not knob.startswith("num_")
        }
        configs = _sample(replace(case, space=blocks), 24)
        kept = _ranked(case, configs, call := case.large(), "ascend")
        ranking = ConfigRanking(
            _call(case, call), ConfigSpace(configs), named_target("ascend"), "pretrained"
        )
        ranking.explore()
        plain = {text_of(each.config) for each in ranking.fitting}
        verdicts[name] = [(knobs_of(c), c in kept, text_of(c) in plain) for c in configs]
    seconds = time.perf_counter() - start
    asked = json.dumps({name: [each[0] for each in found] for name, found in verdicts.items()})
    path = [tools.find().folder, Path(__file__).parents[3], Path(torch.__file__).parents[1]]
    done = subprocess.run(
        [sys.executable, "-m", "scripts.bench.triton.vendor_launches"],
        input=asked,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        env=os.environ | {"PYTHONPATH": ":".join(map(str, path))},
    )
    theirs = json.loads(done.stdout.splitlines()[-1])
    pairs = [(a, b) for name in verdicts for a, b in zip(verdicts[name], theirs[name], strict=True)]
    judged = [(ours, verdict == "fits") for ours, verdict in pairs if verdict != "fails"]
    print(f"{len(pairs)} configurations in {seconds:.0f} s: {Counter(each[1] for each in pairs)}")
    header("our verdict", "agrees", "drops one that fits", "keeps one that overflows")
    for name, at in (("with the vendor's tools", 1), ("without them", 2)):
        counts = Counter((ours[at], fits) for ours, fits in judged)
        agreeing = counts[True, True] + counts[False, False]
        row(name, f"{agreeing} of {len(judged)}", counts[False, True], counts[True, False])
