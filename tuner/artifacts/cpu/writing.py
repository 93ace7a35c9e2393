"""Write the files of a network for the CPU."""

import functools
import itertools
import json
import logging
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nltsp.codec import encode
from nltsp.errors import InputError
from nltsp.runtime.c.plan_file import ChipExport, FileEntry, PlannedLibrary
from nltsp.runtime.plan import Plan
from tuner.artifacts.cpu.chips import labelled
from tuner.artifacts.cpu.weights import shared, sums_of
from tuner.artifacts.exports import retire
from tuner.artifacts.mixed.stored import StoredMix
from tuner.artifacts.network_files import (
    DESCRIPTION,
    LIBRARY,
    NETWORK_FORMAT,
    WEIGHTS,
    ChipNetwork,
    Description,
    Origin,
    code_digest,
    exported,
    read_description,
)
from tuner.artifacts.stored_plan import StoredPlan

logger = logging.getLogger(__name__)


def write_network(
    draft: Path, folder: Path, layers: str, origin: Origin, chips: Mapping[str, ChipNetwork]
) -> list[ChipExport]:
    """Write a network's files into the `draft` of an export to `folder`.

    `chips` has the networks by their labels, best first. Returns what the C interface needs.
    """
    plans, pieces = shared([part for chip in chips.values() for part in chip.parts])
    crc32 = functools.reduce(lambda crc32, piece: zlib.crc32(piece.data, crc32), pieces, 0)
    sums, earlier = (sum(piece.size for piece in pieces), crc32), _own_files(folder)
    name, exports, unwritten = _name_for_weights(draft, folder, sums), [], iter(plans)
    with (draft / name).open("wb") as file:
        file.writelines(piece.data for piece in pieces)
    for label, chip in chips.items():
        own = [next(unwritten) for _ in chip.parts]
        plan, mix = _stored(own, chip.mix)
        about = layers, chip.target, chip.outcome, plan, code_digest(chip.library, plan, mix)
        others = () if label else tuple(chips)[1:]
        data = {"format": NETWORK_FORMAT} | encode(
            Description(*about, *sums, origin, name, others, mix)
        )
        text = json.dumps(data, allow_nan=False) + "\n"
        (draft / labelled(DESCRIPTION, label)).write_text(text, encoding="utf-8")
        if own:
            (draft / labelled(LIBRARY, label)).write_bytes(chip.library)
        for each in mix.files if mix else ():
            (draft / each.name).write_bytes(chip.files[each.name].array.data)
        if plan:
            planned = labelled(LIBRARY, label), chip.library, own[0], FileEntry(name, *sums)
            exports.append(ChipExport(chip.target, [PlannedLibrary(*planned)]))
    retire(draft, [each for each in earlier if not (draft / each).exists()])
    return exports


def _stored(
    plans: Sequence[Plan], mix: StoredMix | None
) -> tuple[StoredPlan | None, StoredMix | None]:
    """A description's `plan` and `mix`. A mix gets these plans in the place of its own."""
    stored = map(StoredPlan.of, plans)
    if mix is None:
        return next(stored), None
    stretches = (replace(each, plan=each.plan and next(stored)) for each in mix.stretches)
    return None, replace(mix, stretches=tuple(stretches))


def _own_files(folder: Path) -> list[str]:
    """The names of the files of the export that is in the folder, except its file of weights."""
    found, there = list[str](), exported(folder)
    for label in ("", *there.others) if isinstance(there, Description) else ():
        with suppress(InputError):
            own = read_description(folder, label)
            found.append(labelled(DESCRIPTION, label))
            if own.plans:
                found.append(labelled(LIBRARY, label))
            if own.mix:
                found += [file.name for file in own.mix.files]
    return found


def _name_for_weights(draft: Path, folder: Path, sums: tuple[int, int]) -> str:
    """A name for the file of weights that replaces no file of the user's.

    Only a checksum can show that an existing file of weights is ours.
    """
    last, there = None, exported(folder)
    if isinstance(there, Description):
        is_ours = _has(folder / there.weights_file, there.weights_bytes, there.weights_crc32)
        last = there.weights_file if is_ours else None
    names = itertools.chain([WEIGHTS], (f"weights_{number}.bin" for number in itertools.count(2)))
    name = next(
        n for n in names if n == last or not os.path.lexists(folder / n) or _has(folder / n, *sums)
    )
    if last and last != name:
        retire(draft, [last])
    if name != WEIGHTS:
        message = "%s is damaged or is not from a tuning run. It is kept, and the weights go to %s."
        logger.warning(message, folder / WEIGHTS, name)
    return name


def _has(path: Path, size_bytes: int, crc32: int) -> bool:
    is_as_long = path.is_file() and path.stat().st_size == size_bytes
    return is_as_long and sums_of(path) == (size_bytes, crc32)
