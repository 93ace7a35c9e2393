"""A bundle: candidates, their jobs and the code to measure them, as one zip file.

It is for a device that the tuner cannot reach. Its results are a file of ordinary records.
Bundles carry this module, so it keeps to the standard library of Python 3.10.
"""

from __future__ import annotations

import json
import pkgutil
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from measure.workers.carried import carry_code
from measure.workers.routes import ROUTES
from nltsp.codec import NewerFormatError, check_format, decode, encode, parse_json
from nltsp.errors import InputError
from nltsp.files import read_up_to, reading_zip, replacing, zip_members

BUNDLE_FORMAT = 2
RESULTS_SUFFIX = ".results.jsonl"
_MANIFEST = "bundle.json"
_MAX_BYTES, _MAX_MANIFEST_BYTES = 16 << 30, 256 << 20
_IDENTITY = ("workload", "target", "fingerprint", "decisions")
_MAIN = (
    "import sys\n\nfrom measure.run import main\n\nsys.exit(main([sys.argv[0], *sys.argv[1:]]))\n"
)


@dataclass(frozen=True)
class Entry:
    """One candidate in a bundle.

    `job` is a folder in the bundle. `record` is the candidate's record as JSON, still without its
    outcome and timestamp.
    """

    job: str
    source: str
    record: str


@dataclass(frozen=True)
class Bundle:
    """A bundle's manifest. `kind` and `device` are the target's; a GPU's `device` is its chip."""

    kind: str
    device: str
    entries: tuple[Entry, ...]

    def write(self, folder: Path, path: Path) -> None:
        """Write the bundle to `path`, from a `folder` that already holds its jobs."""
        carry_code(folder)
        (folder / "__main__.py").write_text(_MAIN)
        (folder / _MANIFEST).write_text(json.dumps({"format": BUNDLE_FORMAT} | encode(self)))
        with replacing(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in sorted(folder.rglob("*")):
                archive.write(file, file.relative_to(folder), compresslevel=1)

    @staticmethod
    def extract(path: Path, folder: Path) -> Bundle:
        """Unpack a bundle into `folder`, and give it this release's code for the workers."""
        try:
            with reading_zip(path, _MAX_BYTES) as archive, archive.open(_MANIFEST) as file:
                data = parse_json(read_up_to(file, _MAX_MANIFEST_BYTES))
                check_format(data, "bundle", BUNDLE_FORMAT)
                bundle = decode(Bundle, data)
                bundle._check(set(archive.namelist()))
                archive.extractall(folder)
        except NewerFormatError as error:
            raise InputError(f"{path} {error}. Run it with its own code: python {path}") from None
        except ValueError as error:
            raise InputError(
                f"{path} is not a usable bundle: {error}. "
                "Copy it again, as a binary file, from where `tuner.tune --bundle` wrote it."
            ) from error
        carry_code(folder)
        if data["format"] == 1 and (name := ROUTES[bundle.kind].format_1):
            upgraded = pkgutil.resolve_name(name)
            entries = (replace(e, source=upgraded(e.source)) for e in bundle.entries)
            return replace(bundle, entries=tuple(entries))
        return bundle

    def _check(self, members: set[str]) -> None:
        if self.kind not in ROUTES:
            raise NewerFormatError(f"is for {self.kind!r:.40}, which this nltsp does not know")
        for entry in self.entries:
            if not entry.job.isidentifier() or f"{entry.job}/job.json" not in members:
                raise ValueError(f"it lacks the job {entry.job!r:.40}")
            record = parse_json(entry.record)
            if not isinstance(record, dict) or {*_IDENTITY, "sketch"} - record.keys():
                raise ValueError("a candidate's record is incomplete")


def identity(record: Any) -> str:
    """A key that is equal for an entry's record and its result, however either was saved."""
    text = json.dumps([record[key] for key in _IDENTITY], sort_keys=True)
    return repr(json.loads(text, parse_int=float))


def is_bundle(path: Path) -> bool:
    return _MANIFEST in zip_members(path)


def results_path(bundle: Path) -> Path:
    return bundle.parent / (bundle.stem + RESULTS_SUFFIX)
