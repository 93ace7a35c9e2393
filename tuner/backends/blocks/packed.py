"""A product with weights of a few bits, as a kernel that unpacks each block just before its use.

A byte holds several neighbours along the sum. Each of its fields gets a product of its own, so that
no block is interleaved. A pass before the kernel puts the other operand into the matching order.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from nltsp.ir.algorithm import Algorithm, Axis, Stage
from nltsp.ir.dtype import DType
from nltsp.ir.index import Factor, Index
from nltsp.ir.nest import For, LoopKind, Node, Store, wrap
from nltsp.ir.values.nodes import Const, Load, Value, apply, cast, uncast
from nltsp.ir.values.queries import accesses, loads
from nltsp.ir.values.rewriting import reindexed, substitute
from tuner.algorithms.narrow.blocks import BLOCK, COLUMN, ROW, WITHIN, BlockProduct
from tuner.backends.blocks.writing import STAGE, BlockWriter, lanes, var

_FLOAT = DType.FLOAT32
_BYTE, _FIELD = ":byte", ":field"


@dataclass(frozen=True)
class PackedProduct:
    """A product whose packed weights lie along the sum. Its operands are multiplied in `dtype`."""

    algorithm: Algorithm
    product: BlockProduct
    steps: Value
    dtype: DType

    @staticmethod
    def of(algorithm: Algorithm) -> PackedProduct | None:
        if (product := BlockProduct.of(algorithm)) is None or product.columns == 1:
            return None
        fields, within = 8 // product.bits, Index.of(WITHIN)
        parts = (
            {within // fields: _BYTE, within % fields: _FIELD} if fields > 1 else {within: _BYTE}
        )
        apart: dict[Factor, Index] = {old.terms[0][0][0]: Index.of(n) for old, n in parts.items()}
        steps = reindexed(product.steps, lambda index: index.with_factors(apart))
        store = product.store(Const(0, _FLOAT))
        values = steps, product.row, product.zero, product.scale, store.value, store.write
        if not all(load.address.is_affine for value in values for load in accesses(value)):
            return None
        address = loads(steps)[0].address.substitute({COLUMN: 0})
        blocks = Index.of(BLOCK) * (product.block // fields * (product.blocks > 1))
        if len(loads(steps)) > 1 or address != blocks + Index.of(_BYTE):
            return None
        # Weights are rounded to half precision only where the rows and the results are.
        types = {store.write.dtype, *(load.dtype for load in loads(uncast(product.row)))}
        dtype = types.pop() if len(types) == 1 and store.write.dtype.is_half else _FLOAT
        return PackedProduct(algorithm, product, steps, dtype)

    @property
    def fields(self) -> int:
        return 8 // self.product.bits

    @property
    def block_bytes(self) -> int:
        return self.product.block // self.fields

    def rows(self, turned: bool) -> Stage:
        """The pass over the rows. It sorts each row by fields, or else transposes all of them."""
        product = self.product
        value = product.row
        if product.row_scale:
            value = apply("mul", cast(value, _FLOAT), product.row_scale)
        row, block = Axis("row", product.rows), Axis("block", product.blocks)
        if turned:
            axes: tuple[Axis, ...] = block, Axis("within", product.block), row
            within = axes[1].var
        else:
            axes = Axis("field", self.fields), row, block, Axis("byte", self.block_bytes)
            within = axes[3].var * self.fields + axes[0].var
        value = substitute(value, {ROW: row.var, BLOCK: block.var, WITHIN: within})
        value = uncast(value) if uncast(value).dtype is self.dtype else cast(value, self.dtype)
        return Stage.of(BlockWriter(self.algorithm).unused("rows"), axes, value)

    def kernel(self, rows: Stage, height: Index, width: Index, blocks: Index) -> tuple[Node, ...]:
        """The kernel after that pass. A step takes so many `blocks` of each column's weights."""
        product, out, size = self.product, BlockWriter(self.algorithm), self.block_bytes
        row, column = lanes("row", height), lanes("column", width)
        depth, block, byte = (
            lanes("depth", blocks * size),
            lanes("block", blocks),
            lanes("byte", size),
        )
        tiles = [
            For(f"{STAGE}:{name}.0", Index.of(extent).ceil_div(side), LoopKind.PARALLEL)
            for name, extent, side in (
                ("column", product.columns, width),
                ("row", product.rows, height),
            )
        ]
        step = For(f"{STAGE}:depth.0", Index.of(product.blocks).ceil_div(blocks))
        at = {COLUMN: var(tiles[0]) * width + var(column), ROW: var(tiles[1]) * height + var(row)}
        in_rows, in_columns = product.rows - 1 - at[ROW], product.columns - 1 - at[COLUMN]
        # The blocks lie end to end, so a byte's number may run on past the end of the first.
        flat, own = var(step) * depth.extent + var(depth), var(step) * blocks + var(block)
        in_depth, in_blocks = product.blocks * size - 1 - flat, product.blocks - 1 - own
        zero, scale = (substitute(x, at | {BLOCK: own}) for x in (product.zero, product.scale))
        total, body = out.local("total", row, column), tuple[Node, ...]()

        def by_blocks(each: Load) -> Load:
            return each.buffer.at(var(column), var(block) * size + var(byte))

        for field in range(self.fields):
            steps, weights = (
                out.local("steps", column, depth),
                out.local("weights", column, depth, dtype=self.dtype),
            )
            value = substitute(
                self.steps, at | {BLOCK: Index(), _BYTE: flat, _FIELD: Index.of(field)}
            )
            body += wrap([column, depth], Store(steps, cast(value, _FLOAT), (in_columns, in_depth)))
            value = cast(apply("mul", apply("sub", by_blocks(steps), zero), scale), self.dtype)
            body += wrap(
                [column, block, byte], Store(by_blocks(weights), value, (in_columns, in_blocks))
            )
            is_turned = len(rows.axes) == 3
            place = (
                (0, flat * self.fields + field, at[ROW]) if is_turned else (field, at[ROW], 0, flat)
            )
            left, staging = out.staged(
                "left", rows.buffer.at(*place), (row, depth), (in_rows, in_depth)
            )
            right, handing = out.staged("right", weights, (depth, column), ())
            body += staging + handing + out.product(total, left, right, (row, depth, column))
        store = product.store(total)
        if ROW not in store.write.address.names:  # A single row still lies in a block of them.
            *outer, last = store.write.index
            beyond = last + Index.of(ROW) * product.columns
            store = replace(store, write=store.write.buffer.at(*outer, beyond))
        store = store.substitute(at)
        result = wrap([row, column], replace(store, guards=(in_rows, in_columns)))
        return wrap(tiles, *out.cleared(total, row, column), *wrap([step], *body), *result)
