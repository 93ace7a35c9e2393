"""The files by which a program in C calls an export."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from nltsp.runtime.c.plan_file import ChipExport, PlannedLibrary, plan_file
from nltsp.runtime.c.sources import EXAMPLE, HEADER, SOURCE, sources
from tuner.artifacts.cpu.chips import labelled
from tuner.artifacts.exports import retire
from tuner.artifacts.manifest import Manifest
from tuner.artifacts.ownership import is_ours
from tuner.backends.cpu.winograd.summation import MAX_SQUARES, SQUARES
from tuner.backends.exported import WINOGRAD_LIBRARY

logger = logging.getLogger(__name__)

PLAN = "nltsp.plan"


def write_c_files(draft: Path, folder: Path, exports: Sequence[ChipExport]) -> None:
    """Write the interface into the `draft` of an export to `folder`, over no file of the user's.

    With no `exports` that C can run, any earlier interface is retired.
    """
    if not exports:
        retire(draft, [name for name in (HEADER, SOURCE, PLAN) if is_ours(folder / name)])
        return
    for name, content in (sources() | {PLAN: plan_file(exports)}).items():
        if not os.path.lexists(path := folder / name) or (name != EXAMPLE and is_ours(path)):
            (draft / name).write_bytes(content)
        elif name != EXAMPLE:
            message = "%s is not from a tuning run, so it stays. For the C interface, move it."
            logger.warning(message, path)


def of_kernel(manifest: Manifest, contents: Mapping[str, bytes], label: str) -> ChipExport:
    """An operator's libraries, whose `contents` go by their names without the `label`."""
    assert manifest.interface
    arrays, name = (manifest.inputs, manifest.outputs), manifest.file
    plan = manifest.interface.plan(*arrays)
    libraries = [PlannedLibrary(labelled(name, label), contents[name], plan)]
    if manifest.winograd:
        plan, name = manifest.winograd.interface.plan(*arrays), WINOGRAD_LIBRARY
        # The kernels for a range of sizes repair their own results.
        squares = None if plan.ranges else (SQUARES, MAX_SQUARES)
        fast = PlannedLibrary(labelled(name, label), contents[name], plan, squares=squares)
        libraries.insert(0, fast)
    return ChipExport(manifest.record.target, libraries, manifest.constants)
