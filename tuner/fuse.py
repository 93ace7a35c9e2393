"""The command line of `python -m tuner.fuse`. Little is imported until the arguments are read."""

import argparse
import contextlib
import functools
import gc
import json
import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measure.ascend.npu import installation
from nltsp.errors import InputError
from nltsp.terminal import WarningPrinter, carry_out, console, new_parser
from tuner.tune import add_shared_options

_EPILOG = """\
The function returns a module and a tuple of example inputs, and then a loss and an optimizer
if you like. By default those are the output's mean square, and AdamW.

examples:
  python -m tuner.fuse package.module:make_model --target ascend --out runs/step
  python -m tuner.fuse train.py:make_model --device-python npu/bin/python
  python -m tuner.fuse train.py:make_model --advisor http://127.0.0.1:8080

exit status: 0 package written, 1 none could be had, 2 wrong call, 130 interrupted"""
_OPTIONS = ("seed", "out", "store", "model", "timeout", "device_python")


def make_parser() -> argparse.ArgumentParser:
    about = "Fuse a PyTorch training step for Ascend, and write a package that runs it."
    parser = new_parser("tuner.fuse", about, _EPILOG)
    add = parser.add_argument
    add("function", nargs="?", metavar="MODULE:FUNCTION", help="or FILE.py:FUNCTION")
    add("--target", default="ascend", help="ascend (default), with an optional chip: ascend:910B1")
    add(
        "--out", metavar="DIR", help="folder for the package and the records (default: under runs/)"
    )
    add(
        "--trials",
        type=int,
        metavar="N",
        help="tilings to time for each kernel (default: 4 on an NPU, else 32)",
    )
    add(
        "--time", type=float, metavar="SECONDS", help="after this, take the first tiling that works"
    )
    add("--advisor", metavar="URL", help="an OpenAI-compatible endpoint that proposes the groups")
    add("--advisor-model", metavar="NAME", help="which of its models, if it has several")
    add_shared_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    action = functools.partial(_run, start=time.monotonic())
    interrupted = "interrupted: finished trials are kept, and the same command resumes"
    return carry_out(make_parser(), argv, action, interrupted)


def _run(arguments: argparse.Namespace, start: float) -> int:
    if not arguments.function:
        raise InputError("the model is missing. Give package.module:make_model, or see --help.")
    try:
        import torch  # noqa: F401
    except RuntimeError as error:  # It loads torch_npu, where that is installed.
        raise InputError(f"torch cannot be imported: {installation.explained(error)}") from error
    from tuner.report import terminal
    from tuner.session.command import install_tools
    from tuner.training import api, summary
    from tuner.training.recording.model import TrainingModel, split_name

    errors, (home, function) = console(stderr=True), split_name(arguments.function)
    logging.getLogger().addHandler(WarningPrinter(errors))
    title = f"{Path(home).name}:{function}"
    options = api.options_for(
        title, arguments.target, **{n: getattr(arguments, n) for n in _OPTIONS}
    )
    budget = api.budget_for(arguments.time, arguments.trials, options)
    advisor, budget.start = api.advisor_for(arguments.advisor, arguments.advisor_model), start

    def told(intent: Any) -> None:
        what = f"{summary.outcome(intent):8}{summary.operators(intent.ops)}"
        errors.print(f"{time.monotonic() - budget.start:5.1f} s  {what}")

    # What the user's code prints must not come between a script and its JSON.
    with contextlib.redirect_stdout(sys.stderr):
        step = TrainingModel.made_by(arguments.function)
        options = options if arguments.out else api.in_a_free_folder(options, step)
        versions = f" ({options.devices.versions})" if options.devices else ""
        errors.print(f"Fusing {title} for {options.target}{versions}, into {options.out}")
        if (installer := options.backend.installer) and arguments.install and not options.devices:
            budget.start += install_tools(installer, errors)
        budget.start += options.devices.first_kernel_s if options.devices else 0
        data = api.run(title, step, options, budget, advisor, told)
    if arguments.json:
        print(json.dumps(data))
    else:
        console().print(f"\n{terminal.table(summary.rows(data), data['report'])}")
    return 0


if __name__ == "__main__":
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)
