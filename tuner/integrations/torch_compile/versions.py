"""A graph's builds: one for each module that shares the graph.

When weights change, calls go to eager PyTorch at once. The graph is built again only after its
weights have stayed the same for some calls, and for more calls each time.
"""

import logging
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nltsp.cost.torch_modes import in_default_modes
from nltsp.errors import TuningError
from tuner.integrations.torch_compile.building import Build, ExampleError, GraphTuner
from tuner.integrations.torch_compile.pieces import Call
from tuner.integrations.torch_compile.tracing import LeftError
from tuner.integrations.torch_compile.weights.watch import WeightWatch, addresses_of

logger = logging.getLogger("tuner")

# PyTorch's tracer patches its classes, and a race needs the machine to itself.
BUILDING = threading.RLock()

_MAX_VERSIONS = 256
_MORE_PATIENCE, _MAX_INTERVAL = 8, 64


@dataclass
class _Version:
    """Without a `build`, it looks at its weights every `interval` calls, and next in `due` calls.

    `watch` has them as they were at the last look. `patience` is the least interval.
    `references` end the version when a parameter is freed.
    """

    watch: WeightWatch
    references: Sequence[Any]
    build: Build | None = None
    patience: int = 1
    interval: int = 1
    due: int = 1


class Versions:
    """Dynamo gives all modules of one class the same graph, so a version goes by its parameters."""

    def __init__(self, builder: GraphTuner, names: Sequence[str]) -> None:
        self._builder, self._names = builder, names
        self._versions: dict[tuple[int, ...], _Version] = {}
        self._has_searched = self._has_warned = False

    def call_for(self, inputs: Sequence[Any]) -> Call | None:
        """The tuned call for these weights as they are now, or None if eager PyTorch must run."""
        key = tuple(addresses_of(inputs, self._builder.parameters))
        version = self._versions.get(key)
        if (build := version and version.build) and (at := build.watch.changed(inputs)) is None:
            return build.run
        with BUILDING, in_default_modes():
            if (version := self._versions.get(key)) is None:
                if len(self._versions) >= _MAX_VERSIONS:
                    return None
                version = self._add(key, inputs)
                if self._has_searched:
                    return None
            elif build and at is not None:
                self._drop(version, inputs, at)
                return None
            elif not (version.build or self._is_ripe(version, inputs)):
                return None
            build = version.build or self._build(version, inputs)
            return build.run if build and build.watch.changed(inputs) is None else None

    def _add(self, key: tuple[int, ...], inputs: Sequence[Any]) -> _Version:
        """Add a version. It is dropped when a parameter is freed, because addresses are reused."""
        storages = [inputs[at].untyped_storage() for at in self._builder.parameters]
        forget = weakref.WeakMethod(self._forget)
        references = [weakref.ref(s, lambda _: (own := forget()) and own(key)) for s in storages]
        self._versions[key] = _Version(self._watch(inputs), references)
        return self._versions[key]

    def _forget(self, key: tuple[int, ...]) -> None:
        self._versions.pop(key, None)

    def _watch(self, inputs: Sequence[Any]) -> WeightWatch:
        return self._builder.watch(inputs, self._builder.weights)

    def _drop(self, version: _Version, inputs: Sequence[Any], changed: int) -> None:
        version.build, version.watch = None, self._watch(inputs)
        version.due = version.interval = version.patience
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s has changed, so a graph runs in eager PyTorch until its weights stay the same",
                self._names[changed],
            )

    def _is_ripe(self, version: _Version, inputs: Sequence[Any]) -> bool:
        """Count a call. Whether the weights have stayed the same for long enough."""
        version.due -= 1
        if version.due > 0:
            return False
        if version.watch.changed(inputs) is None:
            return True
        version.watch = self._watch(inputs)
        version.interval = max(min(2 * version.interval, _MAX_INTERVAL), version.patience)
        version.due = version.interval
        return False

    def _build(self, version: _Version, inputs: Sequence[Any]) -> Build | None:
        """If the first build fails, so does the graph. A later one is tried again in time."""
        build = None
        try:
            build = self._builder.build(inputs, searches=not self._has_searched)
        except ExampleError:
            return None
        except (LeftError, TuningError) as reason:
            if not self._has_searched:
                raise
            logger.warning("with these weights, a graph runs in eager PyTorch: %s", reason)
        version.patience *= _MORE_PATIENCE if self._has_searched else 1
        version.due = version.interval = version.patience
        self._has_searched = True
        # Another thread may have written to the weights while they were packed.
        version.build = build if version.watch.changed(inputs) is None else None
        return version.build
