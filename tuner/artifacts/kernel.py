"""A tuned kernel, as users call it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nltsp.errors import NltspError, naming_extras
from nltsp.ir.program import Program, TirProgram
from nltsp.ir.sizes import Point
from nltsp.runtime.cpu.library import lacking_for
from tuner.artifacts.cpu.chips import labelled
from tuner.artifacts.exports import current, read_whole
from tuner.artifacts.gradients import learning, refusing_gradients
from tuner.artifacts.manifest import MANIFEST, Manifest
from tuner.backends.exported import LoadedKernel, StoredKernel, by_name


class Kernel:
    """A tuned kernel. Get one from `tuner.autotune` or `tuner.load`.

    `kernel(*inputs)` takes numpy arrays or torch tensors, and returns a fresh output of the same
    kind. `out=` reuses a buffer instead. Calls are safe from several threads.
    """

    def __init__(
        self,
        folder: Path,
        program: Program | None = None,
        threads: int | None = None,
        lazy: bool = False,
    ) -> None:
        """Read the export in `folder`.

        If `lazy`, the library is loaded on the first call, because it may be for another machine.
        """
        self._folder, self._program = folder.absolute(), program
        label, self._manifest, self._contents = read_whole(folder, MANIFEST, lambda: _best(folder))
        self._file = labelled(self._manifest.file, label)
        self._backend, self._threads = self._manifest.backend(folder), threads
        self._call = refusing_gradients(self._run if lazy else self._unbound)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        return self._call(*inputs, out=out)

    def _run(self, *inputs: Any, out: Any = None) -> Any:
        return self._unbound(*inputs, out=out)

    def prepare(self, *weights: Any) -> Callable[..., Any]:
        """Fix the weights, and pack them once. Returns a call on the other inputs.

        A kernel that has no weights fixes its last inputs, as many as are given. On the CPU they
        are copied, so later changes to them do not reach the call. A convolution that was tuned to
        Winograd uses that only if its rounding does these weights no harm.
        """
        names = [tensor.name for tensor in self._manifest.inputs]
        fixed = [name for name in names if name in self._manifest.constants]
        fixed = fixed or names[max(len(names) - len(weights), 0) :]
        call = self._loaded.bind(by_name("prepare", fixed, weights))
        return refusing_gradients(call, learning(weights))

    @property
    def ranges(self) -> dict[str, range]:
        """The sizes that were tuned for, by the name of each dimension that a call may vary."""
        return dict(each.given for each in self._manifest.ranges)

    @property
    def latency_us(self) -> float | None:
        """The time of a prepared call, or None if only predicted. See `source` for its origin.

        With `ranges`, it is the time at the largest of the sizes that were measured.
        """
        return self._manifest.record.latency_us

    @property
    def plain_latency_us(self) -> float | None:
        """The time of a prepared call whose weights do not suit Winograd, if Winograd won."""
        return self._manifest.winograd.plain.latency_us if self._manifest.winograd else None

    @property
    def source(self) -> str:
        """Where the time comes from: `measured`, `estimated` or `predicted`."""
        return self._manifest.record.outcome.source.value

    @property
    def verified(self) -> str:
        """How the kernel was verified: `device`, `interpreter`, `compiled` or `no`."""
        return self._manifest.record.outcome.verified.value

    @property
    def path(self) -> Path:
        """The exported library, or source file."""
        return current(self._folder, self._file)

    @functools.cached_property
    def mod(self) -> Any:
        """The scheduled `IRModule`. Its `main` takes the plain inputs, then the outputs.

        A `PrimFunc` that was tuned in MetaSchedule's space keeps its own parameters. With
        `ranges`, it is one schedule, for the one size that `latency_us` is of.
        """
        with naming_extras():
            import tvm

        from nltsp.codegen.cpu.strays import asserting
        from nltsp.codegen.cpu.tir import module

        program = self._program or self._rebuild()
        if isinstance(program, TirProgram):
            func = asserting(tvm.ir.load_json(program.function_json))
            return tvm.IRModule({"main": func.with_attr("tirx.is_scheduled", True)})
        shapes = [tensor.shape for tensor in self._manifest.inputs + self._manifest.outputs]
        return module(program.at(self._point).fill({}), shapes)

    @property
    def _point(self) -> Point:
        if self.ranges:
            return dict(zip(self.ranges, self._manifest.point, strict=False))
        # Format 1 has a range in its SPEC only, and its record is for the top of that.
        found = re.findall(r"(\w+)=[0-9]+\.\.([0-9]+)", self._manifest.record.workload)
        return {name: int(most) for name, most in found}

    def __repr__(self) -> str:
        record = self._manifest.record
        time = f"{self.latency_us:.4g} us " if self.latency_us else ""
        return f"<Kernel {record.workload} on {record.target}: {time}{self.source}>"

    def _rebuild(self) -> Program:
        from tuner.backends.space import Space
        from tuner.workloads.spec import OPERATORS, parse_spec

        record = self._manifest.winograd.plain if self._manifest.winograd else self._manifest.record
        named = record.workload.partition(":")[0] in OPERATORS
        candidate = None
        # A record does not say whether the rules were told of a device.
        for on_device in (True, False) if named else ():
            workload = parse_spec(record.workload).at(self._point)
            space = Space.of(workload, record.target, on_device=on_device)
            if candidate := space.rebuild(record):
                break
        if candidate is None:
            cause = (
                "this release no longer derives its sketch"
                if named
                else "its PrimFunc is not stored"
            )
            raise NltspError(
                f"The kernel runs, but its module cannot be rebuilt: {cause}. Call tuner.autotune "
                f"again with out={str(self._folder)!r}, and use the kernel that it returns."
            )
        return candidate.program

    @functools.cached_property
    def _loaded(self) -> LoadedKernel:
        manifest = self._manifest
        stored = StoredKernel(
            manifest.record,
            manifest.inputs,
            manifest.outputs,
            manifest.constants,
            self._folder,
            manifest.file,
            functools.partial(current, self._folder, self._file),
            self._contents,
            manifest.interface,
            manifest.winograd,
            self._threads,
        )
        return self._backend.load(stored)

    @functools.cached_property
    def _unbound(self) -> Callable[..., Any]:
        return self._loaded.unbound()


def _best(folder: Path) -> tuple[str, Manifest, dict[str, bytes]]:
    """The label, manifest and files of the best chip that this CPU runs, or else the oldest."""
    manifest = Manifest.read(folder)
    label, contents = "", manifest.contents(folder)
    for other in manifest.others:
        if any(lacking_for(each, manifest.record.target) for each in contents.values()):
            label, manifest = other, Manifest.read(folder, other)
            contents = manifest.contents(folder, label)
    return label, manifest, contents
