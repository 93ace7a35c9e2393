"""Where nltsp keeps the user's files, and how it reads and writes files safely."""

import errno
import fcntl
import glob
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
    """The path with `~` expanded. Raises `InputError` if the system cannot even look it up."""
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


def store_folder(store: str | os.PathLike[str] | None) -> Path | None:
    """The store that a user has named: `default`, `none` or a folder."""
    if store is None or str(store).lower() == "none":
        return None
    return cache_folder() / "store" if store == "default" else user_path(store)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which replaces `path` only once it is complete."""
    remove_drafts(path)
    with locked(draft := path.with_name(f".{secrets.token_hex(4)}.{path.name}")):
        yield draft
        sync(draft)
        draft.replace(path)


def remove_drafts(path: Path) -> None:
    """Remove the drafts of `path` that killed writers left.

    A live writer keeps its draft locked.
    """
    for draft in path.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(path.name)}"):
        with suppress(OSError), locked(draft, waits=False):
            pass


@contextmanager
def locked(path: Path, waits: bool = True) -> Iterator[None]:
    """Create or open a file, and lock it. Afterwards remove it, if it is still there."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_at(descriptor, path):  # Or else the last holder has removed it.
                try:
                    yield
                finally:
                    if _is_at(descriptor, path):
                        path.unlink()
                return
        finally:
            os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    return False


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some shared file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def read_up_to(file: IO[bytes], most_bytes: int) -> bytes:
    if len(content := file.read(most_bytes + 1)) > most_bytes:
        raise ValueError(f"it is longer than {byte_size(most_bytes)}")
    return content


@contextmanager
def reading_zip(path: Path, most_bytes: int) -> Iterator[zipfile.ZipFile]:
    """Open a zip. Whatever goes wrong while it is read becomes a `ValueError` with the reason."""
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
    """The names of a zip's members, or none if the file is not a zip."""
    with suppress(ValueError), reading_zip(path, sys.maxsize) as archive:
        return set(archive.namelist())
    return set()
