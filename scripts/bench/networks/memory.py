"""Tune networks for memory, and compare their peaks with TVM's and ONNX Runtime's.

    python -m scripts.bench.networks.memory [--time 150] [NETWORK ...]

Each is tuned twice, for speed and for memory, which takes about 70 minutes for all. The name
`scale` stands for the search alone, on a graph ten times ResNet-50's. It needs the extra `bench`,
and Hugging Face's hub for the weights.
"""

import math
import random
import shutil
import time
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import tuner
from measure.checks.compare import Expected, max_error
from nltsp.terminal import new_parser
from scripts.bench.command import run_command
from scripts.bench.networks.memory_peers import measured_bytes, tvm_planned_bytes
from scripts.bench.networks.peers import in_turns
from scripts.bench.networks.zoo import onnx_file
from scripts.bench.tables import header, row
from tuner.backends.targets import resolve_target
from tuner.graph.memory.arrangement import Arrangement
from tuner.graph.memory.search import PassSearch
from tuner.graph.memory.unrolling import unrolled
from tuner.graph.passes.sequence import graph_passes
from tuner.importers.files import read_network
from tuner.report.results import Arranged
from tuner.session.memory.layout import ArenaLayout
from tuner.session.memory.planning import search_seconds
from tuner.session.network.part import Subgraph

_NETWORKS = (
    "resnet18",
    "mobilenet_v2",
    "densenet121",
    "inception_v3",
    "darts",
    "unet",
    "bert",
    "gpt2",
)
_SCALE, _TURNS, _MAX_PASSES = "scale", 15, 8
_PEER = "ONNX Runtime"


def kib(size_bytes: float) -> str:
    return f"{size_bytes / 1024:,.0f}"


def tuned(paths: list[Path], seconds: float) -> None:
    sizes = "TVM", _PEER, "for speed", "for memory", "measured"
    header(
        "network",
        *(f"{name}, KiB" for name in sizes),
        "TVM ÷ ours",
        "ms",
        "× the fastest's time",
        "max error",
    )
    gains = []
    for path in paths:
        outs = {goal: path.with_name(f"{path.stem}-{goal}") for goal in ("latency", "memory")}
        for goal, out in outs.items():
            shutil.rmtree(out, ignore_errors=True)
            run_command(str(path), seconds, out, "--objective", goal)
        turns_us, outputs = in_turns({**outs, _PEER: _PEER}, path, _TURNS)
        theirs, fast, small = (
            tvm_planned_bytes(path),
            *(tuner.load(o).peak_bytes for o in outs.values()),
        )
        peaks = (
            theirs,
            measured_bytes(_PEER, path),
            fast,
            small,
            measured_bytes(outs["memory"], path),
        )
        gains.append(theirs / small)
        row(
            path.stem,
            *map(kib, peaks),
            f"{gains[-1]:.2f}",
            f"{np.median(turns_us['memory']) / 1e3:.1f}",
            f"{np.median(turns_us['memory'] / turns_us['latency']):.2f}",
            f"{max_error(outputs['memory'], Expected(outputs[_PEER].astype(np.float64))):.0e}",
        )
    print(f"\nTVM ÷ ours, in the geometric mean: {geometric_mean(gains):.2f}\n")


def searched(paths: list[Path], seconds: float) -> None:
    """Print the peaks of the pass search: activations alone, in KiB, with no kernel tuned."""
    steps = "before", "largest layer", "without bands", "ours", "lower bound", "random"
    header("network", "layers", *steps, "graphs", "seconds", "random's graphs", "passes")
    for path in paths:
        part, start = Subgraph.of(read_network(path, None, None, 0, 1)), time.monotonic()
        (ours := _search(part)).run(start + seconds)
        best, seconds_used = ours.smallest, time.monotonic() - start
        rival, rng, end = _search(part), random.Random(0), time.monotonic() + seconds
        while time.monotonic() < end:
            rival.score(rng.choices(rival.names, k=rng.randint(1, _MAX_PASSES)))
        layout, theirs = (_placed(part, search.smallest) for search in (ours, rival))
        peaks = (
            ours.default.peak_bytes,
            _largest_layer(ours),
            best.flow.peak_bytes,
            layout.arena_bytes + layout.outputs_bytes,
            max(layout.live_bytes),
            theirs.arena_bytes + theirs.outputs_bytes,
        )
        work = ours.arranged, f"{seconds_used:.0f}", rival.arranged
        row(path.stem, len(part.layers), *map(kib, peaks), *work, ", ".join(best.passes))


def _placed(part: Subgraph, arrangement: Arrangement) -> ArenaLayout:
    small = replace(part, layers=unrolled(arrangement), arranged=Arranged((), (), (), 0, 0))
    return ArenaLayout(small, [0] * len(small.layers))


def _search(part: Subgraph) -> PassSearch:
    assert part.graph
    return PassSearch(part.graph, resolve_target("cpu"), graph_passes())


def _largest_layer(search: PassSearch) -> int:
    """The bytes of the largest layer, which no order or placement of whole layers can go below."""
    sizes = search.default.flow.sizes
    return max(
        sum(sizes.get(name, 0) for name in (*call.reads, *(() if call.spare else call.writes)))
        for call in (unit.call for unit in search.default.units)
    )


def main() -> None:
    parser = new_parser("scripts.bench.networks.memory", __doc__)
    add = parser.add_argument
    add("networks", nargs="*", metavar="NETWORK", help=", ".join((*_NETWORKS, _SCALE)))
    add(
        "--time", type=float, default=150, help="seconds for each tuning; 0 runs the searches alone"
    )
    add(
        "--keep",
        type=Path,
        default=Path("runs/networks"),
        metavar="DIR",
        help="where to keep the models and runs",
    )
    arguments = parser.parse_args()
    names, folder = arguments.networks or [*_NETWORKS, _SCALE], arguments.keep.absolute()
    if unknown := set(names) - {*_NETWORKS, _SCALE}:
        parser.error(f"there is no network {unknown.pop()}. See --help.")
    if (paths := [onnx_file(name, folder) for name in names if name != _SCALE]) and arguments.time:
        tuned(paths, arguments.time)
    scale = [onnx_file(name, folder) for name in ("resnet50", "resnet500") if _SCALE in names]
    searched(paths + scale, search_seconds(math.inf))


if __name__ == "__main__":
    main()
