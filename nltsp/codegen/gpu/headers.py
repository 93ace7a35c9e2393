"""The macros that every GPU's source begins with. Bundles carry this module."""

from pathlib import Path


def headers(kind: str) -> tuple[str, str]:
    """The header for this kind of GPU, and the header that all kinds share."""
    own, common = (Path(__file__).with_name(f"{name}.h").read_text() for name in (kind, "common"))
    return own, common
