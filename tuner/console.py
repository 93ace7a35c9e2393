"""The console command `nltsp`. Each of its commands is also a module for `python -m`."""

import importlib
import sys
from collections.abc import Sequence

from nltsp.errors import unknown
from nltsp.terminal import as_a_process

_COMMANDS = {
    "tune": ("tuner.tune", "search for the fastest kernels of an operator or a network"),
    "bench": ("tuner.bench", "race a tuned result against its original, on your own inputs"),
    "fuse": ("tuner.fuse", "fuse a PyTorch training step for Ascend"),
    "train": ("nltsp.train", "train a cost model on records"),
    "evaluate": ("nltsp.evaluate", "say how well a cost model ranks records"),
    "doctor": ("measure.doctor.__main__", "show what this machine has and lacks"),
}
_USAGE = "usage: nltsp COMMAND [OPTIONS]\n\ncommands, each with its own --help:\n" + "\n".join(
    f"  {name:<10}{about}" for name, (_, about) in _COMMANDS.items()
)


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if name in ("", "-h", "--help"):
        print(_USAGE, file=sys.stdout if name else sys.stderr)
        return 0 if name else 2
    if name == "--version":
        from importlib.metadata import version

        print(f"nltsp {version('nltsp')}")
        return 0
    if name not in _COMMANDS:
        print(f"error: {unknown('command', name, _COMMANDS)}", file=sys.stderr)
        return 2
    status: int = importlib.import_module(_COMMANDS[name][0]).main(rest)
    return status


def start() -> None:
    as_a_process(main)
