"""Copy a product's operands so that each of their rows starts on a line of the L2.

The cube loads every row many times, and pays each time for a row that straddles lines.
"""

from dataclasses import replace

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.sizes import planned
from nltsp.ir.values.nodes import Buffer, Load, uncast
from nltsp.ir.values.rewriting import replace_loads
from nltsp.schedule.patterns import factors, iterations
from tuner.algorithms.unfold import UNIT_BYTES

# An element must be used this often to repay its copy, and less often if its row must be shifted.
_MIN_USES, _MIN_RAGGED_USES = 256, 32


def aligned(algorithm: Algorithm, line_bytes: int) -> Algorithm | None:
    """The algorithm with aligned copies of its one product's operands, or None if none pays."""
    products = [stage for stage in algorithm.stages if factors(stage)]
    if len(products) != 1:
        return None
    (product,), copies = products, list[Stage]()
    value = product.value
    for buffer in dict.fromkeys(
        x.buffer for x in map(uncast, factors(product)) if isinstance(x, Load)
    ):
        if buffer not in algorithm.inputs or buffer.size.names:
            continue
        is_ragged = int(buffer.shape[-1]) * buffer.dtype.item_bytes % UNIT_BYTES
        uses = planned(iterations(product) // int(buffer.size))
        is_reused = uses >= (_MIN_RAGGED_USES if is_ragged else _MIN_USES)
        if is_reused and (copy := _copy(buffer, line_bytes)):
            copies.append(copy)
            value = replace_loads(value, buffer.name, lambda x, to=copy.buffer: Load(to, x.index))  # type: ignore[misc]
    if not copies:
        return None
    return algorithm.replacing(product, *copies, replace(product, value=value), name="aligned")


def _copy(buffer: Buffer, line_bytes: int) -> Stage | None:
    """A stage that copies the buffer into rows of whole lines, or None if that is needless.

    The end of each longer row is never written, and never read.
    """
    *rows, length = map(int, buffer.shape)
    line = line_bytes // buffer.dtype.item_bytes
    if length < line or length % line == 0 or length == int(buffer.size):
        return None
    whole = tuple(Axis(f"i{at}", extent) for at, extent in enumerate((*rows, length)))
    index = [axis.var for axis in whole]
    longer = Buffer.of(f"{buffer.name}_aligned", buffer.dtype, *rows, length + -length % line)
    return Stage(longer.at(*index), whole, buffer.at(*index))
