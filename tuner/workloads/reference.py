"""The references of named operators: numpy in float64, on any rows of the output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isqrt

import numpy as np

from measure.checks.compare import Expected
from measure.checks.verify import Problem
from nltsp.ir.sizes import nominal
from nltsp.runtime.arrays import Array, Tensor

# About a third of a second of float64 arithmetic, and 32 MiB of results.
_REFERENCE_FLOPS = 10**10
_REFERENCE_ELEMENTS = 1 << 22
_MIN_ROWS = 32
CHUNK_ELEMENTS = 1 << 21

# Computes some rows of the output, as a matrix, from the inputs and ascending row numbers. It is
# sent to workers, so it is a module's function or a `partial` of one.
Rows = Callable[[Sequence[Array], Array], Array]


def problem(
    inputs: Sequence[Tensor], output: Tensor, flops: int, rows: Rows, axis: int = -1
) -> Problem:
    """The `Problem` of a named operator. A row of its output is all the elements along `axis`.

    `flops` counts the arithmetic of the definition, and is at least 1.
    Integer inputs are bounded so that no sum can overflow.
    """
    reference, terms = _RowReference(rows, output, flops, axis), nominal(flops // output.size) + 1
    bound = max(isqrt(2**31 // terms), 7)
    return Problem(tuple(inputs), (output,), flops, reference, integer_bound=bound)


def sample_rows(total: int, share: float) -> Array | None:
    """Numbers of about `share` of the rows, including the first and last few. None means all."""
    if (count := max(int(total * share), _MIN_ROWS)) >= total:
        return None
    drawn = np.random.default_rng(0).integers(total, size=count)
    return np.unique(np.concatenate([drawn, np.arange(8), total - 1 - np.arange(8)]))


@dataclass(frozen=True)
class _RowReference:
    compute: Rows
    output: Tensor
    flops: int
    axis: int

    def __call__(self, inputs: Sequence[Array], rows: Array | None = None) -> list[Expected]:
        total = self.output.size // self.output.shape[self.axis]
        share = min(_REFERENCE_FLOPS / self.flops, _REFERENCE_ELEMENTS / self.output.size)
        rows = sample_rows(total, share) if rows is None else rows
        values = self._values(inputs, np.arange(total) if rows is None else rows)
        if self.output.dtype.is_integer:
            values = values.astype(np.int64).astype(self.output.dtype)
        return [Expected(values, rows, self.axis)]

    def _values(self, inputs: Sequence[Array], rows: Array) -> Array:
        """The rows. A worker passes on only an error's text, so that must name the reference."""
        try:
            values = self.compute(inputs, rows)
        except (LookupError, TypeError, ValueError, AttributeError, NameError) as error:
            raise ValueError(f"the operator's reference raised {error!r}") from error
        if values.shape != (wanted := (len(rows), self.output.shape[self.axis])):
            raise ValueError(f"the operator's reference gave shape {values.shape}, not {wanted}")
        return values
