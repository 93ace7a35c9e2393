"""The command `python -m measure.doctor`. It prints without rich, which may be what is missing."""

import argparse
import json
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict

from measure.doctor.examination import Examination, examine
from nltsp.scratch import scratch_folder
from nltsp.terminal import carry_out, new_parser

_EPILOG = """\
It installs nothing, and uses no network.

exit status: 0 tuning for the CPU can work, 1 it cannot"""


def as_text(found: Examination, width: int) -> str:
    lines, indent = [], " " * 32
    for title, checks in found.sections.items():
        lines.append(title.capitalize())
        for check in checks:
            mark = "ERROR" if check.blocks else "note" if check.remedy else "ok"
            for start, text in (f"  {mark:7}{check.name:23}", check.found), (indent, check.remedy):
                lines += textwrap.wrap(
                    text,
                    width,
                    initial_indent=start,
                    subsequent_indent=indent,
                    break_long_words=False,
                    break_on_hyphens=False,
                )
        lines.append("")
    lacking = ", ".join(check.name for check in found.blocking)
    verdict = f"cannot work until these are fixed: {lacking}" if lacking else "can work"
    return "\n".join([*lines, f"Tuning for the CPU {verdict}."])


def as_json(found: Examination) -> str:
    sections = {title: [*map(asdict, checks)] for title, checks in found.sections.items()}
    return json.dumps(
        {"can_tune": not found.blocking, "noise_percent": found.noise_percent} | sections
    )


def _run(arguments: argparse.Namespace) -> int:
    with scratch_folder() as folder:
        found = examine(arguments.device_python, folder)
    width = max(shutil.get_terminal_size((100, 0)).columns, 72)
    print(as_json(found) if arguments.json else as_text(found, width))
    return 1 if found.blocking else 0


def main(argv: Sequence[str] | None = None) -> int:
    about = "Show the devices, compilers and versions here, the timing's noise, and any remedies."
    parser = new_parser("measure.doctor", about, _EPILOG)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--device-python",
        metavar="PYTHON",
        help="the Python whose torch reaches your GPUs or NPUs, if it is not this one",
    )
    return carry_out(parser, argv, _run)


if __name__ == "__main__":
    sys.exit(main())
