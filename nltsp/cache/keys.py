"""The names of the cache's entries. A name covers all the code that could have made its entry."""

import functools
import hashlib
import secrets
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nltsp.cpus import available_cpus

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("nltsp", "measure", "tuner")
_SUFFIXES = {".py", ".c", ".h"}
# TVM compiles the kernels and reads other tuners' logs, and numpy draws the random numbers. The
# others read and run the users' networks.
_DEPENDENCIES = ("apache_tvm", "numpy", "onnx", "onnxruntime", "torch")
_PART_BYTES = 8 << 20


def name_of(key: object) -> str:
    """The entry's name for a key, whose `repr` must say all that the entry depends on."""
    return hashlib.sha256(_code() + repr(key).encode(errors="backslashreplace")).hexdigest()[:32]


def digest_of(contents: Iterable[Any]) -> str:
    """A digest of some flat buffers of bytes, which may be large, so threads share the work."""
    views = [memoryview(each) for each in contents]
    parts = [
        each[at : at + _PART_BYTES] for each in views for at in range(0, len(each), _PART_BYTES)
    ]
    with ThreadPoolExecutor(available_cpus()) as threads:
        found = b"".join(threads.map(lambda part: hashlib.sha256(part).digest(), parts))
    return hashlib.sha256(repr([*map(len, views)]).encode() + found).hexdigest()


@functools.cache
def _code() -> bytes:
    """A digest of our own source, as a version is the same for many states of a clone.

    A process whose source has changed since it started runs other code, and so shares no entries.
    """
    from importlib.metadata import distributions

    import psutil

    start = psutil.Process().create_time()
    versions = [each.version for name in _DEPENDENCIES for each in distributions(name=name)]
    digest = hashlib.sha256(repr((sys.version, versions)).encode())
    for path in sorted(each for package in _PACKAGES for each in (_ROOT / package).rglob("*.*")):
        if path.suffix in _SUFFIXES and path.is_file():
            has_changed = start < path.stat().st_mtime < time.time()
            digest.update(secrets.token_bytes() if has_changed else path.read_bytes())
    return digest.digest()
