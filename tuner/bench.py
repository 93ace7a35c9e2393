"""The command line of `python -m tuner.bench`. Little is imported until the arguments are read."""

import argparse
import json
from collections.abc import Sequence

from nltsp.errors import check_number
from nltsp.files import user_path
from nltsp.terminal import as_a_process, carry_out, console, new_parser

_EPILOG = """\
examples:
  python -m tuner.bench runs/r18 --inputs cat.npz
  python -m tuner.bench runs/minilm --workload minilm.onnx --inputs short.npz long.npz --json

An error is the greatest difference of an output from the original's, divided by the greatest
magnitude in the original's. For integers it is the share of them that differ."""


def main(argv: Sequence[str] | None = None) -> int:
    about = "Race a tuned network or kernel against its original, and give times and errors."
    parser = new_parser("tuner.bench", about, _EPILOG)
    add = parser.add_argument
    add("folder", metavar="DIR", help="the --out folder of a run for the CPU")
    add("--workload", metavar="FILE", help="the network's file (default: the one that was tuned)")
    add(
        "--inputs",
        metavar="FILE.npz",
        nargs="+",
        action="extend",
        help="your own inputs, by name or in order; each file gets a race (default: random ones)",
    )
    add("--threads", metavar="N", type=int, help="threads of both (default: as was tuned for)")
    add("--time", metavar="SECONDS", type=float, default=3.0, help="for each race (default: 3)")
    add("--json", action="store_true", help="print one JSON object")
    return carry_out(parser, argv, _run)


def _run(arguments: argparse.Namespace) -> int:
    check_number("time", arguments.time, 0.001, whole=False)
    check_number("threads", arguments.threads, 1, whole=True)
    from tuner.racing.rivals import rivals_in
    from tuner.racing.summary import as_json, text_of

    file = arguments.workload and user_path(arguments.workload)
    rivals = rivals_in(user_path(arguments.folder), file, arguments.threads)
    heats = [rivals.heat(given, arguments.time) for given in arguments.inputs or [None]]
    if arguments.json:
        print(json.dumps(as_json(rivals, heats)))
    else:
        console().print(text_of(rivals, heats))
    return 0


if __name__ == "__main__":
    as_a_process(main)
