"""Keep a timing alone on its cores, where the tuner or a second node is on the same machine."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class CoreClaim:
    cores: frozenset[str]
    alone: bool = False

    def hinders(self, other: "CoreClaim") -> bool:
        return (self.alone or other.alone) and not self.cores.isdisjoint(other.cores)


class CoreLock:
    """Claims that hinder each other are served in the order in which they came."""

    def __init__(self) -> None:
        self._claims, self._changed = list[CoreClaim](), threading.Condition()

    def enter(self, claim: CoreClaim, deadline: float = math.inf) -> None:
        """At the deadline it goes on, turn or no turn."""

        def is_next() -> bool:
            ahead = self._claims[: self._claims.index(claim)] if claim in self._claims else []
            return not any(map(claim.hinders, ahead))

        with self._changed:
            self._claims.append(claim)
            left = None if math.isinf(deadline) else deadline - time.monotonic()
            self._changed.wait_for(is_next, left)

    def leave(self, claim: CoreClaim) -> None:
        with self._changed:
            self._claims = [each for each in self._claims if each is not claim]
            self._changed.notify_all()

    @contextmanager
    def taken(self, claim: CoreClaim) -> Iterator[None]:
        try:
            self.enter(claim)
            yield
        finally:
            self.leave(claim)
