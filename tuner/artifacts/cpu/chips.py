"""An export for a fleet has files for each of several chips, whose labels are in their names."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from nltsp.ir.target import Target


def label_of(target: Target) -> str:
    return "+".join([target.chip, *target.features])


def labelled(name: str, label: str) -> str:
    """The name of a chip's file, such as `network-avx2.so`. The best chip's has no label."""
    path = PurePath(name)
    return f"{path.stem}-{label}{path.suffix}" if label else name


def check_labels(labels: Iterable[str]) -> None:
    """Raise `ValueError` for a label that was read from a file, and is no chip's."""
    for label in labels:
        if not re.fullmatch(r"[a-z0-9+]{1,60}", label):
            raise ValueError(f"{label!r:.40} is not a chip")
