"""Fuse the training steps of four blocks for Ascend, and count what that saves.

    python -m scripts.bench.ascend.fuse [PART ...] [--device-python PYTHON]

`real` and `single` fuse them at full width, for a batch and for one short sample. `mixed` is `real`
with float32 weights under autocast. `small` trains each for 20 steps in the vendor's interpreter,
beside eager, without autocast and with it. `planted` spoils a rewrite. All take about half an hour.
Without an NPU, the times are estimates.
"""

import itertools
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

import tuner
from measure.ascend import tools
from nltsp.terminal import new_parser
from scripts import training_blocks
from scripts.bench.tables import header, row
from tuner.training.kernels.formulas import FORMULAS

_BLOCKS = {"gpt2": "GPT-2", "llama": "Llama", "bert": "BERT", "resnet": "ResNet"}
_PARTS = ("real", "single", "mixed", "small", "planted")


def fused(function: str, out: Path, *more: str) -> Any:
    command = [sys.executable, "-m", "tuner.fuse", f"{training_blocks.__file__}:{function}"]
    options = ["--target", "ascend", "--out", str(out), "--store", "none", "--json", *more]
    return json.loads(
        subprocess.run(
            command + options, check=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ).stdout
    )


def fall(data: Any, key: str, unit: float = 1) -> list[str]:
    before, after = (data[key.format(side)] for side in ("before", "after"))
    return (
        [f"{before / unit:,.0f} → {after / unit:,.0f}", f"{before / after:.2f}"]
        if after
        else [""] * 2
    )


def counted(prefix: str, folder: Path, more: list[str]) -> None:
    found = {
        title: fused(prefix + name, folder / (prefix + name), *more)
        for name, title in _BLOCKS.items()
    }
    header("block", "launches", "×", "× by tensor", "Inductor's", "MB", "×", "seconds")
    for title, data in found.items():
        others = (
            f"{data['launches_per_tensor'] / data['launches_after']:.1f}",
            data["launches_inductor"],
        )
        row(
            title,
            *fall(data, "launches_{}"),
            *others,
            *fall(data, "bytes_{}", 1e6),
            round(data["seconds"]),
        )
    header("block", "µs on the device", "×", "µs with the host", "×", "ceiling")
    gains = []
    for title, data in found.items():
        ceiling = data["products_us"] and f"{data['kernels_before_us'] / data['products_us']:.2f}"
        cells = [*fall(data, "kernels_{}_us"), *fall(data, "step_{}_us"), ceiling or ""]
        gains.append([float(cell) for cell in (cells[1], *cells[3:]) if cell])
        row(title, *cells)
    means = ", ".join(f"{geometric_mean(each):.2f}" for each in zip(*gains, strict=True))
    print(f"\nThe times are {data['source']}. The ratios' geometric means: {means}")


def trained(function: str, out: Path) -> Any:
    """Train with a fused package, under a Python with torch and the interpreter but no nltsp."""
    path = f"{tools.find().folder}:{sysconfig.get_path('purelib')}"
    script = str(Path(__file__).with_name("fused_training.py"))
    command = [sys.executable, "-S", script, str(out), f"{training_blocks.__file__}:{function}"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path}
    return json.loads(subprocess.check_output(command, env=environment))


def small(folder: Path) -> None:
    keys, counts = ("loss", "gradients", "curve", "buffers"), ("fused_calls", "fused_updates")
    errors = (f"error of the {key}" for key in keys)
    header("block", "autocast", *errors, "fused calls", "fused updates", "skipped", "by eager")
    for dtype, (name, title) in itertools.product(("", "bfloat16", "float16"), _BLOCKS.items()):
        function = f"small_{name}"
        fused(function, out := folder / f"{function}{dtype}", *["--autocast", dtype] * bool(dtype))
        ways = trained(function, out)
        errors = (f"{max(way[key] for way in ways.values()):.0e}" for key in keys)
        rest = (ways["step"][key] for key in (*counts, "skipped", "skipped_by_eager"))
        row(title, dtype, *errors, *rest)
    print()


def planted(folder: Path) -> None:
    right = FORMULAS["gelu_backward"]
    with mock.patch.dict(FORMULAS, gelu_backward=lambda *a, **k: right(*a, **k) * 1.002):
        data = tuner.fuse_step(*training_blocks.small_bert(), out=folder / "planted", store=None)
    print("With GELU's gradient 0.2% too large:")
    for attempt in (a for intent in data["intents"] for a in intent["attempts"]):
        if "gelu_backward" in attempt["operators"]:
            print(
                f"  {attempt['proposal']} ({attempt['operators']}): {attempt['reason'] or 'KEPT'}"
            )
    error = trained("small_bert", folder / "planted")["step"]["gradients"]
    print(f"The package's gradients are off by {error:.0e}.")


def main() -> None:
    parser = new_parser("scripts.bench.ascend.fuse", __doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(_PARTS))
    parser.add_argument("--device-python", metavar="PYTHON", help="to measure on its NPU")
    arguments = parser.parse_args()
    if unknown := set(parts := arguments.parts or _PARTS) - set(_PARTS):
        parser.error(f"there is no part {unknown.pop()}. See --help.")
    more = ["--device-python", arguments.device_python] if arguments.device_python else []
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            if part in ("real", "single"):
                counted("single_" if part == "single" else "", Path(folder), more)
            elif part == "mixed":
                counted("mixed_", Path(folder), [*more, "--autocast", "bfloat16"])
            else:
                (small if part == "small" else planted)(Path(folder))


if __name__ == "__main__":
    main()
