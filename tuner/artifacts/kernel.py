"""A tuned kernel, as users call it."""

from __future__ import annotations

import functools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nltsp.errors import InputError, NltspError
from nltsp.ir.program import Program, TirProgram
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.interface import Interface
from nltsp.runtime.cpu.library import Library, open_library
from nltsp.runtime.gpu.call import GpuCallee
from tuner.algorithms import winograd
from tuner.artifacts.exports import current, read_whole
from tuner.artifacts.gradients import learning, refusing_gradients
from tuner.artifacts.manifest import MANIFEST, WINOGRAD_LIBRARY, Manifest
from tuner.artifacts.winograd.summation import Chooser, is_harmless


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
        """If `lazy`, a library is loaded only when called, for it may be another machine's."""
        self._folder, self._program = folder.absolute(), program
        self._manifest, self._contents = read_whole(folder, MANIFEST, lambda: _read(folder))
        self._threads = threads
        self._call = refusing_gradients(self._unbound if not lazy and self._cpu else self._run)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        return self._call(*inputs, out=out)

    def _run(self, *inputs: Any, out: Any = None) -> Any:
        if self._cpu:
            return self._unbound(*inputs, out=out)
        _named("the kernel", [tensor.name for tensor in self._manifest.inputs], inputs)
        if self._manifest.record.target.is_gpu:
            return self._gpu(*inputs, out=out)
        result = self._launch(*inputs)
        return result if out is None else out.copy_(result)

    def prepare(self, *weights: Any) -> Callable[..., Any]:
        """Fix the weights, and pack them once. Returns a call on the other inputs.

        A kernel that has no weights fixes its last inputs, as many as are given. On the CPU they
        are copied, so later changes to them do not reach the call. A convolution that was tuned to
        Winograd uses that only if its rounding does these weights no harm.
        """
        names = [tensor.name for tensor in self._manifest.inputs]
        fixed = [name for name in names if name in self._manifest.constants]
        fixed = fixed or names[max(len(names) - len(weights), 0) :]
        values = _named("prepare", fixed, weights)
        if self._cpu:
            return refusing_gradients(self._cpu.bind(values), learning(weights))
        if self._manifest.record.target.is_gpu:
            given = (tensor for tensor in self._manifest.inputs if tensor.name in values)
            values = {t.name: self._gpu.dense(t, values[t.name]) for t in given}

        def run(*inputs: Any, out: Any = None) -> Any:
            every = values | _named("this call", [n for n in names if n not in values], inputs)
            return self._run(*(every[name] for name in names), out=out)

        return refusing_gradients(run, learning(weights))

    @property
    def latency_us(self) -> float | None:
        """The time of a prepared call, as `source` says it was found. None if only predicted."""
        return self._manifest.record.latency_us

    @property
    def plain_latency_us(self) -> float | None:
        """If the winner is Winograd's, the time of a prepared call whose weights it would harm."""
        return self._manifest.winograd.plain.latency_us if self._manifest.winograd else None

    @property
    def source(self) -> str:
        """`measured`, `estimated` or `predicted`."""
        return self._manifest.record.outcome.source.value

    @property
    def verified(self) -> str:
        """`device`, `interpreter`, `compiled` or `no`."""
        return self._manifest.record.outcome.verified.value

    @property
    def path(self) -> Path:
        """The exported library, or source file."""
        return current(self._folder, self._manifest.file)

    @functools.cached_property
    def mod(self) -> Any:
        """The scheduled `IRModule`. Its `main` takes the plain inputs, then the outputs.

        A `PrimFunc` that was tuned in MetaSchedule's space keeps its own parameters.
        """
        import tvm

        from nltsp.codegen.cpu.strays import asserting
        from nltsp.codegen.cpu.tir import module

        program = self._program or self._rebuild()
        if isinstance(program, TirProgram):
            func = asserting(tvm.ir.load_json(program.function_json))
            return tvm.IRModule({"main": func.with_attr("tirx.is_scheduled", True)})
        shapes = [tensor.shape for tensor in self._manifest.inputs + self._manifest.outputs]
        return module(program, shapes)

    def __repr__(self) -> str:
        record = self._manifest.record
        time = f"{self.latency_us:.4g} us " if self.latency_us else ""
        return f"<Kernel {record.workload} on {record.target}: {time}{self.source}>"

    def _rebuild(self) -> Program:
        from tuner.backends.space import Space
        from tuner.workloads.spec import OPERATORS, parse_spec

        record = self._manifest.winograd.plain if self._manifest.winograd else self._manifest.record
        named = record.workload.partition(":")[0] in OPERATORS
        candidate, on_device = None, any(name.startswith("compiler.") for name in record.decisions)
        on_device |= record.target.is_gpu
        if named:
            space = Space.of(parse_spec(record.workload), record.target, on_device=on_device)
            candidate = space.rebuild(record)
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
    def _cpu(self) -> Callee | Chooser | None:
        manifest, family = self._manifest, self._manifest.record.sketch.partition("/")[0]
        if not manifest.interface:
            return None
        library = self._library(manifest.file, manifest.interface)
        callee = Callee(library, manifest.inputs, manifest.outputs)
        if other := manifest.winograd:
            suits = functools.partial(is_harmless, family, other.filters)
            return Chooser(
                manifest, self._library(WINOGRAD_LIBRARY, other.interface), callee, suits
            )
        if family in winograd.NAMES.values():
            from tuner.artifacts.winograd.format_1 import (
                with_a_stand_in,  # It imports every workload.
            )

            return with_a_stand_in(manifest, library, self._folder)
        return callee

    def _library(self, name: str, interface: Interface) -> Library:
        handle = open_library(self._contents[name], self._manifest.record.target, self._threads)
        return Library(handle, interface)

    @functools.cached_property
    def _unbound(self) -> Callable[..., Any]:
        assert self._cpu
        return self._cpu.unbound()

    @functools.cached_property
    def _gpu(self) -> GpuCallee:
        source = self._contents[self._manifest.file].decode(errors="replace")
        return GpuCallee(source, self._manifest.record.target.kind)

    @functools.cached_property
    def _launch(self) -> Callable[..., Any]:
        try:
            return runpy.run_path(str(self.path))["launch"]  # type: ignore[no-any-return]
        except ImportError as error:
            raise NltspError(
                f"{self.path} runs on an Ascend NPU, and needs CANN, torch_npu and triton-ascend "
                f"({error}). Copy it to a machine that has them, and call its `launch`."
            ) from error


def _read(folder: Path) -> tuple[Manifest, dict[str, bytes]]:
    manifest = Manifest.read(folder)
    return manifest, manifest.contents(folder)


def _named(what: str, names: list[str], values: tuple[Any, ...]) -> dict[str, Any]:
    if len(values) != len(names):
        raise InputError(
            f"{what} takes {len(names)} inputs ({', '.join(names)}), not {len(values)}."
        )
    return dict(zip(names, values, strict=True))
