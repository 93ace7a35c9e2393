"""What the GPU's model is worth beyond its training: for our own kernels, and on another GPU."""

import argparse
import math
from dataclasses import replace
from typing import Any

import numpy as np

from nltsp.cost.metrics import summary
from nltsp.cost.models.files import load_model, new_model
from nltsp.cost.models.model import CostModel
from nltsp.schedule.batch import Trees
from scripts.bench.model.figures import SEEDS, spread
from scripts.bench.tables import header, row
from scripts.bench.triton.replays import at_random, drawn, figures, model_of
from scripts.data import public_logs
from scripts.data.triton_timings import TimedShape, shapes_of
from tuner.backends.space import Space
from tuner.backends.targets import resolve_target
from tuner.workloads.spec import parse_spec

_SHAPES = 200
_TILE = 8  # the rows and the columns of one tile of a warp's matrix instruction


def own_kernels(arguments: argparse.Namespace) -> None:
    """Rank the configurations that the `tiled` sketch can express. The times are still Triton's."""
    header("as our own kernels", "top-1", "top-3", "tau")
    for gpu in ("a100", "h100"):
        shapes = shapes_of(arguments.timings, f"{gpu}-networks")
        plain = [s for s in shapes if s.facts["mat1_dtype"] == "torch.float16"]
        plain = [s for s in plain if s.facts["mat1_stride_1"] == s.facts["mat2_stride_1"] == "1"]
        trees = dict(filter(None, map(_as_tiled, drawn(plain, 0, _SHAPES))))

        def scored(model: CostModel, trees: dict[TimedShape, Trees] = trees) -> list[float]:
            def ranker(shape: TimedShape) -> list[Any]:
                scores = model.score(trees[shape], resolve_target(shape.target))
                return [shape.configs[at] for at in np.argsort(-scores)]

            return figures([*trees], ranker)

        rows = {
            "random": [figures([*trees], at_random(seed)) for seed in SEEDS],
            "the prior alone": [scored(new_model("nltsp", 0))] * 2,
            "the model": [scored(load_model(model_of(arguments, seed), 0)) for seed in SEEDS],
        }
        for name, found in rows.items():
            first, _, third, tau = zip(*found, strict=True)
            row(
                f"{gpu.upper()}, {len(trees)} shapes, {name}",
                spread(first),
                spread(third),
                spread(tau),
            )


def _as_tiled(shape: TimedShape) -> tuple[TimedShape, Trees] | None:
    spec = "matmul:m={m},n={n},k={k},dtype=float16".format(**shape.facts)
    space = Space.of(parse_spec(spec), resolve_target(shape.target))
    if not (sketch := next((s for s in space.sketches if s.name == "direct/tiled"), None)):
        return None
    rows, kept = [], []
    for at, config in enumerate(shape.configs):
        m, n, k = (config.kwargs[f"BLOCK_{side}"] for side in "MNK")
        down = min(
            max(2 ** round(math.log2(config.num_warps * m / n) / 2 + 0.01), 1), config.num_warps
        )
        across = config.num_warps // down
        wanted = {"stages": config.num_stages, "copies": 1 + (config.num_stages > 1), "padded": 1}
        wanted |= {"depth": k, "row_warps": down, "row_tiles": m / down / _TILE}
        wanted |= {"column_warps": across, "column_tiles": n / across / _TILE}
        values = [wanted.get(h.name.partition(".")[2], h.default) for h in sketch.holes]
        is_offered = all(v in hole.choices for v, hole in zip(values, sketch.holes, strict=True))
        if (
            is_offered
            and math.isfinite(shape.latency_us[at])
            and sketch.legal(np.array([values], np.int64))[0]
        ):
            rows.append(values)
            kept.append(at)
    if len(kept) < 4:
        return None
    configs, times = [shape.configs[at] for at in kept], [shape.latency_us[at] for at in kept]
    return replace(shape, configs=configs, latency_us=times), sketch.trees(np.array(rows, np.int64))


def other_gpu(arguments: argparse.Namespace) -> None:
    tasks = [
        t for name in public_logs.ansor_logs("rtx3080") for t in public_logs.tasks(arguments, name)
    ]
    models = [load_model(model_of(arguments, seed), 0) for seed in SEEDS]
    found = [summary([model.ranking(model.examples(task)) for task in tasks]) for model in models]
    header("Ansor on an RTX 3080", "top-1", "top-5", "tau")
    row(
        "the model",
        *(spread(each[name] or 0 for each in found) for name in ("top1", "top5", "kendall_tau")),
    )
