"""Write a sketch's nest loop by loop, with a `with` statement for each."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from nltsp.ir.algorithm import Algorithm, Axis
from nltsp.ir.dtype import DType
from nltsp.ir.index import Index
from nltsp.ir.nest import For, LoopKind, Nest, Node, Store, Until
from nltsp.ir.target import Target
from nltsp.ir.values.nodes import Buffer, IndexValue, Load, Value
from nltsp.runtime.planning import private_bytes
from nltsp.schedule.draft import Draft
from nltsp.schedule.sketch import Limit, NestSketch
from tuner.backends.cpu.rules import STACK_BYTES

# The stage that the loops and holes are named after.
_STAGE = "y"

Extent = Index | int
Scope = AbstractContextManager[Index]


def whole(index: Extent) -> Value:
    """An index as a value, such as a loop's `stop` is."""
    return IndexValue(Index.of(index), DType.INT64)


class Template:
    """The nest, holes and limits of one sketch so far."""

    def __init__(self, algorithm: Algorithm, target: Target) -> None:
        self._draft, self._has_threads = Draft(algorithm, ()), target.cores > 1
        self._taken = {buffer.name for buffer in algorithm.inputs + algorithm.outputs}
        self._setup, self._bodies = list[Node](), [list[Node]()]

    def hole(self, name: str, choices: Iterable[int], default: int) -> Index:
        return self._draft.hole(_STAGE, name, choices, default)

    def limit(self, resource: str, needed: Index, available: int) -> None:
        self._draft.limits.append(Limit(resource, needed, available, False))

    def buffer(self, name: str, dtype: DType, *shape: Extent, scope: str = "local") -> Buffer:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return replace(Buffer.of(name, dtype, *shape), scope=scope)

    def serial(self, name: str, extent: Extent, stop: Extent | Value | None = None) -> Scope:
        var, extent = f"{_STAGE}:{name}", Index.of(extent)
        if stop is None:
            return self._inside(For(var, extent))
        return self._inside(
            Until(var, extent, stop=stop if isinstance(stop, Value) else whole(stop))
        )

    def loop(self, kind: LoopKind, name: str, extent: Extent) -> Scope:
        kind = LoopKind.SERIAL if kind is LoopKind.PARALLEL and not self._has_threads else kind
        return self._inside(For(f"{_STAGE}:{name}", Index.of(extent), kind))

    def parallel(self, name: str, extent: Extent) -> Scope:
        return self.loop(LoopKind.PARALLEL, name, extent)

    def unroll(self, name: str, extent: Extent) -> Scope:
        return self.loop(LoopKind.UNROLL, name, extent)

    def vector(self, name: str, extent: Extent) -> Scope:
        return self.loop(LoopKind.VECTOR, name, extent)

    @contextmanager
    def over(self, kind: LoopKind, axes: Iterable[Axis]) -> Iterator[dict[str, Index]]:
        """A loop for each of the axes. It gives their variables, by the axes' names."""
        with ExitStack() as stack:
            # The prefix keeps an axis from hiding one of the template's own loops.
            loops = {a.name: self.loop(kind, f"axis:{a.name}", a.extent) for a in axes}
            yield {name: stack.enter_context(loop) for name, loop in loops.items()}

    @contextmanager
    def setup(self) -> Iterator[None]:
        """What is written inside runs once for each set of weights."""
        self._bodies.append(self._setup)
        yield
        self._bodies.pop()

    def add(self, store: Store) -> None:
        self._bodies[-1].append(store)

    def set(self, write: Load, value: Value, *guards: Index) -> None:
        self.add(Store(write, value, guards))

    def accumulate(self, write: Load, value: Value, *guards: Index) -> None:
        self.add(Store(write, value, guards, "add"))

    def finish(self, *words: str) -> NestSketch:
        draft, algorithm = self._draft, self._draft.algorithm
        nest = Nest(algorithm.inputs, algorithm.outputs, (*self._setup,), (*self._bodies[0],))
        limits = (*draft.limits, Limit("stack", private_bytes(nest.body), STACK_BYTES))
        return NestSketch(draft.name(*words), draft.holes, algorithm, nest, limits)

    @contextmanager
    def _inside(self, loop: For) -> Iterator[Index]:
        self._bodies.append([])
        yield Index.of(loop.var)
        body = self._bodies.pop()
        self._bodies[-1].append(replace(loop, body=tuple(body)))
