"""What calls cost: launches, bytes through device memory, and estimated time.

A vendor's operator is priced as our own tuned kernel for that one operator would be, in one launch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from math import prod

from measure.ascend.estimate import (
    KERNEL_CALL_US,
    OPERATOR_CALL_US,
    product_us,
    start_us,
    streaming_us,
)
from nltsp.ir.chips.ascend import cores_of
from nltsp.ir.dtype import KERNEL_TYPES, DType
from nltsp.ir.nest import LoopKind, adjacent, stores
from nltsp.ir.values.queries import loads
from tuner.training.calls import Call, Native, PackedLaunch
from tuner.training.kernels.decomposer import Decomposer
from tuner.training.kernels.fused_kernel import FusedKernel
from tuner.training.kernels.lowering import lower
from tuner.training.kernels.tiling import Tilings
from tuner.training.ops import Op, Phase, View, views_in
from tuner.training.recording.recorder import named_arguments
from tuner.training.recording.update import RecordedUpdate

# These read no more of an operand than they pick from it.
_GATHERS = ("embedding", "index", "gather", "index_select", "nll_loss_forward")
# What `standalone.operators` needs in place of the vendor's one operator.
_DETOURS = {"operators.masked": 2, "operators.batch_norm": 3, "operators.batch_norm_backward": 2}


@dataclass(frozen=True)
class Cost:
    """What some calls cost. `launches` and `moved_bytes` omit the `products`; the times do not.

    The device starts each kernel and then works on it. Meanwhile the host queues the next.
    """

    launches: int = 0
    products: int = 0
    moved_bytes: int = 0
    work_us: float = 0.0
    start_us: float = 0.0
    host_us: float = 0.0

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def device_us(self) -> float:
        return self.start_us + self.work_us

    @property
    def step_us(self) -> float:
        """The time of a whole step of these calls, repeated without waiting for the device."""
        return max(self.device_us, self.host_us)

    @property
    def both_us(self) -> float:
        """The device's time plus the host's, because within a step either may be the slower."""
        return self.device_us + self.host_us

    def in_launches(self, count: int) -> Cost:
        """The cost of the same work, if it needs only `count` launches of its own."""
        share = count / max(self.launches + self.products, 1)
        return replace(self, start_us=self.start_us * share, host_us=self.host_us * share)


class Costs:
    """Prices operators and kernels. Unless `timed`, the device's times are 0."""

    def __init__(self, tilings: Tilings, decomposer: Decomposer, timed: bool) -> None:
        self._tilings, self._decomposer, self._timed = tilings, decomposer, timed
        self._target, self._stand_in_kernels = tilings.target, dict[Op, list[list[FusedKernel]]]()
        self._cores = cores_of(self._target)

    def prepare(self, ops: Iterable[Op]) -> None:
        """Tune the kernels that stand for these operators."""
        if self._timed:
            kernels = (kernel for op in ops for each in self._stand_ins(op) for kernel in each)
            self._tilings.tune(kernels, legally=False)

    def eager(self, ops: Iterable[Op]) -> Cost:
        """The operators' cost in eager PyTorch on an NPU, which packs dropout's mask in bits."""
        return sum((self._operator(op, packed=True) for op in ops if op.eager), Cost())

    def eager_update(self, update: RecordedUpdate) -> Cost:
        """The update's cost in eager PyTorch, where a `foreach` launch serves many tensors."""
        merged = self.eager(update.eager).in_launches(update.launches)
        return replace(merged, launches=update.launches)

    def of(self, calls: Iterable[Call]) -> Cost:
        """The cost of the calls as the package runs them."""
        total = Cost()
        for call in calls:
            if isinstance(call, Op):
                total = sum(
                    [self._operator(call, packed=False)] * _DETOURS.get(call.name, 1), total
                )
                # The package calls attention through autograd, which is taken for one call more.
                total += Cost(host_us=OPERATOR_CALL_US * ("attention" in call.word))
            elif isinstance(call, Native):
                total += replace(self._pack(call.otherwise), host_us=OPERATOR_CALL_US)
            else:
                total += self._pack(call)
        return total

    def _operator(self, op: Op, packed: bool) -> Cost:
        if op.is_product:
            own = Cost(0, 1, 0, *self._product_us(op), OPERATOR_CALL_US)
            # Attention's dropout is drawn by a launch of its own, with a bit for each score.
            return own + self._streamed(1, 0, prod(_sizes(op)[0][:3]) // 8) if op.random else own
        if op.inner:
            # Once the host has waited, the device is idle until the launch after these.
            idle_us = op.inner.late_launches * OPERATOR_CALL_US + KERNEL_CALL_US
            own = self._streamed(op.inner.launches, op.inner.read_bytes, op.inner.written_bytes)
            return own + Cost(start_us=idle_us * self._timed)
        if "empty" in op.word:
            return Cost()
        read = op.operands
        if op.word not in _GATHERS and not self._decomposer.obstacle(op):
            used = views_in([each.operands for each in self._decomposer.primitives(op)])
            buffers = {view.buffer for view in used}
            read = [view for view in read if view.buffer in buffers]
        changed = dict(op.changes)
        written = [*filter(None, op.results), *(v for v in op.operands if v.buffer in changed)]
        sizes = [view.size_bytes for view in set(read)]
        if op.word in _GATHERS:
            sizes = [min(size, max(min(sizes), written[0].size_bytes)) for size in sizes]
        moved = whole = sum(sizes) + sum(view.size_bytes for view in written)
        if packed and op.name in ("operators.draw", "operators.masked"):
            moved -= sum(v.size_bytes for v in (*read, *written) if v.dtype == "bool") * 7 // 8
        work_us, starting_us = self._operator_us(op, sum(sizes), whole - sum(sizes))
        return Cost(1, 0, moved, work_us * moved / max(whole, 1), starting_us, OPERATOR_CALL_US)

    def _streamed(self, launches: int, read_bytes: int, written_bytes: int) -> Cost:
        """The cost of the vendor's operators that only move these bytes."""
        work_us = streaming_us(read_bytes, written_bytes, self._target.chip) * self._timed
        starting_us = launches * start_us(self._cores) * self._timed
        moved = read_bytes + written_bytes
        return Cost(launches, 0, moved, work_us, starting_us, launches * OPERATOR_CALL_US)

    def _pack(self, pack: PackedLaunch) -> Cost:
        moved = sum(map(self._moved_bytes, pack.kernels))
        return Cost(
            not pack.is_product,
            pack.is_product,
            moved,
            *self._kernels_us(pack.kernels),
            KERNEL_CALL_US,
        )

    def _kernels_us(self, kernels: Sequence[FusedKernel]) -> tuple[float, float]:
        """The time of the work of kernels that share a launch, and that of the launch's start."""
        if not self._timed:
            return 0.0, 0.0
        starts = [start_us(self._programs(kernel)) for kernel in kernels]
        return sum(self._tilings.time_us(kernel) or 0 for kernel in kernels) - sum(starts), max(
            starts
        )

    def _programs(self, kernel: FusedKernel) -> int:
        loops, _ = adjacent(self._tilings.program(kernel).body, LoopKind.PARALLEL)
        return min(prod(int(f.extent) for f in loops), cores_of(self._target, kernel.is_product))

    def _moved_bytes(self, kernel: FusedKernel) -> int:
        """The bytes that a kernel moves in all its passes, less those of a matmul's own."""
        statements = stores(self._tilings.program(kernel).body)
        times = Counter(load.buffer.name for _, store in statements for load in loads(store.value))
        group = kernel.group
        places = Counter(load.buffer.name for load in group.loads)
        operands = loads(group.reductions[0].value) if kernel.is_product else []
        results = group.results[1:] if kernel.is_product else group.results
        moved = [group.size_bytes(result.write) for result in results]
        for load in (load for load in group.loads if load not in operands):
            passes = times[load.buffer.name] / places[load.buffer.name]
            moved.append(int(group.size_bytes(load) * passes))
        return sum(moved)

    def _product_us(self, op: Op) -> tuple[float, float]:
        item_bytes, chip = (
            KERNEL_TYPES.get(op.made[0].dtype, DType.INT64).item_bytes,
            self._target.chip,
        )
        sizes = (sum(view.size_bytes for view in each) for each in (op.operands, op.made))
        work_us, starting_us = self._operator_us(op, *sizes)
        peak_us = product_us(flops_of(op), item_bytes, chip) * self._timed
        return max(work_us, peak_us) * op.work_share, starting_us

    def _operator_us(self, op: Op, read_bytes: int, written_bytes: int) -> tuple[float, float]:
        """The times of an operator's work and start. With no kernel, it only moves its bytes."""
        if not self._timed:
            return 0.0, 0.0
        kernels = [kernel for each in self._stand_ins(op) for kernel in each]
        if kernels and all(map(self._tilings.time_us, kernels)):
            return self._kernels_us(kernels)
        return streaming_us(read_bytes, written_bytes, self._target.chip), start_us(self._cores)

    def _stand_ins(self, op: Op) -> list[list[FusedKernel]]:
        if op not in self._stand_in_kernels:
            decomposer, is_own = self._decomposer, not op.is_product
            ops = [op] if is_own else [_matmul(op, sizes, decomposer) for sizes in _sizes(op)]
            self._stand_in_kernels[op] = [
                lower(decomposer.primitives(o), o.writes, self._cores, decomposer.numbers).kernels
                for o in ops
                if o.word not in _GATHERS and not decomposer.obstacle(o)
            ]
        return self._stand_in_kernels[op]


def flops_of(op: Op) -> int:
    return 2 * sum(map(prod, _sizes(op))) if op.is_product else 0


def _sizes(op: Op) -> list[Sequence[int]]:
    """Batch, rows, columns and depth of each matmul that a product comes to."""
    if "mm" in op.word:
        *batch, rows, columns = op.made[0].shape
        return [(prod(batch), rows, columns, op.operands[-1].shape[-2])]
    if op.word.startswith("convolution"):
        given = named_arguments(op)
        result = given.get("grad_output") or op.made[0]
        weight = given["weight"]
        groups = given["groups"]
        each = given["input"] if given["transposed"] else result
        sizes = (
            groups,
            each.size // each.shape[1],
            weight.shape[0] // groups,
            prod(weight.shape[1:]),
        )
        return [sizes] * sum(given.get("output_mask", [True])[:2])
    if not op.name.startswith("operators."):
        return []
    is_forward = not op.word.endswith("backward")
    q, k, v = op.operands[:3] if is_forward else op.made
    *batch, rows, depth = q.shape
    scores = (prod(batch), rows, k.shape[-2], depth)
    values = (prod(batch), rows, *v.shape[-1:-3:-1])
    # The gradient computes the scores again.
    return [scores, values] if is_forward else [scores] * 2 + [values] * 3


def _matmul(like: Op, sizes: Sequence[int], decomposer: Decomposer) -> Op:
    batch, m, n, k = sizes
    shapes, dtype = [(batch, m, k), (batch, k, n), (batch, m, n)], like.made[0].dtype
    *operands, result = (View.dense(next(decomposer.numbers), dtype, shape) for shape in shapes)
    return Op("aten.bmm.default", tuple(operands), {}, (result,), Phase.FORWARD)
