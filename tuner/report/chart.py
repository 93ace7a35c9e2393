"""What a chart shows, and how a report writes a number."""

from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]
Dot = tuple[Point, str]  # with its tooltip


def figure(number: float) -> str:
    """The number to three digits, or to a whole number from 100 up."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


@dataclass(frozen=True)
class Chart:
    """A chart of `dots`, with a `line` and a grey `baseline` drawn over them.

    `logs` says whether x and y are logarithmic. A linear axis starts at zero.
    """

    x_label: str
    y_label: str
    logs: tuple[bool, bool]
    dots: Sequence[Dot] = ()
    line: Sequence[Point] = ()
    baseline: Sequence[Point] = ()

    @property
    def points(self) -> list[Point]:
        return [*(point for point, _ in self.dots), *self.line, *self.baseline]
