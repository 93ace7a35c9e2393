"""Tell the files that tuning runs wrote from a user's files of the same names."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from measure.workers.bundle import is_bundle
from nltsp.codec import parse_json
from nltsp.errors import InputError
from nltsp.files import read_up_to, zip_members
from nltsp.lines import lines_of
from tuner.artifacts.manifest import MAX_MANIFEST_BYTES
from tuner.backends.exported import MARK

RECORDS = "records.jsonl"
_SNIFFED_LINES = 1000
_RECORD_START = b'{"format":1,"workload":'
_EMPTY_ZIP = b"PK\x05\x06"


def check_ours(folder: Path, names: Iterable[str]) -> None:
    """Raise `InputError` if a run that writes these files would replace or change a user's."""
    for path in (folder / name for name in names):
        if os.path.lexists(path) and not is_ours(path):
            raise foreign(path)


def foreign(path: Path) -> InputError:
    """The error for a user's file that stands where a run would write."""
    other_cause = ", or is no longer in UTF-8" if path.name == RECORDS else ""
    return InputError(
        f"{path} is not from a tuning run{other_cause}. Move it, or pass another --out."
    )


def is_ours(path: Path) -> bool:
    """Whether a tuning run wrote this file, judged by its content.

    An empty file counts as ours, because a crash can leave one, and nothing is lost with it.
    """
    test = _TESTS.get(path.suffix, _is_source)
    return path.is_file() and (not path.stat().st_size or test(path))


def has_records(folder: Path) -> bool:
    return (path := folder / RECORDS).is_file() and _is_log(path)


def _start(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


def _is_log(path: Path) -> bool:
    if (start := _start(path, len(_RECORD_START))) and _RECORD_START.startswith(start):
        return True
    with path.open("rb") as file:
        lines = islice(lines_of(file), _SNIFFED_LINES)
        return any(line.mentions(b'"workload"') and line.mentions(b'"sketch"') for line in lines)


def _is_manifest(path: Path) -> bool:
    """Whether the file is a manifest. Beside our records, invalid JSON counts as a damaged one."""
    with suppress(ValueError), path.open("rb") as file:
        data = parse_json(read_up_to(file, MAX_MANIFEST_BYTES))
        return isinstance(data, dict) and "format" in data and bool({"record", "layers"} & {*data})
    return has_records(path.parent)


def _is_library(path: Path) -> bool:
    return b"nltsp_run" in path.read_bytes()


def _is_source(path: Path) -> bool:
    return MARK.encode() in _start(path, 200)


def _is_assembly(path: Path) -> bool:
    """Whether the source beside this assembly is ours. The compiler's output has no mark."""
    sources = map(path.with_suffix, (".cu", ".py") if path.suffix == ".ptx" else (".hip",))
    return any(source.is_file() and _is_source(source) for source in sources)


def _is_weights(path: Path) -> bool:
    if members := zip_members(path):
        return all(re.fullmatch(r"\d+\.\w+\.npy", member) for member in members)
    return _start(path, len(_EMPTY_ZIP)) == _EMPTY_ZIP


_TESTS: dict[str, Callable[[Path], bool]] = {
    ".jsonl": _is_log,
    ".json": _is_manifest,
    ".so": _is_library,
    ".npz": _is_weights,
    ".zip": is_bundle,
    **dict.fromkeys((".ptx", ".s"), _is_assembly),
}
