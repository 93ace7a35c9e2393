"""Give a timing its cores to itself, where the tuner or a second node shares the machine."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class CoreClaim:
    """A request for some cores: to have them `alone`, or else to share them."""

    cores: frozenset[str]
    alone: bool = False

    def conflicts_with(self, other: "CoreClaim") -> bool:
        return (self.alone or other.alone) and not self.cores.isdisjoint(other.cores)


class CoreLock:
    """A lock on sets of cores. Claims that conflict are served in the order in which they came."""

    def __init__(self) -> None:
        self._claims, self._changed = list[CoreClaim](), threading.Condition()

    def enter(self, claim: CoreClaim, deadline: float = math.inf) -> None:
        """Wait for the claim's turn, or until the deadline, and then go on in either case."""

        def is_next() -> bool:
            ahead = self._claims[: self._claims.index(claim)] if claim in self._claims else []
            return not any(map(claim.conflicts_with, ahead))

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
