"""The command line of a benchmark that has several parts, each for several networks."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def parsed(
    parser: argparse.ArgumentParser, networks: Sequence[str], parts: Sequence[str], keep: Path
) -> argparse.Namespace:
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=", ".join(networks))
    parser.add_argument("--time", type=float, default=300)
    parser.add_argument("--parts", type=lambda text: text.split(","), default=parts)
    parser.add_argument("--keep", type=Path, default=keep, metavar="DIR")
    arguments = parser.parse_args()
    if unknown := ({*arguments.networks} - {*networks}) | ({*arguments.parts} - {*parts}):
        parser.error(f"there is no {unknown.pop()}. Choose from {', '.join([*networks, *parts])}.")
    return arguments
