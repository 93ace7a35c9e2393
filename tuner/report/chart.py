"""Place points, lines and ticks on a chart. The page's template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

WIDTH, HEIGHT = 480, 300
LEFT, RIGHT, TOP, BOTTOM = 62, 468, 10, 254
_MAX_TICKS = 7

Point = tuple[float, float]


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


@dataclass(frozen=True)
class Scale:
    """From values to pixels. One that is not logarithmic starts at zero."""

    label: str
    values: Sequence[float]
    pixels: tuple[int, int]
    log: bool

    @property
    def ends(self) -> tuple[float, float]:
        if self.log:
            return min(self.values) / 1.15, max(self.values) * 1.15
        return 0, max(self.values) * 1.04 or 1

    def place(self, value: float) -> float:
        low, high, at = map(math.log if self.log else float, (*self.ends, value))
        return round(
            self.pixels[0] + (at - low) / (high - low) * (self.pixels[1] - self.pixels[0]), 1
        )

    @property
    def ticks(self) -> list[tuple[float, str]]:
        low, high = self.ends
        powers = [
            10.0**n
            for n in range(math.floor(math.log10(low or high)) - 2, math.ceil(math.log10(high)) + 1)
        ]
        steps = [[p * m for p in powers for m in each] for each in ((1, 2, 5), (1, 3), (1,))]
        even = [
            [step * n for n in range(int(high / step) + 1)] for step in steps[0] if high / step < 50
        ]
        ladders = steps if self.log and high > 4 * low else even
        shown = [[value for value in ladder if low <= value <= high] for ladder in ladders]
        chosen = next((each for each in shown if len(each) <= _MAX_TICKS), shown[-1])
        return [(self.place(value), figure(value)) for value in chosen]


@dataclass
class Chart:
    """A dot has a text for whoever points at it. Over them lie the `baseline`, and the `line`."""

    x_label: str
    y_label: str
    logs: tuple[bool, bool]
    dots: list[tuple[Point, str]] = field(default_factory=list)
    line: list[Point] = field(default_factory=list)
    baseline: list[Point] = field(default_factory=list)

    def scales(self) -> tuple[Scale, Scale] | None:
        """None if there is nothing to draw."""
        if not (points := [point for point, _ in self.dots] + self.line + self.baseline):
            return None
        xs, ys = zip(*points, strict=True)
        # The extremes alone, for a scale looks at its values for each point that it places.
        return (
            Scale(self.x_label, (min(xs), max(xs)), (LEFT, RIGHT), self.logs[0]),
            Scale(self.y_label, (min(ys), max(ys)), (BOTTOM, TOP), self.logs[1]),
        )
