"""What runs have found out about one linked network, which a later run need not find again."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nltsp.cache.entries import users_cache
from nltsp.ir.target import Target
from tuner.session.network.assembly import Assembly
from tuner.session.network.part import Subgraph

_T = TypeVar("_T")


@dataclass(frozen=True)
class NetworkMemo:
    """The cache's entries for a network. One with no `identity` has none."""

    identity: str = ""

    @staticmethod
    def of(parts: Sequence[Subgraph], assembly: Assembly, target: Target) -> "NetworkMemo":
        """The identity covers the originals with their weights, the code, the plans and the CPU."""
        if not all(originals := [part.original.source for part in parts]):
            return NetworkMemo()
        plans = [network.plan for network in assembly.networks]
        about = repr((originals, plans, target)).encode(errors="backslashreplace")
        return NetworkMemo(hashlib.sha256(assembly.library + about).hexdigest())

    def recalled(self, question: object) -> Any:
        return users_cache().get(("finding", self.identity, question)) if self.identity else None

    def remember(self, question: object, answer: object) -> None:
        if self.identity:
            users_cache().put(("finding", self.identity, question), answer)

    def kept(
        self,
        question: object,
        find: Callable[[], _T],
        holds: Callable[[_T], bool],
        recalls: bool = True,
    ) -> tuple[_T, bool]:
        """The answer, and whether it is an earlier run's. Only one that `holds` is kept."""
        if recalls and (answer := self.recalled(question)) is not None:
            return answer, True
        if holds(answer := find()):
            self.remember(question, answer)
        return answer, False
