"""The macros that every GPU's source begins with. Bundles carry this module."""

from pathlib import Path


def headers(kind: str) -> tuple[str, str]:
    """The header of that vendor, and the one that all share."""
    own, common = (Path(__file__).with_name(f"{name}.h").read_text() for name in (kind, "common"))
    return own, common
