"""A run's result and its original, each as a function of the same arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from measure.timing import in_long_turns
from nltsp.errors import InputError
from nltsp.runtime.arrays import Array, Tensor
from nltsp.runtime.cpu.library import default_threads
from nltsp.runtime.input_sizes import example_point, shape_of
from nltsp.runtime.ranges import Ranges
from tuner.artifacts.cpu.opening import open_network
from tuner.artifacts.kernel import Kernel
from tuner.artifacts.manifest import Manifest
from tuner.artifacts.mixed.network import MixedNetwork
from tuner.artifacts.mixed.pipeline import as_numpy
from tuner.artifacts.network_files import (
    Listing,
    Origin,
    exported,
    holds_network,
    read_description,
)
from tuner.importers.examples import listed_for, read_examples
from tuner.importers.files import as_users_run, check_file
from tuner.importers.original import examples_for
from tuner.workloads.spec import OPERATORS, parse_spec

_TURNS = 5
# A rival takes the inputs, and returns the call that is timed, which has no arguments.
Rival = Callable[[Sequence[Any]], Callable[[], Any]]


@dataclass(frozen=True)
class Heat:
    """One race, on the inputs in a `file` or else on random ones. `errors` are by output."""

    file: str | None
    shapes: Mapping[str, tuple[int, ...]]
    ours_us: float
    theirs_us: float
    errors: Mapping[str, float]


@dataclass(frozen=True)
class Rivals:
    """The tuned result, `ours`, and the original, `theirs`, which runs in the framework `peer`.

    `tensors` describes the `inputs`. It is None if random values cannot be made for all of them.
    """

    title: str
    peer: str
    threads: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    tensors: Sequence[Tensor] | None
    ranges: Ranges
    ours: Rival
    theirs: Rival

    def heat(self, file: str | None, seconds: float) -> Heat:
        inputs = listed_for(self.inputs, read_examples(file)) if file else self._drawn()
        try:
            results = (ours := self.ours(inputs))()
        except InputError as error:
            if file:
                raise
            raise InputError(f"{error}\nThe inputs were random. Give --inputs.") from error
        try:
            expected = (theirs := self.theirs(inputs))()
        except Exception as error:  # It raises whatever its framework does.
            raise InputError(
                f"the original fails in {self.peer}: {error!s:.400}\nGive --inputs that it takes."
            ) from error
        # A single output may itself be a list, as an ONNX sequence is.
        results = [*results] if len(self.outputs) > 1 else [results]
        expected = [*expected] if isinstance(expected, list | tuple) else [expected]
        if len(results) != len(expected):
            raise InputError("the original has other outputs. Name the tuned file in --workload.")
        errors = dict(zip(self.outputs, map(_error, results, expected), strict=True))
        shapes = dict(zip(self.inputs, map(shape_of, inputs), strict=True))
        theirs_us, ours_us = in_long_turns([theirs, ours], _TURNS, seconds / _TURNS / 2)
        return Heat(file, shapes, ours_us, theirs_us, errors)

    def _drawn(self) -> Sequence[Array]:
        if self.tensors is None:
            raise InputError("no random inputs can be made for this network. Give --inputs.")
        point = self.ranges.typical_point
        return examples_for([tensor.at(point) for tensor in self.tensors], None, 0)


def rivals_in(folder: Path, file: Path | None, threads: int | None) -> Rivals:
    if holds_network(folder):
        return _of_a_network(folder, file, threads)
    if file and Manifest.exists(folder):
        raise InputError(f"{folder} holds an operator, which has no file. Leave --workload out.")
    return _of_a_kernel(folder, threads)


def _of_a_network(folder: Path, file: Path | None, threads: int | None) -> Rivals:
    if isinstance(exported(folder), Listing):
        raise InputError(f"{folder} holds a network for a device. Give one that is for the CPU.")
    network = open_network(folder, threads)
    if isinstance(network, MixedNetwork) and network.changed:
        raise InputError(
            f"each call of this network changes {network.changed[0]!r:.100}, so a race cannot "
            "repeat one. Take its times from its report."
        )
    check_file(file := file or _tuned_file(folder, read_description(folder).origin))
    peer, theirs = as_users_run(file, network.threads)
    names = [*network.inputs], [*network.outputs]

    def ours(inputs: Sequence[Any]) -> Callable[[], Any]:
        return partial(network, *inputs)

    return Rivals(str(file), peer, network.threads, *names, *network.signature, ours, theirs)


def _tuned_file(folder: Path, origin: Origin | None) -> Path:
    """The file that was tuned, if it is near. An export has only a hash of where it was."""
    homes = [Path(), *folder.resolve().parents[:3]]
    for path in (home / origin.name for home in homes) if origin else ():
        if origin and path.is_file() and origin.is_at(path, folder):
            return path
    named = f", {origin.name!r:.100}," if origin else ""
    raise InputError(f"the file that was tuned{named} is not in sight. Name it with --workload.")


def _of_a_kernel(folder: Path, threads: int | None) -> Rivals:
    manifest = Manifest.read(folder)
    spec = manifest.record.workload
    threads = threads or default_threads(manifest.record.target)
    if not manifest.interface or spec.partition(":")[0] not in OPERATORS:
        raise InputError(
            f"{folder} holds a PrimFunc, or a kernel for a device. Give the folder of a network or "
            "of a named operator, for the CPU."
        )
    import torch

    from nltsp.runtime.torch_arrays import tensor_of

    torch.set_num_threads(threads)
    kernel, workload = Kernel(folder, None, threads), parse_spec(spec)
    tensors, free = workload.problem.inputs, len(manifest.inputs) - len(manifest.constants)

    def ours(inputs: Sequence[Any]) -> Callable[[], Any]:
        return partial(kernel.prepare(*inputs[free:]), *map(tensor_of, inputs[:free]))

    def theirs(inputs: Sequence[Any]) -> Callable[[], Any]:
        sized = workload.at(example_point(tensors, workload.ranges, inputs))
        assert sized.in_torch
        # On most CPUs PyTorch has only a very slow path for narrow types.
        dtype = tensors[0].dtype.accumulator
        return sized.in_torch(*(torch.from_numpy(x.astype(dtype)) for x in inputs))

    names = [t.name for t in tensors], [t.name for t in manifest.outputs]
    return Rivals(spec, "PyTorch", threads, *names, tensors, workload.ranges, ours, theirs)


def _error(result: Any, expected: Any) -> float:
    """The greatest difference from the expected output, relative to that output's greatest value.

    For integers it is the share of elements that differ. It is infinite if the shapes differ, or if
    an element is finite on only one side.
    """
    if isinstance(expected, list | dict):
        pairs = (
            (result, expected)
            if isinstance(expected, list)
            else (result.values(), expected.values())
        )
        return max(map(_error, *pairs), default=0.0) if len(result) == len(expected) else np.inf
    ours, theirs = (np.asarray(as_numpy(y)) for y in (result, expected))
    if ours.shape != theirs.shape:
        return np.inf
    if theirs.dtype.kind in "biuOSU":
        return float(np.mean(ours != theirs)) if theirs.size else 0.0
    wide = complex if "c" in (ours.dtype.kind, theirs.dtype.kind) else float
    ours, theirs = ours.astype(wide), theirs.astype(wide)
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.inf
    gap, size = (
        np.abs(x[finite]).max(initial=0) for x in (ours - np.where(finite, theirs, 0), theirs)
    )
    return float(gap / (size or 1)) if np.isfinite(gap) else np.inf
