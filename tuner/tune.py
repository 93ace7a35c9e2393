"""The command line of `python -m tuner.tune`. Little is imported until the arguments are read."""

import argparse
import functools
import time
from collections.abc import Sequence

from nltsp.errors import InputError
from nltsp.terminal import as_a_process, carry_out, new_parser
from tuner.session.options import Caller, add_arguments, from_arguments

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
    add("--list", action="store_true", help="show every workload with its keys, and exit")
    add_arguments(parser, Caller.TUNE_COMMAND)
    return parser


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
    options = from_arguments(Caller.TUNE_COMMAND, arguments)
    from tuner.session.command import run

    return run(" ".join(arguments.workload), options, start)


if __name__ == "__main__":
    as_a_process(main)
