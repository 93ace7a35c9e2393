"""Replace the several files of an export in one step, and read them while that may happen.

An export is written into a hidden draft, and one rename of that folder makes it the current one.
Its files then move to their places. Readers look for each file in the hidden folder first, so they
see one whole export even if the writer is killed, and the next writer finishes the moves.
"""

import ctypes
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import TypeVar

from nltsp.errors import InputError
from nltsp.files import locked, remove_drafts, sync

_LOCK, _DRAFT, _ARRIVING = ".nltsp-lock", ".nltsp-draft", ".nltsp-arriving"
# The suffix of an empty file, which marks the last export's file of that name for removal.
_STALE = ".stale"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

_T = TypeVar("_T")


@contextmanager
def settled(folder: Path) -> Iterator[Path]:
    """Lock a folder against other writers, finish any export there, and yield a scratch folder."""
    with locked(folder / _LOCK):
        _move_in(folder)
        shutil.rmtree(draft := folder / _DRAFT, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def exporting(folder: Path) -> Iterator[Path]:
    """Yield a draft folder, whose files then replace their namesakes in `folder` in one step."""
    with settled(folder) as draft:
        yield draft
        for path in [*draft.iterdir(), draft]:
            sync(path)
        draft.rename(folder / _ARRIVING)
        sync(folder)
        _move_in(folder)


def retire(draft: Path, names: Iterable[str]) -> None:
    """Mark the last export's files of these names for removal when the draft becomes current."""
    for name in names:
        (draft / f"{name}{_STALE}").touch()


def keep_added(folder: Path, draft: Path, own: Iterable[str]) -> None:
    """Copy a folder's files into the draft, except the top-level names that match `own`."""
    if folder.exists():
        ours = shutil.ignore_patterns(*own)
        shutil.copytree(
            folder,
            draft,
            ignore=lambda at, names: ours(at, names) if Path(at) == folder else (),
            dirs_exist_ok=True,
        )


def swap_in(draft: Path, folder: Path) -> None:
    """Replace a whole folder by the draft. The old folder is left in the draft's parent."""
    for path in [*draft.iterdir(), draft]:
        sync(path)
    places = _AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(folder)
    # The exchange fails where there is no folder yet, and on file systems such as NFS.
    if ctypes.CDLL(None).renameat2(*places, _RENAME_EXCHANGE):
        with suppress(FileNotFoundError):
            shutil.move(folder, draft.with_name("replaced"))
        draft.rename(folder)


def current(folder: Path, name: str) -> Path:
    """The present path of the current export's file of this name."""
    arriving = folder / _ARRIVING / name
    return arriving if arriving.exists() else folder / name


def has_current(folder: Path, name: str) -> bool:
    return (folder / _ARRIVING / name).is_file() or (folder / name).is_file()


def open_current(folder: Path, name: str) -> BufferedReader:
    with suppress(FileNotFoundError, NotADirectoryError):
        return (folder / _ARRIVING / name).open("rb")
    return (folder / name).open("rb")


def read_whole(folder: Path, manifest: str, read: Callable[[], _T]) -> _T:
    """Return or raise as `read` does, calling it again if the export was replaced meanwhile."""

    def is_current(held: BufferedReader) -> bool:
        with suppress(OSError), open_current(folder, manifest) as file:
            return os.path.sameopenfile(file.fileno(), held.fileno())
        return False

    while True:
        try:
            held = open_current(folder, manifest)
        except OSError:
            return read()  # This raises the right error.
        with held:
            try:
                found = read()
            except InputError:
                if is_current(held):
                    raise
                continue
            if is_current(held):
                return found


def _move_in(folder: Path) -> None:
    """Move a finished export's files into place, the manifest last, because others may watch it."""
    if not (arriving := folder / _ARRIVING).is_dir():
        return
    for path in sorted(arriving.iterdir(), key=lambda path: path.suffix == ".json"):
        if path.suffix == _STALE:
            (folder / path.stem).unlink(missing_ok=True)
            path.unlink()
        else:
            path.replace(folder / path.name)
            remove_drafts(folder / path.name)
    sync(folder)
    arriving.rmdir()
