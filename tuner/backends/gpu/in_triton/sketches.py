"""Choose the Triton sketches of an algorithm. Each is one kernel for the whole of it."""

from collections.abc import Iterator

from nltsp.codegen.triton.forms import can_print
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.gpu import GpuChip, figures_of
from nltsp.ir.dtype import DType
from nltsp.ir.nest import stores
from nltsp.ir.sizes import planned
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Apply, Gather, Scatter, Several, Value
from nltsp.ir.values.queries import walk
from nltsp.runtime.gpu import tf32
from nltsp.schedule.patterns import fuse
from tuner.backends.blocks.attention import BlockAttention
from tuner.backends.gpu.in_triton.attention import (
    attention_sketch,
    has_small_heads,
    type_of_products,
)
from tuner.backends.gpu.in_triton.product import TritonProduct, setting_of
from tuner.backends.gpu.in_triton.sketch import TritonSketch
from tuner.backends.gpu.matrices import Matrices

# A product with a shorter side would leave most of each instruction idle.
_NARROW = 8


def triton_sketches(direct: Algorithm, target: Target, on_device: bool) -> Iterator[TritonSketch]:
    """The sketches in Triton, with TF32 where torch's settings now allow it. There may be none.

    Exact float32 is offered only `on_device`, because the model has seen no time of such a kernel.
    """
    # Triton has dropped the matrix units of the chips that cannot copy asynchronously.
    if not (chip := figures_of(target.chip)).copies:
        return
    for sketch in (
        *_of_a_product(direct, chip, on_device),
        *_of_attention(direct, chip, on_device),
    ):
        if all(
            _is_printable(n) for _, store in stores(sketch.nest.body) for n in walk(store.value)
        ):
            yield sketch


def _of_a_product(direct: Algorithm, chip: GpuChip, on_device: bool) -> Iterator[TritonSketch]:
    stage, *others = fuse(direct, True)[1]
    if others or not (matrices := Matrices.of(stage.stage)):
        return
    if min(matrices.length, *(each.extent for each in matrices.operands)) >= _NARROW:
        for setting in _settings(matrices.dtype, setting_of(stage.stage), on_device):
            yield TritonProduct(direct, stage, matrices, chip, setting).sketch()


def _of_attention(direct: Algorithm, chip: GpuChip, on_device: bool) -> Iterator[TritonSketch]:
    found = BlockAttention.of(direct)
    if found and planned(found.rows) >= _NARROW and has_small_heads(found):
        for setting in _settings(type_of_products(direct, found), tf32.MATMUL, on_device):
            for peels in (False, True) if found.can_peel else (False,):
                yield attention_sketch(direct, found, chip, peels, setting)


def _settings(operands: DType, setting: str, on_device: bool) -> Iterator[str]:
    """For each way to multiply: the setting of torch's that allows it, or "" if it needs none."""
    if operands.is_half or on_device:
        yield ""
    if not operands.is_half and tf32.is_allowed(setting):
        yield setting


def _is_printable(node: Value) -> bool:
    """Lookups are left to C, which reports an index that strays."""
    if isinstance(node, Gather | Scatter) or (isinstance(node, Apply) and not can_print(node)):
        return False
    return isinstance(node, Several) or (node.dtype is not DType.FLOAT64 and node.dtype.bits >= 8)
