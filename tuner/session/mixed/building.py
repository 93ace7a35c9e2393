"""Join a split model's stretches into a pipeline that can be timed and exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nltsp.runtime.cpu.call import BoundPlan
from nltsp.runtime.stored import SizeWriter
from tuner.artifacts.cpu.weights import StoredWeights, sums_of
from tuner.artifacts.mixed.network import pipeline_of
from tuner.artifacts.mixed.pipeline import MixedCall
from tuner.artifacts.mixed.stored import (
    Carrier,
    StoredChanges,
    StoredFile,
    StoredMix,
    StoredPort,
    StoredStretch,
)
from tuner.artifacts.stored_plan import StoredPlan
from tuner.importers.split import SplitModel
from tuner.importers.stretches import ModelStretch

# Tuned stretches by the positions of their nodes, which stay the same when a neighbour is left.
Networks = Mapping[tuple[int, ...], BoundPlan]


@dataclass(frozen=True)
class BuiltMix:
    """The `stretches` as they are stored and as they run, with the `tuned` ones' networks."""

    stretches: Sequence[ModelStretch]
    stored: StoredMix
    tuned: Sequence[BoundPlan]
    files: Mapping[str, StoredWeights]
    pipeline: MixedCall

    def without_spares(self) -> "BuiltMix":
        """The mix without the framework's fallback for tuned stretches whose shapes are certain.

        Such a stretch refuses only wrong inputs. Shapes are certain in PyTorch's trace, and for a
        stretch that takes only the model's own inputs.
        """
        given = {port.name for port in self.stored.inputs}

        def is_sure(stretch: StoredStretch) -> bool:
            return self.stored.is_in_torch or given.issuperset(stretch.inputs)

        stretches = tuple(
            replace(each, files=()) if each.plan and is_sure(each) else each
            for each in self.stored.stretches
        )
        return replace(self, stored=replace(self.stored, stretches=stretches))


class MixBuilder:
    """Builds pipelines of a model. The framework's files go to the `folder`."""

    def __init__(self, model: SplitModel, folder: Path, threads: int) -> None:
        self._model, self._folder, self._threads = model, folder, threads
        self._written = dict[ModelStretch, tuple[StoredFile, ...]]()
        self._files = dict[str, StoredWeights]()

    def built(self, stretches: Sequence[ModelStretch], networks: Networks) -> BuiltMix:
        model, stored = self._model, []
        for each in stretches:
            plan = StoredPlan.of(networks[each.nodes].plan) if each.is_tuned else None
            carriers = tuple(Carrier(*c) for c in (model.carriers(each.inputs) if plan else ()))
            stored.append(StoredStretch(each.inputs, each.outputs, plan, carriers, self._of(each)))
        inputs, outputs = (tuple(map(self._port, names)) for names in (model.inputs, model.outputs))
        write = SizeWriter(model.ranges)
        sizes = write.tensors(model.tensors), model.ranges.each, write.requirements
        mix = StoredMix(model.peer, inputs, outputs, *sizes, tuple(stored), self._changes)
        tuned = [networks[each.nodes] for each in stretches if each.is_tuned]
        pipeline = pipeline_of(mix, tuned, self._files, self._threads)
        return BuiltMix(stretches, mix, tuned, self._files, pipeline)

    @cached_property
    def _changes(self) -> StoredChanges | None:
        if not (model := self._model).changed:
            return None
        buffers = model.write_buffers(path := self._folder / f"new{model.suffixes[1]}")
        return StoredChanges(tuple(model.changed), tuple(buffers), self._kept(path))

    def _port(self, name: str) -> StoredPort:
        dtype, shape = self._model.described(name)
        if shape is None:
            return StoredPort(name, dtype)
        return StoredPort(name, dtype, tuple(n if type(n) is int else str(n) for n in shape))

    def _of(self, stretch: ModelStretch) -> tuple[StoredFile, ...]:
        if stretch not in self._written:
            self._model.write(
                stretch, *(paths := [self._folder / f"new{s}" for s in self._model.suffixes])
            )
            self._written[stretch] = tuple(map(self._kept, paths))
        return self._written[stretch]

    def _kept(self, path: Path) -> StoredFile:
        size_bytes, crc32 = sums_of(path)
        name = f"left-{crc32:08x}{size_bytes % (1 << 16):04x}{path.suffix}"
        with path.replace(path.with_name(name)).open("rb") as file:
            self._files[name] = StoredWeights(file, size_bytes, crc32)
        return StoredFile(name, size_bytes, crc32)
