"""What the commands share: how they print, and how they end. Only commands print."""

from __future__ import annotations

import argparse
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from nltsp.errors import InputError, NltspError, naming_extras, unknown

if TYPE_CHECKING:
    from rich.console import Console


def new_parser(module: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    """A parser that calls its command as the user did: `python -m tuner.tune` or `nltsp tune`."""
    prog = usual = f"python -m {module}"
    if os.path.basename(sys.argv[0]) == "nltsp":  # noqa: PTH119  pathlib would slow `--help`.
        prog = f"nltsp {module.rpartition('.')[2]}"
    return argparse.ArgumentParser(
        prog=prog,
        description=description,
        epilog=epilog and epilog.replace(usual, prog),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # An abbreviation that works today would break when an option is added.
        allow_abbrev=False,
    )


def carry_out(
    parser: argparse.ArgumentParser,
    argv: Sequence[str] | None,
    action: Callable[[argparse.Namespace], int],
    interrupted: str = "interrupted",
) -> int:
    """Run a command's `action`, print any error with no traceback, and return the exit status."""
    arguments, extra = parser.parse_known_intermixed_args(argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    # SIGTERM, as from a job scheduler, saves the best so far, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if extra:
            options = [word.strip("[]") for word in parser.format_usage().split() if "--" in word]
            raise unknown("option", extra[0].partition("=")[0], options)
        with naming_extras():
            return action(arguments)
    except NltspError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        return 130


def as_a_process(main: Callable[[], int]) -> NoReturn:
    """Run a command as the whole of this process."""
    # Importing torch makes a million objects. Left alone, the collector spends a second going
    # over them, and another at exit.
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def console(stderr: bool = False) -> Console:
    """A console that prints users' paths and names as they are, and never as markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


class WarningPrinter(logging.Handler):
    def __init__(self, errors: Console) -> None:
        super().__init__(logging.WARNING)
        self._errors, self._last = errors, ""

    def emit(self, record: logging.LogRecord) -> None:
        """Print a warning unless it repeats the last, as it may for each task of a network."""
        if (message := record.getMessage()) != self._last:
            self._errors.print(f"warning: {message}", style="yellow")
        self._last = message
