"""Join a split model's stretches into a pipeline that can be timed and exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nltsp.runtime.cpu.call import BoundPlan
from nltsp.runtime.stored import SizeWriter
from tuner.artifacts.cpu.weights import StoredWeights, sums_of
from tuner.artifacts.mixed.network import pipeline_of
from tuner.artifacts.mixed.pipeline import Pipeline
from tuner.artifacts.mixed.stored import Carrier, StoredFile, StoredMix, StoredPort, StoredStretch
from tuner.artifacts.stored_plan import StoredPlan
from tuner.importers.onnx.mixed.split import SplitModel
from tuner.importers.stretches import Stretch

# A tuned stretch keeps its nodes when its neighbours change, so those name it.
Networks = Mapping[tuple[int, ...], BoundPlan]


@dataclass(frozen=True)
class BuiltMix:
    """The `stretches` as they are stored and as they run, with the `tuned` ones' networks."""

    stretches: Sequence[Stretch]
    stored: StoredMix
    tuned: Sequence[BoundPlan]
    files: Mapping[str, StoredWeights]
    pipeline: Pipeline

    def without_spares(self) -> "BuiltMix":
        """Without the framework's copy of a stretch that takes only the model's own inputs.

        Such a stretch was tuned for shapes that are known, so it refuses only what is wrong.
        """
        given = {port.name for port in self.stored.inputs}
        stretches = tuple(
            replace(each, files=()) if each.plan and given.issuperset(each.inputs) else each
            for each in self.stored.stretches
        )
        return replace(self, stored=replace(self.stored, stretches=stretches))


class MixBuilder:
    """Builds pipelines of a model. The framework's files go to the `folder`."""

    def __init__(self, model: SplitModel, folder: Path, threads: int) -> None:
        self._model, self._folder, self._threads = model, folder, threads
        self._written = dict[Stretch, tuple[StoredFile, ...]]()
        self._files = dict[str, StoredWeights]()

    def built(self, stretches: Sequence[Stretch], networks: Networks) -> BuiltMix:
        model, stored = self._model, []
        for each in stretches:
            plan = StoredPlan.of(networks[each.nodes].plan) if each.is_tuned else None
            carriers = tuple(Carrier(*c) for c in (model.carriers(each.inputs) if plan else ()))
            stored.append(StoredStretch(each.inputs, each.outputs, plan, carriers, self._of(each)))
        ports = (tuple(map(self._port, names)) for names in (model.inputs, model.outputs))
        tensors = SizeWriter(model.ranges).tensors(model.tensors)
        mix = StoredMix(model.peer, *ports, tensors, model.ranges.each, tuple(stored))  # type: ignore[call-arg,arg-type]
        tuned = [networks[each.nodes] for each in stretches if each.is_tuned]
        pipeline = pipeline_of(mix, tuned, self._files, self._threads)
        return BuiltMix(stretches, mix, tuned, self._files, pipeline)

    def _port(self, name: str) -> StoredPort:
        dtype, shape = self._model.described(name)
        if shape is None:
            return StoredPort(name, dtype)
        return StoredPort(name, dtype, tuple(n if type(n) is int else str(n) for n in shape))

    def _of(self, stretch: Stretch) -> tuple[StoredFile, ...]:
        if stretch not in self._written:
            self._model.write(
                stretch, *(paths := [self._folder / f"new.{s}" for s in ("onnx", "bin")])
            )
            self._written[stretch] = tuple(map(self._kept, paths))
        return self._written[stretch]

    def _kept(self, path: Path) -> StoredFile:
        size_bytes, crc32 = sums_of(path)
        name = f"left-{crc32:08x}{size_bytes % (1 << 16):04x}{path.suffix}"
        with path.replace(path.with_name(name)).open("rb") as file:
            self._files[name] = StoredWeights(file, size_bytes, crc32)
        return StoredFile(name, size_bytes, crc32)
