"""Build a part's terms, each once, and simplify them on the way."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from nltsp.codegen.triton.functions import COMPARISONS
from tuner.training.kernels.part import PartTerm

ARITHMETIC: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "exp", "log", "sqrt")},
    **{
        name: getattr(torch, name) for name in ("rsqrt", "erf", "sigmoid", "tanh", "expm1", "log1p")
    },
    "max": torch.maximum,
    "min": torch.minimum,
    "fabs": torch.abs,
    "select_lt": lambda a, b, then, otherwise: torch.where(a < b, then, otherwise),
    "select_le": lambda a, b, then, otherwise: torch.where(a <= b, then, otherwise),
    "select_eq": lambda a, b, then, otherwise: torch.where(a == b, then, otherwise),
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1}
_FLOAT32 = np.finfo(np.float32)


class Terms:
    def __init__(self) -> None:
        self.terms: list[PartTerm] = []
        self._positions: dict[PartTerm, int] = {}

    def add(self, term: PartTerm) -> int:
        if term.kind in ("add", "mul"):  # A number comes last.
            order = sorted(term.args, key=lambda at: (self._number(at) is not None, at))
            term = replace(term, args=tuple(order))
        if term not in self._positions:
            self._positions[term] = len(self.terms)
            self.terms.append(term)
        return self._positions[term]

    def number(self, value: float) -> int:
        """Triton takes a number outside float32's normal range for a float64."""
        if math.isfinite(value) and not _FLOAT32.tiny <= abs(value) <= _FLOAT32.max:
            value = 0.0 if abs(value) < 1 else math.copysign(math.inf, value)
        return self.add(PartTerm("number", number=float(np.float32(value))))

    def apply(self, kind: str, *args: int) -> int:
        """`kind` is a primitive's."""
        one, zero = self.number(1), self.number(0)
        match kind:
            case "copy":
                return args[0]
            case "neg":
                return self.apply("mul", args[0], self.number(-1))
            case "reciprocal":
                return self.apply("div", one, args[0])
            case "where":
                return self._where(*args)
            case "not":
                return self._where(args[0], zero, one)
            case "and":
                return self._where(args[0], self._where(args[1], one, zero), zero)
            case "or":
                return self._where(args[0], one, self._where(args[1], one, zero))
            case _ if kind in COMPARISONS:
                test, operands, outcomes = COMPARISONS[kind]
                return self.apply(f"select_{test}", *args[::operands], *(one, zero)[::outcomes])
        return self._simplified(kind, args)

    def _where(self, truth: int, then: int, otherwise: int) -> int:
        test = self.terms[truth]
        outcomes = [self._number(at) for at in test.args[2:]]
        if outcomes in ([1, 0], [0, 1]):
            return self.apply(
                test.kind, *test.args[:2], *(then, otherwise)[:: 1 if outcomes[0] else -1]
            )
        return self.apply("select_eq", truth, self.number(0), otherwise, then)

    def _simplified(self, kind: str, args: tuple[int, ...]) -> int:
        numbers = [*map(self._number, args)]
        if None not in numbers:
            return self.number(ARITHMETIC[kind](*map(torch.tensor, numbers)).item())
        if kind.startswith("select") and None not in numbers[:2]:
            holds = ARITHMETIC[kind](*map(torch.tensor, [*numbers[:2], 1, 0]))
            return args[2 if holds else 3]
        if kind in ("add", "mul") and numbers[0] is not None:
            return self._simplified(kind, args[::-1])
        if kind in _NEUTRAL and numbers[1] == _NEUTRAL[kind]:
            return args[0]
        if kind == "div" and (divisor := numbers[1]) and 1e-30 < abs(divisor) < 1e30:
            return self.apply("mul", args[0], self.number(1 / divisor))
        first = self.terms[args[0]]
        factors = [numbers[1], self._number(first.args[1])] if kind == first.kind == "mul" else []
        if len(ordinary := [each for each in factors if each and 1e-9 < abs(each) < 1e9]) == 2:
            return self.apply("mul", first.args[0], self.number(math.prod(ordinary)))
        return self.add(PartTerm(kind, args))

    def _number(self, at: int) -> float | None:
        return self.terms[at].number if self.terms[at].kind == "number" else None

    def take(self, terms: tuple[PartTerm, ...] | list[PartTerm], wanted: list[int]) -> list[int]:
        """Add what the wanted ones of other terms need. Returns the positions that those get."""
        needed, moved = set(wanted), dict[int, int]()
        for at in reversed(range(len(terms))):
            needed.update(terms[at].args if at in needed else ())
        for at in sorted(needed):
            moved[at] = self.add(replace(terms[at], args=tuple(moved[a] for a in terms[at].args)))
        return [moved[at] for at in wanted]
