"""The measured times of github.com/AlnisM/autoheuristic-datasets, which the project does not hold.

`datasets/README.md` says which files these are. Each shape becomes a call of a matching kernel.
"""

import argparse
import csv
import io
import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
import triton

from nltsp.cost.tasks import TimedTrees
from nltsp.outcome import Outcome, Source, Status
from nltsp.records.record import Record
from scripts.data import matching_kernels, public_logs
from tuner.triton.reading.frontends import OwnFrontEnd
from tuner.triton.reading.launch import KernelCall, UserKernel
from tuner.triton.reading.reader import KernelReader, KernelReading
from tuner.triton.space import text_of
from tuner.triton.targets import named_target

# For each table: its archive, the files in it, and the target.
TABLES = {
    f"{gpu}-{name}": (f"{gpu}_mm.zip", [f"{gpu}_{part}.txt" for part in parts], target)
    for gpu, target in (("a100", "cuda:sm_80"), ("h100", "cuda:sm_90"))
    for name, parts in (("synthetic", ["mm"]), ("networks", ["hf_train_mm", "timm_train_mm"]))
} | {"attention": ("flexattention_a100_data.zip", ["flexattention_data_a100.txt"], "cuda:sm_80")}
TRAINING = ("a100-synthetic", "h100-synthetic")
SPAN = 128  # of the keys in one block of attention's mask


@dataclass(frozen=True, eq=False)
class TimedShape:
    """A shape, and the median time of each configuration. It is infinite for one that failed."""

    facts: dict[str, str]
    target: str
    configs: list[Any]
    latency_us: list[float]

    @property
    def name(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.facts.items())

    @property
    def kernel(self) -> Any:
        return matching_kernels.product if "k" in self.facts else matching_kernels.attention

    def time_of(self, config: Any) -> float:
        return self.latency_us[self.configs.index(config)]

    def call(self, is_dense: bool = False) -> tuple[Any, tuple[Any, ...]]:
        """The grid and the arguments. Attention's mask is empty, as it was in the measurements."""
        sizes = {key: int(value) for key, value in self.facts.items() if value.isdigit()}
        name = self.facts.get("dtype") or self.facts["mat1_dtype"]
        kind: dict[str, Any] = {
            "dtype": getattr(torch, name.removeprefix("torch.")),
            "device": "meta",
        }
        m, n = sizes["m"], sizes["n"]
        if "k" not in sizes:
            b, h = sizes["b"], sizes["h"]
            arrays = [torch.empty(b, m, h, n, **kind) for _ in range(4)]
            spans = torch.tensor([m // SPAN * is_dense], dtype=torch.int32)
            arguments = *arrays, torch.empty(b * h, m, device="meta"), spans, h, m, SPAN, n
            return lambda meta: (triton.cdiv(m, meta["BLOCK_M"]), b * h), arguments
        k, strides = sizes["k"], [sizes[f"mat{at}_stride_{d}"] for at in (1, 2) for d in (0, 1)]
        left = torch.empty_strided((m, k), strides[:2], **kind)
        right = torch.empty_strided((k, n), strides[2:], **kind)
        precision = "ieee" if self.facts["using_tf32"] == "False" else "tf32"
        arguments = left, right, torch.empty(m, n, **kind), m, n, k, *strides, precision
        return lambda meta: (-(-m // meta["BLOCK_M"]) * -(-n // meta["BLOCK_N"]),), arguments


def shapes_of(folder: Path, table: str) -> list[TimedShape]:
    """The shapes of a table on which at least two configurations ran."""
    archive, files, target = TABLES[table]
    if not (folder / archive).exists():
        raise SystemExit(f"{folder / archive} is missing. See datasets/README.md for --timings.")
    times: dict[Any, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with zipfile.ZipFile(folder / archive) as opened:
        for member in (each for each in opened.namelist() if Path(each).name in files):
            lines = io.TextIOWrapper(opened.open(member), "utf-8")
            next(lines)
            for row in csv.DictReader(lines):
                choice, time_us = row.pop("choice"), 1e3 * float(row.pop("feedback"))
                if "triton" in choice:
                    times[tuple(row.items())][choice].append(time_us)
    shapes = (
        TimedShape(dict(facts), target, [*map(_config, each)], [*map(median, each.values())])
        for facts, each in times.items()
    )
    return [each for each in shapes if sum(map(math.isfinite, each.latency_us)) > 1]


def tasks(arguments: argparse.Namespace, table: str) -> list[TimedTrees]:
    """A table's shapes as tasks. Reading takes minutes, so records are kept."""
    return public_logs.kept_tasks(
        arguments.keep / f"triton-{table}.jsonl",
        lambda: _records(shapes_of(arguments.timings, table)),
    )


def _records(shapes: list[TimedShape]) -> Iterator[Record]:
    reader, kernel = KernelReader(OwnFrontEnd("nvidia")), UserKernel(shapes[0].kernel)
    for shape in shapes:
        call, target = KernelCall(kernel, *shape.call(), {}), named_target(shape.target)
        readings = reader.read(call, [*map(call.launch, shape.configs)])
        for config, reading, time_us in zip(shape.configs, readings, shape.latency_us, strict=True):
            assert isinstance(reading, KernelReading), reading
            if math.isfinite(time_us):
                outcome = Outcome(Status.OK, Source.MEASURED, (time_us,))
                yield Record(shape.name, target, text_of(config), "", {}, reading.tree, outcome, 0)


def _config(choice: str) -> Any:
    m, k, n, stages, warps = map(int, re.findall(r"=(-?\d+)", choice))
    blocks = {"BLOCK_M": m, "BLOCK_N": n} | ({"BLOCK_K": k} if k > 0 else {})
    return triton.Config(blocks, num_warps=warps, num_stages=stages)
