"""The C sources that an export carries."""

from pathlib import Path

HEADER, SOURCE, EXAMPLE = "nltsp.h", "nltsp.c", "example.c"
# The parts of the source, each of which uses those before it.
_PARTS = ("base.c", "cpu.c", "files.c", "plan.c", "engine.c", "interface.c")


def sources() -> dict[str, bytes]:
    """The files by name."""
    folder = Path(__file__).parent
    whole = b"\n".join((folder / name).read_bytes() for name in _PARTS)
    return {name: (folder / name).read_bytes() for name in (HEADER, EXAMPLE)} | {SOURCE: whole}
