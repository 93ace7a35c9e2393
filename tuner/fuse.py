"""The command line of `python -m tuner.fuse`. Little is imported until the arguments are read."""

import argparse
import contextlib
import functools
import json
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measure.ascend.npu import installation
from nltsp.errors import InputError
from nltsp.terminal import WarningPrinter, as_a_process, carry_out, console, new_parser
from tuner.session.options import Caller, add_arguments, from_arguments

_EPILOG = """\
The function returns a module and a tuple or a dict of example inputs, and then a loss and an
optimizer if you like. By default those are the output's own loss or its mean square, and AdamW.

examples:
  python -m tuner.fuse package.module:make_model --target ascend --out runs/step
  python -m tuner.fuse train.py:make_model --autocast bfloat16
  python -m tuner.fuse train.py:make_model --device-python npu/bin/python
  python -m tuner.fuse train.py:make_model --advisor http://127.0.0.1:8080

exit status: 0 package written, 1 none could be had, 2 wrong call, 130 interrupted"""


def make_parser() -> argparse.ArgumentParser:
    about = "Fuse a PyTorch training step for Ascend, and write a package that runs it."
    parser = new_parser("tuner.fuse", about, _EPILOG)
    parser.add_argument(
        "function", nargs="?", metavar="MODULE:FUNCTION", help="or FILE.py:FUNCTION"
    )
    parser.add_argument(
        "--autocast",
        metavar="bfloat16|float16",
        help="the type of the torch.autocast under which your loop calls the step, if any",
    )
    add_arguments(parser, Caller.FUSE_COMMAND)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    action = functools.partial(_run, start=time.monotonic())
    interrupted = "interrupted: finished trials are kept, and the same command resumes"
    return carry_out(make_parser(), argv, action, interrupted)


def _run(arguments: argparse.Namespace, start: float) -> int:
    if not arguments.function:
        raise InputError("the model is missing. Give package.module:make_model, or see --help.")
    options = from_arguments(Caller.FUSE_COMMAND, arguments)
    try:
        import torch  # noqa: F401
    except RuntimeError as error:  # It loads torch_npu, where that is installed.
        raise InputError(f"torch cannot be imported: {installation.explained(error)}") from error
    from tuner.report import terminal
    from tuner.session.command import prepare_machine
    from tuner.session.session import Session
    from tuner.training import api, summary
    from tuner.training.recording.model import TrainingModel, split_name

    errors, (home, function) = console(stderr=True), split_name(arguments.function)
    logging.getLogger().addHandler(WarningPrinter(errors))
    title = f"{Path(home).name}:{function}"
    setup = api.setup_for(title, options)
    budget, advisor = api.budget_for(setup), api.advisor_for(options)
    budget.start = start

    def told(candidate: Any) -> None:
        what = f"{summary.outcome(candidate):8}{summary.operators(candidate.ops)}"
        errors.print(f"{budget.spent_s:5.1f} s  {what}")

    # What the user's code prints must not come between a script and its JSON.
    with contextlib.redirect_stdout(sys.stderr):
        step = TrainingModel.made_by(arguments.function, arguments.autocast)
        setup = api.in_a_free_folder(setup, step)
        versions = f" ({setup.devices.versions})" if setup.devices else ""
        errors.print(f"Fusing {title} for {setup.target}{versions}, into {setup.out}")
        prepare_machine(setup, budget, errors)
        data = api.run(title, step, Session(setup, budget), advisor, told)
    if options.json:
        print(json.dumps(data))
    else:
        console().print(f"\n{terminal.table(summary.rows(data), data['report'])}")
    return 0


if __name__ == "__main__":
    as_a_process(main)
