"""Tune whole networks, and time them beside ONNX Runtime, OpenVINO and torch.compile.

    python -m scripts.bench.networks.speed [--time 300] [NETWORK ...]

It needs the extra `bench`, and Hugging Face's hub for the weights. The default six take about 45
minutes. Then each is rebuilt from its records. Memory is the sum over the command and its workers.
"""

import shutil
from pathlib import Path

import numpy as np

from measure.checks.compare import Expected, max_error
from nltsp.terminal import new_parser
from scripts.bench.command import run_command
from scripts.bench.networks.peers import PEERS, in_turns
from scripts.bench.networks.zoo import NETWORKS, onnx_file
from scripts.bench.tables import header, row

_OURS, _TURNS = "ours", 9
_DEFAULT = ("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "bert", "vit")


def main() -> None:
    parser = new_parser("scripts.bench.networks.speed", __doc__)
    add = parser.add_argument
    add("networks", nargs="*", metavar="NETWORK", help=", ".join(NETWORKS))
    add("--time", type=float, default=300)
    add(
        "--keep",
        type=Path,
        default=Path("runs/networks"),
        metavar="DIR",
        help="where to keep the models and runs",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - set(NETWORKS):
        parser.error(f"there is no network {unknown.pop()}. Choose from {', '.join(NETWORKS)}.")
    times = [f"{name}, ms" for name in (_OURS, *PEERS)]
    header("network", *times, "× the fastest", "max error", "trials", "peak GB", "rebuilt in")
    for name in arguments.networks or _DEFAULT:
        path = onnx_file(name, arguments.keep.absolute())
        shutil.rmtree(out := path.with_name(f"{name}-{arguments.time:g}s"), ignore_errors=True)
        run = run_command(str(path), arguments.time, out)
        turns_us, outputs = in_turns({_OURS: out} | {peer: peer for peer in PEERS}, path, _TURNS)
        rebuilt = run_command(str(path), arguments.time, out, "--trials", "0")
        row(
            name,
            *(f"{np.median(each) / 1e3:.1f}" for each in turns_us.values()),
            f"{min(np.median(turns_us[peer] / turns_us[_OURS]) for peer in PEERS):.2f}",
            f"{max_error(outputs[_OURS], Expected(outputs[PEERS[0]].astype(np.float64))):.0e}",
            run.trials,
            f"{run.peak_bytes / 1e9:.1f}",
            f"{rebuilt.wall_s:.0f} s",
        )


if __name__ == "__main__":
    main()
