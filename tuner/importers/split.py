"""A model that cannot be tuned as a whole, as stretches. Each kind of file has a subclass."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nltsp.errors import InputError
from nltsp.ir.sizes import dimensions_of
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.input_sizes import source_of
from nltsp.runtime.ranges import Ranges
from tuner.importers.original import Original
from tuner.importers.stretches import CutNode, Cutter, ModelStretch

logger = logging.getLogger(__name__)

# A value's name, and one of its axes.
Source = tuple[str, int]


class SplitModel(ABC):
    """A model's `stretches`, of which those that are not tuned run in the `peer`.

    `tensors` are those of its `inputs` that kernels could take, with shapes in the `ranges`.
    `examples` has a value for each input, unless the model takes none that could be made up. Then
    it is left as a whole. `source` is equal for equal files. A part that is left is stored as two
    files, with the `suffixes`.
    """

    peer: str
    suffixes: tuple[str, str]
    source: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    tensors: Sequence[Tensor]
    ranges: Ranges
    examples: dict[str, Any] | None = None

    def _cut(
        self, nodes: Sequence[CutNode], known: Mapping[str, Tensor], sources: Mapping[str, Source]
    ) -> None:
        """Find the stretches. The `known` values are tensors, whose dimensions have `sources`."""
        self._known, self._sources = {t.name: t for t in self.tensors} | {**known}, sources
        self.cutter = Cutter(nodes, {*self.inputs}, self.outputs, self._can_cross, self._beside)
        self.stretches = self.cutter.stretches()
        if self.examples is None:
            logger.warning(
                "The model takes none of the inputs that were made up, so nothing in it is tuned. "
                "Give real ones with --inputs."
            )

    def carriers(self, inputs: Sequence[str]) -> list[Source]:
        """The source of each dimension that these inputs' shapes have, but do not give."""
        tensors, found = [self._known[name] for name in inputs], []
        for name in dimensions_of(extent for tensor in tensors for extent in tensor.shape):
            try:
                source_of(name, tensors)
            except ValueError:
                found.append(self._sources[name])
        return found

    def described(self, name: str) -> tuple[str, Sequence[int | str] | None]:
        """The type and the shape of an input or an output, as far as they are known."""
        tensor = self._known.get(name)
        return (str(tensor.dtype), tensor.shape) if tensor else self._declared(name)

    def originals(self, stretches: Sequence[ModelStretch]) -> list[Original | str]:
        """Each of these tuned stretches as a network of its own, or why it is none."""
        names = [name for each in stretches for name in (*each.inputs, *self._beside(each.inputs))]
        values, found = self._values(names) if stretches else {}, list[Original | str]()
        for stretch in stretches:
            try:
                found.append(self._original(stretch, values))
            except InputError as error:
                found.append(str(error))
        return found

    def _beside(self, inputs: Sequence[str]) -> list[str]:
        return [name for name, _ in self.carriers(inputs)]

    @abstractmethod
    def write(self, stretch: ModelStretch, program: Path, weights: Path) -> None:
        """Write a stretch for the peer."""

    @abstractmethod
    def _declared(self, name: str) -> tuple[str, Sequence[int | str] | None]:
        """As `described`, for a value that is no tensor of ours."""

    @abstractmethod
    def _can_cross(self, name: str) -> bool:
        """Whether a value can pass from one stretch to another."""

    @abstractmethod
    def _values(self, names: Sequence[str]) -> Mapping[str, Any]:
        """At least these values, as the examples make them."""

    @abstractmethod
    def _original(self, stretch: ModelStretch, values: Mapping[str, Any]) -> Original:
        """A tuned stretch, which takes its inputs and then its `carriers`."""


def ranges_for(tensors: Sequence[Tensor], ranges: Ranges) -> Ranges:
    """The ranges of only those dimensions that these tensors have."""
    own = {*dimensions_of(extent for tensor in tensors for extent in tensor.shape)}
    needs = (each for each in ranges.requirements if own.issuperset(dimensions_of([each.margin])))
    return Ranges(tuple(each for each in ranges.each if each.name in own), tuple(needs))


def sources_in(inputs: Sequence[Tensor], ranges: Ranges) -> dict[str, Source]:
    places = {name: source_of(name, inputs) for name in ranges.names}
    return {name: (inputs[at].name, axis) for name, (at, axis, _, _) in places.items()}
