"""The command line of `python -m tuner.tune`. Little is imported until the arguments are read."""

import argparse
import functools
import gc
import sys
import time
from collections.abc import Sequence

from nltsp.errors import InputError
from nltsp.terminal import carry_out, new_parser

_EPILOG = """\
some workloads, with their defaults (--list shows them all):
  conv2d:n=1,h=56,w=56,ci=64,co=64,k=3,stride=1,pad=1,dilation=1,groups=1
  matmul:m=512,n=512,k=512
  batch_matmul:b=12,m=128,n=128,k=64

examples:
  python -m tuner.tune --workload conv2d --target cpu --time 30
  python -m tuner.tune --workload conv2d --target ascend
  python -m tuner.tune --workload matmul:dtype=float16 --target cuda:sm_90
  python -m tuner.tune --workload matmul --target ascend --device-python npu/bin/python --time 300
  python -m tuner.tune --workload conv2d:h=28,w=28,ci=128,co=128 --no-winograd
  python -m tuner.tune --workload matmul:m=197,n=768,k=768 --trials 50 --json
  python -m tuner.tune --workload resnet18.onnx --input-shape batch=1 --time 120 --out runs/r18
  python -m tuner.tune --workload resnet18.onnx --max-memory 2MiB

exit status: 0 kernel written, 1 none could be had, 2 wrong call, 130 interrupted"""


def make_parser() -> argparse.ArgumentParser:
    about = "Search for the fastest kernel of an operator or a network, verify it, and export it."
    parser = new_parser("tuner.tune", about, _EPILOG)
    add = parser.add_argument
    add(
        "--workload",
        metavar="SPEC",
        nargs="+",
        help="an operator's name, then any key=value pairs; or an .onnx or .pt2 file",
    )
    add(
        "--input-shape",
        metavar="NAME=SIZES",
        nargs="+",
        action="extend",
        help="fix a network's symbolic dimensions: x=1,3,224,224 for an input, batch=1 for one",
    )
    add(
        "--objective",
        default="latency",
        metavar="latency|memory",
        help="make a network as fast as can be (default), or as small",
    )
    add(
        "--max-memory",
        metavar="SIZE",
        nargs="+",
        help="the most that a network's activations and scratch may take, such as 8MiB",
    )
    add("--list", action="store_true", help="show every workload with its keys, and exit")
    add(
        "--target",
        default="cpu",
        help="cpu (default), cuda, rocm or ascend, with an optional chip: cpu:avx2, cuda:sm_80, "
        "rocm:gfx90a, ascend:910B1",
    )
    add(
        "--time",
        type=float,
        metavar="SECONDS",
        help="wall clock of the whole command (without --trials: 60, or 300 for a network)",
    )
    add("--trials", type=int, metavar="N", help="how many new candidates to measure")
    add(
        "--threads",
        type=int,
        metavar="N",
        help="threads of a CPU kernel (default: one for each core)",
    )
    add(
        "--out",
        metavar="DIR",
        help="folder for records and kernel (default: under runs/); the same folder again resumes",
    )
    add("--no-winograd", dest="winograd", action="store_false", help="keep plain summation")
    add(
        "--bundle",
        metavar="FILE",
        help="pack candidates into this file, to measure on a GPU or NPU elsewhere",
    )
    add("--cluster", metavar="ray://HOST:PORT|auto", help="build and measure on this Ray cluster")
    add(
        "--cluster-device",
        metavar="TEXT",
        help="if its nodes differ, measure on those whose device has this in its name",
    )
    add("--rpc", metavar="HOST:PORT/KEY", help="measure on the boards behind this TVM RPC tracker")
    add_shared_options(parser)
    return parser


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    """Those that `python -m tuner.fuse` has too."""
    add = parser.add_argument
    add("--seed", type=int, default=0, metavar="N", help="seed of the search (default: 0)")
    add(
        "--store",
        default="default",
        metavar="DIR|none",
        help="library of records across runs (default: in your cache)",
    )
    add("--json", action="store_true", help="print one JSON object in place of the summary")
    add(
        "--model",
        metavar="PATH|pretrained|untrained|random",
        help="the cost model to start from (default: pretrained)",
    )
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="give up on one candidate after this long (default: by its size)",
    )
    add(
        "--device-python",
        metavar="PYTHON",
        help="the Python whose torch reaches your GPUs or NPUs, if it is not this one",
    )
    add(
        "--no-install",
        dest="install",
        action="store_false",
        help="do not install the vendor's Ascend tools if they are missing",
    )


def main(argv: Sequence[str] | None = None) -> int:
    action = functools.partial(_run, start=time.monotonic())
    interrupted = "interrupted: finished trials are kept, and the same command resumes"
    return carry_out(make_parser(), argv, action, interrupted)


def _run(arguments: argparse.Namespace, start: float) -> int:
    if arguments.list:
        from tuner.workloads.spec import listing

        print(listing())
        return 0
    if not arguments.workload:
        raise InputError("--workload is missing. Try --workload conv2d, or see --help.")
    arguments.workload = " ".join(arguments.workload)
    arguments.max_memory = arguments.max_memory and " ".join(arguments.max_memory)
    from tuner.session.command import run

    return run(arguments, start)


if __name__ == "__main__":
    # Importing torch makes a million objects. Left alone, the collector spends a second going
    # over them, and another at exit.
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)
