"""The vendor's compiler and interpreter, and the estimate, for the kernels of a fused step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from measure.ascend import estimate
from measure.ascend.device import TIMEOUT_S, compilers, interpreters
from measure.ascend.interpreter import twin_source
from measure.ascend.sample import steps_of
from measure.ascend.tools import Tools
from nltsp.codegen.triton.source import IMPORTS, TritonKernel, launch_of
from nltsp.ir.nest import Nest
from nltsp.ir.target import Target
from nltsp.outcome import Failure, Outcome, Source, Status
from tuner.training.kernels.fused_kernel import FusedKernel
from tuner.training.writing.printing import PrintedKernel, argument_order

# What the interpreter gets through in about half a second.
_INTERPRETED_STEPS = 400
_ARRAYS_BYTES = 8 << 30


class VendorTools:
    source = Source.ESTIMATED

    def __init__(self, tools: Tools, target: Target, folder: Path, timeout_s: float | None) -> None:
        self._target, self._folder, self._timeout_s = target, folder, timeout_s or TIMEOUT_S
        self._compilers = compilers(tools, target, folder)
        self._interpreters = interpreters(tools, folder, _ARRAYS_BYTES)

    def time(self, programs: Sequence[tuple[FusedKernel, Nest]]) -> Iterator[tuple[int, Outcome]]:
        for at, (_, program) in enumerate(programs):
            launch = launch_of(program.body, program, self._target, "part")
            time_us = estimate.time_us([launch], self._target.chip)
            yield at, Outcome(Status.OK, self.source, (time_us,))

    def refusals(self, programs: Sequence[Nest]) -> list[Outcome | None]:
        launches = [launch_of(each.body, each, self._target, "part") for each in programs]
        return self._compiled(
            [(k.text, tuple(str(b.dtype) for b in k.arguments)) for k in launches]
        )

    def pack_refusals(self, kernels: Sequence[PrintedKernel]) -> list[Outcome | None]:
        """The compiler's refusal of each kernel, with all members and with numbers by value."""
        texts = [dict.fromkeys([*(k.text for _, k in each.members), each.text]) for each in kernels]
        pairs = zip(texts, kernels, strict=True)
        return self._compiled([("\n\n".join(own), each.types) for own, each in pairs])

    def _compiled(self, kernels: Sequence[tuple[str, tuple[str, ...]]]) -> list[Outcome | None]:
        calls: list[Any] = [([(f"{IMPORTS}\n{text}", types, True)],) for text, types in kernels]
        found: list[Outcome | None] = [None] * len(calls)
        for at, result in self._compilers.map("refusal", calls, self._timeout_s):
            if result:
                failure = Failure(Status.ILLEGAL, result) if isinstance(result, str) else result
                found[at] = Outcome(failure.status, self.source, reason=failure.reason)
        return found

    def interpret(
        self, kernel: FusedKernel, launch: TritonKernel, arrays: Sequence[Any]
    ) -> tuple[dict[int, tuple[Any, Any]], bool] | str:
        """Run a kernel in the interpreter, on arrays whose floats are float32.

        Returns the addresses and values that it writes in each array, and whether all tiles ran;
        or else what failed. Where all tiles would take too long, the first and last few run.
        """
        files, arguments = dict[str, str](), list[Any]()
        for at in argument_order(launch):
            arguments.append(str(at) if torch.is_tensor(arrays[at]) else arrays[at])
            if torch.is_tensor(arrays[at]):
                files[str(at)] = str(self._folder / f"array{at}.npy")
                flat = flat_of(arrays[at]).numpy()
                if at in kernel.made:  # Most of it stays a hole in the file.
                    np.lib.format.open_memmap(files[str(at)], "w+", flat.dtype, flat.shape)
                else:
                    np.save(files[str(at)], flat)
        few = max(_INTERPRETED_STEPS // steps_of(launch) // 2, 1)
        tiles = sorted(
            {t for n in range(min(few, launch.tiles)) for t in (n, launch.tiles - 1 - n)}
        )
        is_whole = len(tiles) == launch.tiles
        programs = launch.programs if is_whole else launch.tiles
        source = twin_source([launch], "bfloat16", "float16")
        run = launch.function, arguments, programs, [*range(programs)] if is_whole else tiles
        result = self._interpreters.call("writes", source, [run], files, timeout_s=self._timeout_s)
        if isinstance(result, Failure):
            return result.reason
        outputs = {at: np.load(files[str(at)], mmap_mode="r") for at in kernel.made}
        places = {at: np.frombuffer(result.get(str(at), b""), np.int64) for at in outputs}
        return {at: (own, np.array(outputs[at][own])) for at, own in places.items()}, is_whole

    def close(self) -> None:
        self._compilers.close()
        self._interpreters.close()


def flat_of(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements, as they lie in memory."""
    return tensor.as_strided((tensor.numel(),), (1,))
