"""A folder of entries, with a limit on its size, which any number of processes may share.

An entry is written under another name and then renamed, so no reader sees half of one and nothing
needs a lock. It starts with a digest, so one that is damaged counts as missing.
"""

import functools
import hashlib
import logging
import os
import pickle
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from nltsp.cache.keys import name_of
from nltsp.errors import InputError
from nltsp.files import cache_folder

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

SIZE_VARIABLE, _DEFAULT_MIB = "NLTSP_CACHE_MIB", 512
_DIGEST_BYTES = 32
# A process looks the folder over each time that it has written this share of the limit.
_BETWEEN_TRIMS = 1 / 16


class CacheFolder:
    """Values by key. Where the `folder` cannot be used, nothing is found and nothing is kept."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes
        self._until_trim, self._has_warned = 0.0, False

    def kept(self, key: object, make: Callable[[], _T]) -> _T:
        """The value of this key, which is made and kept if there is none."""
        found: _T | None = self.get(key)
        if found is None:
            self.put(key, found := make())
        return found

    def get(self, key: object) -> Any:
        """The value of this key, or None."""
        if not self._is_usable():
            return None
        path = self._folder / name_of(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if content[:_DIGEST_BYTES] != _digest(path.name, content[_DIGEST_BYTES:]):
            return None
        with suppress(OSError):
            os.utime(path)  # What was used last is deleted last.
        return pickle.loads(content[_DIGEST_BYTES:])

    def put(self, key: object, value: object) -> None:
        if not self._is_usable():
            return
        content, name = pickle.dumps(value, pickle.HIGHEST_PROTOCOL), name_of(key)
        if len(content) > _BETWEEN_TRIMS * self._limit_bytes:
            return
        with suppress(OSError):  # A draft that is left over ages, and is deleted as entries are.
            if self._until_trim < len(content):
                self._trim()
            self._until_trim -= len(content)
            draft = self._folder / f"{name}.{secrets.token_hex(4)}"
            draft.write_bytes(_digest(name, content) + content)
            draft.replace(self._folder / name)

    def _is_usable(self) -> bool:
        """Entries hold code, so the folder must be the user's own, and closed to everyone else."""
        if not self._limit_bytes:
            return False
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            status = self._folder.stat()
        except OSError as error:
            return self._unusable(f"{error.strerror}. Set XDG_CACHE_HOME to a folder of your own")
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            return self._unusable("others can write to it. Delete it, or set XDG_CACHE_HOME")
        return True

    def _unusable(self, reason: str) -> bool:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The cache %s is not used: %s.", self._folder, reason)
        return False

    def _trim(self) -> None:
        """Delete the entries that were used longest ago, until there is room for a while."""
        self._until_trim = _BETWEEN_TRIMS * self._limit_bytes
        found, room = [], self._limit_bytes - self._until_trim
        for path in self._folder.glob(f"{'[0-9a-f]' * 32}*"):
            with suppress(OSError):  # Another process may be trimming too.
                status = path.lstat()
                found.append((status.st_mtime, status.st_size, path))
        for _, size_bytes, path in sorted(found, reverse=True):
            if (room := room - size_bytes) < 0:
                with suppress(OSError):
                    path.unlink()


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def users_cache() -> CacheFolder:
    """The cache that the environment names."""
    size = os.environ.get(SIZE_VARIABLE, "").strip() or str(_DEFAULT_MIB)
    if not (size.isascii() and size.isdigit() and len(size) < 12):
        raise InputError(
            f"{SIZE_VARIABLE} is {size!r:.40}. Give a whole number of MiB, or 0 for no cache."
        )
    return _cache(cache_folder().absolute() / "derived", int(size) << 20)


_cache = functools.cache(CacheFolder)
