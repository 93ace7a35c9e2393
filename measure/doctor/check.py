"""One thing that the doctor looked for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """It has a `remedy` unless all is well. Tuning for the CPU depends on those `needed`."""

    name: str
    found: str
    remedy: str = ""
    needed: bool = False

    @property
    def blocks(self) -> bool:
        return self.needed and bool(self.remedy)
