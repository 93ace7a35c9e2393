"""Choose the Triton sketches of an algorithm. Each is one kernel for the whole of it."""

from collections.abc import Iterator

from nltsp.codegen.triton.functions import is_printable
from nltsp.ir.algorithm import Algorithm
from nltsp.ir.chips.gpu import figures_of
from nltsp.ir.dtype import DType
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Apply, Const, Load, Select, Value, apart
from nltsp.ir.values.queries import walk
from nltsp.runtime.gpu import tf32
from nltsp.runtime.gpu.launches import MAX_ELEMENTS
from nltsp.schedule.patterns import fuse
from nltsp.schedule.sketch import Sketch
from tuner.backends.gpu.in_triton.product import TritonProduct, operand_type, setting_of
from tuner.backends.gpu.matrices import Matrices

_TYPES = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.BOOL)
# A product with a shorter side would leave most of each instruction idle.
_NARROW = 8


def triton_sketches(direct: Algorithm, target: Target, on_device: bool) -> Iterator[Sketch]:
    """The sketches in Triton, with TF32 where torch's settings now allow it. There may be none.

    Exact float32 is offered only `on_device`, because the model has seen no time of such a kernel.
    """
    chip, (stage, *others) = figures_of(target.chip), fuse(direct, True)[1]
    sizes = [buffer.size for buffer in direct.inputs + direct.outputs]
    # Triton has dropped the matrix units of the chips that cannot copy asynchronously.
    if not chip.copies or any(not n.names and int(n) > MAX_ELEMENTS for n in sizes):
        return
    if others or not (matrices := Matrices.of(stage.stage)) or direct.is_update(stage.result):
        return
    if min(matrices.length, *(each.extent for each in matrices.operands)) < _NARROW:
        return
    if not all(map(_can_print, apart(stage.store(stage.stage.value).value))):
        return
    is_half, setting = operand_type(matrices).is_half, setting_of(stage.stage)
    if is_half or on_device:
        yield TritonProduct(direct, stage, matrices, chip).sketch()
    if not is_half and tf32.is_allowed(setting):
        yield TritonProduct(direct, stage, matrices, chip, setting).sketch()


def _can_print(value: Value) -> bool:
    return all(
        node.dtype in _TYPES
        and (
            is_printable(node.op)
            if isinstance(node, Apply)
            else type(node) in (Const, Load, Select)
        )
        for node in walk(value)
    )
