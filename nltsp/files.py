"""Where nltsp keeps files for the user, and how it reads and writes one without risk."""

import os
import secrets
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from nltsp.codec import NewerFormatError
from nltsp.errors import InputError, NltspError, byte_size

MAX_MEMBERS = 10_000


def user_path(given: str | os.PathLike[str]) -> Path:
    """With `~` expanded as a shell does it. Whether it exists can then be asked safely."""
    try:
        path = Path(os.path.expanduser(given))  # noqa: PTH111  pathlib's raises for an unknown user.
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"{str(given)!r:.100} is unusable: {reason}. Give another path."
        ) from error
    return path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nltsp")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only once it is whole."""
    draft = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_up_to(file: IO[bytes], most_bytes: int) -> bytes:
    if len(content := file.read(most_bytes + 1)) > most_bytes:
        raise ValueError(f"it is longer than {byte_size(most_bytes)}")
    return content


@contextmanager
def reading_zip(path: Path, most_bytes: int) -> Iterator[zipfile.ZipFile]:
    """Whatever goes wrong while it is read becomes a `ValueError` with the reason."""
    try:
        with zipfile.ZipFile(path) as archive:
            if len(archive.infolist()) > MAX_MEMBERS:
                raise ValueError(f"it holds more than {MAX_MEMBERS:,} files")
            if sum(member.file_size for member in archive.infolist()) > most_bytes:
                raise ValueError(f"it unpacks to more than {byte_size(most_bytes)}")
            yield archive
    except (NltspError, NewerFormatError):
        raise
    except Exception as error:  # zipfile, its decompressors and numpy raise errors of any class.
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(" ".join(reason.split())[:200] or "it is cut short") from error


def zip_members(path: Path) -> set[str]:
    """Their names. A file that is no zip has none."""
    with suppress(ValueError), reading_zip(path, sys.maxsize) as archive:
        return set(archive.namelist())
    return set()
