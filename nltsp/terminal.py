"""What the commands share: how they print, and how they end. Only commands print."""

from __future__ import annotations

import argparse
import io
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nltsp.errors import InputError, NltspError, unknown

if TYPE_CHECKING:
    from rich.console import Console


def new_parser(module: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        epilog=epilog,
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
        return action(arguments)
    except NltspError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(interrupted, file=sys.stderr)
        return 130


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
