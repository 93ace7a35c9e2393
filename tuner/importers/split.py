"""A model that cannot be tuned as a whole, as stretches. Each kind of file has a subclass."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.dtype import DType
from nltsp.ir.sizes import dimensions_of
from nltsp.runtime.arrays import Array, Tensor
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
    files, with the `suffixes`. The last outputs are new values for the inputs that are `changed`.
    """

    peer: str
    suffixes: tuple[str, str]
    source: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    tensors: Sequence[Tensor]
    ranges: Ranges
    examples: dict[str, Any] | None = None
    changed: Sequence[str] = ()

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
        """The source of each dimension that occurs in these inputs' shapes, but cannot be solved.

        A tuned stretch gets each such dimension from a carrier: an empty array with that extent.
        """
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
        """Each tuned stretch as a network of its own, or the reason that it cannot be read."""
        names = [name for each in stretches for name in (*each.inputs, *self._beside(each.inputs))]
        values, found = self._values(names) if stretches else {}, list[Original | str]()
        for stretch in stretches:
            try:
                found.append(self._original(stretch, values))
            except InputError as error:
                found.append(str(error))
        return found

    def write_buffers(self, path: Path) -> Sequence[str]:
        """Write the first values of the inputs that are the model's own buffers, and name them."""
        return ()

    def _beside(self, inputs: Sequence[str]) -> list[str]:
        return [name for name, _ in self.carriers(inputs)]

    def _carrier_inputs(
        self, stretch: ModelStretch, values: Mapping[str, Any]
    ) -> tuple[list[Tensor], list[Array]]:
        """The tensor and the example of each carrier that a tuned stretch takes."""
        tensors, examples = list[Tensor](), list[Array]()
        for name, axis in self.carriers(stretch.inputs):
            extent = self._known[name].shape[axis]
            tensors.append(Tensor(f"{name}[{axis}]", DType.UINT8, (0, extent)))
            examples.append(np.empty((0, values[name].shape[axis]), np.uint8))
        return tensors, examples

    @abstractmethod
    def write(self, stretch: ModelStretch, program: Path, weights: Path) -> None:
        """Write a stretch as the two files from which its framework runs it."""

    @abstractmethod
    def _declared(self, name: str) -> tuple[str, Sequence[int | str] | None]:
        """The type and the shape that the model declares for a value that kernels cannot take."""

    @abstractmethod
    def _can_cross(self, name: str) -> bool:
        """Whether a value can pass from one stretch to another."""

    @abstractmethod
    def _values(self, names: Sequence[str]) -> Mapping[str, Any]:
        """The values that have these names when the model runs on its examples, or more."""

    @abstractmethod
    def _original(self, stretch: ModelStretch, values: Mapping[str, Any]) -> Original:
        """A tuned stretch, which takes its inputs and then its `carriers`."""


def refused_examples(error: Exception) -> InputError:
    """The error for a user's examples on which the model's own framework has failed."""
    return InputError(
        f"the original fails on the given examples: {error!s:.300}\nGive --inputs that it takes."
    )


def ranges_for(tensors: Sequence[Tensor], ranges: Ranges) -> Ranges:
    """The ranges of only those dimensions that these tensors have."""
    own = {*dimensions_of(extent for tensor in tensors for extent in tensor.shape)}
    needs = (each for each in ranges.requirements if own.issuperset(dimensions_of([each.margin])))
    return Ranges(tuple(each for each in ranges.each if each.name in own), tuple(needs))


def sources_in(inputs: Sequence[Tensor], ranges: Ranges) -> dict[str, Source]:
    """For each dimension, the input and the axis from which its size is read."""
    places = {name: source_of(name, inputs) for name in ranges.names}
    return {name: (inputs[at].name, axis) for name, (at, axis, _, _) in places.items()}
