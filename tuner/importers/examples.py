"""A user's examples: arrays in order or by name, or a `.npz` file of either."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nltsp.errors import InputError
from nltsp.files import reading_zip, user_path
from nltsp.runtime.arrays import Array
from nltsp.runtime.input_sizes import in_order

_MAX_BYTES = 16 << 30

# None, a list or a dict, unless the user has given something else, which `listed_for` refuses.
Examples = Any


def read_examples(given: Any) -> Examples:
    """The examples as they were given, or those in the file that they name."""
    if not isinstance(given, str | os.PathLike):
        return given
    path = user_path(given)
    try:
        with reading_zip(path, _MAX_BYTES) as archive:
            arrays = {
                name.removesuffix(".npy"): _native(np.lib.format.read_array(archive.open(name)))
                for name in archive.namelist()
            }
    except ValueError as error:
        raise InputError(
            f"cannot read the examples in {path}: {error}. Write them with "
            "numpy.savez(FILE, **inputs), as arrays of numbers."
        ) from error
    by_place = [f"arr_{at}" for at in range(len(arrays))]
    return [*map(arrays.__getitem__, by_place)] if arrays.keys() == {*by_place} else arrays


def _native(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def listed_for(names: Sequence[str], given: Examples) -> Examples:
    """The examples as a list in the order of the inputs' `names`, or None if none were given."""
    if isinstance(given, Mapping):
        return in_order(names, (), given)
    if given is not None and not (isinstance(given, list | tuple) and len(given) == len(names)):
        raise InputError(f"inputs must be a list with an array for each of: {', '.join(names)}.")
    return given
