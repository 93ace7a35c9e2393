"""A whole target in one file: a machine whose kernels are plain Python, for sums of products.

A package would declare it with `toy = "tests.support.toy:ToyBackend"` under the entry points of
the group `nltsp.backends`.
"""

import re
import time

import numpy as np

from measure.checks.verify import Case
from measure.device import DevicesOnDemand
from nltsp.errors import InputError
from nltsp.ir.nest import LoopKind, Store, touched
from nltsp.ir.target import Memory, Target
from nltsp.ir.values.queries import loads
from nltsp.outcome import Outcome, Source, Status, Verified
from nltsp.schedule.draft import Draft, divisors
from nltsp.schedule.steps import CacheWrite
from tuner.backends.backend import Backend
from tuner.backends.exported import MARK, Export, SourceKernel


class ToyBackend(Backend):
    kernel_files = ("kernel.toy",)

    def target(self, chip, threads):
        memories = Memory("near", 1 << 10, 8), Memory("far", 1 << 20, 1)
        return Target(self.kind, chip or "one", "Python", 1, 4, 16, 0.1, memories, ("lists",))

    def sketches(self, algorithm, problem, target, options):
        """One rule: split each axis of the result, and sum a tile at a time."""
        stage, *others = algorithm.stages
        if others or stage.combine != "add" or len([*loads(stage.value)]) != 2:
            raise InputError("the toy only multiplies matrices. Tune a matmul.")
        draft, halves = Draft(algorithm, ()), []
        for axis in stage.axes:
            tile = draft.hole(stage.name, axis.name, divisors(axis.extent, 8), 1)
            halves.append(draft.split(stage.name, axis.name, tile))
        (outer, inner), depth = zip(*halves, strict=True), [axis.name for axis in stage.reduce]
        draft.arrange(stage.name, (LoopKind.SERIAL, [*outer, *depth, *inner]))
        draft.steps.append(CacheWrite(stage.name, depth[0]))
        return [draft.finish("tiled")]

    def devices(self, problems, target, settings):
        return DevicesOnDemand(lambda at: ToyDevice(problems[at], settings.seed))

    def export(self, winners):
        return Export(
            {"kernel.toy": f"# A kernel {MARK}.\n{source(winners.best.program)}".encode()}
        )

    def load(self, stored):
        return LoadedToy(stored)


def source(program):
    """The code generator. Each statement stores a product of what it reads, or zero."""
    given = [buffer.name for buffer in program.inputs + program.outputs]
    scratch = [buffer for name, buffer in touched(program.body).items() if name not in given]

    def plain(text):
        return re.sub("[:.]", "_", str(text))

    def element(load):
        return plain(f"{load.buffer.name}[{load.address}]")

    def lines(nodes, indent):
        for node in nodes:
            if isinstance(node, Store):
                value = " * ".join(map(element, loads(node.value))) or "0"
                yield f"{indent}{element(node.write)} {'+=' if node.combine else '='} {value}"
            else:
                yield f"{indent}for {plain(node.var)} in range({node.extent}):"
                yield from lines(node.body, indent + "    ")

    head = [f"def kernel({', '.join(map(plain, given))}):"]
    head += [f"    {plain(buffer.name)} = [0] * {buffer.size}" for buffer in scratch]
    return "\n".join([*head, *lines(program.body, "    "), ""])


def execute(text, inputs, outputs):
    exec(text, scope := {})
    results = [tensor.empty() for tensor in outputs]
    scope["kernel"](*(np.asarray(array).reshape(-1) for array in (*inputs, *results)))
    return results


class ToyDevice:
    source, batch_size, may_abandon = Source.MEASURED, 4, True

    def __init__(self, problem, seed):
        self._case = Case.first(problem, [tensor.empty() for tensor in problem.inputs], seed)

    def measure(self, programs, best_us, deadline):
        return enumerate(map(self._outcome, programs))

    def closing_seconds(self, best_us, budget_s):
        return 1e-6 * best_us

    def choose(self, finalists, seconds):
        return {0: self._outcome(finalists[0])}

    def close(self):
        pass

    def _outcome(self, program):
        case, text, start = self._case, source(program), time.perf_counter()
        results = execute(text, case.inputs, case.problem.outputs)
        time_us = 1e6 * (time.perf_counter() - start)
        if isinstance(error := case.verdict(results), str):
            return Outcome(Status.WRONG, self.source, reason=error)
        return Outcome(Status.OK, self.source, (time_us,), Verified.DEVICE, error)


class LoadedToy(SourceKernel):
    def run(self, inputs, out):
        (result,) = execute(self.stored.source, inputs, self.stored.outputs)
        if out is None:
            return result
        out[...] = result
        return out
