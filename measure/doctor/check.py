"""One thing that the doctor looked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Diagnosis:
    """The result of one check.

    It has a `remedy` unless all is well. It is `needed` if tuning for the CPU depends on it.
    """

    name: str
    found: str
    remedy: str = ""
    needed: bool = False

    @property
    def blocks(self) -> bool:
        return self.needed and bool(self.remedy)
