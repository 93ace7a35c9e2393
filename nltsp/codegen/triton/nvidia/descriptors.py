"""Which blocks TMA can load: those that are a box in a stack of aligned matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nltsp.codegen.triton.blocks import Block
from nltsp.ir.index import Index, product
from nltsp.ir.nest import For
from nltsp.ir.values.nodes import Load

_ALIGNMENT_BYTES, _MAX_SIDE = 16, 256


@dataclass(frozen=True)
class DescribedBlock:
    """A block of `rows` and `columns` at a `corner` of an array that is seen in this `shape`."""

    shape: tuple[Index, ...]
    corner: tuple[Index, ...]
    rows: For
    columns: For

    @staticmethod
    def of(load: Load, block: Block, guards: Sequence[Index]) -> DescribedBlock | None:
        """The block of a load that is zero where a guard fails, or None if TMA cannot load it.

        TMA gives zeros past the array's edges, so each guard must be one of those edges.
        """
        places = {f.var: [at for at, i in enumerate(load.index) if f.var in i.names] for f in block}
        moving = sorted((f for f in block if places[f.var]), key=lambda f: places[f.var])
        if len(moving) != 2 or max(int(f.extent) for f in moving) > _MAX_SIDE:
            return None
        rows, columns = moving
        first, end = places[rows.var][0], places[rows.var][-1] + 1
        (stack, matrix), (height, row), (width, column) = (
            _merged(load.buffer.shape[part], load.index[part])
            for part in (slice(first), slice(first, end), slice(end, None))
        )
        top, left = row - Index.of(rows.var), column - Index.of(columns.var)
        unit = _ALIGNMENT_BYTES // load.dtype.item_bytes
        if (
            not (matrix.names | top.names | left.names).isdisjoint(places)
            or any(weight % unit for each in (width, left) for _, weight in each.terms)
            or not {height - 1 - row, width - 1 - column}.issuperset(guards)
        ):
            return None
        skipped = int(stack == Index.of(1))
        shape, corner = (stack, height, width)[skipped:], (matrix, top, left)[skipped:]
        return DescribedBlock(shape, corner, rows, columns)

    @property
    def sides(self) -> list[int]:
        return [1, int(self.rows.extent), int(self.columns.extent)][-len(self.shape) :]

    @property
    def strides(self) -> list[Index]:
        return [product(self.shape[at + 1 :]) for at in range(len(self.shape))]


def _merged(shape: Sequence[Index], index: Sequence[Index]) -> tuple[Index, Index]:
    """The extent of some dimensions as one, and the position in that."""
    flat = Index()
    for extent, position in zip(shape, index, strict=True):
        flat = (flat * extent + position).recombined()
    return product(shape), flat
