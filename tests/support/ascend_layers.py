"""Run a graph's layers as Ascend kernels: each is compiled by the vendor, and then interpreted."""

from collections import Counter
from pathlib import Path

import numpy as np

from measure.ascend.device import EstimatedDevice
from measure.ascend.interpreter import twin_source
from nltsp import InputError
from nltsp.codegen.triton.source import launches, plan_with
from nltsp.ir.chips.ascend import ascend_target
from nltsp.outcome import Failure
from tests.support.accelerators import UNWRITTEN
from tests.support.graphs import with_kernels
from tests.support.programs import random_candidates
from tuner.backends.space import Space

TARGET = ascend_target()


class AscendLayers:
    """Makes a graph a function. Each layer gets the default of the sketch that `pick` chooses.

    With `rng`, it gets a random candidate. A layer that the rules refuse runs in numpy, and its
    reason is counted in `refused`. `illegal` counts the compiler's refusals.
    """

    def __init__(self, pools, rng=None, pick=lambda sketches: sketches[0]):
        self._pools, self._rng, self._pick = pools, rng, pick
        self.refused, self.illegal, self.sketches = Counter(), Counter(), Counter()

    def __call__(self, graph):
        return with_kernels(graph, self._kernel_of)

    def _kernel_of(self, layer):
        try:
            space = Space.of(layer.task, TARGET, on_device=False)
        except InputError as error:
            self.refused[str(error).partition(": ")[2] or str(error)] += 1
            return None
        candidate, problem = self._pick(space.sketches).default, layer.task.problem
        if self._rng:
            own = Space(space.workload, TARGET, (candidate.sketch,))
            candidate = random_candidates(own, self._rng, 1)[0]
        self.sketches[candidate.sketch.name] += 1
        device = EstimatedDevice(problem, TARGET, self._pools, 0, None)
        for _, outcome in device.measure([candidate.program], None, np.inf):
            self.illegal.update(filter(None, [outcome.reason[-200:]]))
        found = [k.at(dict(problem.point)) for k in launches(candidate.program, TARGET)]
        return lambda inputs: self._run(found, problem, inputs)

    def _run(self, found, problem, inputs):
        plan = plan_with(found)
        arrays = {
            t.name: np.full(t.shape, UNWRITTEN, t.dtype) for t in problem.outputs + plan.scratch
        }
        arrays |= {t.name: x for t, x in zip(problem.inputs, inputs, strict=True)}
        files = {name: str(Path(f"array{at}.npy").absolute()) for at, name in enumerate(arrays)}
        for name, array in arrays.items():
            np.save(files[name], array.astype("f4") if array.dtype.name == "bfloat16" else array)
        runs = [
            (c.kernel, [*(p.array for p in c.arguments), *c.sizes], c.blocks, [*range(c.blocks)])
            for c in plan.calls
        ]
        source = twin_source(found, "bfloat16")
        result = self._pools.interpreters.call("interpret", source, runs, files, timeout_s=120)
        assert not isinstance(result, Failure), (result.reason, source)
        return [np.load(files[t.name]).astype(t.dtype.numpy) for t in problem.outputs]
