"""Epilogue fusion: which consumers a stage can apply as it stores, and what it then stores.

Whether fusing pays is for each caller to decide.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nltsp.ir.algorithm import Reducer, Stage
from nltsp.ir.index import Index
from nltsp.ir.nest import Store
from nltsp.ir.values.nodes import Load, Value, apart
from nltsp.ir.values.queries import loads
from nltsp.ir.values.rewriting import rewrite


def element_read(writes: Sequence[Load], consumer: Stage) -> Load | None:
    """The load by which an elementwise consumer reads the written buffers, if all at one index."""
    written = {write.buffer.name for write in writes}
    if consumer.reduce or consumer.guards or not written.isdisjoint(consumer.tables):
        return None
    reads = [load for load in loads(consumer.value) if load.buffer.name in written]
    return reads[0] if _is_one_place(reads) and _is_one_place(writes) else None


def matching_point(writes: Sequence[Load], consumer: Stage) -> dict[str, Index] | None:
    """The consumer's iteration that reads what `writes` store, or None if it is no epilogue.

    An epilogue reads each element exactly once, with its axes in any order. It may have several
    results, and write them at any strides.
    """
    read = element_read(writes, consumer)
    if read is None or read.buffer.shape != writes[0].buffer.shape:
        return None
    pairs = zip(read.index, read.buffer.shape, strict=True)
    dimensions = [(at, extent) for at, extent in pairs if extent != Index.of(1)]
    axes = {(axis.var, Index.of(axis.extent)) for axis in consumer.axes if axis.extent != 1}
    if len(dimensions) != len(axes) or set(dimensions) != axes:
        return None
    stored_at = dict(zip(read.index, writes[0].index, strict=True))
    return {axis.name: stored_at.get(axis.var, Index()) for axis in consumer.axes}


def with_epilogue(store: Store, consumer: Stage) -> Store:
    """The statement that applies `consumer` to the values of `store`, and stores its results."""
    if (point := matching_point(store.writes, consumer)) is None:
        raise ValueError(f"{consumer.name} cannot be an epilogue of {store.write.buffer.name}")
    given = {w.buffer.name: v for w, v in zip(store.writes, apart(store.value), strict=True)}
    fused = Store.of(consumer.writes, consumer.value).substitute(point)
    value = rewrite(fused.value, lambda n: given.get(n.buffer.name, n) if type(n) is Load else n)
    return replace(fused, value=value, guards=store.guards)


@dataclass(frozen=True)
class FusedStage:
    """A stage after inlining, and the consumers that it applies as it stores its result."""

    stage: Stage
    epilogue: tuple[Stage, ...] = ()

    @property
    def result(self) -> Stage:
        """The stage whose buffers are stored."""
        return (self.stage, *self.epilogue)[-1]

    @property
    def reads(self) -> frozenset[str]:
        return self.stage.reads.union(*(stage.reads for stage in self.epilogue))

    def store(self, state: Value) -> Store:
        """The statement that stores the results, given the stage's value after any reduction."""
        stage, reducing = self.stage, {axis.name for axis in self.stage.reduce}
        if isinstance(stage.combine, Reducer):
            state = stage.combine.finished(apart(state))
        guards = tuple(guard for guard in stage.guards if guard.names.isdisjoint(reducing))
        store = Store.of(stage.writes, state, guards)
        for consumer in self.epilogue:
            store = with_epilogue(store, consumer)
        return store


def _is_one_place(accesses: Sequence[Load]) -> bool:
    return len({(access.buffer.shape, access.index) for access in accesses}) == 1
