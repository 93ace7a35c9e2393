"""What each operation of Triton's IR on blocks adds to a trace."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nltsp.ir.dtype import DType
from nltsp.schedule.batch import Ints
from tuner.triton.reading import probes
from tuner.triton.reading.probes import AXES, LOOPS, Probed
from tuner.triton.reading.trace import Action, Placement, TracedLoop, TracedStep
from tuner.triton.reading.ttir import IrOperation

_ON_INTEGERS: dict[str, Callable[[Probed, Probed], Probed]] = {
    "arith.addi": probes.add,
    "tt.addptr": probes.add,
    "arith.subi": probes.subtract,
    "arith.muli": probes.multiply,
    "arith.shli": probes.shift_left,
    "arith.andi": probes.combining(np.bitwise_and),
    "arith.ori": probes.combining(np.bitwise_or),
    "arith.xori": probes.combining(np.bitwise_xor),
    **dict.fromkeys(("arith.divsi", "arith.divui", "arith.floordivsi"), probes.divide),
    **dict.fromkeys(("arith.remsi", "arith.remui"), probes.remainder),
    **dict.fromkeys(("arith.minsi", "arith.minui"), probes.combining(np.minimum)),
    **dict.fromkeys(("arith.maxsi", "arith.maxui"), probes.combining(np.maximum)),
    **dict.fromkeys(("arith.shrsi", "arith.shrui"), probes.combining(np.right_shift)),
}
_KEEPING = {"arith.extsi", "arith.extui", "arith.trunci", "arith.index_cast", "tt.bitcast"}
_KEEPING |= {"tt.ptr_to_int", "tt.int_to_ptr"}
# The operations after which it is still known what a pointer may reach.
_KEEPING_TRACK = r"(arith|scf|cf)\.|tt\.(addptr|bitcast|return)"
_COSTS = {
    "adds": r"arith\.(add|sub)",
    "multiplies": r"arith\.mul|math\.fma|tt\.mulhi",
    "divides": r".*(div|rem)",
    "functions": r"math\.(?!abs|floor|ceil)|tt\.(extern|precise|histogram|gather)",
}
# Of the matrix units, for each precision of a product in float32.
_PASSES = {"tf32": 1, "hf32": 1, "tf32x3": 3, "bf16x3": 2, "bf16x6": 3}


@dataclass(frozen=True)
class ArrayArgument:
    """A tensor that a kernel is given. `data` gives its integers, if they can be read."""

    name: str
    size: int
    dtype: DType
    is_aligned: bool
    data: Callable[[], Ints | None]
    # A tensor descriptor has the strides of its blocks.
    strides: tuple[int, ...] | None = None


Argument = ArrayArgument | Probed | None
Steps = list[TracedStep]


@functools.cache
def dtype_of(element: str) -> DType:
    """Our type for one of the IR's. Floats of 8 bits count as integers of that size."""
    bits = int((re.findall(r"\d+", element) or ["32"])[0])
    if element[:1] in "fb" and bits > 8:
        return DType.BFLOAT16 if element == "bf16" else DType(f"float{bits}")
    return DType.BOOL if bits == 1 else DType(f"int{max(bits, 8)}")


@functools.cache
def _rounding_of(element: str) -> float:
    """The spacing of a type's numbers near 1, or 0 for an integer."""
    if element.startswith(("f8", "f4")):
        return 2.0**-3
    return {"f64": 2.0**-52, "f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7}.get(element, 0.0)


@functools.cache
def _cost_of(name: str) -> str:
    return next((cost for cost, pattern in _COSTS.items() if re.match(pattern, name)), "simple")


class BlockTracer:
    """Traces the operations that hold no other. A subclass follows loops and branches."""

    def __init__(self, arguments: Sequence[Argument], grid: tuple[int, ...]) -> None:
        self.steps: Steps = []
        self.arrays = {each.name: each for each in arguments if isinstance(each, ArrayArgument)}
        self._grid, self._ids = grid, probes.program_ids(grid)
        self.loses_pointers = False
        # The strides of each block pointer and descriptor, and its alignment along its rows.
        self._windows: dict[TracedStep, tuple[list[Probed], int]] = {}
        self._loops: tuple[TracedLoop, ...] = ()
        # A rehearsal only works out integers, and leaves no steps.
        self._is_skipped = self._is_rehearsal = False

    def _argument(self, given: Argument) -> TracedStep:
        if not isinstance(given, ArrayArgument):
            return TracedStep(Action.GIVEN, (), DType.INT32, [], given)
        divisor = max(probes.ALIGNED // given.dtype.item_bytes, 1) if given.is_aligned else 1
        start = Probed(probes.constant(0).at, divisor, array=given.name)
        step = TracedStep(Action.GIVEN, (), given.dtype, [], start)
        if given.strides is not None:
            self._windows[step] = [*map(probes.constant, given.strides)], 0
        return step

    def _step(
        self,
        action: Action,
        shape: tuple[int, ...],
        dtype: DType,
        inputs: Steps,
        probed: Probed | None = None,
    ) -> TracedStep:
        step = TracedStep(action, shape, dtype, inputs, probed, self._loops, self._is_skipped)
        if not self._is_rehearsal:
            self.steps.append(step)
        return step

    def _given(self, operation: IrOperation, inputs: Steps) -> Steps:
        (shape, element), word, probed = operation.result_type, operation.word, None
        if operation.name == "tt.get_program_id":
            probed = self._ids["xyz".index(word)]
        elif operation.name == "tt.get_num_programs":
            probed = Probed(probes.constant(self._grid["xyz".index(word)]).at)
        elif operation.name == "tt.make_range":
            probed = probes.lanes(operation.numbers["start"][0], operation.numbers["end"][0])
        elif word in ("true", "false"):
            probed = probes.constant(word == "true")
        elif element.startswith("i"):
            probed = probes.constant(int(word) if word.lstrip("-").isdigit() else 0)
        return [TracedStep(Action.GIVEN, shape, dtype_of(element), [], _hinted(probed, operation))]

    def _view(self, operation: IrOperation, inputs: Steps) -> Steps:
        source, shape, probed = inputs[0], operation.result_type[0], inputs[0].probed
        if max(len(shape), len(source.shape)) > probes.MAX_RANK:
            probed = None
        if operation.name == "tt.trans":
            order = operation.numbers["order"]
            shape = tuple(source.shape[old] for old in order)
            probed = probed and probes.permuted(probed, order)
        elif probed and operation.name == "tt.expand_dims":
            kept, axis = range(len(source.shape)), operation.numbers["axis"][0]
            probed = probes.permuted(probed, [*kept[:axis], None, *kept[axis:]])
        elif probed and operation.name not in ("tt.splat", "tt.broadcast"):
            probed = probes.reshaped(probed, source.shape, shape)
        step = self._step(Action.VIEW, shape, source.dtype, inputs, _hinted(probed, operation))
        return [step] * len(operation.results)

    def _map(self, operation: IrOperation, inputs: Steps) -> Steps:
        """Any operation that works lane by lane, which an unknown one is taken to do."""
        if any(each.probed and each.probed.array for each in inputs):
            self.loses_pointers |= not re.match(_KEEPING_TRACK, operation.name)
        if not operation.results:
            return []
        name, (shape, element) = operation.name, operation.result_type
        dtype, known = dtype_of(element), [each.probed for each in inputs]
        probed = None
        if len(shape) > probes.MAX_RANK:
            known = [None] * len(known)
        if name in _KEEPING:
            probed = known[0]
        elif name == "arith.select" and known[1] and known[2]:
            probed = probes.select(known[0], known[1], known[2])
        elif len(known) == 2 and known[0] and known[1]:
            if name == "arith.cmpi":
                probed = probes.compare(operation.word, known[0], known[1], shape)
            elif name in _ON_INTEGERS:
                probed = _ON_INTEGERS[name](known[0], known[1])
        if name.startswith("arith.cmp"):
            dtype = DType.BOOL
        elif name == "tt.addptr":
            dtype = inputs[0].dtype
        if probed is None and dtype.is_integer:
            probed = _unknown(shape)
        step = self._step(Action.MAP, shape, dtype, inputs, _hinted(probed, operation))
        step.cost, step.rounding = _cost_of(name), _rounding_of(element)
        return [step] * len(operation.results)

    def _product(self, operation: IrOperation, inputs: Steps) -> Steps:
        shape, element = operation.result_type
        # `dot_scaled` has its scales among its operands.
        right = next(each for each in inputs[1:] if each.shape[-1] == shape[-1])
        step = self._step(Action.PRODUCT, shape, dtype_of(element), [inputs[0], right, inputs[-1]])
        if inputs[0].dtype.bits >= 32:
            precision = re.search(r"inputPrecision = (\w+)", operation.text)
            step.passes = _PASSES.get(precision[1], 0) if precision else 0
        # TF32 has the digits of float16, and matrix units cut their sums off without rounding.
        step.rounding = _rounding_of(element)
        if step.passes and step.rounding:
            step.rounding = max(step.rounding, 2.0**-10 if inputs[0].dtype.bits == 32 else 2.0**-17)
        return [step]

    def _reduction(self, operation: IrOperation, inputs: Steps) -> Steps:
        axis, shape, results = operation.numbers["axis"][0], inputs[0].shape, []
        action = Action.SCAN if operation.name == "tt.scan" else Action.REDUCE
        shape = shape if action is Action.SCAN else shape[:axis] + shape[axis + 1 :]
        for each in inputs:
            probed = _unknown(shape) if each.dtype.is_integer else None
            results.append(self._step(action, shape, each.dtype, [each, *inputs], probed))
            results[-1].axis = axis
        return results

    def _window(self, operation: IrOperation, inputs: Steps) -> Steps:
        """A block pointer or a tensor descriptor."""
        shape, base = operation.result_type[0], inputs[0]
        extents, strides = inputs[1 : 1 + len(shape)], inputs[1 + len(shape) : 1 + 2 * len(shape)]
        steps = [*map(probed_of, strides)]
        edges = [probed_of(n).divisor for n, s in zip(extents, steps, strict=True) if s.first == 1]
        is_pointer = operation.name == "tt.make_tensor_ptr"
        start = _moved(probed_of(base), steps, inputs[1 + 2 * len(shape) :])
        window = TracedStep(Action.GIVEN, shape, base.dtype, [], start)
        self._windows[window] = steps, min(edges, default=1) if is_pointer else 0
        return [window]

    def _advance(self, operation: IrOperation, inputs: Steps) -> Steps:
        strides = self._windows[inputs[0]][0]
        moved = replace(inputs[0], probed=_moved(probed_of(inputs[0]), strides, inputs[1:]))
        self._windows[moved] = self._windows[inputs[0]]
        return [moved]

    def _access(self, operation: IrOperation, inputs: Steps) -> Steps:
        """A load, a store or an atomic, through pointers, a block pointer or a descriptor."""
        name, place, rest = operation.name, inputs[0], inputs[1:]
        action = Action.ATOMIC if re.search("atomic|reduce", name) else Action.STORE
        action = Action.LOAD if re.search("load|gather", name) else action
        data = [] if action is Action.LOAD else rest[-1:] if "descriptor" in name else rest[:1]
        shape = data[0].shape if data else operation.result_type[0]
        pointer, mask = probed_of(place), None
        if place in self._windows:
            offsets = rest[: len(rest) - len(data)] if "descriptor" in name else []
            pointer, is_masked = self._in_window(place, offsets, shape, operation)
        else:
            masks = [each for each in rest[len(data) :][:1] if each.dtype is DType.BOOL]
            mask, is_masked = masks[0].probed if masks else None, bool(masks)
            # A mask that depends on data may change at any lane.
            pointer = replace(pointer, divisor=1) if masks and mask is None else pointer
        dtype = data[0].dtype if data else dtype_of(operation.result_type[1])
        step = self._step(action, shape, dtype, [*data, place])
        if dtype.is_integer and operation.results:
            step.probed = _hinted(self._loaded(pointer, shape), operation)
        if not self._is_rehearsal:
            step.reach = self._placement(pointer, shape, mask, is_masked)
        return [step]

    def _in_window(
        self, window: TracedStep, offsets: Steps, shape: tuple[int, ...], operation: IrOperation
    ) -> tuple[Probed, bool]:
        """The pointers of a window's block, and whether they are checked against its edges."""
        strides, edge = self._windows[window]
        corner = _moved(probed_of(window), strides, offsets)
        strides = strides[len(strides) - len(shape) :]
        pointer = probes.blocked(corner, shape, [stride.first for stride in strides])
        runs = [d for d, stride in enumerate(strides) if stride.is_fixed and stride.first == 1]
        pointer.run = runs[-1] if runs else None
        is_checked = "boundaryCheck" in operation.numbers
        others = [stride.divisor for d, stride in enumerate(strides) if d != pointer.run]
        # A descriptor's rows are aligned by its contract, and hardware clips them.
        limits = [pointer.divisor, *others, *[edge] * is_checked] if edge else [probes.ALIGNED]
        pointer.divisor = min(limits)
        return pointer, is_checked

    def _loaded(self, pointer: Probed, shape: tuple[int, ...]) -> Probed:
        """The integers that a load gives. Indices are taken to count up, and lengths are read."""
        if shape:
            return Probed(pointer.at)
        array = self.arrays.get(pointer.array or "")
        if array and (data := array.data()) is not None:
            return Probed(data.take(pointer.at, mode="clip"))
        return Probed((pointer.at % 64 + 1) * probes.TYPICAL_LENGTH)

    def _placement(
        self, pointer: Probed, shape: tuple[int, ...], mask: Probed | None, is_masked: bool
    ) -> Placement:
        strides, run, vector = pointer.strides(shape), pointer.run, 1
        if run is not None and run < len(shape) and strides[run] == 1:
            vector = min(pointer.divisor, shape[run], probes.ALIGNED)
            vector = min(vector, mask.steady.get(run, vector)) if mask else vector
        first, loop_strides = pointer.at[probes.FIRST], pointer.steps(LOOPS, len(self._loops))
        reached = pointer.at[mask.at != 0] if mask else pointer.at
        onward = sum(
            max(s, 0) * (loop.turns - 2) for s, loop in zip(loop_strides, self._loops, strict=True)
        )
        array = self.arrays.get(pointer.array or "")
        extremes = reached.min(initial=0), reached.max(initial=0) + max(onward, 0)
        return Placement(
            pointer.array,
            tuple(pointer.steps(AXES, 3)),
            tuple(loop_strides),
            tuple(strides),
            vector,
            len(first) / len(set(first.tolist())),
            is_masked,
            array is not None and extremes[0] >= 0 and extremes[1] < array.size,
        )


def _unknown(shape: tuple[int, ...]) -> Probed | None:
    return probes.scattered(shape) if len(shape) <= probes.MAX_RANK else None


def probed_of(step: TracedStep) -> Probed:
    return step.probed or probes.scattered(step.shape[: probes.MAX_RANK])


def _moved(start: Probed, strides: Sequence[Probed], offsets: Steps) -> Probed:
    for stride, offset in zip(strides, offsets, strict=False):
        start = probes.add(start, probes.multiply(probed_of(offset), stride))
    return start


def _hinted(probed: Probed | None, operation: IrOperation) -> Probed | None:
    """The value with what `tl.multiple_of` and `tl.max_contiguous` promise of it."""
    if probed is None or not (hints := operation.numbers):
        return probed
    runs = [d for d, count in enumerate(hints.get("tt.contiguity", ())) if count > 1]
    divisor = max(hints.get("tt.divisibility", [probed.divisor]))
    return replace(probed, run=runs[-1] if runs else probed.run, divisor=divisor)


Handler = Callable[[Any, IrOperation, Steps], Steps]
# Any other operation is taken to work lane by lane.
LANE_BY_LANE: Handler = BlockTracer._map
ON_BLOCKS: dict[str, Handler] = {
    name: handler
    for handler, names in {
        BlockTracer._given: "arith.constant tt.get_program_id tt.get_num_programs tt.make_range",
        BlockTracer._view: "tt.splat tt.unsplat tt.broadcast tt.expand_dims tt.trans tt.reshape "
        "tt.split",
        BlockTracer._product: "tt.dot tt.dot_scaled",
        BlockTracer._reduction: "tt.reduce tt.scan",
        BlockTracer._window: "tt.make_tensor_ptr tt.make_tensor_descriptor",
        BlockTracer._advance: "tt.advance",
        BlockTracer._access: "tt.load tt.store tt.atomic_rmw tt.atomic_cas tt.descriptor_load "
        "tt.descriptor_store tt.descriptor_reduce tt.descriptor_gather tt.descriptor_scatter",
    }.items()
    for name in names.split()
}
