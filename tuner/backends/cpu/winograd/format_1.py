"""Load a Winograd kernel of format 1. It has no plain kernel, so numpy computes in its place."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from measure.checks.filters import hand_made
from nltsp.errors import InputError
from nltsp.ir.algorithm import Algorithm
from nltsp.runtime.arrays import Array
from nltsp.runtime.cpu.call import Callee
from nltsp.runtime.cpu.library import Addresses, Library, Run
from nltsp.runtime.plan import Call, Plan
from tuner.backends.cpu.winograd.blas import NO_FORK
from tuner.backends.cpu.winograd.summation import Chooser, arrays_at, filters_of, is_harmless
from tuner.backends.exported import StoredKernel
from tuner.workloads.spec import OPERATORS, parse_spec
from tuner.workloads.workload import Workload

logger = logging.getLogger(__name__)


def with_a_stand_in(stored: StoredKernel, library: Library) -> Chooser:
    spec, family = stored.record.workload, stored.record.sketch.partition("/")[0]
    workload = parse_spec(spec) if spec.partition(":")[0] in OPERATORS else None
    direct = workload and workload.algorithm
    filters = filters_of(direct) if isinstance(direct, Algorithm) else None
    suits = functools.partial(is_harmless, [family], filters) if filters else _look_trained
    stand_in = _InNumpy(stored, library, workload)
    return Chooser(stored, library, Callee(stand_in), suits)


def _look_trained(weights: dict[str, Array]) -> bool:
    """Whether the filters look trained, and so suit Winograd.

    This test is for a `PrimFunc`, whose filters have an unknown layout because it is not stored.
    """
    filters = [array for array in weights.values() if array.ndim > 2]
    return all(np.isfinite(each).all() and not hand_made(each) for each in filters)


class _InNumpy(Library):
    """A stand-in for the plain library, which computes the workload's reference in numpy."""

    def __init__(self, stored: StoredKernel, library: Library, workload: Workload | None) -> None:
        call = Call.on("reference", (tensor.name for tensor in stored.inputs + stored.outputs))
        super().__init__(library.handle, Plan(stored.inputs, stored.outputs, (call,)))
        self._workload, self._has_warned = workload, False
        self._fault = (
            f"the kernel in {stored.folder} sums only by Winograd, which is not accurate enough "
            "for these weights, or for inputs that are huge or NaN. Tune again with that --out "
            "and --trials 0, which adds a plain kernel."
        )

    def bound(self, calls: Sequence[Call], addresses: Addresses, ends_us: int = 0) -> Run:
        return functools.partial(self._compute, addresses)

    def _compute(self, addresses: Addresses) -> None:
        if self._workload is None:
            raise InputError(self._fault)
        if not self._has_warned:
            logger.warning("%s Until then numpy computes such calls, slowly.", self._fault)
            self._has_warned = True
        *inputs, output = arrays_at(addresses, self.plan.inputs + self.plan.outputs)
        reference = self._workload.problem.reference
        rows = np.moveaxis(output, reference.axis, -1)
        with NO_FORK, np.errstate(all="ignore"):
            (expected,) = reference(inputs, np.arange(rows.size // rows.shape[-1]))
            rows[...] = expected.values.reshape(rows.shape)
