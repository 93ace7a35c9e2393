"""Folders for a run's own files, which even a killed run does not leave behind for long."""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nltsp.errors import NltspError, TuningError

_PREFIX = "nltsp-scratch-"
# A younger folder is never removed, because its maker may not have locked it yet.
_YOUNG_S = 60.0
_FULL_BYTES = 1 << 20


def is_full(folder: Path) -> bool:
    """Whether the folder's disk is full. A file system that reports no sizes never is."""
    usage = shutil.disk_usage(folder)
    return usage.total > 0 and usage.free < _FULL_BYTES


def full_disk(place: object) -> TuningError:
    return TuningError(
        f"the disk is full at {place}. Make room or set TMPDIR, and run again. "
        "Any finished trials are kept."
    )


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    """Turn a full disk's `OSError` into a clear error. Use it around work on temporary files."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or "No usable temporary" in str(error):
            raise full_disk(tempfile.tempdir or "temporary files") from error
        raise


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, locked while in use.

    Unlocked ones from earlier runs are removed first.
    """
    with naming_a_full_disk():
        for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if (
                    old.lstat().st_uid == os.getuid()
                    and time.time() > old.lstat().st_mtime + _YOUNG_S
                ):
                    with _locked(old):
                        shutil.rmtree(old)
        with ExitStack() as stack:
            made = tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(made))
            with suppress(OSError):  # Where nothing can be locked, nothing is removed either.
                stack.enter_context(_locked(folder))
            try:
                yield folder
            except NltspError as error:
                # A compiler or a reader that cannot write blames its input, so check the disk.
                if is_full(folder):
                    raise full_disk(folder.parent) from error
                raise


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
