"""Check a rewrite on the CPU, at its real size and in float32.

Its kernels' stages are computed in numpy and compared with eager's operators, which in a backward
pass are autograd's. Each kernel also runs in the vendor's interpreter, against its stages.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor

from nltsp.codegen.triton.source import TritonKernel
from nltsp.errors import byte_size
from nltsp.runtime.torch_arrays import array_of
from tuner.graph.evaluate import run_algorithm
from tuner.training.calls import Call, inputs_of
from tuner.training.judging.vendor_tools import VendorTools, flat_of
from tuner.training.kernels.fused_kernel import FusedKernel
from tuner.training.ops import Op, OpGraph, View, integer_bound
from tuner.training.rewrite import Rewrite
from tuner.training.standalone import operators
from tuner.training.standalone.samples import ILL_CONDITIONED, compared, poisoned, sample
from tuner.training.writing.printing import Function, Kernels, PrintedKernel, Programs

_LIMIT = 2e-4
# The tensors that eager's operators have between them at a time, roughly.
_TEMPORARIES = 3


class WrongError(Exception):
    def __init__(self, reason: str, share: float = 1.0) -> None:
        super().__init__(reason)
        self.share = share


class OnTheCpu:
    """Stands in for a package's kernels, and calls `after` with each that it has computed."""

    def __init__(self, kernels: Kernels, after: Callable[..., None] | None = None) -> None:
        self._kernels, self._after = kernels, after

    def __getattr__(self, name: str) -> dict[tuple[int], Callable[..., None]]:
        for kernel in (each for each in self._kernels.kernels.values() if each.name == name):
            return {(kernel.programs,): functools.partial(self._run, kernel)}
        raise AttributeError(name)

    def _run(self, kernel: PrintedKernel, *arguments: Any) -> None:
        given = [
            float(a) if t == "number" else a for a, t in zip(arguments, kernel.types, strict=True)
        ]
        for (fused, launch), places in zip(kernel.members, kernel.places, strict=True):
            compute(fused, arrays := [given[at] for at in places])
            if self._after:
                self._after(fused, launch, arrays)


class RewriteChecker:
    """Compares rewrites with eager. Without `tools`, the Triton source is left to a device."""

    def __init__(self, programs: Programs, tools: VendorTools | None, seed: int) -> None:
        self._programs, self._tools, self._seed = programs, tools, seed
        self._verdicts: dict[str, str] = {}

    def complaint(self, rewrite: Rewrite, numbers: Collection[int] = ()) -> str:
        """The reason that the rewrite is wrong, or "" if it is right."""
        if (key := rewrite.key) not in self._verdicts:
            try:
                self._check(rewrite, numbers)
                self._verdicts[key] = ""
            except WrongError as error:
                self._verdicts[key] = str(error)
            except (RuntimeError, IndexError, OSError) as error:
                self._verdicts[key] = f"it cannot be checked on the CPU: {error}".splitlines()[0]
        return self._verdicts[key]

    def _check(self, rewrite: Rewrite, numbers: Collection[int]) -> None:
        """Raise `WrongError` unless the rewrite agrees with eager.

        Inputs of both signs reach all branches. But a root then leaves much unchecked, and a
        divisor comes so near to zero, at a few places, that rounding shows. Positive ones decide.
        """
        sizes = [rewrite.layouts[b].size for b in (*rewrite.inputs, *rewrite.wanted * 2)]
        largest = max(*sizes, *(view.size for op in rewrite.ops for view in op.made))
        needed_bytes = 4 * (sum(sizes) + _TEMPORARIES * largest)
        if needed_bytes > psutil.virtual_memory().available:
            raise WrongError(
                f"checking it takes {byte_size(needed_bytes)}, and less memory is free"
            )
        try:
            if self._compare(rewrite, numbers, positive=False) == 1:
                return
        except WrongError as error:
            if error.share > ILL_CONDITIONED:
                raise
        if self._compare(rewrite, numbers, positive=True) < 0.25:
            raise WrongError("eager's results are mostly not finite, so it cannot be checked")

    def _compare(self, rewrite: Rewrite, numbers: Collection[int], positive: bool) -> float:
        """Compare once. Returns the least share of finite values in any of eager's results."""
        kernels, inputs = Kernels(self._programs, numbers), self.inputs(rewrite, positive)
        results = [rewrite.layouts[buffer] for buffer in rewrite.wanted]
        expected = run(rewrite, rewrite.ops, inputs, kernels)
        after = self._interpret if self._tools else None
        ours = run(rewrite, rewrite.launches, inputs, kernels, after)
        least = 1.0
        for view, got, right in zip(results, ours, expected, strict=True):
            if (found := compared(flat_of(got), flat_of(right), _LIMIT)).reason:
                raise WrongError(f"its {view} {found.reason}", found.wrong)
            least = min(least, found.known)
        return least

    def inputs(self, rewrite: Rewrite, positive: bool) -> list[Tensor]:
        views = [rewrite.layouts[buffer] for buffer in rewrite.inputs]
        bound = integer_bound(rewrite.ops)
        generator = torch.Generator().manual_seed(self._seed)
        return [sample(v.shape, v.strides, _wide(v), generator, bound, positive) for v in views]

    def _interpret(self, fused: FusedKernel, launch: TritonKernel, arrays: Sequence[Any]) -> None:
        assert self._tools
        if isinstance(found := self._tools.interpret(fused, launch, arrays), str):
            raise WrongError(f"the interpreter stopped: {found}")
        written, is_whole = found
        for at, (places, values) in written.items():
            size = sum(map(fused.group.count, fused.accesses(at)))
            if len(places) > size or (is_whole and len(places) < size):
                raise WrongError(f"its kernel writes {len(places)} elements, and not {size}")
            right = flat_of(arrays[at])[torch.tensor(places)]
            if (
                seen := compared(torch.from_numpy(values), right, _LIMIT, flat_of(arrays[at]))
            ).reason:
                raise WrongError(
                    f"in the interpreter, what its kernel writes {seen.reason}", seen.wrong
                )


def run(
    rewrite: Rewrite,
    calls: Sequence[Call],
    inputs: Sequence[Tensor],
    kernels: Kernels,
    after: Callable[..., None] | None = None,
) -> Any:
    """The rewrite's wanted buffers, by the very text that a package would have for these calls."""
    results = [rewrite.layouts[buffer] for buffer in rewrite.wanted]
    function = Function(rewrite.layouts, kernels, wide=True)
    text = function.text("step", rewrite.inputs, calls, results, rewrite.wanted)
    return _called(text, inputs, kernels=OnTheCpu(kernels, after))


def values_of_views(
    views: Sequence[View], graph: OpGraph, ops: Sequence[Op], inputs: Sequence[Tensor]
) -> Any:
    """The views' values, which these operators make from the graph's real inputs."""
    read = {*inputs_of(ops), *(view.buffer for view in views)}
    given = {
        view.buffer: operators.laid(tensor.detach(), view.shape, view.strides, tensor.dtype)
        for view, tensor in zip(graph.inputs, inputs, strict=True)
        if view.buffer in read
    }
    text = Function(graph.layouts, None).text("step", [*given], ops, views, read)
    return _called(text, [*given.values()])


def _called(text: str, inputs: Sequence[Tensor], **more: Any) -> Any:
    scope: dict[str, Any] = vars(operators) | {"operators": operators, "aten": torch.ops.aten}
    scope |= {"empty": poisoned, **more}
    exec(text, scope)
    with torch.no_grad():
        return scope["step"](torch.device("cpu"), *inputs)


def _wide(view: View) -> torch.dtype:
    return getattr(torch, "float32" if "float" in view.dtype else view.dtype)  # type: ignore[no-any-return]


def compute(kernel: FusedKernel, tensors: Sequence[Any]) -> None:
    """Fill in what a kernel writes. `tensors` has a tensor or a number for each of its buffers."""
    given = zip(kernel.arrays.values(), map(torch.as_tensor, tensors), strict=True)
    arrays = {buffer.name: array_of(flat_of(tensor.detach())) for buffer, tensor in given}
    run_algorithm(kernel.algorithm, arrays)
