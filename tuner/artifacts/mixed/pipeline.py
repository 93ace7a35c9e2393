"""Call the stretches of a mixed network, one after another."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nltsp.errors import InputError
from nltsp.ir.dtype import KERNEL_TYPES
from nltsp.runtime.arrays import Tensor
from nltsp.runtime.cpu.call import copy_out
from nltsp.runtime.cpu.operands import Operand, is_torch
from nltsp.runtime.input_sizes import InputSizes, Shape, shape_of
from nltsp.runtime.stored import SizeReader
from tuner.artifacts.mixed.stored import StoredMix, StoredStretch

Run = Callable[..., Any]


class Leg(NamedTuple):
    """A stretch, with its calls: the tuned one, that of the framework, or both."""

    stretch: StoredStretch
    tuned: Run | None
    left: Run | None

    def run(self, values: dict[str, Any]) -> Sequence[Any]:
        inputs = [*map(values.__getitem__, self.stretch.inputs)]
        if self.tuned:
            try:
                shapes = (values[each.value].shape[each.axis] for each in self.stretch.carriers)
                results = self.tuned(*inputs, *(np.empty((0, n), np.uint8) for n in shapes))
                return results if type(results) is tuple else (results,)
            except (InputError, IndexError):  # It was tuned for shapes that were guessed.
                if not self.left:
                    raise
        assert self.left
        return self.left(*inputs)  # type: ignore[no-any-return]


class MixedCall:
    """A mixed network as a function of its inputs. Values pass from leg to leg with no copy.

    If the framework is PyTorch, the values are tensors, so that our kernels share its threads.
    """

    def __init__(self, mix: StoredMix, legs: Sequence[Leg]) -> None:
        read = SizeReader(mix.ranges, mix.requirements)
        self.tensors, self.ranges, self.legs = read.tensors(mix.tensors), read.ranges, legs
        self._inputs, self._outputs = ([p.name for p in ps] for ps in (mix.inputs, mix.outputs))
        self._is_in_torch = mix.is_in_torch
        self._complex = [p.name for p in mix.inputs if mix.is_in_torch and "complex" in p.dtype]
        self._sizes = InputSizes(self.tensors, self.ranges) if self.ranges else None
        self._operands = functools.lru_cache(128)(self._operands_at)
        last = {name: at for at, leg in enumerate(legs) for name in _uses(leg.stretch)}
        self._dead = [
            [name for name, end in last.items() if end == at and name not in self._outputs]
            for at in range(len(legs))
        ]

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        values = self.checked(inputs)
        for leg, dead in zip(self.legs, self._dead, strict=True):
            values.update(zip(leg.stretch.outputs, leg.run(values), strict=True))
            for name in dead:
                del values[name]
        results = [copy.copy(values[n]) if n in self._inputs else values[n] for n in self._outputs]
        for_torch = out is None and bool(inputs) and is_torch(inputs[0])
        if for_torch != self._is_in_torch:
            results = [*map(as_torch if for_torch else as_numpy, results)]
        return handed_over(results, out, self._outputs)

    def checked(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The inputs by name. Those that are arrays of numbers are tested, and made dense."""
        check_count(self._inputs, inputs)
        values = dict(zip(self._inputs, inputs, strict=True))
        for name in self._complex:
            values[name] = _as_pairs(values[name])
        for operand in self._operands(tuple(shape_of(values[t.name]) for t in self.tensors)):
            values[operand.tensor.name] = operand.dense(values[operand.tensor.name])
        return {name: as_torch(x) for name, x in values.items()} if self._is_in_torch else values

    def _operands_at(self, shapes: tuple[Shape, ...]) -> list[Operand]:
        if self._sizes is None:
            return [*map(Operand, self.tensors)]
        self._sizes.of(shapes)
        return [Operand(replace(t, shape=own)) for t, own in zip(self.tensors, shapes, strict=True)]


def check_count(names: Sequence[str], inputs: Sequence[Any]) -> None:
    if len(inputs) != len(names):
        raise InputError(
            f"this call takes {len(names)} inputs ({', '.join(names)}), not {len(inputs)}."
        )


def handed_over(results: Sequence[Any], out: Any, names: Sequence[str]) -> Any:
    """The results as a call returns them: one or a tuple, or else copied to `out`."""
    if out is None:
        return tuple(results) if results[1:] else results[0]
    _copy([*map(as_numpy, results)], out if results[1:] else (out,), names)
    return out


def _uses(stretch: StoredStretch) -> list[str]:
    return [*stretch.inputs, *(each.value for each in stretch.carriers)]


def as_torch(value: Any) -> Any:
    from nltsp.runtime.torch_arrays import tensor_of

    return tensor_of(value) if isinstance(value, np.ndarray) and value.dtype.kind != "O" else value


def _as_pairs(value: Any) -> Any:
    from nltsp.runtime.torch_arrays import as_pairs

    return as_pairs(value)


def as_numpy(value: Any) -> Any:
    """A tensor as an array, or else the value itself, for which torch is not imported."""
    if not is_torch(value):
        return value
    from nltsp.runtime.torch_arrays import array_of

    return array_of(value)


def _copy(results: Sequence[Any], out: Any, names: Sequence[str]) -> None:
    if not all(isinstance(y, np.ndarray) and y.dtype.name in KERNEL_TYPES for y in results):
        raise InputError("not all the outputs are arrays of numbers. Leave out out.")
    pairs = zip(names, results, strict=True)
    copy_out(results, out, [Tensor(name, KERNEL_TYPES[y.dtype.name], y.shape) for name, y in pairs])
