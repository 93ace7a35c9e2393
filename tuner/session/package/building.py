"""Link a part's layers into a package, from some tasks' kernels and from torch for the rest."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nltsp.ir.algorithm import Algorithm, Stage
from nltsp.ir.nest import Nest, regions, stores
from nltsp.ir.sizes import Point, value_at
from nltsp.ir.target import Target
from nltsp.outcome import Outcome, Source, Status
from nltsp.runtime.arrays import Array, Tensor, as_bytes
from nltsp.runtime.package.contents import LAYERS, PackageContents, PackageManifest
from nltsp.runtime.plan import Plan
from nltsp.runtime.stored import NamedPlan
from nltsp.schedule.sketch import Candidate, NestSketch
from tuner.backends.exported import MARK
from tuner.backends.roles import PackagedSource, Packager
from tuner.graph.evaluate import run_algorithm
from tuner.session.network.linking import Layout, Routine, link
from tuner.session.network.part import Subgraph
from tuner.session.package.torch_layers import PRELUDE, TorchLayer
from tuner.session.ranges.cover import Variant
from tuner.workloads.workload import Workload

_UNCHECKED = Outcome(Status.OK, Source.PREDICTED)


@dataclass(frozen=True)
class TaskKernel:
    """One schedule of a task, for the sizes at which none of `when` is negative.

    The kernels that read only weights are not in its source's plan. The stages in `prepared` do
    their work, once, when the package is made.
    """

    program: Nest
    when: tuple[int, ...]
    source: PackagedSource
    prepared: Sequence[Stage]


@dataclass(frozen=True)
class BuiltPackage:
    contents: PackageContents
    layout: Layout


class PackageBuilder:
    """Has the code of the `tasks`, by their SPECs. Only those with `variants` have `kernels`."""

    def __init__(
        self,
        tasks: Mapping[str, Workload],
        variants: Mapping[str, Sequence[Variant]],
        target: Target,
        packager: Packager,
    ) -> None:
        self.tasks, self.target, self.packager = tasks, target, packager
        self._numbers = {spec: at for at, spec in enumerate(tasks)}
        self.kernels = {
            spec: [self._kernel(tasks[spec], each.candidate, each.when) for each in own]
            for spec, own in variants.items()
        }
        self.in_torch = {
            spec: TorchLayer.of(tasks[spec], f"task_{at}", packager.channels_last)
            for spec, at in self._numbers.items()
        }

    def kernel_at(self, spec: str, sizes: Point) -> TaskKernel:
        own = self.kernels[spec]
        return next(k for k in own if all(value_at(margin, sizes) >= 0 for margin in k.when))

    def build(self, part: Subgraph, ours: Collection[str]) -> BuiltPackage:
        """The package in which the tasks that are `ours` run as kernels."""
        sources, routines, functions = dict[str, str](), dict[str, list[Routine]](), list[str]()
        for spec in dict.fromkeys(layer.task.spec for layer in part.layers):
            task, about = self.tasks[spec], self.tasks[spec].label.replace("×", "x")
            if spec not in ours:
                layer = self.in_torch[spec]
                functions.append(f"# {about}\n{layer.text}")
                routines[spec] = [_routine(task, LAYERS, layer.plan, (), layer.prepared)]
                continue
            routines[spec], programs = [], [*dict.fromkeys(k.program for k in self.kernels[spec])]
            for kernel in self.kernels[spec]:
                suffix, text, plan = kernel.source
                name = f"task_{self._numbers[spec]}_{programs.index(kernel.program)}{suffix}"
                sources[name] = f"{'#' if suffix == '.py' else '//'} {about}, {MARK}.\n\n{text}"
                routines[spec].append(_routine(task, name, plan, kernel.when, kernel.prepared))
        if functions:
            head = f'"""The layers that are left to torch, {MARK}."""\n\n{PRELUDE}'
            sources[LAYERS] = "\n\n\n".join([head, *functions]) + "\n"
        plan, weights, layout = link(part, routines)
        about_it = NamedPlan.of(plan), _UNCHECKED, zlib.crc32(weights.data)
        manifest = PackageManifest(self.target.kind, self.target.chip, *about_it)
        return BuiltPackage(PackageContents(manifest, sources, weights), layout)

    def _kernel(self, task: Workload, candidate: Candidate, when: tuple[int, ...]) -> TaskKernel:
        program, sketch = candidate.program, candidate.sketch
        assert isinstance(program, Nest) and isinstance(sketch, NestSketch) and not program.setup
        source = self.packager.source(program, task, self.target)
        # The rules for an operator know no weights, because its caller gives them each time.
        constant = replace(sketch.algorithm, constants=task.algorithm.constants).constant_buffers
        stages = [stage for stage in sketch.algorithm.stages if stage.name in constant]
        if any(s.guards or s.more_writes or not s.write.address.is_affine for s in stages):
            stages = []
        known, plan, calls, made = {s.buffer for s in stages}, source.plan, [], set[str]()
        for region, call in zip(regions(program.body), plan.calls, strict=True):
            writes = (write.buffer for _, store in stores(region) for write in store.writes)
            if (written := {buffer for buffer in writes if buffer.scope == "global"}) <= known:
                made |= {buffer.name for buffer in written}
            else:
                calls.append(call)
        plan = replace(
            plan,
            calls=tuple(calls),
            weights=tuple(tensor for tensor in plan.scratch if tensor.name in made),
            scratch=tuple(tensor for tensor in plan.scratch if tensor.name not in made),
        )
        return TaskKernel(program, when, source._replace(plan=plan), stages if made else [])


def _routine(
    task: Workload, file: str, plan: Plan, when: tuple[int, ...], prepared: Sequence[Stage]
) -> Routine:
    tensors = {tensor.name: tensor for tensor in plan.arrays}
    calls = tuple(
        replace(c, kernel=f"{file}:{c.kernel}", views=(*(tensors[p.array] for p in c.arguments),))
        for c in plan.calls
    )
    pack = partial(_pack, task.problem.inputs, prepared)
    return Routine(replace(plan, calls=calls), when, tuple(prepared), pack)


def _pack(inputs: Sequence[Tensor], stages: Sequence[Stage], arrays: Mapping[str, Array]) -> None:
    given = (tensor for tensor in inputs if stages and tensor.name in arrays)
    known = {t.name: as_bytes(arrays[t.name]).view(t.dtype.numpy) for t in given}
    for stage in stages:
        whole = Tensor.of(stage.buffer)
        known[stage.name] = np.zeros(whole.shape, whole.dtype.numpy)
        run_algorithm(Algorithm("prepared", (), (stage.buffer,), (stage,)), known)
        if stage.name in arrays:
            as_bytes(arrays[stage.name])[:] = as_bytes(known[stage.name])
