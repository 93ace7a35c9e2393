"""A bundle: candidates, their jobs and the code to measure them, as one zip file.

It is for a device that the tuner cannot reach. Its results are a file of ordinary records.
Bundles carry this module, so it keeps to the standard library of Python 3.10.
"""

from __future__ import annotations

import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from measure.remote import ROUTES, carry_code
from nltsp.codec import decode, encode
from nltsp.errors import InputError
from nltsp.files import check_unpacked_size, replacing, zip_members

BUNDLE_FORMAT = 1
RESULTS_SUFFIX = ".results.jsonl"
_MANIFEST = "bundle.json"
_MAX_BYTES = 16 << 30
_MAIN = (
    "import sys\n\nfrom measure.run import main\n\nsys.exit(main([sys.argv[0], *sys.argv[1:]]))\n"
)


@dataclass(frozen=True)
class Entry:
    """`job` is a folder in the bundle. `record` is JSON that lacks only the outcome and time."""

    job: str
    source: str
    record: str


@dataclass(frozen=True)
class Bundle:
    """`kind` and `device` are those of the target. For GPUs, `device` is only their chip."""

    kind: str
    device: str
    entries: tuple[Entry, ...]

    def write(self, folder: Path, path: Path) -> None:
        """`folder` holds the jobs."""
        carry_code(folder)
        (folder / "__main__.py").write_text(_MAIN)
        (folder / _MANIFEST).write_text(json.dumps({"format": BUNDLE_FORMAT} | encode(self)))
        with replacing(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(folder.rglob("*")):
                archive.write(file, file.relative_to(folder), compresslevel=1)

    @staticmethod
    def extract(path: Path, folder: Path) -> Bundle:
        remedy = "Copy it again, as a binary file, from where `tuner.tune --bundle` wrote it."
        try:
            with zipfile.ZipFile(path) as archive:
                check_unpacked_size(archive, _MAX_BYTES)
                data = dict(json.loads(archive.read(_MANIFEST)))
                version = decode(int, data.get("format"), "format")
                if version > BUNDLE_FORMAT or data.get("kind") not in ROUTES:
                    remedy = f"Run it with its own code: python {path}"
                    raise ValueError("a later nltsp wrote it")
                archive.extractall(folder)
            return decode(Bundle, data)
        except (OSError, ValueError, TypeError, KeyError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{path} is not a usable bundle: {error}. {remedy}") from error


def is_bundle(path: Path) -> bool:
    return _MANIFEST in zip_members(path)


def results_path(bundle: Path) -> Path:
    return bundle.with_name(bundle.stem + RESULTS_SUFFIX)
